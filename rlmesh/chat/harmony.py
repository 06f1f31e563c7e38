"""Read gpt-oss's harmony format, in which a turn is several messages, each on a channel.

A message is `<|start|>author<|channel|>name<|message|>text` and a closing token. A call has
`to=recipient` before or after its channel, and its arguments as its text.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlmesh.chat.messages import Reply, Schemas, ToolCall

TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class _Message(NamedTuple):
    channel: str
    recipient: str | None
    text: str
    is_closed: bool


class HarmonyParser:
    """Reads the analysis channel as reasoning, and the final channel as the answer.

    The commentary channel is the content only of a turn without an answer, such as a call.
    """

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.get_added_vocab()
        self._tokenizer = tokenizer
        self._start = added["<|start|>"]
        self._message = added["<|message|>"]
        self.end_tokens = [added["<|return|>"], added["<|call|>"]]
        self._closers = {added["<|end|>"], *self.end_tokens}
        self._special_tokens = {
            id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special
        }

    def parse(self, prompt: list[int], sampled: list[int], tools: Schemas) -> Reply:
        messages = list(self._messages(sampled))
        calls = []
        # A call ends the turn, so the template has room for only one.
        if tools and messages and messages[-1].recipient:
            calls.append(_call(messages.pop()))

        def text_on(channel: str) -> str:
            return "\n".join(m.text.strip() for m in messages if m.channel == channel)

        return Reply(text_on("analysis") or None, text_on("final") or text_on("commentary"), calls)

    def _messages(self, sampled: list[int]) -> Iterator[_Message]:
        """Yield the assistant's messages. The prompt has written the first one's author."""
        for ids, is_closed in self._split(sampled):
            if self._message not in ids:
                continue
            header_size = ids.index(self._message)
            header = self._tokenizer.decode(ids[:header_size])
            if ids[0] == self._start and not header.startswith("<|start|>assistant"):
                continue  # the model has made up another's message, such as a tool's result
            channel = _CHANNEL.search(header)
            recipient = _RECIPIENT.search(header)
            body = [id_ for id_ in ids[header_size + 1 :] if id_ not in self._special_tokens]
            yield _Message(
                channel=channel[1] if channel else "final",
                recipient=recipient[1] if recipient else None,
                text=self._tokenizer.decode(body),
                is_closed=is_closed,
            )

    def _split(self, sampled: list[int]) -> Iterator[tuple[list[int], bool]]:
        """Yield each message's ids without its closing token, and whether it has one."""
        ids: list[int] = []
        for id_ in sampled:
            if id_ in self._closers or id_ == self._start:
                yield ids, id_ in self._closers
                ids = []
            if id_ not in self._closers:
                ids.append(id_)
        yield ids, False


def _call(message: _Message) -> ToolCall:
    """Return the call of any recipient, so that one of an unknown tool gets an error in reply."""
    if not message.is_closed:
        return ToolCall(message.text, None, None)
    name = str(message.recipient).removeprefix("functions.")
    try:
        return ToolCall(message.text, name, json.loads(message.text))
    except (ValueError, RecursionError):
        return ToolCall(message.text, name, message.text)

"""Write a given answer as the token ids that the model would have sampled to give it."""

import re
from collections.abc import Callable, Collection
from typing import Protocol

from rlmesh.chat import probes
from rlmesh.chat.escaping import Escaper
from rlmesh.chat.messages import Schemas
from rlmesh.chat.parsers import REASONING_TAGS, ReasoningTags
from rlmesh.chat.prefix import ending_in
from rlmesh.types import Message

_TAG_OR_CHARACTER = re.compile(r"<[^<>]*>|.", re.DOTALL)
_ANY_TAG = re.compile("|".join(re.escape(tag.strip()) for tags in REASONING_TAGS for tag in tags))
# Written after a prefix and cut off again, so that no template trims its white space.
_END_OF_PREFIX = "ProbeEndOfPrefix"


class Writer(Protocol):
    """A chat template or a named renderer."""

    def text(
        self,
        messages: list[Message],
        tools: Schemas = (),
        num_images: int = 0,
        add_generation_prompt: bool = True,
    ) -> str:
        """Return the conversation as escaped text."""


class AnswerWriter:
    """Cuts an assistant's turn out of the conversation that a chat format writes."""

    def __init__(self, writer: Writer, escaper: Escaper, end_tokens: Collection[int]) -> None:
        self._writer = writer
        self._escaper = escaper
        self._end_tokens = end_tokens

    def tokens(
        self, history: list[Message], answer: Message, tools: Schemas, num_images: int
    ) -> list[int]:
        """Return the ids that follow the prompt of `history`, as far as their first end token.

        Raises ValueError if the format cannot write all of the answer there.
        """
        prompt, turn = self._turn(history, answer, tools, num_images)
        texts = [answer.get("reasoning_content", "")]
        if "tool_calls" not in answer:  # whether a call has text beside it is for the format to say
            texts += _ANY_TAG.split(answer["content"])
        self._require(texts, turn)
        tokens = continuation(self._escaper.encode, prompt, turn)
        if ends := [n for n, token in enumerate(tokens) if token in self._end_tokens]:
            return tokens[: ends[0] + 1]
        return tokens + self._end_of_open_turn("tool_calls" in answer)

    def prefix_tokens(
        self, history: list[Message], prefix: Message, tools: Schemas, num_images: int
    ) -> list[int]:
        """Return the ids that follow the prompt of `history`, as far as the end of `prefix`.

        Raises ValueError if the format cannot write all of the prefix there.
        """
        answer = ending_in(prefix, _END_OF_PREFIX)
        prompt, turn = self._turn(history, answer, tools, num_images)
        turn, found, _ = turn.rpartition(_END_OF_PREFIX)
        if not found:
            raise ValueError("the chat format has no place for that beginning, or its reasoning")
        self._require(
            [prefix.get("reasoning_content", ""), *_ANY_TAG.split(prefix["content"])], turn
        )
        tokens = continuation(self._escaper.encode, prompt, turn)
        if any(token in self._end_tokens for token in tokens):
            raise ValueError("the chat format ends the turn inside the answer's beginning")
        return tokens

    def _require(self, texts: list[str], turn: str) -> None:
        """Raise ValueError unless each of the answer's texts is in the turn as it was written."""
        for text in texts:
            if _squeezed(self._escaper.escape(text)) not in _squeezed(turn):
                raise ValueError(f"the chat format leaves out the answer's {text.strip()!r:.80}")

    def _turn(
        self, history: list[Message], answer: Message, tools: Schemas, num_images: int
    ) -> tuple[str, str]:
        """Return the prompt's text, and the text with which the model goes on to give `answer`."""
        write = self._writer.text
        prompt = write(history, tools, num_images)
        if any(prompt.rstrip().endswith(tags.closer) for tags in REASONING_TAGS):
            _refuse_reasoning(answer)
        open_tags = next((tags for tags in REASONING_TAGS if tags.are_open(prompt)), None)
        reasoning = ""
        written = answer
        if open_tags is not None:
            # The turn must close the reasoning even if it has none, so a probe stands in for it.
            reasoning, content = _reasoning_and_content(answer, open_tags)
            written = probes.with_reasoning(answer) | {"content": content}
        whole = write([*history, written], tools, num_images, add_generation_prompt=False)
        start = len(prompt) if whole.startswith(prompt) else common_length(whole, prompt)
        rewrites_history = bool(_ANY_TAG.sub("", prompt[start:]).strip())
        if rewrites_history and history != [probes.QUESTION]:
            return prompt, self._turn([probes.QUESTION], answer, tools, 0)[1]
        turn = whole[start:]
        if open_tags is None:
            return prompt, turn
        if probes.REASONING not in turn:  # R1's template drops it from every finished turn
            closer = open_tags.closer
            rest = turn if turn.lstrip().startswith(closer) else f"\n{closer}\n\n{turn}"
            turn = probes.REASONING + rest
        return prompt, self._escaper.escape(reasoning) + turn.partition(probes.REASONING)[2]

    def _end_of_open_turn(self, is_call: bool) -> list[int]:
        """Return the end token of a format in which, as in GLM's, it opens the next turn."""
        turns = [probes.PLAIN_ANSWER, probes.QUESTION]
        tools: Schemas = ()
        if is_call:
            turns = [probes.CALL, probes.TOOL_RESULT]
            tools = probes.TOOLS
        text = self._writer.text([probes.QUESTION, *turns], tools)
        after = text.rpartition(probes.ARGUMENT if is_call else probes.ANSWER)[2]
        return [token for token in self._escaper.encode(after) if token in self._end_tokens][:1]


def continuation(encode: Callable[[str], list[int]], prompt: str, text: str) -> list[int]:
    """Tokenise `text` as it follows `prompt`, whose own last token stays as it is.

    On its own, a text might get a leading space from the tokenizer.
    """
    start = encode(prompt)
    whole = encode(prompt + text)
    return whole[len(start) :] if whole[: len(start)] == start else encode(text)


def shape_of(prefix: Message) -> tuple[object, ...]:
    """Return what decides whether a chat format can write a prefix: its parts and its tags."""
    content = prefix["content"]
    starts_with_tag = bool(_ANY_TAG.match(content.lstrip()))
    tags = _ANY_TAG.findall(content)
    return "reasoning_content" in prefix, bool(content), starts_with_tag, *tags


def common_length(text: str, other: str) -> int:
    """Return the length of the start that two texts share, which never ends inside a tag."""
    for piece in _TAG_OR_CHARACTER.finditer(text):
        if not other.startswith(piece[0], piece.start()):
            return piece.start()
    return len(text)


def _reasoning_and_content(answer: Message, tags: ReasoningTags) -> tuple[str, str]:
    """Return an answer's reasoning, which may be written in its content, and the rest of that."""
    reasoning, closer, content = answer["content"].partition(tags.closer)
    if not closer or "reasoning_content" in answer:
        return answer.get("reasoning_content", "").strip(), answer["content"]
    return reasoning.lstrip().removeprefix(tags.opener.strip()).strip(), content.lstrip("\n")


def _refuse_reasoning(answer: Message) -> None:
    is_written_out = _ANY_TAG.match(answer["content"].lstrip())
    if answer.get("reasoning_content", "").strip() or is_written_out:
        raise ValueError(
            "the answer has reasoning, and the chat format closes the reasoning in the prompt; "
            "turn thinking on in chat.template_args, or remove it from the data"
        )


def _squeezed(text: str) -> str:
    return "".join(text.split())

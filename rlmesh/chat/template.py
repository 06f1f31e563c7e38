"""Write a conversation with a Jinja chat template."""

import zlib
from collections.abc import Collection
from datetime import date
from functools import cached_property
from typing import Any

from rlmesh.chat import image_marks, probes, tool_text
from rlmesh.chat.escaping import Escaper
from rlmesh.chat.messages import REASONING_KEYS, Schemas
from rlmesh.chat.parsers import REASONING_TAGS, THINK
from rlmesh.chat.preparing import prepared
from rlmesh.types import Message

# transformers gives a template the real clock and takes no function in its place, so a macro of
# the same name goes before the template.
_PINNED_CLOCK = """\
{% macro strftime_now(format) %}
{% set date = namespace(text=format) %}
{% for directive, value in pinned_date.items() %}
{% set date.text = date.text.replace(directive, value) %}
{% endfor %}
{{ date.text }}{% endmacro %}
"""
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ"]


class Template:
    """The tokenizer's template, with what it leaves unwritten filled in.

    A template that does not read a message's reasoning or calls gets them in the content, as the
    model would have written them. One that has no notion of tools gets rlmesh's description.
    """

    def __init__(
        self,
        tokenizer: Any,
        escaper: Escaper,
        arguments: dict[str, Any],
        today: date,
        takes_images: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._escaper = escaper
        self._arguments = arguments | {"pinned_date": {d: today.strftime(d) for d in _DIRECTIVES}}
        self._takes_images = takes_images
        source = str(tokenizer.chat_template)
        self._takes_short_ids = tool_text.MISTRAL.opener in source
        self._is_harmony = "<|return|>" in source
        self.reasoning_tags = next((t for t in REASONING_TAGS if t.closer in source), THINK)

        # The probes below see the template by itself, as nothing is filled in yet.
        self.describes_tools = True
        self.writes_calls = True
        self.writes_reasoning = True
        self.call_syntax: tool_text.CallSyntax | None = None
        question = probes.QUESTION
        tools = probes.TOOLS
        call = [question, probes.with_reasoning(probes.CALL), probes.TOOL_RESULT]
        answer = [question, probes.with_reasoning(probes.PLAIN_ANSWER)]
        describes_tools = probes.DESCRIPTION in self.probe([question], tools)
        written = self.probe(call, tools) + self.probe(answer, add_generation_prompt=False)
        self._has_system = probes.SYSTEM["content"] in self.probe([probes.SYSTEM, question])
        self.writes_reasoning = probes.REASONING in written
        self.writes_calls = describes_tools and probes.ARGUMENT in written
        self.describes_tools = describes_tools
        if not describes_tools:
            self.call_syntax = tool_text.HERMES
        elif not self.writes_calls:
            prompt = self.probe([question], tools)
            self.call_syntax = next((s for s in tool_text.SYNTAXES if s.opener in prompt), None)

    def use_own_tool_protocol(self) -> None:
        """From now on, treat the template as one that has no notion of tools."""
        self.describes_tools = False
        self.writes_calls = False
        self.call_syntax = tool_text.HERMES

    def render(self, messages: list[Message], tools: Schemas, num_images: int) -> list[int]:
        """Return the token ids of the prompt for the assistant's next turn."""
        return self._escaper.encode(self.text(messages, tools, num_images))

    def text(
        self,
        messages: list[Message],
        tools: Schemas = (),
        num_images: int = 0,
        add_generation_prompt: bool = True,
    ) -> str:
        """Return the conversation as escaped text, for `Escaper.encode`."""
        messages = [self._filled_in(m) for m in prepared(messages, self._escaper, num_images)]
        schemas = self._escaper.escape(tools)
        if tools and not self.describes_tools:
            messages = tool_text.results_from_the_user(messages)
            messages = tool_text.with_instructions(messages, schemas, self._has_system)
            schemas = []
        if self._takes_images:
            messages = image_marks.in_parts(messages, num_images)
        return self._tokenizer.apply_chat_template(
            messages,
            tools=schemas or None,
            chat_template=_PINNED_CLOCK + self._tokenizer.get_chat_template(tools=schemas or None),
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **self._arguments,
        )

    def probe(
        self, messages: list[Message], tools: Schemas = (), add_generation_prompt: bool = True
    ) -> str:
        """Return `text`, or "" if the template refuses such a conversation."""
        try:
            return self.text(messages, tools, 0, add_generation_prompt)
        except Exception:  # a template can raise anything
            return ""

    def extend(
        self,
        prompt: list[int],
        sampled: list[int],
        messages: list[Message],
        new: list[Message],
        tools: Schemas,
        num_images: int,
        end_tokens: Collection[int],
    ) -> list[int] | None:
        """Return the sampled ids with `new` after them, or None if the history is rewritten."""
        *earlier, answer = messages
        stand_in = self._stand_in(answer)
        after = self.text([*earlier, stand_in, *new], tools, num_images)
        before = self.text(earlier, tools, num_images).rstrip()
        if not after.startswith(before):
            # It may have dropped no more than the end of its own prompt, such as an empty <think>.
            before = self.text(earlier, tools, num_images, add_generation_prompt=False)
        opening, mark, rest = after[len(before) :].partition(probes.ARGUMENT)
        drops_reasoning = "reasoning_content" in stand_in and probes.REASONING not in opening
        if not (mark and after.startswith(before)) or drops_reasoning:
            return None

        suffix = self._escaper.encode(rest)
        if "tool_calls" in stand_in:  # what is left of the call's own syntax comes first
            start = next((n for n, token in enumerate(suffix) if token in end_tokens), None)
            if start is None:
                return None
            suffix = suffix[start:]
        if sampled[-1] in end_tokens:
            if self._is_harmony and sampled[-1] not in suffix[:1]:
                return None  # in a prompt, <|end|> takes the place of an answer's <|return|>
            suffix = self._without_closer(suffix, sampled[-1])
        return prompt + sampled + suffix

    def end_tokens(self) -> list[int]:
        """Return the control token that closes an answer, or else the one that follows it."""
        token = self._closer
        if token is None:
            token = self._control_token_after_answer([probes.QUESTION])
        messages = [probes.QUESTION, probes.with_reasoning(probes.PLAIN_ANSWER)]
        text = self.probe(messages, add_generation_prompt=False)
        between = text.partition(probes.REASONING)[2].partition(probes.ANSWER)[0]
        closes_reasoning_too = token in self._escaper.encode(between)
        return [] if token is None or closes_reasoning_too else [token]

    def _filled_in(self, message: Message) -> Message:
        """Return the message with its reasoning and calls where this template will write them."""
        reasoning = message.get("reasoning_content")
        if reasoning and self.writes_reasoning:
            if self._is_harmony and "tool_calls" in message and message["content"]:
                # Its template writes either one as analysis, and refuses a call that has both.
                reasoning = f"{reasoning}\n{message['content']}"
                message["content"] = ""
            message = message | dict.fromkeys(REASONING_KEYS, reasoning)  # templates differ
        elif reasoning:
            opener, closer = self.reasoning_tags
            message["content"] = f"{opener}{reasoning}{closer}{message['content']}"
        if "tool_calls" in message and not self.writes_calls:
            syntax = self.call_syntax or tool_text.HERMES
            message["content"] += syntax.write(message.pop("tool_calls"))
        if self._takes_short_ids:
            for call in message.get("tool_calls", ()):
                call["id"] = _short_id(call["id"])
            if "tool_call_id" in message:
                message["tool_call_id"] = _short_id(message["tool_call_id"])
        return message

    def _stand_in(self, answer: Message) -> Message:
        """Return a turn of the same kind as `answer`, whose last text is the probe's argument."""
        stand_in: Message = {"role": "assistant", "content": probes.ARGUMENT}
        if answer.get("reasoning_content", "").strip():
            stand_in = probes.with_reasoning(stand_in)
        if answer.get("tool_calls") and self.writes_calls:
            calls = [{"name": call["function"]["name"]} for call in answer["tool_calls"]]
            calls[-1]["arguments"] = {"text": probes.ARGUMENT}
            stand_in |= {"content": "", "tool_calls": calls}
        return stand_in

    def _without_closer(self, suffix: list[int], sampled_end: int) -> list[int]:
        """Drop the template's end of turn from `suffix`, since the model has sampled one."""
        start = self._first_visible(suffix)
        if start is None or suffix[start] not in self._escaper.control_tokens:
            return suffix
        if suffix[start] == sampled_end or self._closer is not None:
            return suffix[start + 1 :]
        return suffix  # as in GLM's format, where it opens the next turn

    @cached_property
    def _closer(self) -> int | None:
        return self._control_token_after_answer([])

    def _control_token_after_answer(self, following: list[Message]) -> int | None:
        messages = [probes.QUESTION, probes.PLAIN_ANSWER, *following]
        text = self.probe(messages, add_generation_prompt=False)
        after = self._escaper.encode(text.partition(probes.ANSWER)[2])
        start = self._first_visible(after)
        if start is None or after[start] not in self._escaper.control_tokens:
            return None
        return after[start]

    def _first_visible(self, ids: list[int]) -> int | None:
        visible = (n for n, id_ in enumerate(ids) if self._tokenizer.decode([id_]).strip())
        return next(visible, None)


def _short_id(id_: str) -> str:
    """Mistral's templates insist on ids of nine letters and digits."""
    return id_ if len(id_) == 9 and id_.isalnum() else f"{zlib.crc32(id_.encode()):09x}"

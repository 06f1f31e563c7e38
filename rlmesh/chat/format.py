"""A model's chat format: messages to token ids, and sampled ids to a message."""

import json
from collections.abc import Sequence
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from rlmesh.chat import image_marks, probes
from rlmesh.chat.answers import AnswerWriter, continuation, shape_of
from rlmesh.chat.escaping import Escaper, without_surrogates
from rlmesh.chat.messages import Reply, Schemas, ToolCall, normalized
from rlmesh.chat.parsers import Parser, RendererParser, TextParser
from rlmesh.chat.prefix import ending_in, split_prefix
from rlmesh.chat.renderer import NamedRenderer
from rlmesh.chat.round_trip import RoundTrip
from rlmesh.chat.template import Template
from rlmesh.config.schema import ChatConfig
from rlmesh.errors import ConfigError
from rlmesh.types import Image, Message

_OWN_PROTOCOL = (
    "set chat.renderer to a renderer of the `renderers` package that knows it, or to 'default' "
    "to have rlmesh describe the tools in its own way"
)


class ChatFormat:
    """Writes prompts with the model's template or a named renderer, and reads its turns.

    With `chat.template=None` it has neither: a prompt is plain text, and so is a turn.
    """

    def __init__(
        self, tokenizer: Any, config: ChatConfig, folder: Path, takes_images: bool = False
    ) -> None:
        if config.template is not None:
            _check_config(tokenizer, config, takes_images)
        if config.template not in (None, "auto"):
            tokenizer.chat_template = config.template
        self.tokenizer = tokenizer
        self.escaper = Escaper(tokenizer)
        self._writer: Template | NamedRenderer | None = None
        self._parser: Parser | None = None
        self._tools_problem: str | None = None
        self._checked_shapes: set[Any] = set()
        ends = {tokenizer.eos_token_id, *_listed_end_tokens(folder)} - {None}
        if config.template is not None:
            self._writer = self._open_writer(config, takes_images)
            if isinstance(self._writer, Template):
                ends.update(self._writer.end_tokens())
                self._parser = self._choose_parser(self._writer, config.renderer, ends)
            else:
                self._parser = RendererParser(self._writer.renderer, TextParser(tokenizer))
            ends.update(self._parser.end_tokens)
        self.end_tokens = tuple(sorted(ends))

    @property
    def uses_own_tool_protocol(self) -> bool:
        """Whether rlmesh describes the tools, because the template does not."""
        return isinstance(self._writer, Template) and not self._writer.describes_tools

    def check(self, messages: list[Message], tools: Schemas = ()) -> None:
        """Raise ValueError if the format would refuse these messages, or leave one of them out.

        That depends on their roles and calls, so each such shape is rendered only once.
        """
        roles = [(m["role"], len(m.get("tool_calls") or ())) for m in messages]
        if (shape := (bool(tools), *roles)) in self._checked_shapes:
            return
        if tools and self._tools_problem:
            raise ValueError(self._tools_problem)
        marked = [m | {"content": f"Probe {n} here"} for n, m in enumerate(messages)]
        text = self.tokenizer.decode(self.render(marked, tools))
        for message in marked:
            # Whether a call has text beside it is for the format to say.
            if message["content"] not in text and not message.get("tool_calls"):
                raise ValueError(f"the chat template leaves out its {message['role']} message")
        if tools:
            self._check_tools()
        self._checked_shapes.add(shape)

    def check_prefix(self, history: list[Message], prefix: Message, tools: Schemas = ()) -> None:
        """Raise ValueError if the answer cannot begin with `prefix`. Each shape is tried once."""
        shape = ("prefix", bool(tools), history[-1]["role"], *shape_of(prefix))
        if shape in self._checked_shapes:
            return
        self.prefix_tokens(history, prefix, tools)
        if self._writer is not None and "reasoning_content" in ending_in(prefix, probes.ANSWER):
            # Only reading a whole answer back shows whether its reasoning stands in its place.
            answer = probes.with_reasoning(probes.PLAIN_ANSWER)
            self.as_sampled(self.render(history, tools), history, answer, tools)
        self._checked_shapes.add(shape)

    def may_fit(self, messages: list[Message], num_tokens: int) -> bool:
        """Tell from their length alone whether the messages could fit in so many tokens."""
        length = sum(len(message["content"]) for message in messages)
        return length <= num_tokens or length <= num_tokens * self._longest_token

    def render(
        self, messages: list[Message], tools: Schemas = (), images: Sequence[Image] = ()
    ) -> list[int]:
        """Return the prompt for the assistant's next turn."""
        if self._writer is not None:
            return image_marks.expanded(self._writer.render(messages, tools, len(images)), images)
        if tools or images or [message["role"] for message in messages] != ["user"]:
            raise ValueError(
                "with chat.template=None a prompt is one text, without a system message, "
                "tools or images"
            )
        text = without_surrogates(messages[0]["content"])
        start = self.tokenizer.bos_token
        has_start = bool(start) and text.startswith(start)
        return self.tokenizer.encode(text, add_special_tokens=not has_start)

    def prefix_tokens(
        self, history: list[Message], prefix: Message, tools: Schemas = (), num_images: int = 0
    ) -> list[int]:
        """Return the ids with which the model would begin its answer to `history` as `prefix` does.

        They follow those of `render`. Raises ValueError if the format cannot write them.
        """
        if self._writer is not None:
            writer = AnswerWriter(self._writer, self.escaper, self.end_tokens)
            return writer.prefix_tokens(history, prefix, tools, num_images)
        if "reasoning_content" in prefix:
            raise ValueError("with chat.template=None an answer has no reasoning")
        prompt = without_surrogates(history[-1]["content"])
        return continuation(self.escaper.encode, prompt, self.escaper.escape(prefix["content"]))

    def render_text(self, messages: list[Message]) -> list[int]:
        """Check and render messages whose contents may be lists of parts, but hold no image.

        If the last one is the assistant's, the ids end inside its answer.
        """
        messages, prefix = split_prefix(messages, "the prompt")
        plain = []
        for message in messages:
            text, images = image_marks.flatten(message["content"], "the prompt")
            if any(image is not None for image in images):
                raise ValueError("it has an image, and only text can be encoded")
            plain.append(message | {"content": text})
        self.check(plain)
        if prefix is None:
            return self.render(plain)
        self.check_prefix(plain, prefix)
        return self.render(plain) + self.prefix_tokens(plain, prefix)

    def text_of(
        self, sampled: list[int] | np.ndarray, stop_texts: Sequence[str], num_given: int = 0
    ) -> str:
        """Return a turn as it was written, up to its end token or its first stop text.

        Its first `num_given` tokens are a prefix, in which a stop text does not count.
        """
        turn = sampled[:-1] if sampled[-1] in self.end_tokens else sampled
        start = len(self.tokenizer.decode(turn[:num_given]))
        return _before_any(self.tokenizer.decode(turn), stop_texts, start)

    def parse(
        self,
        prompt: list[int],
        sampled: list[int],
        stop_texts: Sequence[str],
        tools: Schemas = (),
        num_given: int = 0,
    ) -> tuple[Message, list[ToolCall]]:
        """Return a turn as a message, and its calls.

        The content has no reasoning, call or end token, and ends before the first stop text.
        The first `num_given` tokens of `sampled` are a prefix, in which a stop text does not count.
        """
        own_ends = () if self._parser is None else self._parser.end_tokens
        if sampled[-1] in self.end_tokens and sampled[-1] not in own_ends:
            sampled = sampled[:-1]
        reply = self._read(prompt, sampled, tools)
        start = 0
        if num_given and stop_texts:
            # A letter after the prefix keeps the parser from trimming its white space.
            given = sampled[:num_given] + self.tokenizer.encode("a", add_special_tokens=False)
            start = len(self._read(prompt, given, tools).content.removesuffix("a"))
        message: Message = {"role": "assistant"}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        message["content"] = _before_any(reply.content, stop_texts, start)
        if reply.calls:
            message["tool_calls"] = [call.as_in_a_message() for call in reply.calls]
        return message, reply.calls

    def follow(
        self,
        prompt: list[int],
        sampled: list[int],
        messages: list[Message],
        new: list[Message],
        tools: Schemas,
        images: Sequence[Image] = (),
    ) -> list[int]:
        """Return the prompt after a turn, which is the last of `messages`, and after `new` ones.

        It goes on from the ids that were sampled, unless the format rewrites the history.
        """
        if self._writer is None:
            text = without_surrogates("".join(message["content"] for message in new))
            return prompt + sampled + self.tokenizer.encode(text, add_special_tokens=False)
        extended = self._writer.extend(
            prompt, sampled, messages, new, tools, len(images), self.end_tokens
        )
        return extended or self.render(messages + new, tools, images)

    def as_sampled(
        self,
        prompt: list[int],
        history: list[Message],
        answer: Message,
        tools: Schemas = (),
        num_images: int = 0,
    ) -> list[int]:
        """Return the ids with which the model would give `answer`, its end token included.

        `prompt` holds the ids of `history`. Raises ValueError if the format cannot write the
        answer, or would read it back without its reasoning or one of its calls.
        """
        answer = normalized([*history, answer])[-1]
        if self._writer is None:
            if answer.keys() & {"tool_calls", "reasoning_content"}:
                raise ValueError("with chat.template=None an answer has no reasoning or tool calls")
            encode = partial(self.tokenizer.encode, add_special_tokens=False)
            texts = map(without_surrogates, (history[-1]["content"], answer["content"]))
            tokens = continuation(encode, *texts)
        else:
            writer = AnswerWriter(self._writer, self.escaper, self.end_tokens)
            tokens = writer.tokens(history, answer, tools, num_images)
        if not tokens or tokens[-1] not in self.end_tokens:
            if self.tokenizer.eos_token_id is None:
                raise ValueError("the model has no token that ends a turn")
            tokens.append(self.tokenizer.eos_token_id)

        names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
        has_reasoning = bool(answer.get("reasoning_content", "").strip())
        if names or has_reasoning:
            message, calls = self.parse(
                prompt, tokens, (), (tools or probes.TOOLS) if names else ()
            )
            if [call.name for call in calls] != names:
                raise ValueError(f"the chat format cannot hold one turn's calls of {names}")
            if has_reasoning and "reasoning_content" not in message:
                raise ValueError("the chat format has no place for the answer's reasoning")
        return tokens

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _read(self, prompt: list[int], sampled: list[int], tools: Schemas) -> Reply:
        if self._parser is None:
            return Reply(None, self.tokenizer.decode(sampled), [])
        return self._parser.parse(prompt, sampled, tools)

    def _check_tools(self) -> None:
        prompt = self.render([probes.QUESTION, probes.CALL, probes.TOOL_RESULT], probes.TOOLS)
        text = self.tokenizer.decode(prompt)
        if probes.DESCRIPTION not in text or probes.RESULT not in text:
            raise ValueError("the chat format leaves out the tools or their results")

    def _open_writer(self, config: ChatConfig, takes_images: bool) -> Template | NamedRenderer:
        today = date.fromisoformat(config.date) if config.date else date.today()
        arguments = config.template_args
        writer: Template | NamedRenderer
        try:
            if config.renderer in ("auto", "default"):
                writer = Template(self.tokenizer, self.escaper, arguments, today, takes_images)
            else:
                writer = NamedRenderer(config.renderer, self.escaper, arguments, today)
            text = self.tokenizer.decode(writer.render([probes.QUESTION], (), 0))
        except Exception as error:
            raise ConfigError(
                f"chat.renderer={config.renderer!r} cannot render for this model: {error}"
            ) from None
        question = probes.QUESTION["content"]
        if question.casefold() not in text.casefold():
            raise ConfigError(
                f"the chat template or the tokenizer garbles a prompt: {question!r} becomes "
                f"{text[-300:]!r}"
            )
        return writer

    def _choose_parser(self, template: Template, renderer: str, end_tokens: set[int]) -> Parser:
        round_trip = RoundTrip(template, self.tokenizer, self.escaper, end_tokens)
        if parser := round_trip.parser_of_calls():
            return parser
        if renderer == "default":
            template.use_own_tool_protocol()
            return round_trip.text_parser()
        if template.writes_calls:
            _, call = round_trip.written(probes.CALL, probes.TOOLS)
            call = call.rpartition(template.reasoning_tags.closer)[2].strip()
            cause = f"rlmesh cannot read the format of this model's tool calls, {call!r:.300}"
        else:
            cause = "the chat template does not show the format of its tool calls"
        self._tools_problem = f"{cause}; {_OWN_PROTOCOL}"
        if parser := round_trip.parser_of_answers():
            return parser
        _, answer = round_trip.written(probes.PLAIN_ANSWER)
        raise ConfigError(
            f"the chat template writes an answer as {answer!r:.300}, a format that rlmesh cannot "
            "read; set chat.renderer to a renderer of the `renderers` package that knows it, or to "
            "'default' to give the rewards the whole turn"
        )


def _before_any(text: str, stop_texts: Sequence[str], start: int) -> str:
    """Return `text` up to the first stop text that begins at `start` or later."""
    places = (text.find(stop, start) for stop in stop_texts)
    return text[: min((place for place in places if place >= 0), default=None)]


def _check_config(tokenizer: Any, config: ChatConfig, takes_images: bool) -> None:
    template = tokenizer.chat_template if config.template == "auto" else config.template
    if config.template != "auto" and "{" not in str(template):
        raise ConfigError(f"chat.template={config.template!r} is not a Jinja template")
    if config.renderer not in ("auto", "default"):
        if takes_images:
            raise ConfigError("a vision model is rendered by its chat template; drop chat.renderer")
        if config.template != "auto":
            raise ConfigError(
                f"chat.renderer={config.renderer!r} has its own format; drop chat.template"
            )
    elif not template:
        raise ConfigError(
            "the model has no chat template; give chat.template one, or None for plain text"
        )
    elif unused := [name for name in config.template_args if name not in str(template)]:
        raise ConfigError(f"chat.template_args: the template does not use {unused[0]!r}")


def _listed_end_tokens(folder: Path) -> list[int]:
    ends: list[int] = []
    for file in (folder / "config.json", folder / "generation_config.json"):
        try:
            listed = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
        except ValueError as error:
            raise ConfigError(f"cannot read {file}: {error}") from None
        ends += [listed] if isinstance(listed, int) else listed or []
    return ends

"""Parsers, which split a sampled turn into its reasoning, its content and its tool calls."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from renderers import config_from_name, create_renderer

from rlmesh.chat import harmony
from rlmesh.chat.messages import Reply, Schemas, ToolCall
from rlmesh.chat.tool_text import HERMES, CallSyntax

# One renderer for each grammar. Only their parsers are used here, so a near relative will do.
_RENDERERS = (
    *("qwen3", "prime-qwen3", "qwen3.5", "glm-5", "glm-4.5", "gemma4", "deepseek-v4"),
    *("minimax-m2", "kimi-k2", "laguna-xs.2", "laguna-xs-2.1", "hy3", "inkling"),
)
_PREFILL_TOKENS = 32  # at the end of a prompt, in which a template may have opened the reasoning


class ReasoningTags(NamedTuple):
    """The texts between which a format writes its reasoning."""

    opener: str
    closer: str

    def are_open(self, prompt: str) -> bool:
        """Tell whether the template has begun the reasoning, as R1's does."""
        return prompt.rstrip().endswith(self.opener.rstrip())


THINK = ReasoningTags("<think>", "</think>")
REASONING_TAGS = (
    THINK,
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<|channel>thought\n", "<channel|>"),
    ReasoningTags("<seed:think>", "</seed:think>"),
)


class Parser(Protocol):
    """Reads the sampled turns of one chat format."""

    end_tokens: list[int]  # at which this grammar ends a turn

    def parse(self, prompt: list[int], sampled: list[int], tools: Schemas) -> Reply:
        """Split a turn. Without `tools`, whatever looks like a call is content."""


class TextParser:
    """Reads reasoning between two tags, and calls that are written as JSON."""

    def __init__(
        self, tokenizer: Any, tags: ReasoningTags = THINK, syntax: CallSyntax = HERMES
    ) -> None:
        self._tokenizer = tokenizer
        self._tags = tags
        self._syntax = syntax
        added = tokenizer.get_added_vocab()
        self.end_tokens = [added[token] for token in syntax.end_tokens if token in added]
        self._special_tokens = {
            tokenizer.convert_tokens_to_ids(token): token for token in tokenizer.all_special_tokens
        }

    def parse(self, prompt: list[int], sampled: list[int], tools: Schemas) -> Reply:
        if sampled and sampled[-1] in self.end_tokens:
            sampled = sampled[:-1]
        opener, closer = self._tags
        markers = [opener, closer]
        if tools:
            markers += [self._syntax.opener, self._syntax.closer]
        # Special tokens are dropped by id, so text that only spells one stays in the content.
        dropped = {id_ for id_, token in self._special_tokens.items() if token not in markers}
        text = self._tokenizer.decode([id_ for id_ in sampled if id_ not in dropped])
        reasoning = None
        is_prefilled = self._tags.are_open(self._tokenizer.decode(prompt[-_PREFILL_TOKENS:]))
        if text.lstrip().startswith(opener):
            reasoning, _, text = text.lstrip().removeprefix(opener).partition(closer)
        elif is_prefilled:
            reasoning, _, text = text.partition(closer)
        if reasoning is not None:
            text = text.lstrip()
        calls: list[ToolCall] = []
        if tools:
            text, calls = self._syntax.split(text, tools)
        return Reply(reasoning, text, calls)


class RendererParser:
    """Reads a turn with a renderer of the `renderers` package."""

    def __init__(self, renderer: Any, as_text: TextParser) -> None:
        """`as_text` reads the turns whose calls are not to be made."""
        self._renderer = renderer
        self._as_text = as_text
        self.end_tokens = list(renderer.get_stop_token_ids())

    def parse(self, prompt: list[int], sampled: list[int], tools: Schemas) -> Reply:
        try:
            parsed = self._renderer.parse_response(
                sampled, tools=list(tools) or None, prompt_ids=prompt
            )
        except (ValueError, RecursionError):  # JSON with a huge number, or nested too deeply
            reply = self._whole(prompt, sampled)
            if not tools:
                return reply
            return Reply(reply.reasoning, "", [ToolCall(reply.content, None, None)])
        calls = [ToolCall(call.raw, call.name, call.arguments) for call in parsed.tool_calls]
        if calls and not tools:
            reply = self._whole(prompt, sampled)
            if reply.reasoning is not None or not parsed.reasoning_content:
                return reply
            calls = []  # only the renderer can tell this format's reasoning from the rest
        return Reply(parsed.reasoning_content, parsed.content, calls)

    def _whole(self, prompt: list[int], sampled: list[int]) -> Reply:
        """Read a turn as reasoning and content, without looking for calls."""
        turn = sampled[:-1] if sampled[-1] in self.end_tokens else sampled
        return self._as_text.parse(prompt, turn, ())


def renderer_parsers(tokenizer: Any, as_text: TextParser) -> Iterator[Parser]:
    """Yield a parser for each grammar whose tokens this tokenizer has."""
    for name in _RENDERERS:
        try:
            renderer = create_renderer(tokenizer, config_from_name(name))
        except (AssertionError, ValueError):  # it lacks a token
            continue
        yield RendererParser(renderer, as_text)
    if tokenizer.get_added_vocab().keys() >= set(harmony.TOKENS):
        yield harmony.HarmonyParser(tokenizer)

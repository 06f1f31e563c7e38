"""Choose the parser for a template: the one that reads back the turns that the template writes."""

from collections.abc import Collection
from typing import Any

from rlmesh.chat import probes, tool_text
from rlmesh.chat.answers import common_length
from rlmesh.chat.escaping import Escaper
from rlmesh.chat.messages import Reply, Schemas
from rlmesh.chat.parsers import Parser, TextParser, renderer_parsers
from rlmesh.chat.template import Template
from rlmesh.types import Message


class RoundTrip:
    """Has a template write an answer and a tool call, and tries the parsers on them."""

    def __init__(
        self, template: Template, tokenizer: Any, escaper: Escaper, end_tokens: Collection[int]
    ) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._escaper = escaper
        self._end_tokens = end_tokens

    def text_parser(self, syntax: tool_text.CallSyntax = tool_text.HERMES) -> TextParser:
        """Return a parser of the template's reasoning tags, and of JSON calls in `syntax`."""
        return TextParser(self._tokenizer, self._template.reasoning_tags, syntax)

    def parser_of_calls(self) -> Parser | None:
        """Return a parser that reads both the answers and the tool calls, if there is one."""
        text_parsers = [self.text_parser(syntax) for syntax in tool_text.SYNTAXES]
        candidates: list[Parser]
        if self._template.call_syntax is not None:
            candidates = [self.text_parser(self._template.call_syntax)]
        elif not self._template.writes_calls:
            return None
        elif self._template.writes_reasoning:
            candidates = [*self._renderer_parsers(), *text_parsers]
        else:  # a renderer would strip an answer's white space, such as its first indentation
            candidates = [*text_parsers, *self._renderer_parsers()]
        for parser in candidates:
            if self._reads_answers(parser) and self._reads_calls(parser):
                return parser
        return None

    def parser_of_answers(self) -> Parser | None:
        """Return a parser that reads at least the answers, if there is one."""
        candidates: list[Parser] = [self.text_parser(), *self._renderer_parsers()]
        return next(filter(self._reads_answers, candidates), None)

    def written(self, answer: Message, tools: Schemas = ()) -> tuple[str, str]:
        """Return the prompt for a question, and what the model would write to give `answer`.

        The turn has reasoning if the prompt leaves room for it.
        """
        template = self._template
        tags = template.reasoning_tags
        prompt = template.text([probes.QUESTION], tools)
        reasoned = template.probe(
            [probes.QUESTION, probes.with_reasoning(answer)], tools, add_generation_prompt=False
        )
        is_closed = prompt.rstrip().endswith(tags.closer)
        if reasoned.startswith(prompt) and probes.REASONING in reasoned and not is_closed:
            return prompt, reasoned.removeprefix(prompt)
        plain = template.probe([probes.QUESTION, answer], tools, add_generation_prompt=False)
        turn = plain[common_length(plain, prompt) :]
        if tags.are_open(prompt):
            turn = f"{probes.REASONING}{tags.closer}{turn.rpartition(tags.closer)[2]}"
        return prompt, turn

    def _renderer_parsers(self) -> list[Parser]:
        return list(renderer_parsers(self._tokenizer, self.text_parser()))

    def _reads_answers(self, parser: Parser) -> bool:
        prompt, turn = self.written(probes.PLAIN_ANSWER)
        before, found, _ = turn.partition(probes.ANSWER)
        reply = self._read(parser, prompt, turn, ())
        if reply.content.strip().startswith(probes.ANSWER):
            return (probes.REASONING in before) == (probes.REASONING in (reply.reasoning or ""))
        # A template of plain text, or one that never writes an answer, has nothing to misread.
        has_markup = self._escaper.escape(before) != before
        return isinstance(parser, TextParser) and not (found and has_markup)

    def _reads_calls(self, parser: Parser) -> bool:
        if not self._template.writes_calls:
            return True  # they are in the content, in the parser's own syntax
        reply = self._read(parser, *self.written(probes.CALL, probes.TOOLS), probes.TOOLS)
        calls = [(call.name, call.arguments) for call in reply.calls]
        return calls == [("probe", probes.ARGUMENTS)]

    def _read(self, parser: Parser, prompt: str, turn: str, tools: Schemas) -> Reply:
        """Parse the turn as far as sampling would have gone."""
        sampled = []
        for token in self._escaper.encode(turn):
            if token in parser.end_tokens or token not in self._end_tokens:
                sampled.append(token)
            if token in parser.end_tokens or token in self._end_tokens:
                break
        return parser.parse(self._escaper.encode(prompt), sampled, tools)

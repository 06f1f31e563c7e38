"""Choose the parser for a template: the one that reads back the turns that the template writes."""

import re
from collections.abc import Collection
from typing import Any

from rlmesh.chat import probes, tool_text
from rlmesh.chat.escaping import Escaper
from rlmesh.chat.messages import Schemas
from rlmesh.chat.parsers import Parser, Reply, TextParser, renderer_parsers
from rlmesh.chat.template import Template
from rlmesh.types import Message

_TAG_OR_CHARACTER = re.compile(r"<[^<>]*>|.", re.DOTALL)


class RoundTrip:
    """Has a template write an answer and a tool call, and tries the parsers on them."""

    def __init__(
        self, template: Template, tokenizer: Any, escaper: Escaper, end_tokens: Collection[int]
    ) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._escaper = escaper
        self._end_tokens = end_tokens
        padded = probes.PLAIN_ANSWER | {"content": f"{probes.ANSWER}\t"}
        self._trims = "\t" not in self.written(padded)[1]

    def text_parser(self, syntax: tool_text.CallSyntax = tool_text.HERMES) -> Parser:
        return TextParser(self._tokenizer, self._template.reasoning_tags, syntax, self._trims)

    def parser_of_calls(self) -> Parser | None:
        """Return a parser that reads both the answers and the tool calls, if there is one."""
        if self._template.call_syntax is not None:
            candidates = [self.text_parser(self._template.call_syntax)]
        elif self._template.writes_calls:
            candidates = [*self._renderer_parsers(), *map(self.text_parser, tool_text.SYNTAXES)]
        else:
            return None
        return next(filter(self._reads_calls, filter(self._reads_answers, candidates)), None)

    def parser_of_answers(self) -> Parser | None:
        """Return a parser that reads at least the answers, if there is one."""
        candidates = [self.text_parser(), *self._renderer_parsers()]
        return next(filter(self._reads_answers, candidates), None)

    def written(self, answer: Message, tools: Schemas = ()) -> tuple[str, str]:
        """Return the prompt for a question, and what the model would write to give `answer`.

        The turn has reasoning if the prompt leaves room for it.
        """
        template = self._template
        prompt = template.text([probes.QUESTION], tools)
        reasoned = template.probe([probes.QUESTION, probes.with_reasoning(answer)], tools, False)
        is_prefilled = template.reasoning_tags.are_open(prompt)
        is_closed = prompt.rstrip().endswith(template.reasoning_tags.closer)
        if reasoned.startswith(prompt) and probes.REASONING in reasoned and not is_closed:
            return prompt, reasoned.removeprefix(prompt)
        plain = template.probe([probes.QUESTION, answer], tools, False)
        turn = _after_common_start(plain, prompt)
        closer = template.reasoning_tags.closer
        if is_prefilled:
            turn = f"{probes.REASONING}{closer}{turn.rpartition(closer)[2]}"
        return prompt, turn

    def _renderer_parsers(self) -> list[Parser]:
        as_text = TextParser(self._tokenizer, self._template.reasoning_tags, strips=True)
        return list(renderer_parsers(self._tokenizer, as_text))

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


def _after_common_start(text: str, other: str) -> str:
    """Return `text` from where it differs from `other`, but never from inside a tag."""
    for piece in _TAG_OR_CHARACTER.finditer(text):
        if not other.startswith(piece[0], piece.start()):
            return text[piece.start() :]
    return ""

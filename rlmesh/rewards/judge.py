"""A judge as a reward: its question about an episode, and the reading of its verdict."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from string import Formatter
from typing import Any

from rlmesh.config.judge import Judge
from rlmesh.config.validation import validated_judge
from rlmesh.data.table import Table
from rlmesh.errors import ConfigError
from rlmesh.rewards.function import RewardFunction
from rlmesh.types import Columns, Message


class NoVerdictError(Exception):
    """A judge has given no verdict on one question. It may still answer others."""


class CutOffVerdict(str):
    """A verdict that ended at Judge.max_tokens. It is empty if reasoning took them all."""


Ask = Callable[[Judge, str], Awaitable[str]]  # from a question to the verdict


class JudgeReward(RewardFunction):
    """A reward from a judge's verdict. The function that the workers run is the judge's `parse`."""

    def __init__(self, judge: Judge, name: str, weight: float) -> None:
        self.judge = validated_judge(judge, name)
        super().__init__(partial(_parse, judge.parse), name, weight)
        label = f"judge {name}"
        self._parts = _split_template(judge.template, label)
        fields = dict.fromkeys(field for _, field in self._parts if field is not None)
        if not fields.keys() & {"completion", "raw_completion"}:
            raise ConfigError(f"the template of {label} never shows it the {{completion}}")
        self.signature.label = label
        self.signature.columns = [field for field in fields if field != "completion"]

    def bind(self, table: Table) -> None:
        """Decide whether {raw_completion} is a column of these rows."""
        if self._missing_columns(table, ["raw_completion"]):
            self.takes_raw_completion = True
            self.signature.columns.remove("raw_completion")

    def question(self, row: Columns, completion: str, raw_completion: str = "") -> str:
        """Fill in the judge's template. Braces inside a value stay text."""
        pieces = []
        for text, field in self._parts:
            pieces.append(text)
            if field == "completion":
                pieces.append(completion)
            elif field == "raw_completion" and self.takes_raw_completion:
                pieces.append(raw_completion)
            elif field is not None:
                pieces.append(_cell_text(row[field]))
        return "".join(pieces)


def _parse(parse: Callable[[str], Any], verdict: str) -> Any:
    """Call `parse` by position, since a worker passes every argument by name."""
    return parse(verdict)


def _split_template(template: str, label: str) -> list[tuple[str, str | None]]:
    """Return each literal text of a template, with the name in the braces after it, if any.

    A name is taken as it is written, so `{a.b}` is the column "a.b" and no attribute.
    """
    hint = "write {column} for a value, and {{ and }} for braces"
    try:
        parsed = list(Formatter().parse(template))
    except ValueError as error:
        raise ConfigError(f"the template of {label}: {error}; {hint}") from None
    for _, field, form, conversion in parsed:
        if field == "" or form or conversion:
            raise ConfigError(
                f"the template of {label} has more or less than a name in {{{field}...}}; {hint}"
            )
    return [(text, field) for text, field, _, _ in parsed]


def _cell_text(value: Any) -> str:
    """Write a cell for the judge: a conversation as lines of "role: text", and data as JSON."""
    if isinstance(value, list) and value and all(map(_is_message, value)):
        return "\n".join(map(_message_text, value))
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and "role" in value):
        return False
    return "content" in value or "tool_calls" in value


def _message_text(message: Message) -> str:
    pieces = [f"{message['role']}:"]
    if message.get("content") is not None:
        pieces.append(_content_text(message["content"]))
    if message.get("tool_calls"):
        pieces.append(_cell_text(message["tool_calls"]))
    return " ".join(pieces)


def _content_text(content: Any) -> str:
    """Name a part that is no text by its type, as it may hold a whole file or a URL with a key."""
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return str(content)
    return "".join(
        part["text"] if part.get("type") == "text" else f"<{part.get('type')}>" for part in content
    )

"""A judge as a reward: its question about an episode, and the reading of its verdict."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from string import Formatter
from typing import Any

from rlmesh.config.judge import Judge
from rlmesh.config.validation import validated_judge
from rlmesh.errors import ConfigError
from rlmesh.rewards.function import RewardFunction
from rlmesh.types import Columns


class NoVerdictError(Exception):
    """For this one question."""


class CutOffVerdict(str):
    """A verdict that ended at Judge.max_tokens. It is empty if reasoning took them all."""


Ask = Callable[[Judge, str], Awaitable[str]]  # from a question to the verdict


class JudgeReward(RewardFunction):
    """The function that the workers run is its `parse`."""

    def __init__(self, judge: Judge, name: str, weight: float) -> None:
        self.judge = validated_judge(judge, name)
        super().__init__(partial(_parse, judge.parse), name, weight)
        self._parts = _parts(judge.template, label := f"judge {name}")
        fields = dict.fromkeys(field for _, field in self._parts if field is not None)
        if "completion" not in fields:
            raise ConfigError(f"the template of {label} never shows it the {{completion}}")
        self.signature.label = label
        self.signature.columns = [field for field in fields if field != "completion"]

    def question(self, row: Columns, completion: str) -> str:
        """Values are put in once, so braces in them mean nothing."""
        return "".join(
            text
            + ("" if field is None else completion if field == "completion" else _text(row[field]))
            for text, field in self._parts
        )


def _parse(parse: Callable[[str], Any], verdict: str) -> Any:
    return parse(verdict)


def _parts(template: str, label: str) -> list[tuple[str, str | None]]:
    """Each text, and the name after it. A name is only ever a column's, whatever it holds."""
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


def _text(value: Any) -> str:
    if (
        isinstance(value, list)
        and value
        and all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in value)
    ):
        return "\n".join(f"{message['role']}: {_said(message['content'])}" for message in value)
    is_data = isinstance(value, dict | list)
    return json.dumps(value, ensure_ascii=False, default=str) if is_data else str(value)


def _said(content: Any) -> str:
    """A part that is no text may hold a whole file, or a URL with a key."""
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return str(content)
    return "".join(p["text"] if p.get("type") == "text" else f"<{p.get('type')}>" for p in content)

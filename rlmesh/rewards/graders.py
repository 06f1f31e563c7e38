"""The built-in rewards."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from rlmesh.contracts import Episode
from rlmesh.errors import ConfigError


def exact_match(completion: str, answer: Any) -> float:
    """1 if the completion is the column `answer`, white space at the ends aside, and else 0."""
    return float(completion.strip() == str(answer).strip())


def matches(pattern: str) -> Callable[[str], float]:
    """A reward of 1 if the whole completion fits a regular expression, in which `.` is anything."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise ConfigError(f"matches({pattern!r}): {error}") from None

    def matches(completion: str) -> float:
        return float(compiled.fullmatch(completion.strip()) is not None)

    return matches


def length_penalty(free_tokens: int, max_tokens: int) -> Callable[[Episode], float]:
    """A reward of 0 up to `free_tokens` sampled tokens, falling evenly to -1 at `max_tokens`."""
    if not 0 <= free_tokens < max_tokens:
        raise ConfigError(f"length_penalty needs 0 <= {free_tokens=} < {max_tokens=}")

    def length_penalty(episode: Episode) -> float:
        length = min(max(episode.sampled_tokens, free_tokens), max_tokens)
        return (free_tokens - length) / (max_tokens - free_tokens)

    return length_penalty


def math_answer(completion: str, answer: Any) -> float | None:
    """1 if math-verify finds the completion's last answer equal to the column `answer`, else 0.

    That may be a number, bare LaTeX, or a worked solution, which GSM8K ends with "#### 72".
    An answer in which math-verify finds nothing gives None.
    """
    from math_verify import parse, verify

    def read(gold: str) -> list[Any]:
        has_words = re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{3,}|^\w+:", gold)
        is_marked_up = re.search(r"\$|\\boxed|\\\[|\\\(|\n", gold)
        return parse(gold if has_words or is_marked_up else f"${gold}$")

    text = format(Decimal(repr(answer)), "f") if type(answer) is float else str(answer)  # no 1e-05
    whole = text.rpartition("####")[2].strip()
    # In a solution without a box, math-verify may settle on a number from the working.
    ending = whole if "\\boxed" in whole else whole.rpartition("\n")[2]
    expected = read(ending) or read(whole)
    return float(verify(expected, parse(completion))) if expected else None

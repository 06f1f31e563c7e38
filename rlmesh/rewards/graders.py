"""The built-in rewards."""

import re
from collections.abc import Callable
from typing import Any

from rlmesh.errors import ConfigError
from rlmesh.rewards.answer_column import accepted_answers
from rlmesh.types import Episode

_INTEGER_AS_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]*)\.0")  # as `df.to_csv` writes one


def exact_match(completion: str, answer: Any) -> float | None:
    """Return 1 if the completion is the column `answer`, white space at the ends aside, else 0.

    A list holds the accepted answers. Since pandas turns 12 into 12.0, that float and its text
    match both "12" and "12.0". No other text is read as a number. A missing or empty answer gives
    None, which leaves the episode out.
    """
    accepted = accepted_answers(answer)
    if not accepted:
        return None
    accepted += [text.removesuffix(".0") for text in accepted if _INTEGER_AS_FLOAT.fullmatch(text)]
    if isinstance(answer, list | tuple):  # a task may ask for the list itself
        accepted.append(str(answer))
    return float(completion.strip() in accepted)


def matches(pattern: str) -> Callable[[str], float]:
    """Return a reward that is 1 if the whole completion fits a regular expression, and else 0.

    White space at the completion's ends is ignored, and `.` also matches a line break.
    """
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise ConfigError(f"matches({pattern!r}): {error}") from None

    def matches(completion: str) -> float:
        return float(compiled.fullmatch(completion.strip()) is not None)

    return matches


def length_penalty(free_tokens: int, max_tokens: int) -> Callable[[Episode], float]:
    """Return a reward of 0 up to `free_tokens` sampled tokens, falling to -1 at `max_tokens`."""
    if not 0 <= free_tokens < max_tokens:
        raise ConfigError(f"length_penalty needs 0 <= {free_tokens=} < {max_tokens=}")

    def length_penalty(episode: Episode) -> float:
        length = min(max(episode.sampled_tokens, free_tokens), max_tokens)
        return (free_tokens - length) / (max_tokens - free_tokens)

    return length_penalty


def math_answer(completion: str, answer: Any) -> float | None:
    """Return 1 if the completion's last answer has the value of the column `answer`, else 0.

    That may be a number, LaTeX, a few words, a worked solution, or a list of accepted answers.
    Both answers are read whole. If `answer` is missing or cannot be read, the result is None,
    unless the completion repeats it.
    """
    from rlmesh.rewards.math_grading import grade  # importing SymPy takes a second

    return grade(completion, answer)

"""How a call can end, and what its value or exception becomes."""

import contextlib
import json
import math
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

# The second item is the result for "returned", and otherwise says what went wrong.
Outcome = tuple[Literal["returned", "raised", "invalid", "lost"], Any]
Kind = Literal["reward", "group reward", "tool", "environment"]


def timed_out(limit_s: float) -> Outcome:
    return "lost", f"it ran past rollout.reward_timeout_s={limit_s:g}"


def returned(value: Any, kind: Kind) -> Outcome:
    """Make a tool's value a text, a reward's a score, and a group reward's a list of scores.

    A score is a finite number, None, or a dict of numbers and texts with one of those as "score".
    Of any other call on an environment, only a text is kept.
    """
    if kind == "environment":
        return "returned", value if isinstance(value, str) else None
    if kind == "tool":
        if isinstance(value, dict | list):
            return "returned", json.dumps(value, ensure_ascii=False, default=str)
        return "returned", str(value)
    if kind == "reward":
        return _score(value)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return "invalid", f"{value!r:.80}"
    scores = [_score(item) for item in value]
    for index, (status, detail) in enumerate(scores):
        if status == "invalid":
            return "invalid", f"{detail} as item {index}"
    return "returned", [score for _, score in scores]


def _score(value: Any) -> Outcome:
    """Of a dict's other values, only the finite numbers and the texts are kept."""
    is_dict = isinstance(value, Mapping) and "score" in value
    given = value["score"] if is_dict else value
    score = _finite_number(given)
    if score is None and given is not None:
        return "invalid", f"{given!r:.80}"
    if not is_dict:
        return "returned", score
    plain = {str(k): v if isinstance(v, str) else _finite_number(v) for k, v in value.items()}
    return "returned", {k: v for k, v in plain.items() if v is not None} | {"score": score}


def _finite_number(value: Any) -> float | None:
    # torch raises RuntimeError for a tensor of several numbers.
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    return None


def raised(error: BaseException, kind: Kind) -> Outcome:
    """Describe a tool's error in a line for the model, and any other with its traceback."""
    if kind == "tool":
        return "raised", f"{type(error).__name__}: {error}"
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    return "raised", "".join(traceback.format_exception(type(error), error, frames)).rstrip()

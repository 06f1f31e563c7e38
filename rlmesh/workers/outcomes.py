"""How a call can end, and what its value or exception becomes."""

import contextlib
import json
import math
import traceback
from pathlib import Path
from typing import Any, Literal

# The second item is the result for "returned", and otherwise says what went wrong.
Outcome = tuple[Literal["returned", "raised", "invalid", "lost"], Any]
Kind = Literal["reward", "tool"]


def timed_out(limit_s: float) -> Outcome:
    return "lost", f"it ran past rollout.reward_timeout_s={limit_s:g}"


def returned(value: Any, kind: Kind) -> Outcome:
    """Make a tool's value a text, and a reward's a finite number or None."""
    if kind == "tool":
        if isinstance(value, dict | list):
            return "returned", json.dumps(value, ensure_ascii=False, default=str)
        return "returned", str(value)
    if value is None:
        return "returned", None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return "returned", float(value)
    return "invalid", f"{value!r:.80}"


def raised(error: BaseException, kind: Kind) -> Outcome:
    """Describe a tool's error in a line for the model, and a reward's with its traceback."""
    if kind == "tool":
        return "raised", f"{type(error).__name__}: {error}"
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    return "raised", "".join(traceback.format_exception(type(error), error, frames)).rstrip()

"""The exceptions that stop a run, and helpers for writing their messages."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent


class ConfigError(ValueError):
    """The config or its input is wrong. The message names the cause, and needs no traceback."""


class RunError(RuntimeError):
    """A run that had started cannot go on."""


class Fault(RunError):
    """A process died, hung or failed in a way that starting it again may cure."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a hint for an unknown name: its nearest match, or else a list of the known names."""
    known = sorted(known)
    if nearest := get_close_matches(name, known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"there are: {', '.join(map(repr, known))}" if known else "there are none"


def name_of(function: Any) -> str:
    """Return the name of a function, of a partial's function, or of a callable object's class."""
    named = getattr(function, "func", function)  # through functools.partial
    return getattr(named, "__name__", type(named).__name__).strip("<>")


def describe_error(error: BaseException) -> str:
    """Return an exception's type, and its message if it has one."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def describe_user_error(error: BaseException) -> str:
    """Describe an exception from a user's code in one line, with the file and line that raised.

    Where that is in rlmesh itself, as for a row's missing column, it gives the line that called.
    """
    text = describe_error(error)
    frames = traceback.extract_tb(error.__traceback__)[1:]  # the first has caught it
    frames = [one for one in frames if not Path(one.filename).is_relative_to(_PACKAGE)] or frames
    if isinstance(error, SyntaxError) or not frames:  # raised by the call itself
        return text
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno})"

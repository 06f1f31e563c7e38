"""What a row may be: how large, how deep, and with no column twice."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from rlmesh.errors import ConfigError

MAX_CHARACTERS = 1 << 24
MAX_DEPTH = 32
TOO_LARGE = f"is larger than a row may be, {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"is nested deeper than a row may be, {MAX_DEPTH} levels"
_TEXTS = (str, bytes)
_CONTAINERS = (dict, list, tuple)


def check_column_names(names: Iterable[Any], where: str) -> None:
    """Refuse two columns of one name, since a row would keep only one of them."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"{where}: two columns are named {name!r}")


def check_row(row: dict[str, Any]) -> str | None:
    """Return `TOO_LARGE` or `TOO_DEEP` if the row is past a limit, and otherwise None.

    A value that is no text counts as one character.
    """
    size = 0
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        below = []
        for container in level:
            for value in container.values() if isinstance(container, dict) else container:
                if isinstance(value, _TEXTS):
                    size += len(value)
                    continue
                size += 1
                if isinstance(value, _CONTAINERS):
                    below.append(value)
            if size > MAX_CHARACTERS:
                return TOO_LARGE
        if not below:
            return None
        level = below
    return TOO_DEEP

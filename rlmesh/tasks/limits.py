"""How large and how deep a row may be."""

from typing import Any

MAX_CHARACTERS = 1 << 24
MAX_DEPTH = 32
TOO_LARGE = f"is larger than a row may be, {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"is nested deeper than a row may be, {MAX_DEPTH} levels"
_TEXTS = (str, bytes)
_CONTAINERS = (dict, list, tuple)


def check_row(row: dict[str, Any]) -> str | None:
    """What is wrong with it, if anything. A value that is no text counts as one character."""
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

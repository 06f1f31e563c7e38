"""Files that are whole or absent, whenever the process or the machine stops."""

import os
from itertools import count
from pathlib import Path


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def set_aside(path: Path, label: str) -> Path:
    """Rename it PATH.LABEL, with a number if that is taken."""
    names = (path.with_name(f"{path.name}.{label}{f'.{n}' if n else ''}") for n in count())
    return path.rename(next(name for name in names if not name.exists()))


def replace_text(file: Path, text: str) -> None:
    new = file.with_name(f".{file.name}.new")
    new.write_text(text, encoding="utf-8", errors="backslashreplace")  # of lone surrogates
    sync(new)
    new.replace(file)

"""A config as plain data, and what differs between two."""

import math
import os
from collections.abc import Sized
from dataclasses import fields, is_dataclass
from typing import Any

from rlmesh.config.task import Task


def as_json(value: Any) -> Any:
    """A config as plain data. A function stands as its name, and a list of rows as their number."""
    if isinstance(value, Task):
        tables = {name: getattr(value, name) for name in ("data", "eval_data")}
        counted = {
            name: f"{len(rows)} rows"
            for name, rows in tables.items()
            if isinstance(rows, Sized) and not isinstance(rows, str)
        }
        return {f.name: as_json(counted.get(f.name, getattr(value, f.name))) for f in fields(value)}
    if is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return (
        os.fspath(value)
        if isinstance(value, os.PathLike)
        else getattr(value, "__name__", repr(value))
    )


def differences(old: Any, new: Any, path: str = "") -> dict[str, list[Any]]:
    """The old and the new value of each field that both have, by its dotted name."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return {} if old == new else {path: [old, new]}
    parts = (differences(old[k], new[k], f"{path}.{k}".lstrip(".")) for k in old if k in new)
    return {name: pair for part in parts for name, pair in part.items()}

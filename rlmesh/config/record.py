"""A config as plain data, and what differs between two."""

import math
import os
from collections.abc import Sized
from dataclasses import fields, is_dataclass
from typing import Any

from rlmesh.config.task import Task, is_list_of_files


def as_json(value: Any) -> Any:
    """A config as plain data. A function stands as its name, and a list of rows as their number."""
    if isinstance(value, Task):
        data = {name: _describe_data(getattr(value, name)) for name in ("data", "eval_data")}
        return {f.name: as_json(data.get(f.name, getattr(value, f.name))) for f in fields(value)}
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


def _describe_data(data: Any) -> Any:
    """Files stand as their names, rows as their number, and a stream of rows as its type."""
    if data is None or isinstance(data, str | os.PathLike) or is_list_of_files(data):
        return data
    if isinstance(data, dict):  # a DatasetDict
        return {split: _describe_data(rows) for split, rows in data.items()}
    return f"{len(data)} rows" if isinstance(data, Sized) else type(data).__name__


def differences(old: Any, new: Any, path: str = "") -> dict[str, list[Any]]:
    """The old and the new value of each field that both have, by its dotted name."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return {} if old == new else {path: [old, new]}
    parts = (differences(old[k], new[k], f"{path}.{k}".lstrip(".")) for k in old if k in new)
    return {name: pair for part in parts for name, pair in part.items()}

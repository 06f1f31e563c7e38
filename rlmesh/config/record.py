"""Convert a config to JSON data and back, and compare two such records."""

import math
import os
from collections.abc import Sized
from dataclasses import fields, is_dataclass
from typing import Any

from rlmesh.config.fields import with_declared_types
from rlmesh.config.schema import Config
from rlmesh.config.task import Task, is_list_of_files


def as_json(value: Any) -> Any:
    """Convert a config, or any part of one, to JSON data.

    A function is recorded as its name, and a task's rows as their number.
    """
    if isinstance(value, Task):
        record = {field.name: getattr(value, field.name) for field in fields(value)}
        record["data"] = _describe_data(value.data)
        record["eval_data"] = _describe_data(value.eval_data)
        return as_json(record)
    if is_dataclass(value) and not isinstance(value, type):  # an environment may be such a class
        return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return getattr(value, "__name__", repr(value))


def settings_from_json(record: dict[str, Any]) -> Config:
    """Return a recorded config without its task and its functions, of which only names are known.

    A setting that the record lacks has its default, and one that this release lacks is dropped.
    """

    def fill(group: Any, values: dict[str, Any]) -> None:
        for name in {field.name for field in fields(group)} & values.keys():
            if is_dataclass(getattr(group, name)):
                fill(getattr(group, name), values[name])
            elif name not in ("task", "advantage", "loss"):
                setattr(group, name, values[name])

    config = Config(model="")
    fill(config, record)
    return with_declared_types(config)


def _describe_data(data: Any) -> Any:
    """Describe files by their names, rows by their number, and a stream of rows by its type."""
    if data is None or isinstance(data, str | os.PathLike) or is_list_of_files(data):
        return data
    if isinstance(data, dict):  # a DatasetDict
        return {split: _describe_data(rows) for split, rows in data.items()}
    return f"{len(data)} rows" if isinstance(data, Sized) else type(data).__name__


def differences(old: Any, new: Any, path: str = "") -> dict[str, list[Any]]:
    """Return [old value, new value] for each field of both that differs, by dotted name."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return {} if old == new else {path: [old, new]}
    changed = {}
    for key in old:
        if key in new:
            changed.update(differences(old[key], new[key], f"{path}.{key}".lstrip(".")))
    return changed

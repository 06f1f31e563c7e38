"""Warn of state that a task's episodes would share, where the user expects each to have its own."""

import dataclasses
import inspect
import logging
from collections.abc import Sequence
from typing import Any

import pydantic

from rlmesh.errors import name_of

logger = logging.getLogger(__name__)

_CONTAINERS = list | dict | set


def warn_of_bound_methods(tools: Sequence[Any], field: str) -> None:
    """Warn of the bound methods among a task's tools whose objects have state that may change."""
    by_class: dict[str, list[str]] = {}
    for function in tools:
        method = getattr(function, "func", function)  # of a partial
        if inspect.ismethod(method) and _has_state(method.__self__):
            by_class.setdefault(type(method.__self__).__name__, []).append(name_of(method))
    for name, methods in by_class.items():
        logger.warning(
            f"{field}.tools has {', '.join(methods)} of one {name}. Whatever a call changes in it "
            "is seen by some other episodes, and not by the reward. For an instance in each "
            f"episode, give Task(environment={name}); see docs/agents.md"
        )


def warn_of_class_attributes(environment: type) -> None:
    """Warn of an empty container in an environment's class, which is there to be filled."""
    if issubclass(environment, pydantic.BaseModel):  # which copies its fields' defaults
        return
    for name, value in inspect.getmembers_static(environment):
        if not name.startswith("_") and isinstance(value, _CONTAINERS) and not value:
            logger.warning(
                f"{environment.__name__}.{name} belongs to the class, so the episodes in a worker "
                f"share it. For one in each episode, set self.{name} in __init__"
            )


def _has_state(target: Any) -> bool:
    cls = type(target)
    if isinstance(target, type):
        return False
    if dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        values = (getattr(target, field.name) for field in dataclasses.fields(cls))
        return any(isinstance(value, _CONTAINERS) for value in values)
    of_class = (v for k, v in inspect.getmembers_static(cls) if not k.startswith("__"))
    return bool(object.__getstate__(target)) or any(isinstance(v, _CONTAINERS) for v in of_class)

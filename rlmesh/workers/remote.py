"""A user's function, pickled for a worker process."""

import inspect
import io
import marshal
import uuid
from types import CodeType
from typing import Any, Literal

import cloudpickle

from rlmesh.errors import ConfigError


def is_async(function: Any) -> bool:
    """An `async def`, or an object whose `__call__` is one."""
    return callable(function) and any(
        map(inspect.iscoroutinefunction, (function, function.__call__))
    )


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class Remote:
    """A function as a worker gets it. A tool's result is made a text, and a reward's a number."""

    def __init__(self, function: Any, kind: Literal["reward", "tool"], name: str) -> None:
        self.kind, self.name, self.id = kind, name, uuid.uuid4().hex
        self.is_async = is_async(function)
        try:
            _Pickler(buffer := io.BytesIO()).dump(function)
        except Exception as error:
            raise ConfigError(
                f"{kind} {name} cannot be sent to a worker process: {error}"
            ) from None
        self.pickled = buffer.getvalue()

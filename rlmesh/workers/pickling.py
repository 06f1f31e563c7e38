"""Pickle values of a user's classes between processes that already have those classes."""

import base64
import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle


def dumps(value: Any, definitions: Sequence[Any], buffer: io.BytesIO | None = None) -> str:
    """Pickle a value for a process that has the same `definitions`, which go by their index."""
    buffer = buffer or io.BytesIO()
    indices = {id(definition): index for index, definition in enumerate(definitions)}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if id(value) in indices:
                return _definition, (indices[id(value)],)
            return super().reducer_override(value)

    Pickler(buffer).dump(value)
    return base64.b64encode(buffer.getvalue()).decode()


def loads(text: str, definitions: Sequence[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return definitions.__getitem__ if found is _definition else found

    return Unpickler(io.BytesIO(base64.b64decode(text))).load()


def _definition(index: int) -> Any:
    raise pickle.UnpicklingError("only `loads` knows the definitions")

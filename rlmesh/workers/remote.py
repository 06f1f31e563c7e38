"""A user's function, pickled for a worker process, and loaded there."""

import functools
import inspect
import io
import marshal
import multiprocessing.spawn
import pickle
import sys
import uuid
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from rlmesh.errors import ConfigError
from rlmesh.workers.outcomes import Kind
from rlmesh.workers.sources import Sources

_CACHED_FUNCTION = type(functools.cache(len))


def is_async(function: Any) -> bool:
    """Say whether this is an `async def`, or an object whose `__call__` is one."""
    return callable(function) and any(
        map(inspect.iscoroutinefunction, (function, function.__call__))
    )


class Remote:
    """A function as a worker gets it. A tool's result is made a text, and a reward's a score."""

    def __init__(self, function: Any, kind: Kind, name: str) -> None:
        self.kind = kind
        self.name = name
        self.id = uuid.uuid4().hex
        self.is_async = is_async(function)
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        try:
            pickler.dump(function)
            pickler.dump(tuple(pickler.definitions))
        except Exception as error:
            raise ConfigError(
                f"{kind} {name} cannot be sent to a worker process: {error}"
            ) from None
        self.pickled = buffer.getvalue()
        self.definitions = tuple(pickler.definitions)  # what `definitions_of` has in a worker


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []  # the functions and classes that went by value

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, _CACHED_FUNCTION) and not _is_importable(value):
            self.definitions.append(value)
            return _with_cache, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, FunctionType | type):
            self.definitions.append(value)
        return reduced


def _is_importable(function: Any) -> bool:
    """Say whether a worker can find the function by its name, as it cannot one of a script."""
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return function.__module__ not in by_value and "<locals>" not in function.__qualname__


def _with_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    """Wrap a function in an empty `lru_cache`, which cloudpickle can only send by name."""
    return functools.lru_cache(**parameters)(function)


# `multiprocessing` sends a function or class as its module and name. Those of a config file, a
# script or a notebook have no module in a worker, so they are sent as keys of this table, which a
# forked child inherits and a spawned one builds again.
_definitions: dict[tuple[str, int], Any] = {}
_keys: dict[int, tuple[str, int]] = {}  # by `id`
_loaded: dict[str, bytes] = {}


def load(function_id: str, pickled: bytes) -> Callable[..., Any]:
    """Unpickle a function in a worker, and make its helpers known to `multiprocessing`."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    function = unpickler.load()
    for index, definition in enumerate(unpickler.load()):
        _definitions[function_id, index] = definition
        _keys.setdefault(id(definition), (function_id, index))
    _loaded[function_id] = pickled
    return function


def definitions_of(function_id: str) -> list[Any]:
    """Return the functions and classes that came by value with a loaded function, in order."""
    return [value for (owner, _), value in _definitions.items() if owner == function_id]


def prepare_process(sources: Sources, functions: dict[str, bytes]) -> None:
    """Give this process, and those that `multiprocessing` starts from it, the run's code."""
    sources.install()
    usual_data = multiprocessing.spawn.get_preparation_data

    def preparation_data(name: str) -> dict[str, Any]:
        return usual_data(name) | {
            "rlmesh_path": _OnUnpickling(multiprocessing.spawn.prepare, {"sys_path": sys.path}),
            "rlmesh_code": _OnUnpickling(prepare_process, sources, _loaded),
        }

    multiprocessing.spawn.get_preparation_data = preparation_data
    ForkingPickler.reducer_override = _reduce_to_key  # type: ignore[method-assign]
    for function_id, pickled in functions.items():
        load(function_id, pickled)


def _reduce_to_key(pickler: pickle.Pickler, value: Any) -> Any:
    return (_definition, _keys[id(value)]) if id(value) in _keys else NotImplemented


def _definition(function_id: str, index: int) -> Any:
    return _definitions[function_id, index]


class _OnUnpickling:
    """Calls a function in the process that unpickles it."""

    def __init__(self, function: Callable[..., None], *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call

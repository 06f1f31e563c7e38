"""A worker's side of `instances`: the objects that live in it from one call to the next."""

import contextlib
import inspect
import io
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rlmesh.workers import outcomes, remote
from rlmesh.workers.pickling import dumps, loads

_MAX_SNAPSHOT_BYTES = 1 << 20


@dataclass
class _LiveInstance:
    definitions: Sequence[Any]  # the classes and functions that came with its factory
    random_states: tuple[Any, Any]  # of Python's and NumPy's global generators
    value: Any = None
    can_be_saved: bool = False


_instances: dict[int, _LiveInstance] = {}


class Reference:
    """Among the arguments of a call, this becomes the instance's object."""

    def __init__(self, key: int) -> None:
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return _value_of, (self._key,)


def _value_of(key: int) -> Any:
    return _instances[key].value


class Factory:
    """Makes an instance, by calling `make`, which may be async, or from a snapshot."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make

    def __call__(
        self, key: int, function_id: str, seed: int, arguments: dict[str, Any], saved: str | None
    ) -> Awaitable[None] | None:
        instance = _LiveInstance(remote.definitions_of(function_id), _random_states())
        _instances[key] = instance
        if saved is not None:
            value, states = loads(saved, instance.definitions)
            _set_random_states(states)
        else:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            # Or a worker's instances would share a partial's arguments.
            make = deepcopy(self._make) if isinstance(self._make, partial) else self._make
            value = make(**arguments)
        if inspect.iscoroutine(value):
            return _set_value_later(instance, value)
        _set_value(instance, value)
        return None


def _set_value(instance: _LiveInstance, value: Any) -> None:
    instance.value = value
    instance.can_be_saved = True


async def _set_value_later(instance: _LiveInstance, making: Awaitable[Any]) -> None:
    _set_value(instance, await making)


def call_method(target: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return getattr(target, name)(*args, **kwargs)


def evaluate(key: int, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Call `function(object, *args)`, and return the outcome as a text for `loads`.

    It is the value or the exception itself. If the function is async, the result is awaitable.
    """
    instance = _instances[key]

    def raised(error: Exception) -> str:
        error.add_note(outcomes.raised(error, "environment")[1])
        return dumps(("raised", error), instance.definitions)

    async def later(awaitable: Awaitable[Any]) -> str:
        try:
            value = await awaitable
        except Exception as error:
            return raised(error)
        return dumps(("returned", value), instance.definitions)

    try:
        value = function(instance.value, *args)
    except Exception as error:
        return raised(error)
    if inspect.isawaitable(value):
        return later(value)
    return dumps(("returned", value), instance.definitions)


def close(key: int) -> Any:
    """Forget an instance, and call its `close` if it has one."""
    instance = _instances.pop(key, None)
    method = getattr(instance and instance.value, "close", None)
    return method() if callable(method) else None


def snapshot(key: int) -> str | None:
    """Return the instance's state, or None from the first time that it is too large or odd."""
    instance = _instances.get(key)
    if instance is None or not instance.can_be_saved:
        return None
    try:
        state = (instance.value, instance.random_states)
        return dumps(state, instance.definitions, _SmallBuffer())
    except Exception:  # an object's own pickling can raise anything
        instance.can_be_saved = False
        return None


class _SmallBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_SNAPSHOT_BYTES:
            raise OverflowError
        return super().write(data)


@contextlib.contextmanager
def own_randomness(key: int) -> Iterator[None]:
    """Give the instance the global generators for the block, so no neighbour changes its draws."""
    if key in _instances:
        _set_random_states(_instances[key].random_states)
    try:
        yield
    finally:
        keep_randomness(key)


def keep_randomness(key: int) -> None:
    if key in _instances:
        _instances[key].random_states = _random_states()


def _random_states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _set_random_states(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])

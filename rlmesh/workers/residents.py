"""The objects that live in a worker from one call to the next, such as episodes' environments."""

import base64
import contextlib
import inspect
import io
import pickle
import random
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from rlmesh.workers import outcomes, remote

_MAX_SNAPSHOT_BYTES = 1 << 20


@dataclass
class _Resident:
    definitions: Sequence[Any]  # the classes and functions that came with its factory
    random_states: tuple[Any, Any]  # of Python's and NumPy's global generators
    value: Any = None
    can_be_saved: bool = False


_residents: dict[int, _Resident] = {}


class Reference:
    """Among the arguments of a call, this becomes the resident's object."""

    def __init__(self, key: int) -> None:
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return _value_of, (self._key,)


def _value_of(key: int) -> Any:
    return _residents[key].value


class Factory:
    """Makes a resident, by calling `make`, which may be async, or from a snapshot."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make

    def __call__(
        self, key: int, function_id: str, seed: int, arguments: dict[str, Any], saved: str | None
    ) -> Awaitable[None] | None:
        resident = _Resident(remote.definitions_of(function_id), _random_states())
        _residents[key] = resident
        if saved is not None:
            value, states = loads(saved, resident.definitions)
            _set_random_states(states)
        else:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            value = self._make(**arguments)
        if inspect.iscoroutine(value):
            return _settle_later(resident, value)
        _settle(resident, value)
        return None


def _settle(resident: _Resident, value: Any) -> None:
    resident.value = value
    resident.can_be_saved = True


async def _settle_later(resident: _Resident, making: Awaitable[Any]) -> None:
    _settle(resident, await making)


def call_method(target: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return getattr(target, name)(*args, **kwargs)


def evaluate(key: int, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Call `function(object, *args)`, and return the outcome as a text for `loads`.

    It is the value or the exception itself. If the function is async, the result is awaitable.
    """
    resident = _residents[key]

    def raised(error: Exception) -> str:
        error.add_note(outcomes.raised(error, "environment")[1])
        return dumps(("raised", error), resident.definitions)

    async def later(awaitable: Awaitable[Any]) -> str:
        try:
            value = await awaitable
        except Exception as error:
            return raised(error)
        return dumps(("returned", value), resident.definitions)

    try:
        value = function(resident.value, *args)
    except Exception as error:
        return raised(error)
    if inspect.isawaitable(value):
        return later(value)
    return dumps(("returned", value), resident.definitions)


def close(key: int) -> Any:
    """Forget a resident, and call its `close` if it has one."""
    resident = _residents.pop(key, None)
    method = getattr(resident and resident.value, "close", None)
    return method() if callable(method) else None


def snapshot(key: int) -> str | None:
    """Return the resident's state, or None from the first time that it is too large or odd."""
    resident = _residents.get(key)
    if resident is None or not resident.can_be_saved:
        return None
    try:
        state = (resident.value, resident.random_states)
        return dumps(state, resident.definitions, _SmallBuffer())
    except Exception:  # an object's own pickling can raise anything
        resident.can_be_saved = False
        return None


class _SmallBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_SNAPSHOT_BYTES:
            raise OverflowError
        return super().write(data)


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


@contextlib.contextmanager
def own_randomness(key: int) -> Iterator[None]:
    """Give the resident the global generators for the block, so no neighbour changes its draws."""
    if key in _residents:
        _set_random_states(_residents[key].random_states)
    try:
        yield
    finally:
        keep_randomness(key)


def keep_randomness(key: int) -> None:
    if key in _residents:
        _residents[key].random_states = _random_states()


def _random_states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _set_random_states(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


class _Interrupted(BaseException):
    """Ends a plain call at its time limit. `except Exception` does not catch it."""


@contextlib.contextmanager
def interrupted_after(seconds: float) -> Iterator[None]:
    """Raise in the block once the time is up, which spares the worker and all its residents."""

    def interrupt(number: int, frame: object) -> None:
        raise _Interrupted

    usual_handler = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual_handler)

"""Make async and blocking public methods of a coroutine that must run on the driver's loop."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from rlmesh.interrupts import interruptible_result
from rlmesh.run.event_loop import EventLoopThread

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Owner(Protocol):
    """What the class of a decorated method must have."""

    _events: EventLoopThread

    def _check_open(self) -> None: ...

    def _unless_lost(self, work: Coroutine[Any, Any, _Result]) -> Awaitable[_Result]: ...


_Self = TypeVar("_Self", bound=_Owner)
_Method = Callable[Concatenate[_Self, _Arguments], Coroutine[Any, Any, _Result]]


def on_event_loop(
    method: _Method[_Self, _Arguments, _Result],
) -> _Method[_Self, _Arguments, _Result]:
    """Wrap a method so that it runs on the driver's event loop, from whichever loop awaits it."""

    @wraps(method)
    async def call(self: _Self, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        self._check_open()
        if asyncio.get_running_loop() is self._events.loop:
            return await self._unless_lost(method(self, *args, **kwargs))
        return await asyncio.wrap_future(self._events.submit(call(self, *args, **kwargs)))

    return call


def blocking(
    method: _Method[_Self, _Arguments, _Result],
) -> Callable[Concatenate[_Self, _Arguments], _Result]:
    """Return the blocking form of a method named `..._async`. An interrupt cancels its work."""

    @wraps(method, assigned=("__module__", "__doc__", "__annotations__"))
    def call(self: _Self, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        self._check_open()
        future = self._events.submit(method(self, *args, **kwargs))
        try:
            return interruptible_result(future)
        finally:
            future.cancel()

    call.__name__ = method.__name__.removesuffix("_async")
    call.__qualname__ = method.__qualname__.removesuffix("_async")
    return call

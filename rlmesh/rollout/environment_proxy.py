"""An episode's environment as its episode function has it, while it lives in a worker."""

import asyncio
import inspect
from collections.abc import Callable, Generator
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any, NoReturn

from rlmesh.rollout.conversation import Transcript
from rlmesh.workers.clock import Clock
from rlmesh.workers.live_instances import call_method


class EnvironmentProxy:
    """Calls the methods and reads the attributes of the instance, and returns copies.

    On an event loop, each of those must be awaited. On any other thread, it waits by itself.
    """

    __class: type
    __start: Callable[..., Any]

    def __init__(self, cls: type, transcript: Transcript, clock: Clock) -> None:
        start = partial(_start, asyncio.get_running_loop(), transcript, clock)
        vars(self).update(_EnvironmentProxy__class=cls, _EnvironmentProxy__start=start)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        method: Any = getattr(self.__class, name, None)
        if not callable(method):
            return self.__start(f"environment.{name}", getattr, name)
        if isinstance(inspect.getattr_static(self.__class, name, None), FunctionType):
            method = MethodType(method, self.__class)  # whose signature lacks `self`

        @wraps(method, updated=())  # so that an agent's framework can make a tool of it
        def call(*args: Any, **kwargs: Any) -> Any:
            return self.__start(f"environment.{name}(...)", call_method, name, args, kwargs)

        return call

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"the environment lives in a worker, so set {name} in a method of it")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__start("environment(...)", call_method, "__call__", args, kwargs)


def _start(
    driver_loop: asyncio.AbstractEventLoop,
    transcript: Transcript,
    clock: Clock,
    expression: str,
    function: Callable[..., Any],
    *args: Any,
) -> Any:
    """Return `function(instance, *args)`, or on an event loop an awaitable of that."""

    async def evaluate() -> Any:
        with clock.stopped():  # the call has a time limit of its own
            status, value = await transcript.tools.evaluate(function, *args)
        transcript.check_tools()
        if status != "returned":
            raise value if isinstance(value, Exception) else RuntimeError(value)
        return value

    future = asyncio.run_coroutine_threadsafe(evaluate(), driver_loop)
    try:
        own_loop = asyncio.get_running_loop()
        return _MustBeAwaited(asyncio.wrap_future(future, loop=own_loop), expression)
    except RuntimeError:  # this thread has no event loop
        pass
    return future.result()


class _MustBeAwaited:
    """A future that cannot pass for its value. A plain one is true, and has a text."""

    def __init__(self, future: asyncio.Future[Any], expression: str) -> None:
        self._future = future
        self._advice = f"in an `async def`, write `await {expression}`"

    def __await__(self) -> Generator[Any, None, Any]:
        return self._future.__await__()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{self._advice}, and take {name} from the result")

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(self._advice)

    __bool__ = __str__ = __eq__ = __iter__ = __getitem__ = __reduce__ = _refuse
    __hash__ = object.__hash__

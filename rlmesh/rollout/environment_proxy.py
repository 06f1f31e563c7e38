"""An episode's environment as its episode function has it, while it lives in a worker."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from rlmesh.rollout.conversation import Transcript
from rlmesh.workers.clock import Clock
from rlmesh.workers.residents import call_method


class EnvironmentProxy:
    """Calls the methods and reads the attributes of the instance, and returns copies.

    On an event loop, each of those must be awaited. On any other thread, it waits by itself.
    """

    def __init__(self, cls: type, transcript: Transcript, clock: Clock) -> None:
        loop = asyncio.get_running_loop()
        instance = transcript.tools.environment
        assert instance is not None

        async def evaluate(function: Callable[..., Any], *args: Any) -> Any:
            with clock.stopped():  # the call has a time limit of its own
                status, value = await transcript.pool.evaluate(instance, function, *args)
            transcript.check_tools()
            if status != "returned":
                raise value if isinstance(value, Exception) else RuntimeError(value)
            return value

        def start(function: Callable[..., Any], *args: Any) -> Any:
            future = asyncio.run_coroutine_threadsafe(evaluate(function, *args), loop)
            try:
                return asyncio.wrap_future(future, loop=asyncio.get_running_loop())
            except RuntimeError:  # this thread has no event loop
                pass
            return future.result()

        vars(self).update(_EnvironmentProxy__class=cls, _EnvironmentProxy__start=start)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if callable(getattr(self.__class, name, None)):
            return partial(self.__call_method, name)
        return self.__start(getattr, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"the environment lives in a worker, so set {name} in a method of it")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__call_method("__call__", *args, **kwargs)

    def __call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.__start(call_method, name, args, kwargs)

"""The driver's event loop, which has a thread of its own."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from rlmesh.workers.leftovers import DaemonThreads, end_other_work

_Result = TypeVar("_Result")


class EventLoopThread:
    """So the caller may block, or have a loop of its own as Jupyter does."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._executor = DaemonThreads()
        self.loop.set_default_executor(self._executor)
        threading.Thread(target=self._run, daemon=True).start()

    def submit(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Block until the work is done. If the caller is interrupted, the work goes on."""
        return self.submit(work).result()

    def stop(self) -> None:
        """End whatever is still running, and then the loop."""
        self.run(end_other_work(self._executor))
        self.loop.call_soon_threadsafe(self.loop.stop)

    def _run(self) -> None:
        # A user's task that calls `sys.exit` fails, but also raises that out of the loop.
        while True:
            with suppress(SystemExit, KeyboardInterrupt):
                return self.loop.run_forever()

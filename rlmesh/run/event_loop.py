"""The driver's event loop, which has a thread of its own."""

import asyncio
import gc
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from rlmesh.interrupts import interruptible_result
from rlmesh.workers.leftovers import CLEAN_UP_S, DaemonThreads, end_other_work

_Result = TypeVar("_Result")


class EventLoopThread:
    """Runs an event loop on a thread, so a caller may block, or have its own as Jupyter does."""

    def __init__(self) -> None:
        # A full collection would stall the loop for 0.25 s, mostly on the libraries' objects.
        gc.freeze()
        self.loop = asyncio.new_event_loop()
        self._executor = DaemonThreads()
        self.loop.set_default_executor(self._executor)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        """Start the work on the loop, and return at once. Any thread may call this."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Block until the work is done. If the caller is interrupted, the work goes on."""
        return interruptible_result(self.submit(work))

    def stop(self) -> None:
        """Cancel whatever is still running on the loop, and then stop the loop."""
        self.run(end_other_work(self._executor))
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(CLEAN_UP_S)
        gc.unfreeze()

    def _run(self) -> None:
        """Run the loop until `stop` is called."""
        # A user's task that calls `sys.exit` fails, but also raises that out of the loop.
        while True:
            with suppress(SystemExit, KeyboardInterrupt):
                return self.loop.run_forever()

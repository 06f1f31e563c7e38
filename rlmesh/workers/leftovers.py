"""Threads and tasks of users' code that never end, and must keep nothing else from ending."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

CLEAN_UP_S = 3  # from a task's cancellation in the driver until it is given up


class DaemonThreads(ThreadPoolExecutor):
    """Each call gets a new thread, so none waits for another, and Python's exit waits for none.

    It has nothing of its base class but the type, on which asyncio insists.
    """

    def __init__(self) -> None:
        super().__init__()
        self.running: set[Future[Any]] = set()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = Future[Any]()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        self.running.add(future)
        future.add_done_callback(self.running.discard)
        return future


async def end_other_work(threads: DaemonThreads) -> None:
    """Cancel the loop's other tasks, wait briefly for them and `threads`, and abandon the rest."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    work = [*tasks, *map(asyncio.wrap_future, threads.running.copy())]
    await asyncio.wait([asyncio.gather(*work, return_exceptions=True)], timeout=CLEAN_UP_S)
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        _abandon(task)


def close_for_good(coroutine: Any) -> None:
    """Close a coroutine, and abandon those in its chain of awaits that do not let themselves be."""
    chain = [coroutine]
    while inspect.iscoroutine(chain[-1].cr_await):
        chain.append(chain[-1].cr_await)
    try:
        coroutine.close()
    finally:
        for link in chain:
            if link.cr_frame is not None:
                _abandon(link)


def _abandon(work: object) -> None:
    """Keep a coroutine or task from ever being collected, even at exit.

    Collecting it would run it once more, with no event loop. A loop around a bare `except:`
    would then spin for ever.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(work))

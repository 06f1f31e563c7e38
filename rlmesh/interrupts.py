"""Wait for another thread without missing Ctrl-C."""

from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

_Result = TypeVar("_Result")

_SIGNAL_CHECK_S = 0.1


def interruptible_result(future: Future[_Result]) -> _Result:
    """Return `future.result()`, and let signal handlers run while it is not there yet.

    Python runs them only on the main thread. A signal does not end that thread's wait for a lock
    if it comes just before the wait, or if the kernel hands it to another thread.
    """
    while not future.done():
        with suppress(TimeoutError):
            future.exception(_SIGNAL_CHECK_S)
    return future.result()

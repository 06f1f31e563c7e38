"""The time that a call takes, not counting the time for which others block its event loop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator


class _Blocked(threading.local):
    seconds = 0.0  # for which calls have held this thread, in all


_blocked = _Blocked()


class Clock:
    """Counts while its call runs or waits, and stands still while another on its thread runs."""

    def __init__(self) -> None:
        self._num_pauses = 0
        self._num_stops = 0
        self.restart()

    def restart(self) -> None:
        self._zero = time.monotonic() - _blocked.seconds
        self._stopped_at_s = 0.0

    @property
    def elapsed_s(self) -> float:
        if self._num_pauses:
            return 0.0
        if self._num_stops:
            return self._stopped_at_s
        return time.monotonic() - _blocked.seconds - self._zero

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Stand still during the block, and go on from the same reading. Blocks may overlap."""
        self._stopped_at_s = self.elapsed_s
        self._num_stops += 1
        try:
            yield
        finally:
            self._num_stops -= 1
            self._zero = time.monotonic() - _blocked.seconds - self._stopped_at_s

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Read zero during the block, and start again from zero after it. Blocks may overlap."""
        self._num_pauses += 1
        try:
            yield
        finally:
            self._num_pauses -= 1
            self.restart()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Charge the time of the block to this clock and to no other."""
        began = time.monotonic()
        try:
            yield
        finally:
            self.charge(time.monotonic() - began)

    def charge(self, seconds: float) -> None:
        """Take `seconds` that have just passed off every other clock of this thread."""
        _blocked.seconds += seconds
        self._zero -= seconds


class _Interrupted(BaseException):
    """Ends a plain call at its time limit. `except Exception` does not catch it."""


@contextlib.contextmanager
def interrupted_after(seconds: float) -> Iterator[None]:
    """Raise in the block once the time is up, which spares the worker and all its instances."""

    def interrupt(number: int, frame: object) -> None:
        raise _Interrupted

    usual_handler = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual_handler)

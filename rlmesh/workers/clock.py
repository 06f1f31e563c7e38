"""The time that a call takes, not counting the time for which others block its event loop."""

import contextlib
import threading
import time
from collections.abc import Iterator


class _Blocked(threading.local):
    seconds = 0.0  # for which calls have held this thread, in all


_blocked = _Blocked()


class Clock:
    """Counts while its call runs or waits, and stands still while another on its thread runs."""

    def __init__(self) -> None:
        self._is_paused = False
        self.restart()

    def restart(self) -> None:
        self._zero = time.monotonic() - _blocked.seconds

    @property
    def elapsed_s(self) -> float:
        return 0.0 if self._is_paused else time.monotonic() - _blocked.seconds - self._zero

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Read zero during the block, and start again from zero after it."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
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

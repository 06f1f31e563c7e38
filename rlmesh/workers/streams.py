"""A worker's standard streams, which one call may close or replace and the next needs again."""

import contextlib
import os
import sys
from typing import Any

_NUM_STREAMS = 3


class StandardStreams:
    """Keeps copies of the three file descriptors, from which it can restore the streams."""

    def __init__(self) -> None:
        self._copies = [os.dup(number) for number in range(_NUM_STREAMS)]
        self._encoding = sys.stdout.encoding if sys.stdout else None
        self._streams = [self._open(number) for number in range(_NUM_STREAMS)]
        self.restore()

    def flush(self) -> None:
        for stream in self._streams:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()

    def restore(self) -> None:
        """Undo whatever has closed, replaced or redirected a stream."""
        self._assign()  # first, as dropping a file that replaced one closes its descriptor
        for number in range(_NUM_STREAMS):
            os.dup2(self._copies[number], number)
            try:
                self._streams[number].flush()
            except ValueError:  # it has been closed or detached
                self._streams[number] = self._open(number)
        self._assign()

    def _open(self, number: int) -> Any:
        mode = "w" if number else "r"
        return open(
            number,
            mode,
            buffering=1,
            encoding=self._encoding,
            errors="backslashreplace",
            closefd=False,
        )

    def _assign(self) -> None:
        stdin, stdout, stderr = self._streams
        sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]
        sys.stdout = sys.__stdout__ = stdout  # type: ignore[misc]
        sys.stderr = sys.__stderr__ = stderr  # type: ignore[misc]

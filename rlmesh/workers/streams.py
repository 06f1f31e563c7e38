"""A worker's standard streams, which one call may close or replace and the next needs again."""

import contextlib
import os
import sys
from typing import IO, Any

_NAMES = ("stdin", "stdout", "stderr")


class StandardStreams:
    def __init__(self) -> None:
        self._copies = [os.dup(number) for number in range(len(_NAMES))]
        self._encoding = sys.stdout.encoding if sys.stdout else None
        self._streams = [self._open(number) for number in range(len(_NAMES))]
        self.restore()

    def flush(self) -> None:
        for stream in self._streams:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()

    def restore(self) -> None:
        for number, name in enumerate(_NAMES):
            self._assign(name, self._streams[number])  # first, as dropping a file closes it
            os.dup2(self._copies[number], number)
            try:
                self._streams[number].flush()
            except ValueError:  # it has been closed or detached
                self._streams[number] = self._open(number)
                self._assign(name, self._streams[number])

    def _open(self, number: int) -> IO[Any]:
        mode = "w" if number else "r"
        return open(
            number, mode, buffering=1, encoding=self._encoding, errors="backslashreplace",
            closefd=False,
        )  # fmt: skip

    @staticmethod
    def _assign(name: str, stream: IO[Any]) -> None:
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)

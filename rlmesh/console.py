"""Standard output and error that outlive their reader, as under `| head` or a closed terminal."""

import errno
import io
import os
import select
import stat
import sys
import threading
from typing import Any


def outlive_readers() -> None:
    """From now on, what this process writes after a reader has left is dropped without an error.

    That includes users' `print`, their loggers, and Python's own flush at exit.
    """
    for stream in (sys.stdout, sys.stderr):
        buffer = getattr(stream, "buffer", None)
        file = getattr(buffer, "raw", buffer)
        if isinstance(file, io.FileIO) and not file.closed and "write" not in vars(file):
            _drop_failed_writes(file)
            if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
                threading.Thread(target=_watch, args=(file.fileno(),), daemon=True).start()


def _drop_failed_writes(file: Any) -> None:
    """Change the file itself, as loggers hold on to the streams above it."""
    usual_write = file.write

    def write(data: bytes) -> int:
        try:
            return usual_write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EIO):  # EIO: a terminal
                raise
            return len(data)

    file.write = write


def _watch(descriptor: int) -> None:
    """Replace a broken pipe, for the sake of C code and child processes, which write directly."""
    poll = select.poll()
    poll.register(descriptor, 0)
    [(_, event)] = poll.poll()
    if event & select.POLLERR:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, descriptor)
        os.close(nowhere)

"""The terminal: rlmesh's log handler, and streams that outlive their reader, as under `| head`.

No text from a model or a data file can act on the terminal.
"""

import contextlib
import errno
import io
import logging
import os
import select
import stat
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO


class _Handler(logging.Handler):
    """Writes progress to standard output, and warnings and errors to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            write(self.format(record), sys.stdout)
        else:
            write(f"{record.levelname.lower()}: {self.format(record)}", sys.stderr)


def install_log_handler() -> None:
    """Show the messages of the `rlmesh` logger, unless the program has given it a handler."""
    logger = logging.getLogger("rlmesh")
    if not logger.handlers:
        logger.addHandler(_Handler())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


def printable(text: str) -> str:
    """Return `text` with its control characters spelled out, line breaks aside."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def write(text: str, file: TextIO | None) -> None:
    """Write a line. A stream is None in a process that was started with it closed."""
    if file is None:
        return
    encoding = getattr(file, "encoding", None) or "utf-8"
    outlive_readers()
    file.write(printable(text).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    file.flush()


@contextlib.contextmanager
def chatter_to(log_file: Path) -> Iterator[None]:
    """Send to a file what libraries write to the process's standard error meanwhile."""
    with log_file.open("ab") as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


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
    """Replace a broken pipe, for the sake of C code and child processes, which write directly.

    A child that began before the replacement keeps the pipe, and gets SIGPIPE as in any program.
    """
    poll = select.poll()
    poll.register(descriptor, 0)
    [(_, event)] = poll.poll()
    if event & select.POLLERR:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, descriptor)
        os.close(nowhere)

"""Run a program that nobody has checked, within limits and apart from the user's machine."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Real
from pathlib import Path
from typing import IO, Literal, NoReturn, Self

import psutil

from rlmesh.errors import ConfigError
from rlmesh.workers import bubblewrap, scratch

_WATCH_S = 0.1  # between looks at the memory of all of a program's processes
Limit = Literal["time", "memory", "output"]


@dataclass(frozen=True, kw_only=True)
class SandboxResult:
    """How a program has ended, and what it has written."""

    stdout: str
    stderr: str
    exit_code: int
    limit: Limit | None  # the one at which it was killed, if any


class Sandbox:
    """Runs programs under bubblewrap, without the network or the user's files and variables.

    A program can read the system's programs and libraries, and this Python with its packages. It
    can write only to a scratch folder, which it starts in, and which lasts until `close`.

    Args:
        timeout_s: The longest that one program may take, by the clock.
        memory_mb: The most memory for a program with all its processes, and the largest file.
        max_processes: The most processes and threads that a program may have at once.
        max_output_bytes: The most that a program may write to stdout and stderr together.

    Raises:
        ConfigError: A limit is no positive number, or bubblewrap is missing or does not work here.
    """

    def __init__(
        self,
        *,
        timeout_s: float = 10.0,
        memory_mb: int = 1024,
        max_processes: int = 32,
        max_output_bytes: int = 1 << 20,
    ) -> None:
        limits = {
            "timeout_s": timeout_s,
            "memory_mb": memory_mb,
            "max_processes": max_processes,
            "max_output_bytes": max_output_bytes,
        }
        for name, value in limits.items():
            if not (isinstance(value, Real) and 0 < value < float("inf")):
                raise ConfigError(f"a sandbox's {name}={value!r:.60} must be a positive number")
        check_sandbox()
        self._timeout_s = timeout_s
        self._memory_bytes = int(memory_mb * 2**20)
        self._max_processes = int(max_processes)
        self._max_output_bytes = int(max_output_bytes)
        self._python_lock = threading.Lock()  # as each program is saved under the same name
        self._root = scratch.make()
        self._remove = weakref.finalize(self, scratch.remove, self._root)
        bubblewrap.prepare(self._root)

    @property
    def folder(self) -> Path:
        """The scratch folder, as this process sees it. A program may have left links in it."""
        return self._root / bubblewrap.WORK

    def run(self, command: Sequence[str], stdin: str = "") -> SandboxResult:
        """Run a program with its arguments. When this returns, none of its processes is left."""
        if isinstance(command, str) or not command:
            raise ConfigError(
                f'a command is a list, as in ["sh", "-c", "ls"], not {command!r:.80}. For a '
                "program in Python, call sandbox.python(code)"
            )
        if not self._remove.alive:
            raise ConfigError("this sandbox has been closed")
        confined = bubblewrap.confined(command, self._root, self._memory_bytes, self._max_processes)
        with os.fdopen(os.memfd_create("stdin"), "w+b") as given:
            given.write(stdin.encode(errors="replace"))
            given.seek(0)
            process = subprocess.Popen(
                confined,
                stdin=given,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=self.folder if bubblewrap.is_opted_out() else "/",
                env=bubblewrap.variables(self._root),
                start_new_session=True,
            )
        with process:
            assert process.stdout is not None
            assert process.stderr is not None
            outputs = {process.stdout: bytearray(), process.stderr: bytearray()}
            try:
                limit = self._watch(process, outputs)
            finally:
                _kill(process)
        stdout, stderr = (output.decode(errors="replace") for output in outputs.values())
        return SandboxResult(
            stdout=stdout, stderr=stderr, exit_code=process.returncode, limit=limit
        )

    def python(self, code: str, stdin: str = "") -> SandboxResult:
        """Run a Python program, which can import the modules in the scratch folder."""
        with self._python_lock:
            return self.run(bubblewrap.python_command(self._root, code), stdin)

    def close(self) -> None:
        """Delete the scratch folder."""
        self._remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sandbox cannot be copied, since its folder ends with its process")

    def _watch(
        self, process: subprocess.Popen[bytes], outputs: dict[IO[bytes], bytearray]
    ) -> Limit | None:
        """Collect the output until the program ends, or else return the limit that it has met."""
        deadline = time.monotonic() + self._timeout_s
        next_look = time.monotonic() + _WATCH_S
        room = self._max_output_bytes
        with selectors.DefaultSelector() as selector:
            for stream, output in outputs.items():
                selector.register(stream, selectors.EVENT_READ, output)
            while selector.get_map() or process.poll() is None:
                for key, _ in selector.select(_WATCH_S if selector.get_map() else 0.002):
                    if not (data := os.read(key.fd, 1 << 16)):
                        selector.unregister(key.fileobj)
                    key.data.extend(data[:room])
                    room -= len(data)
                    if room < 0:
                        return "output"
                if time.monotonic() > deadline:
                    return "time"
                if time.monotonic() > next_look:
                    if _resident_bytes(process.pid) > self._memory_bytes:
                        return "memory"
                    next_look = time.monotonic() + _WATCH_S
        return None


def _descendants(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def _resident_bytes(pid: int) -> int:
    """Return the bytes that a process's descendants hold."""
    total = 0
    for process in _descendants(pid):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a program that still runs, and wait until its processes are gone.

    Linux kills all processes of a namespace with its first, which bubblewrap then waits for.
    """
    if process.poll() is not None:
        return
    for descendant in _descendants(process.pid):
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)


def check_sandbox() -> None:
    """Raise ConfigError unless bubblewrap can run Python here, or the user has opted out of it."""
    if not bubblewrap.is_opted_out():
        _try_bubblewrap(bubblewrap.find())


@cache
def _try_bubblewrap(program: str) -> None:
    """Without this trial, a sandbox that cannot start would look like programs that fail."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        bubblewrap.prepare(root)
        command = bubblewrap.confined([sys.executable, "-S", "-c", ""], root, 1 << 30, 32)
        trial = subprocess.run(command, env=bubblewrap.variables(root), capture_output=True)
    if trial.returncode:
        cause = trial.stderr.decode(errors="replace").strip()
        raise ConfigError(
            f"{program} cannot start a sandbox here: {cause}. The system or container must allow "
            f"namespaces. {bubblewrap.HOW_TO_OPT_OUT}"
        )

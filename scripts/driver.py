"""A run of the command line from outside: follow it, find its processes, compare its result."""

import contextlib
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil

_TIME_LIMIT_S = 300  # for anything that is waited for
_TIMED = ("seconds", "_started", "_per_second", "mfu", "sync_bytes")


class Driver:
    """As a context manager, it is killed at the end."""

    def __init__(self, config: str, out: Path, *flags: object) -> None:
        command = ["-m", "rlmesh.train", "--config", config, "--out", out, *flags]
        self.out, self.output, self.step = out, "", 0
        self.process = psutil.Popen(
            [sys.executable, *map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            text=True, errors="replace",
        )  # fmt: skip
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()

    def kill(self) -> None:
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()

    def until(self, holds: Callable[[], object]) -> None:
        deadline = time.monotonic() + _TIME_LIMIT_S
        while True:
            has_ended = not self._reader.is_alive()
            if holds():
                return
            if has_ended or time.monotonic() > deadline:
                raise TimeoutError(f"the run did not get there:\n{self.output[-3000:]}")
            time.sleep(0.005)

    def reach(self, step: int) -> None:
        self.until(lambda: self.step >= step)

    def finish(self) -> int:
        """Its exit status."""
        self.until(lambda: not self._reader.is_alive())
        return self.process.wait()

    def _read(self) -> None:
        for line in self.process.stdout:
            self.output += line
            if line.startswith("step "):
                self.step = int(line.split()[1].partition("/")[0])


def workers(pid: int | None = None) -> list[psutil.Process]:
    """The live descendants of a process, by default of this one."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if child.status() != psutil.STATUS_ZOMBIE else []
    return found


def ranks(run: Path, role: str) -> list[psutil.Process]:
    """The descendants whose output goes to one of that run's logs that starts with `role`."""
    found = []
    for process in workers():
        with contextlib.suppress(OSError):
            log = Path(f"/proc/{process.pid}/fd/1").readlink()
            if log.parent == run.resolve() / "logs" and log.name.startswith(role):
                found.append(process)
    return found


def start_hosts(stack: contextlib.ExitStack, count: int, log: IO[str] | int) -> tuple[str, ...]:
    """Monarch workers on Unix sockets, and their addresses."""
    sockets = stack.enter_context(tempfile.TemporaryDirectory())
    addresses = tuple(f"ipc://{sockets}/{host}" for host in range(count))
    for address in addresses:
        command = [sys.executable, "-m", "rlmesh.worker", address]
        worker = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(worker.kill)
    return addresses


def lines(file: Path) -> list[Any]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def result(run: Path) -> dict[str, Any]:
    """All that a run leaves which no fault may change: fp32 masters and moments included."""
    newest = max((run / "checkpoints").glob("step-*[0-9]"), key=lambda p: int(p.name[5:]))
    return {
        "episodes": (run / "episodes.jsonl").read_text().splitlines(),
        "metrics": [
            {key: value for key, value in line.items() if not key.endswith(_TIMED)}
            for line in lines(run / "metrics.jsonl")
        ],
        "model": [file.read_bytes() for file in sorted((run / "model").glob("*.safetensors"))],
        "checkpoint": [_tensors(file) for file in sorted(newest.glob("*.safetensors"))],
    }


def _tensors(file: Path) -> bytes:
    """Without the header, whose entries come in no fixed order."""
    data = file.read_bytes()
    return data[8 + int.from_bytes(data[:8], "little") :]

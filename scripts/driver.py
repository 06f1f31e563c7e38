"""Start rlmesh.train in a subprocess, follow it, find its processes, and compare its results."""

import contextlib
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil
from safetensors import deserialize, safe_open

from rlmesh import Config
from rlmesh.mesh.forking.handle import ForkServer

_TIME_LIMIT_S = 300  # for anything that is waited for
# The endings of the metrics that depend on timing.
_TIMED_METRICS = ("seconds", "_started", "_per_second", "mfu", "sync_bytes", "draft_acceptance")
_shared_servers: set[ForkServer] = set()  # one that is dropped would end


class Driver:
    """A running `python -m rlmesh.train`. As a context manager, it is killed at the end."""

    def __init__(self, config: str, out: Path, *flags: object, prefix: Sequence[str] = ()) -> None:
        """`prefix` is a command that runs the rest of the line in its own place."""
        command = ["-m", "rlmesh.train", "--config", config, "--out", out, *flags]
        self.out = out
        self.output = ""  # standard output and standard error so far
        self.step = 0  # the last one that it has reported
        self.process = psutil.Popen(
            [*prefix, sys.executable, *map(str, command)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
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
        """Wait until `holds()` is true. Raise TimeoutError if the run ends or takes too long."""
        deadline = time.monotonic() + _TIME_LIMIT_S
        while True:
            has_ended = not self._reader.is_alive()
            if holds():
                return
            if has_ended or time.monotonic() > deadline:
                raise TimeoutError(f"the run did not get there:\n{self.output[-3000:]}")
            time.sleep(0.005)

    def reach(self, step: int) -> None:
        """Wait until the run has reported that step or a later one."""
        self.until(lambda: self.step >= step)

    def finish(self) -> int:
        """Wait for the run to end, for as long as it trains, and return its exit status."""
        while self._reader.is_alive():
            self.until(partial(self._has_ended_or_left, self.step))
        return self.process.wait()

    def _has_ended_or_left(self, step: int) -> bool:
        return not self._reader.is_alive() or self.step != step

    def _read(self) -> None:
        """Collect the run's output until its last process has closed the pipe."""
        for line in self.process.stdout:
            self.output += line
            if line.startswith("step "):
                self.step = int(line.split()[1].partition("/")[0])


def share_fork_server() -> ForkServer:
    """Keep one fork server for all the runs of this process and of the drivers that it starts."""
    from rlmesh.mesh.hosts import start_fork_server  # Monarch, which no reward worker needs

    server = start_fork_server(Config(model=""))
    assert server is not None
    server.share()
    _shared_servers.add(server)
    return server


def workers(pid: int | None = None) -> list[psutil.Process]:
    """Return the live descendants of a process, by default of this one."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
    return found


def ranks(run: Path, role: str) -> list[psutil.Process]:
    """Return a role's processes: the descendants that write to a log whose name starts with it."""
    found = []
    for process in workers():
        with contextlib.suppress(OSError):
            log = Path(f"/proc/{process.pid}/fd/1").readlink()
            if log.parent == run.resolve() / "logs" and log.name.startswith(role):
                found.append(process)
    return found


def start_hosts(stack: contextlib.ExitStack, count: int, log: IO[str] | int) -> tuple[str, ...]:
    """Start Monarch workers on Unix sockets until `stack` closes, and return their addresses."""
    sockets = stack.enter_context(tempfile.TemporaryDirectory())
    addresses = tuple(f"ipc://{sockets}/{host}" for host in range(count))
    for address in addresses:
        command = [sys.executable, "-m", "rlmesh.worker", address]
        worker = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(worker.kill)
    return addresses


def lines(file: Path) -> list[Any]:
    """Read a JSON Lines file."""
    return [json.loads(line) for line in file.read_text().splitlines()]


def result(run: Path) -> dict[str, Any]:
    """Return all of a run's output that no fault or layout may change, the moments included."""
    checkpoints = (run / "checkpoints").glob("step-*[0-9]")
    newest = max(checkpoints, key=lambda path: int(path.name.removeprefix("step-")))
    return {
        "episodes": (run / "episodes.jsonl").read_text().splitlines(),
        "eval_episodes": [lines(file) for file in run.glob("eval_episodes.jsonl")],
        "metrics": [
            {key: value for key, value in line.items() if not key.endswith(_TIMED_METRICS)}
            for line in lines(run / "metrics.jsonl")
        ],
        "model": [file.read_bytes() for file in sorted((run / "model").glob("*.safetensors"))],
        "checkpoint": _whole_tensors(newest),
    }


def _whole_tensors(checkpoint: Path) -> dict[str, bytes]:
    """Return each tensor's bytes, from the rows that the ranks have written."""
    parts = defaultdict[str, dict[int, bytes]](dict)  # by name and first row
    for file in checkpoint.glob("*.safetensors"):
        with safe_open(file, "np") as reader:
            sharding = json.loads(reader.metadata()["DCP_SHARDING_INFO"])
        for name, tensor in deserialize(file.read_bytes()):
            if tensor["data"]:
                parts[name][sharding[name]["saved_offsets"][0]] = tensor["data"]
    return {name: b"".join(rows[n] for n in sorted(rows)) for name, rows in parts.items()}

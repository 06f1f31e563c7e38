"""What every process of a run has, whatever its role. Importing this loads no torch."""

import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from monarch.actor import Actor, endpoint

from rlmesh.weights.store import import_torchstore


def prepare_process(
    log_file: Path, environment: dict[str, str], uses_store: bool, path: Sequence[str]
) -> None:
    """Runs in each process before its actors start."""
    gc.disable()  # until `settle`: it would take a fifth of the time of the imports
    with log_file.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.environ.update(environment)
    sys.path += [folder for folder in path if folder not in sys.path]  # for a user's loss function
    if uses_store:
        import_torchstore()


def pid_space() -> str:
    """Processes with the same one mean the same process by a pid."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"


class HeartbeatActor(Actor):
    """An actor has a thread of its own, so this one answers while the role's is at work."""

    @endpoint
    async def identify(self) -> tuple[str, int]:
        return pid_space(), os.getpid()

    @endpoint
    async def settle(self) -> None:
        """What has been built so far stays, and the collector need never look at it."""
        gc.freeze()
        gc.enable()

    @endpoint
    async def beat(self) -> None:
        return None

"""The setup and the heartbeat of every process of a run. Importing this does not load torch."""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from monarch.actor import Actor, endpoint

from rlmesh.mesh.forking.preload import OBSTACLE_VARIABLE
from rlmesh.weights.store import import_torchstore

logger = logging.getLogger(__name__)


def prepare_process(
    log_file: Path, environment: dict[str, str], uses_store: bool, driver_path: Sequence[str]
) -> None:
    """Redirect a new process's output and set its environment, before any of its actors starts."""
    gc.disable()  # until `freeze_heap`: collections would take a fifth of the imports' time
    with log_file.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if obstacle := os.environ.get(OBSTACLE_VARIABLE):
        logger.warning(f"this process imports everything anew: {obstacle}")
    os.environ.update(environment)
    # So that a user's loss function can be imported here.
    sys.path += [folder for folder in driver_path if folder not in sys.path]
    if uses_store:
        import_torchstore()


def pid_namespace() -> str:
    """Return a text that is equal in two processes only if a pid means the same to both."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot_id} {Path('/proc/self/ns/pid').readlink()}"


class HeartbeatActor(Actor):
    """Answers the driver even while the role's actor is busy, as each actor has its own thread."""

    @endpoint
    async def identify(self) -> tuple[str, int]:
        """Return the process's pid namespace and its pid."""
        return pid_namespace(), os.getpid()

    @endpoint
    async def freeze_heap(self) -> None:
        """Turn garbage collection on, but never for the objects of the startup, which all stay."""
        gc.freeze()
        gc.enable()

    @endpoint
    async def heartbeat(self) -> None:
        return None

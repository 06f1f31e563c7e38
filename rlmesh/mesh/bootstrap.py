"""The setup and the heartbeat of every process of a run. Importing this does not load torch."""

import ctypes
import gc
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from monarch.actor import Actor, endpoint

from rlmesh.mesh import network
from rlmesh.mesh.forking.preload import OBSTACLE_VARIABLE
from rlmesh.mesh.progress import ProgressReport, process_progress
from rlmesh.mesh.rendezvous import Rendezvous
from rlmesh.weights.store import import_torchstore

logger = logging.getLogger(__name__)


def prepare_process(
    log_file: Path,
    environment: dict[str, str],
    uses_store: bool,
    driver_path: Sequence[str],
    driver_ip: str,
) -> None:
    """Redirect a new process's output and set its environment, before any of its actors starts."""
    _ignore_termination_signals()
    gc.disable()  # until `freeze_heap`: collections would take a fifth of the imports' time
    with log_file.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if obstacle := os.environ.get(OBSTACLE_VARIABLE):
        logger.warning(f"this process imports everything anew: {obstacle}")
    os.environ.update(environment)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", network.interface_of(network.own_ip(driver_ip)))
    if not network.is_loopback(driver_ip) and "TRITON_CACHE_DIR" not in os.environ:
        os.environ["TRITON_CACHE_DIR"] = _own_triton_cache()
    # So that a user's loss function can be imported here.
    sys.path += [folder for folder in driver_path if folder not in sys.path]
    if uses_store:
        import_torchstore()


def _ignore_termination_signals() -> None:
    """Ignore SIGTERM and SIGHUP, so that the driver can still save a checkpoint after one.

    A job scheduler or a closing terminal signals every process of the run. This goes through libc,
    because Python's `signal.signal` works only on the main thread, and this runs on another.
    """
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        ctypes.CDLL(None).signal(signal_number, ctypes.c_void_p(signal.SIG_IGN))


def _own_triton_cache() -> str:
    """Return a folder of this host's and this user's alone.

    Triton's default is in the home folder. Over NFS, a host that replaces a file there breaks it
    for another that is reading it.
    """
    folder = Path(tempfile.gettempdir(), f"rlmesh-triton-{os.getuid()}-{os.uname().nodename}")
    folder.mkdir(mode=0o700, exist_ok=True)
    is_own = folder.lstat().st_uid == os.getuid()  # Triton runs the code that it finds there
    return str(folder) if is_own else tempfile.mkdtemp(prefix="rlmesh-triton-")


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
    async def open_rendezvous(self, driver_ip: str) -> Rendezvous:
        return Rendezvous.open(driver_ip)

    @endpoint
    async def freeze_heap(self) -> None:
        """Turn garbage collection on, but never for the objects of the startup, which all stay."""
        gc.freeze()
        gc.enable()

    @endpoint
    async def heartbeat(self) -> None:
        return None

    @endpoint
    async def progress(self) -> ProgressReport:
        return process_progress.report()

"""The driver's handle on its fork server. Importing this loads neither torch nor Monarch."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import secrets
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import lru_cache

from rlmesh.mesh.forking import proxy

# The beginnings of the names of variables that Python, the loader or a library reads as it loads.
_IMPORT_VARIABLES = (
    *("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LANG", "LC_", "HOME", "TMPDIR", "XDG_CACHE_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "NPY_"),
    *("TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "PYTORCH_", "ATEN_", "THP_", "TRITON_"),
    *("CUDA_", "NVIDIA_", "VLLM_", "HF_", "TRANSFORMERS_"),
)
# The driver's own imports set these, and they are read only at their first use.
_LATE_VARIABLES = ("MKL_CBWR", "TORCHINDUCTOR_CACHE_DIR")


class ForkServer:
    """A fork server, which runs until this object is dropped or the process ends."""

    def __init__(self, variables: dict[str, str], cores: tuple[int, ...]) -> None:
        """Start a server, unless an ancestor of this process shares one that is just the same."""
        self._variables = variables
        self._lock = threading.Lock()
        identity = repr((sys.executable, __file__, variables, cores)).encode()
        self._shared_as = f"RLMESH_FORK_SERVER_{hashlib.sha256(identity).hexdigest()[:16]}"
        self._name = os.environ.get(self._shared_as) or self._start()

    def command(self, uses_vllm: bool) -> list[str]:
        """Return the command that starts one rank. A server that has died is first replaced."""
        with self._lock:
            if not _is_listening(_address(self._name, uses_vllm)):
                self._name = self._start()
            return [sys.executable, "-I", "-S", proxy.__file__, _address(self._name, uses_vllm)]

    async def wait_for_imports(self) -> None:
        """Wait until the server can start any rank at once, or has died."""
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionError):
            probe.connect(f"\0{self.command(uses_vllm=True)[-1]}")
            probe.shutdown(socket.SHUT_WR)  # so the server hangs up as soon as it gets to this
            probe.setblocking(False)
            await asyncio.get_running_loop().sock_recv(probe, 1)

    def share(self) -> None:
        """Let the drivers that this process starts from now on use this server."""
        os.environ[self._shared_as] = self._name

    def _start(self) -> str:
        """Start the server's process, and return the name from which its addresses follow."""
        name = f"rlmesh-{secrets.token_hex(16)}"
        # They listen from now on, so a proxy can connect while the server still imports.
        with _listen(_address(name, False)) as ranks, _listen(_address(name, True)) as engines:
            process = subprocess.Popen(
                [sys.executable, "-m", "rlmesh.mesh.forking.server", str(ranks), str(engines)],
                env=os.environ | self._variables,
                pass_fds=(ranks, engines),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,  # so that Ctrl-C passes it by
            )
        weakref.finalize(self, _kill, process)
        return name


def get_fork_server(variables: dict[str, str]) -> ForkServer:
    """Return a server for ranks that get `variables` on top of this process's environment.

    That is the last call's server, unless something has changed that its imports have read.
    """
    read_at_import = tuple(
        (name, value)
        for name, value in sorted((os.environ | variables).items())
        if name.startswith(_IMPORT_VARIABLES) and name not in _LATE_VARIABLES
    )
    cores = tuple(sorted(os.sched_getaffinity(0)))  # which OpenMP counts as it loads
    return _cached_server(read_at_import, cores)


@lru_cache(maxsize=1)
def _cached_server(variables: tuple[tuple[str, str], ...], cores: tuple[int, ...]) -> ForkServer:
    return ForkServer(dict(variables), cores)


def _address(name: str, uses_vllm: bool) -> str:
    return f"{name}-vllm" if uses_vllm else name


@contextlib.contextmanager
def _listen(address: str) -> Iterator[int]:
    """Yield a descriptor that listens at an abstract address, which leaves no file behind."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{address}")
        listener.listen(socket.SOMAXCONN)
        # It may have taken the number of a standard stream that the driver lacks.
        descriptor = fcntl.fcntl(listener, fcntl.F_DUPFD_CLOEXEC, 3)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _is_listening(address: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(f"\0{address}") == 0 and proxy.is_same_user(probe)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()

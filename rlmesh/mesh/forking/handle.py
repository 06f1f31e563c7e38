"""The driver's handle on its fork server. Importing this loads neither torch nor Monarch."""

import os
import secrets
import socket
import subprocess
import sys
import threading
import weakref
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

    def __init__(self, variables: dict[str, str]) -> None:
        self._environment = os.environ | variables
        self._lock = threading.Lock()
        self._start()

    def command(self, uses_vllm: bool) -> list[str]:
        """Return the command that starts one rank. A server that has died is first replaced."""
        with self._lock:
            if self._process.poll() is not None:
                self._stop()
                self._start()
            address = self._engine_address if uses_vllm else self._rank_address
        return [sys.executable, "-I", "-S", proxy.__file__, address]

    def _start(self) -> None:
        self._rank_address = f"rlmesh-{secrets.token_hex(16)}"
        self._engine_address = f"rlmesh-{secrets.token_hex(16)}"
        # They listen from now on, so a proxy can connect while the server still imports.
        with _listen(self._rank_address) as ranks, _listen(self._engine_address) as engines:
            descriptors = [ranks.fileno(), engines.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-m", "rlmesh.mesh.forking.server", *map(str, descriptors)],
                env=self._environment,
                pass_fds=descriptors,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,  # so that Ctrl-C passes it by
            )
        self._stop = weakref.finalize(self, _kill, self._process)


def get_fork_server(variables: dict[str, str]) -> ForkServer:
    """Return a server for ranks that get `variables` on top of this process's environment.

    That is the last call's server, unless something has changed that its imports have read.
    """
    read_at_import = {
        name: value
        for name, value in (os.environ | variables).items()
        if name.startswith(_IMPORT_VARIABLES) and name not in _LATE_VARIABLES
    }
    # OpenMP counts its cores as it loads.
    return _start_server(frozenset(read_at_import.items()), frozenset(os.sched_getaffinity(0)))


@lru_cache(maxsize=1)
def _start_server(variables: frozenset[tuple[str, str]], cores: frozenset[int]) -> ForkServer:
    return ForkServer(dict(variables))


def _listen(address: str) -> socket.socket:
    """Listen at an abstract address, which needs no folder and leaves no file."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{address}")
    listener.listen(socket.SOMAXCONN)
    return listener


def _kill(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()

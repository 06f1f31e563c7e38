"""Memory that another process on this host can map, and that no crash can leave behind.

torch's own sharing would put named files in /dev/shm, which outlive a killed process.
"""

import ctypes
import os
import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Region:
    """Names `num_bytes` of memory for as long as the process that allocated it lives."""

    num_bytes: int
    address: str | bytes  # the path of an anonymous file, or a CUDA IPC handle
    gpu: int | None = None  # all processes of a host number the GPUs alike
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # as addresses are used again

    def map(self) -> Tensor:
        """The memory as uint8, for another process. It stays mapped until that process ends."""
        if isinstance(self.address, str):
            return torch.from_file(self.address, True, self.num_bytes, dtype=torch.uint8)
        from cuda.bindings import runtime

        handle = runtime.cudaIpcMemHandle_t()
        ctypes.memmove(handle.getPtr(), self.address, len(self.address))
        flags = runtime.cudaIpcMemLazyEnablePeerAccess
        with torch.cuda.device(self.gpu):  # the owner's, so that no peer access is needed
            return _wrap(_checked(runtime.cudaIpcOpenMemHandle(handle, flags)), self.num_bytes)


def allocate(num_bytes: int, device: torch.device) -> tuple[Tensor, Region]:
    """On the current CUDA device, or for any other device on the host."""
    if device.type != "cuda":
        descriptor = os.memfd_create("rlmesh-weights")
        os.ftruncate(descriptor, num_bytes)
        region = Region(num_bytes, f"/proc/{os.getpid()}/fd/{descriptor}")
        return region.map(), region
    from cuda.bindings import runtime

    pointer = _checked(runtime.cudaMalloc(num_bytes))
    handle = _checked(runtime.cudaIpcGetMemHandle(pointer))
    address = ctypes.string_at(handle.getPtr(), runtime.CUDA_IPC_HANDLE_SIZE)
    return _wrap(pointer, num_bytes), Region(num_bytes, address, torch.cuda.current_device())


def _checked(result: tuple[Any, Any]) -> Any:
    status, value = result
    if status:
        raise RuntimeError(f"CUDA could not share the weights' memory: {status.name}")
    return value


def _wrap(pointer: int, num_bytes: int) -> Tensor:
    array = {"shape": (num_bytes,), "typestr": "|u1", "data": (pointer, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array))

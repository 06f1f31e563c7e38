"""All that only NVIDIA's cards are asked for, besides the Triton kernels: graphs and CUDA IPC."""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

CAPTURABLE_BACKEND = "nccl"


def is_present() -> bool:
    """torch calls AMD's cards "cuda" too."""
    return torch.cuda.is_available() and not torch.version.hip


def has_bf16() -> bool:
    return torch.cuda.get_device_capability(0) >= (8, 0)


def free_bytes(index: int) -> int:
    """Without a context, which would take memory from the run."""
    total = torch.cuda.get_device_properties(index).total_memory
    return total - torch.cuda.device_memory_used(index)


class Graphs:
    """They share one pool of memory, so only one may run at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Do it once, and return what replays it."""
        work()  # kernels compile here, which they may not do in a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            work()
        return graph.replay


def allocate_shared(num_bytes: int) -> tuple[Tensor, bytes]:
    """uint8 on the current device, and a handle with which another process can map it."""
    from cuda.bindings import runtime

    pointer = _checked(runtime.cudaMalloc(num_bytes))
    handle = _checked(runtime.cudaIpcGetMemHandle(pointer))
    return _wrap(pointer, num_bytes), ctypes.string_at(
        handle.getPtr(), runtime.CUDA_IPC_HANDLE_SIZE
    )


def map_shared(address: bytes, num_bytes: int, index: int) -> Tensor:
    from cuda.bindings import runtime

    handle = runtime.cudaIpcMemHandle_t()
    ctypes.memmove(handle.getPtr(), address, len(address))
    flags = runtime.cudaIpcMemLazyEnablePeerAccess
    with torch.cuda.device(index):  # the owner's, so that no peer access is needed
        return _wrap(_checked(runtime.cudaIpcOpenMemHandle(handle, flags)), num_bytes)


def _checked(result: tuple[Any, Any]) -> Any:
    status, value = result
    if status:
        raise RuntimeError(f"CUDA could not share the weights' memory: {status.name}")
    return value


def _wrap(pointer: int, num_bytes: int) -> Tensor:
    array = {"shape": (num_bytes,), "typestr": "|u1", "data": (pointer, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array))

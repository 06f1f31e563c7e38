"""The features besides the Triton kernels that need an NVIDIA GPU: CUDA graphs, IPC and pinning."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CAPTURABLE_BACKEND = "nccl"


def is_present() -> bool:
    """Tell whether this machine has an NVIDIA GPU. torch calls AMD's GPUs "cuda" too."""
    return torch.cuda.is_available() and not torch.version.hip


def has_bf16() -> bool:
    """Tell whether the first GPU has bf16 instructions, as Ampere and later ones do."""
    return torch.cuda.get_device_capability(0) >= (8, 0)


def free_bytes(index: int) -> int:
    """Return a GPU's free memory, without creating a CUDA context, which would use some of it."""
    total = torch.cuda.get_device_properties(index).total_memory
    return total - torch.cuda.device_memory_used(index)


class Graphs:
    """Captures CUDA graphs that share one memory pool, so that only one may run at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Run `function` once, capture it in a graph, and return a function that replays it."""
        function()  # kernels compile here, which they may not do in a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            function()
        return graph.replay


def allocate_shared(num_bytes: int) -> tuple[Tensor, bytes]:
    """Allocate uint8 memory on the current GPU. Return it and its IPC handle for `map_shared`."""
    from cuda.bindings import runtime

    pointer = _checked(runtime.cudaMalloc(num_bytes))
    handle = _checked(runtime.cudaIpcGetMemHandle(pointer))
    handle_bytes = ctypes.string_at(handle.getPtr(), runtime.CUDA_IPC_HANDLE_SIZE)
    return _as_tensor(pointer, num_bytes), handle_bytes


def has_peer_atomics(gpu: int, peer: int) -> bool:
    """Tell whether one GPU's atomic operations work on another's memory, as over NVLink.

    Over PCIe they do not, even where the memory can be read.
    """
    from cuda.bindings import runtime

    if gpu == peer:
        return True
    attribute = runtime.cudaDeviceP2PAttr.cudaDevP2PAttrNativeAtomicSupported
    status, is_supported = runtime.cudaDeviceGetP2PAttribute(attribute, gpu, peer)
    return not status and bool(is_supported)


def map_shared(handle_bytes: bytes, num_bytes: int, owner: int) -> Tensor:
    """Map the memory that another process has allocated on GPU `owner`, as a uint8 tensor.

    The tensor is on the current GPU, whose kernels then read it over the link between the two.
    Only if they have no peer access is it on the owner, through which copies then go.
    """
    from cuda.bindings import runtime

    reader = torch.cuda.current_device()
    handle = runtime.cudaIpcMemHandle_t()
    ctypes.memmove(handle.getPtr(), handle_bytes, len(handle_bytes))
    flags = runtime.cudaIpcMemLazyEnablePeerAccess
    can_read = reader == owner or torch.cuda.can_device_access_peer(reader, owner)
    with torch.cuda.device(reader if can_read else owner):
        return _as_tensor(_checked(runtime.cudaIpcOpenMemHandle(handle, flags)), num_bytes)


def unmap_shared(memory: Tensor) -> None:
    """Undo `map_shared`. Memory whose owner has ended is freed only by this."""
    from cuda.bindings import runtime

    with torch.cuda.device(memory.device):
        (status,) = runtime.cudaIpcCloseMemHandle(memory.data_ptr())
    _checked((status, None))


def pin(memory: Tensor) -> None:
    """Page-lock a host tensor for as long as that object lives, so that its copies can overlap.

    torch's own `pin_memory` rounds a size up to a power of two.
    """
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    weakref.finalize(memory, runtime.cudaHostUnregister, memory.data_ptr()).atexit = False


def _checked(result: tuple[Any, Any]) -> Any:
    status, value = result
    if status:
        raise RuntimeError(f"CUDA could not share the weights' memory: {status.name}")
    return value


def _as_tensor(pointer: int, num_bytes: int) -> Tensor:
    """Wrap the memory as a tensor on the current GPU. `torch.as_tensor` would look up its own."""
    device = torch.device("cuda", torch.cuda.current_device())
    storage = torch._C._construct_storage_from_data_pointer(pointer, device, num_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)

"""Memory that another process on this host can map, and that no crash can leave behind.

torch's own sharing would put named files in /dev/shm, which outlive a killed process.
"""

import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from rlmesh.kernels import nvidia


@dataclass(frozen=True)
class SharedRegion:
    """A picklable reference to shared memory. It is valid while the allocating process lives."""

    num_bytes: int
    address: str | bytes  # the path of an anonymous file, or a CUDA IPC handle
    gpu: int | None = None  # all processes of a host number the GPUs alike
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # because addresses get reused

    def map(self) -> Tensor:
        """Map the memory as uint8 in another process. A GPU's stays mapped until `unmap`."""
        if isinstance(self.address, str):
            return torch.from_file(
                self.address, shared=True, size=self.num_bytes, dtype=torch.uint8
            )
        assert self.gpu is not None
        return nvidia.map_shared(self.address, self.num_bytes, self.gpu)


def unmap(memory: Tensor) -> None:
    """End a mapping that will not be used again. Host memory's ends with its last view."""
    if not memory.is_cpu:
        nvidia.unmap_shared(memory)


def allocate(num_bytes: int, on_gpu: bool) -> tuple[Tensor, SharedRegion]:
    """Allocate shared uint8 memory on the host, or on the current GPU, which must be NVIDIA's."""
    if on_gpu:
        memory, ipc_handle = nvidia.allocate_shared(num_bytes)
        return memory, SharedRegion(num_bytes, ipc_handle, memory.device.index)
    descriptor = os.memfd_create("rlmesh-weights")
    os.ftruncate(descriptor, num_bytes)
    region = SharedRegion(num_bytes, f"/proc/{os.getpid()}/fd/{descriptor}")
    return region.map(), region


def free(region: SharedRegion) -> None:
    """Give up host memory that this process has allocated. It lasts until its last mapping ends."""
    assert isinstance(region.address, str)
    os.close(int(Path(region.address).name))

"""Memory that another process on this host can map, and that no crash can leave behind.

torch's own sharing would put named files in /dev/shm, which outlive a killed process.
"""

import os
import uuid
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlmesh.kernels import nvidia


@dataclass(frozen=True)
class Region:
    """Names `num_bytes` of memory for as long as the process that allocated it lives."""

    num_bytes: int
    address: str | bytes  # the path of an anonymous file, or a card's handle
    gpu: int | None = None  # all processes of a host number the GPUs alike
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # as addresses are used again

    def map(self) -> Tensor:
        """The memory as uint8, for another process. It stays mapped until that process ends."""
        if isinstance(self.address, str):
            return torch.from_file(self.address, True, self.num_bytes, dtype=torch.uint8)
        assert self.gpu is not None
        return nvidia.map_shared(self.address, self.num_bytes, self.gpu)


def allocate(num_bytes: int, on_card: bool) -> tuple[Tensor, Region]:
    """On the current device, which must be NVIDIA's, or on the host."""
    if on_card:
        memory, address = nvidia.allocate_shared(num_bytes)
        return memory, Region(num_bytes, address, memory.device.index)
    descriptor = os.memfd_create("rlmesh-weights")
    os.ftruncate(descriptor, num_bytes)
    region = Region(num_bytes, f"/proc/{os.getpid()}/fd/{descriptor}")
    return region.map(), region

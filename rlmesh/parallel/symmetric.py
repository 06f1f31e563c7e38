"""All-gathers through symmetric memory, which every GPU of a group can read directly.

Decoding's gathers are so small that NCCL's time is all latency, and that grows with the ring. Here
each rank writes its part to its own buffer, passes one barrier, and reads all the others'.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlmesh.kernels.nvidia import has_peer_atomics

logger = logging.getLogger(__name__)

_SWITCH = "RLMESH_SYMMETRIC_MEMORY"
_SLOT_BYTES = 1 << 20  # of one rank's part. A larger one is bound by bandwidth, and left to NCCL
_active: ContextVar["SymmetricGather | None"] = ContextVar("symmetric_gather", default=None)


class SymmetricGather:
    """Each rank's buffer has two slots, which gathers use in turn.

    A rank that has passed a gather's barrier so knows that all have read the other slot.
    """

    def __init__(self, process_group: Any, device: torch.device) -> None:
        from torch.distributed import _symmetric_memory  # slow to import

        os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")  # nothing here uses it
        self._process_group = process_group
        self._own = _symmetric_memory.empty(2, _SLOT_BYTES, dtype=torch.uint8, device=device)
        self._handle = _symmetric_memory.rendezvous(self._own, process_group)
        self._buffers = [
            self._handle.get_buffer(rank, self._own.shape, torch.uint8)
            for rank in range(self._handle.world_size)
        ]
        self._slot = 0

    @staticmethod
    def open(process_group: Any, device: torch.device) -> "SymmetricGather | None":
        """Return the group's gather if it works, and agrees with NCCL's, on every rank.

        All ranks of the group call this together.
        """

        def on_all_ranks(value: Any) -> list[Any]:
            values = [value] * process_group.size()
            dist.all_gather_object(values, value, process_group)
            return values

        places = on_all_ranks((os.uname().nodename, device.index))
        is_on = os.environ.get(_SWITCH) != "0" and os.environ.get("NCCL_P2P_DISABLE") != "1"
        is_reachable = all(  # the barrier is a compare-and-swap on each peer's memory
            host == os.uname().nodename and has_peer_atomics(device.index, index)
            for host, index in places
        )
        if not all(on_all_ranks(is_on and is_reachable)):
            return None
        gather = None
        problem = None
        try:
            gather = SymmetricGather(process_group, device)
        except RuntimeError as error:
            problem = str(error)
        problem = next(filter(None, on_all_ranks(problem)), None)
        if gather and not problem and not all(on_all_ranks(gather._agrees_with_nccl())):
            problem = "its results are not NCCL's"
        if problem:
            logger.warning(f"decoding gathers with NCCL, as symmetric memory failed: {problem}")
            return None
        logger.warning("decoding gathers through symmetric memory, which agrees with NCCL")
        return gather

    @contextmanager
    def active(self) -> Iterator[None]:
        """Have the group's small all-gathers come here. They then have no backward pass."""
        self._handle.barrier()  # a CUDA graph's replay may begin with the slot that it ended with
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def _exchange(self, x: Tensor) -> list[Tensor]:
        self._slot = 1 - self._slot
        parts = [
            buffer[self._slot, : x.nbytes].view(x.dtype).view(x.shape) for buffer in self._buffers
        ]
        parts[self._handle.rank].copy_(x)
        self._handle.barrier()
        return parts

    def _agrees_with_nccl(self) -> bool:
        """Compare gathers that follow each other without a pause, so that a race would show."""
        device = self._own.device
        rng = torch.Generator(device).manual_seed(self._handle.rank)
        sizes = [4, 1000, _SLOT_BYTES // 4] * 2
        parts = [torch.randn(size, generator=rng, device=device) for size in sizes]
        with self.active():
            found = torch.cat([torch.stack(self._exchange(part)) for part in parts], dim=1)
        expected = torch.empty_like(found)
        dist.all_gather_into_tensor(expected.flatten(), torch.cat(parts), self._process_group)
        return torch.equal(found, expected)


def exchange_if_active(x: Tensor, process_group: Any) -> list[Tensor] | None:
    """Return views of every rank's x, to be copied at once, or None if NCCL is to gather it."""
    gather = _active.get()
    if gather is None or gather._process_group is not process_group or x.nbytes > _SLOT_BYTES:
        return None
    return gather._exchange(x)

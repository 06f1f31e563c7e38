"""Keep Adam's moments in host memory, and stream them through the device for a step."""

import math
import mmap
from collections.abc import Iterator, Sequence
from itertools import cycle

import torch

from rlmesh.kernels import nvidia
from rlmesh.kernels.adamw import AdamWStep, AdamWTensors
from rlmesh.kernels.registry import Kernels

_PIECE_SIZE = 1 << 21  # elements: enough to keep the link busy, and little of the device's memory
_NUM_STREAMS = 3  # so that one piece can come, one be updated and one go back at the same time


def zeros_on_host(shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    """Return fp32 tensors of these shapes, which on NVIDIA's GPUs are pinned."""
    sizes = [math.prod(shape) for shape in shapes]
    # Pages of their own, as no page may be pinned twice.
    pages = mmap.mmap(-1, 4 * max(sum(sizes), 1), mmap.MAP_PRIVATE)
    memory = torch.frombuffer(pages, dtype=torch.float32)
    if nvidia.is_present():
        nvidia.pin(memory)
    parts = memory[: sum(sizes)].split(sizes)
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def step_offloaded(kernels: Kernels, tensors: Sequence[AdamWTensors], step: AdamWStep) -> None:
    """Take an AdamW step on the device, and return once the moments are back on the host."""
    device = tensors[0].weight.device
    streams = [torch.Stream(device) for _ in range(_NUM_STREAMS)]
    for stream in streams:
        stream.wait_stream(torch.accelerator.current_stream(device))
    for (weight, grad, *on_host), stream in zip(_pieces(tensors), cycle(streams)):
        with stream:
            on_device = [moment.to(device, non_blocking=True) for moment in on_host]
            kernels.adamw([AdamWTensors(weight, grad, *on_device)], step)
            for stored, moment in zip(on_host, on_device, strict=True):
                stored.copy_(moment, non_blocking=True)
    for stream in streams:
        stream.synchronize()


def _pieces(tensors: Sequence[AdamWTensors]) -> Iterator[tuple[torch.Tensor, ...]]:
    for whole in tensors:
        yield from zip(*(tensor.view(-1).split(_PIECE_SIZE) for tensor in whole), strict=True)

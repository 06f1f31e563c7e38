"""Read stacked experts that are stored in MXFP4, as gpt-oss's are published.

A weight [experts, inputs, outputs] is stored as two uint8 tensors. Its blocks
[experts, outputs, inputs / 32, 16] hold two E2M1 numbers in a byte, the first in the low half. Its
scales [experts, outputs, inputs / 32] hold each block's exponent of 2, plus 127.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlmesh.errors import ConfigError

BLOCKS_SUFFIX = "_blocks"
SCALES_SUFFIX = "_scales"
_BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


def check_stored(readers: dict[str, Any], name: str, shape: torch.Size, folder: Path) -> None:
    """Raise ConfigError unless the folder has the blocks and scales of a weight of this shape."""
    if len(shape) != 3 or shape[1] % _BLOCK:
        raise ConfigError(f"{folder}: {name} is {list(shape)}, which cannot be read from MXFP4")
    num_experts, num_inputs, num_outputs = shape
    scales_shape = [num_experts, num_outputs, num_inputs // _BLOCK]
    shapes = {BLOCKS_SUFFIX: [*scales_shape, _BLOCK // 2], SCALES_SUFFIX: scales_shape}
    for suffix, expected in shapes.items():
        part = name + suffix
        stored = readers[part].get_slice(part) if part in readers else None
        if stored is None or stored.get_shape() != expected or stored.get_dtype() != "U8":
            raise ConfigError(f"{folder}: {name} is MXFP4, and needs {part}: uint8 {expected}")


def read_experts(
    readers: dict[str, Any], name: str, experts: range, device: torch.device
) -> Tensor:
    """Return these experts' weights [experts, inputs, outputs], exactly, in bf16."""
    blocks = readers[name + BLOCKS_SUFFIX].get_slice(name + BLOCKS_SUFFIX)
    scales = readers[name + SCALES_SUFFIX].get_slice(name + SCALES_SUFFIX)
    _, num_outputs, num_blocks = scales.get_shape()
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.bfloat16, device=device)
    numbers = torch.cat([magnitudes, -magnitudes])
    pairs = torch.stack([numbers.repeat(16), numbers.repeat_interleave(16)], 1)  # for each byte
    powers = numbers.new_tensor([2.0 ** (byte - 127) for byte in range(255)] + [torch.nan])
    weights = numbers.new_empty(len(experts), num_outputs, num_blocks, _BLOCK)
    for weight, expert in zip(weights, experts, strict=True):  # one at a time, to save memory
        values = _look_up(pairs.view(torch.int32), blocks[expert]).view(torch.bfloat16)
        torch.mul(values, _look_up(powers, scales[expert])[..., None], out=weight)
    return weights.flatten(2).mT


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    flat_indices = indices.to(table.device).flatten().int()
    return table.flatten().index_select(0, flat_indices).view(indices.shape)

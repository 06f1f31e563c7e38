"""A checksum of the trained master weights that is the same on every layout.

Each row's bits are added up as integers, and multiplied by an odd number that depends only on the
row's Hugging Face name and index. The digest is the sum of those products. Integer sums that wrap
do not depend on their order, and so neither on which rank holds which rows.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlmesh.models.decoder import Decoder
from rlmesh.models.state_dict import deduplicated, sharded_state_dict
from rlmesh.parallel.sharded_tensor import ShardedTensor

_MODULUS = 1 << 53  # so that a program that reads metrics as floats loses no bit


class WeightsDigest:
    """Computes one rank's part of the digest, with one reduction for each parameter."""

    @torch.no_grad()
    def __init__(self, decoder: Decoder) -> None:
        """Make the coefficients. FSDP must not have gathered any weight."""
        self._parameters = [p for p in decoder.parameters() if p.requires_grad]
        shapes = [(*_rows(parameter).shape[:-1], 1) for parameter in self._parameters]
        num_rows = sum(map(math.prod, shapes))

        # Copies of another rank's rows, and the vocabulary's padding, keep a coefficient of 0.
        coefficients = torch.zeros(num_rows, dtype=torch.int64)
        views = dict(zip(map(id, self._parameters), _split(coefficients, shapes), strict=True))
        named = sharded_state_dict(decoder, lambda parameter: views.get(id(parameter)))
        for name, shard in deduplicated(named).items():
            shard.tensor.copy_(_coefficients(name, shard))
        self._coefficients = coefficients.to(decoder.device)
        self._row_sums = torch.zeros(num_rows, dtype=torch.int32, device=decoder.device)
        self._outputs = _split(self._row_sums, shapes)

    @torch.no_grad()
    def part(self) -> int:
        """Return this rank's part for `combine`. It needs no other rank."""
        for parameter, output in zip(self._parameters, self._outputs, strict=True):
            bits = _rows(parameter).view(torch.int32)
            torch.sum(bits, dim=-1, keepdim=True, dtype=torch.int32, out=output)
        return int((self._row_sums * self._coefficients).sum())


def combine(parts: Iterable[int]) -> int:
    """Return the digest, given every rank's part."""
    return sum(parts) % _MODULUS


def _rows(parameter: Any) -> Tensor:
    """Return this rank's shard. Each element of a vector is a row, as ranks may divide those."""
    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    return local if local.dim() > 1 else local[:, None]


def _split(flat: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _coefficients(name: str, shard: ShardedTensor) -> Tensor:
    """Return an odd int64 for each of the shard's rows, by SplitMix64 of its name and index.

    Run folders hold digests, so these may never be computed differently.
    """
    shape = shard.tensor.shape
    first_row = shard.start * math.prod(shape[1:])  # stacked experts have many rows each
    seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
    rows = np.arange(first_row, first_row + shape.numel(), dtype=np.uint64)
    mixed = rows * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return torch.from_numpy((mixed | np.uint64(1)).view(np.int64)).view(shape)

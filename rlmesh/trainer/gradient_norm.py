"""The norm of the whole model's gradient, with the same bits on any layout.

No layout divides a row of a weight. Each row's squares are summed in a fixed order, and the rows'
sums exactly, as integers.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor, nn

from rlmesh.models.decoder import Decoder
from rlmesh.models.state_dict import deduplicated, sharded_state_dict
from rlmesh.parallel.sharded_tensor import local_rows

_MANTISSA_BITS = 23
_NUM_EXPONENTS = 256  # of fp32, the last of which is that of infinity and NaN
_EXPONENT_OF_UNIT = 127 + _MANTISSA_BITS  # at which the mantissa counts ones


class GradientNorm:
    def __init__(self, decoder: Decoder, parameters: Sequence[nn.Parameter]) -> None:
        self._kernels = decoder.kernels
        self._world = decoder.ranks.world
        # A row counts on the first rank that has it, unless it is padding.
        masks = {
            id(p): torch.zeros(_row_shape(local_rows(p)[0]), dtype=torch.bool) for p in parameters
        }
        for shard in deduplicated(sharded_state_dict(decoder, lambda p: masks.get(id(p)))).values():
            shard.tensor.fill_(True)
        self._counts = torch.cat([mask.flatten() for mask in masks.values()]).to(decoder.device)

    def of(self, gradients: Sequence[Tensor]) -> float:
        """Return the norm in fp32, from this rank's shards. All ranks call this together."""
        squares = torch.cat([self._row_squares(gradient) for gradient in gradients])
        bits = squares.where(self._counts, 0).view(torch.int32).long()
        exponents = (bits >> _MANTISSA_BITS) % _NUM_EXPONENTS
        mantissas = bits % (1 << _MANTISSA_BITS) + ((exponents > 0).long() << _MANTISSA_BITS)
        own_sums = bits.new_zeros(_NUM_EXPONENTS).index_add_(0, exponents, mantissas)
        by_rank = self._world.all_gather_object(own_sums.cpu().numpy())
        *sums, not_finite = np.sum(by_rank, axis=0).tolist()
        if not_finite:
            return math.nan
        total = sum(mantissa << max(exponent, 1) for exponent, mantissa in enumerate(sums))
        return float(np.float32(math.sqrt(Fraction(total, 1 << _EXPONENT_OF_UNIT))))

    def _row_squares(self, gradient: Tensor) -> Tensor:
        if gradient.dim() == 1 or not gradient.numel():
            return gradient.flatten().square()
        return self._kernels.row_squares(gradient.flatten(0, -2))


def _row_shape(weight: Tensor) -> tuple[int, ...]:
    """Return the shape of one value for each row. Each element of a vector is a row."""
    return (*weight.shape[:-1], 1) if weight.dim() > 1 else (len(weight),)

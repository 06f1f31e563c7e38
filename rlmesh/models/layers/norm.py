"""The RMS norms between blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rounding import cast_weight
from rlmesh.models.layers.block import scaled
from rlmesh.models.layers.locations import Location, replicated
from rlmesh.parallel.collectives import RankGroup


@dataclass(frozen=True, kw_only=True)
class NormSpec:
    name: str  # of its module
    size: int
    eps: float
    offset: float = 0.0  # is added to the weight
    residual_scale: float = 1.0  # multiplies the block's output that this norm adds


class RMSNorm(nn.Module):
    """An RMS norm that first adds the previous block's output to the fp32 residual stream."""

    def __init__(self, spec: NormSpec, kernels: Kernels, tp: RankGroup) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = kernels
        self.tp = tp
        self.weight = nn.Parameter(torch.empty(spec.size))

    def forward(
        self, hidden: Tensor, residual: Tensor, fp8_out: Quantized | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the normalised sum and the new residual. `fp8_out` gets the former in FP8."""
        spec = self.spec
        hidden = scaled(hidden, spec.residual_scale)
        return self.kernels.add_rms_norm(
            hidden, residual, self.weight, spec.eps, fp8_out, spec.offset
        )

    def normalize(self, x: Tensor) -> Tensor:
        """Return x [..., size] normalised, without adding anything to it."""
        weight = cast_weight(self.weight, self.kernels.dtype)
        return self.kernels.rms_norm(x, weight, self.spec.eps, self.spec.offset)

    def locations(self) -> Iterator[Location]:
        yield replicated(f"{self.spec.name}.weight", self.weight, self.tp)

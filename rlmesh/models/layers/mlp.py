"""The dense gated MLP."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.swiglu import SILU, Activation
from rlmesh.models.layers.block import Block, BlockSpec, ForwardContext
from rlmesh.models.layers.linear import Linear
from rlmesh.models.layers.locations import Location
from rlmesh.parallel.sharded_tensor import ShardSpec
from rlmesh.parallel.sharding import Ranks


@dataclass(frozen=True, kw_only=True)
class MLPSpec(BlockSpec):
    name: str = "mlp"
    intermediate_size: int
    bias: bool = False
    activation: Activation = SILU
    is_stored_fused: bool = False  # the folder has one gate_up_proj, as Phi's does

    def build(self, kernels: Kernels, ranks: Ranks) -> "MLP":
        return MLP(self, kernels, ranks)

    def sharded_sizes(self) -> dict[str, int]:
        return {"hidden_size": self.hidden_size, "intermediate_size": self.intermediate_size}

    def num_parameters(self, active_only: bool) -> int:
        return 3 * self.intermediate_size * self.hidden_size


class MLP(Block):
    def __init__(self, spec: MLPSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        tp = ranks.tp
        self.spec = spec
        self.kernels = kernels
        self.tp = tp
        up_shard = ShardSpec.split(spec.intermediate_size, tp)
        down_shard = ShardSpec.split(spec.hidden_size, tp)
        num_fused = 2 if spec.is_stored_fused else 1
        self.gate_up_proj = Linear(
            spec.hidden_size, [up_shard] * 2, spec.bias, kernels, tp, num_fused
        )
        self.down_proj = Linear(spec.intermediate_size, [down_shard], spec.bias, kernels, tp)

    def forward(self, x: Tensor, fp8_x: Quantized | None, context: ForwardContext) -> Tensor:
        x = self.gate_up_proj(x, fp8_x)
        # Under TP, the activation can only be quantised after its all-gather.
        fp8_activation = None
        if self.tp.size == 1:
            fp8_activation = self.kernels.fp8_buffer(len(x), self.spec.intermediate_size, x.device)
        x = self.kernels.swiglu(x, fp8_activation, self.spec.activation)
        return self.down_proj.between_gathers(x, fp8_activation)

    def locations(self) -> Iterator[Location]:
        modules = ["gate_up_proj"] if self.spec.is_stored_fused else ["gate_proj", "up_proj"]
        yield from self.gate_up_proj.locations(*modules)
        yield from self.down_proj.locations("down_proj")

    def projections(self) -> list[Linear]:
        return [self.gate_up_proj, self.down_proj]

    def activation_bytes_per_token(self) -> int:
        return 4 * self.spec.intermediate_size // self.tp.size + 2 * self.spec.intermediate_size

"""The routed experts that one rank holds, and their matmuls.

Shapes: T tokens, k experts for each token, D the hidden size, E this rank's experts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rounding import rounded
from rlmesh.kernels.swiglu import SILU, Activation
from rlmesh.models.layers.expert_gradients import ExpertGradients
from rlmesh.models.layers.linear import PEFT_NAMES, QuantizableModule, has_fp32_grad
from rlmesh.models.layers.locations import Location
from rlmesh.models.layers.permute import Permute
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharded_tensor import ShardSpec
from rlmesh.parallel.sharding import Ranks

# How transformers holds experts in memory, and some publishers store them.
STACKED_NAMES = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    hidden_size: int
    intermediate_size: int  # of one expert
    num_experts: int
    activation: Activation = SILU
    bias: bool = False  # only for stacked experts: each name with "_bias" after it
    # If the folder has one tensor for all experts: the names of that for gate and up, and for down.
    stacked_names: tuple[str, str] | None = None
    transposed: bool = False  # the stacked tensors are [experts, inputs, outputs]


class _GroupedMatmul(torch.autograd.Function):
    """Multiplies rows that are sorted by expert, each by its expert's weight, and adds its bias.

    As in a linear layer, master weights are rounded on the way in and get an unrounded gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        biases: Tensor | None,
        rows: "_Rows",
        experts: "Experts",
        names: tuple[str, str | None],
        fp8: tuple[Quantized, Quantized | None] | None,
    ) -> Tensor:
        kernels = experts.kernels
        ctx.arguments = (rows, experts, names)
        ctx.weights = weights
        ctx.fuse_grad_accumulation = experts.fuse_grad_accumulation
        if biases is not None:
            biases = rounded(biases, x.dtype)
        if fp8 is not None:
            ctx.save_for_backward(x, weights)
            return kernels.fp8_grouped_matmul(x, fp8[0], rows.expert_ends, fp8[1], biases)
        weights = rounded(weights, x.dtype)
        ctx.save_for_backward(x, weights)
        return kernels.grouped_matmul(x, weights, rows.expert_ends, biases)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        (expert_ends, gradients), experts, (weights_name, biases_name) = ctx.arguments
        kernels = experts.kernels
        _, needs_d_weights, needs_d_biases, *_ = ctx.needs_input_grad
        d_weights = None
        d_biases = None
        if needs_d_weights and gradients is not None:
            gradients.add(experts.masters[weights_name], d_out, x)
        elif ctx.fuse_grad_accumulation and has_fp32_grad(ctx.weights, x.dtype):
            kernels.grouped_weight_grad(d_out, x, expert_ends, ctx.weights.grad)
        elif needs_d_weights:
            d_weights = kernels.grouped_weight_grad(d_out, x, expert_ends)
        if needs_d_biases:  # a bias is a weight whose input is 1, here 16 times for alignment
            ones = x.new_ones(len(x), 16)
            if gradients is not None:
                gradients.add(experts.masters[biases_name], d_out, ones)
            else:
                d_biases = kernels.grouped_weight_grad(d_out, ones, expert_ends)[..., 0]
        d_x = kernels.grouped_matmul(d_out, weights.to(x.dtype).mT, expert_ends)
        return d_x, d_weights, d_biases, None, None, None, None


class _Rows(NamedTuple):
    """How a pass's rows, which are sorted by expert, divide."""

    expert_ends: Tensor
    gradients: ExpertGradients | None  # None on one rank, and in a pass without gradients


class Experts(QuantizableModule):
    """This rank's experts: gated MLPs whose weights are stacked on a first dimension."""

    def __init__(self, spec: ExpertsSpec, kernels: Kernels, ranks: Ranks) -> None:
        hidden_size = spec.hidden_size
        intermediate_size = spec.intermediate_size
        # FP8 blocks follow the folder's tensors, in which gate and up are either one or two.
        if spec.stacked_names:
            gate_up_shards = [ShardSpec.replicated(2 * intermediate_size)]
        else:
            gate_up_shards = [ShardSpec.replicated(intermediate_size)] * 2
        down_shards = [ShardSpec.replicated(hidden_size)]
        super().__init__({"gate_up_proj": gate_up_shards, "down_proj": down_shards}, RankGroup())
        self.kernels = kernels
        self.spec = spec
        self.ranks = ranks
        # The parameters as allocated. During a pass, FSDP puts gathered ones in their place.
        self.masters: dict[str, Tensor] = {}
        self.shard = ShardSpec.split(spec.num_experts, ranks.ep)
        num_experts = self.shard.size
        self.gate_up_proj = nn.Parameter(
            torch.empty(num_experts, 2 * intermediate_size, hidden_size)
        )
        self.down_proj = nn.Parameter(torch.empty(num_experts, hidden_size, intermediate_size))
        self.gate_up_bias = None
        self.down_bias = None
        if spec.bias:
            self.gate_up_bias = nn.Parameter(torch.empty(num_experts, 2 * intermediate_size))
            self.down_bias = nn.Parameter(torch.empty(num_experts, hidden_size))
        self.lora_a = nn.ParameterDict()  # [E, rank, inputs], by the name of the weight
        self.lora_b = nn.ParameterDict()  # [E, outputs, rank]
        self.lora_scale = 1.0

    def add_adapters(self, ranks: Sequence[int], scale: float) -> None:
        """Give each expert adapters of these ranks on gate_up_proj and down_proj. 0 is none."""
        self.lora_scale = scale
        for name, rank in zip(self.weight_shards, ranks, strict=True):
            if rank:
                num_experts, out_features, in_features = self.get_parameter(name).shape
                self.lora_a[name] = nn.Parameter(torch.empty(num_experts, rank, in_features))
                self.lora_b[name] = nn.Parameter(torch.empty(num_experts, out_features, rank))

    def forward(
        self, x: Tensor, expert_ids: Tensor, microbatches: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run each token of x [T, D] through its experts, `expert_ids` [T, k].

        Returns the outputs [T * k, D], sorted by expert, and each token's rows of them [T, k].
        The id E marks padding, whose output is undefined. For gradients on several ranks,
        `microbatches` [T] has the DP rank of each token.
        """
        kernels = self.kernels
        token_rows, order, expert_ends = kernels.sort(expert_ids.flatten(), self.shard.size)
        token_rows = token_rows.view_as(expert_ids)
        tokens = order // expert_ids.shape[1]
        gradients = None
        if microbatches is not None:
            labels = (expert_ids.flatten()[order], microbatches[tokens])
            gradients = ExpertGradients(*labels, self.shard.size, self.ranks, kernels)
        rows = _Rows(expert_ends, gradients)
        x = Permute.apply(x, tokens, token_rows, kernels)
        x = self._project("gate_up_proj", "gate_up_bias", x, rows, None)
        fp8_x = kernels.fp8_buffer(len(x), x.shape[1] // 2, x.device)
        x = kernels.swiglu(x, fp8_x, self.spec.activation)
        return self._project("down_proj", "down_bias", x, rows, fp8_x), token_rows

    def locations(self) -> Iterator[Location]:
        """Yield the experts' tensors, with names relative to their block's."""
        yield from self._weight_locations()
        for name in self.lora_a:
            for matrix, suffix in PEFT_NAMES.items():
                parameter = self.get_parameter(f"{matrix}.{name}")
                yield Location(f"experts.{name}.{suffix}", parameter, 0, self.shard)

    def _project(
        self, name: str, bias_name: str, x: Tensor, rows: _Rows, fp8_x: Quantized | None
    ) -> Tensor:
        """Multiply each row of x by its expert's weight of that name, with any adapter."""

        def matmul(x: Tensor, name: str, bias_name: str | None = None) -> Tensor:
            biases = None if bias_name is None else getattr(self, bias_name)
            fp8 = (self.fp8[name], fp8_x) if name in self.fp8 else None
            weights = self.get_parameter(name)
            return _GroupedMatmul.apply(x, weights, biases, rows, self, (name, bias_name), fp8)

        out = matmul(x, name, bias_name)
        if name not in self.lora_a:
            return out
        return out + matmul(matmul(x, f"lora_a.{name}") * self.lora_scale, f"lora_b.{name}")

    def _weight_locations(self) -> Iterator[Location]:
        gate_up = self.gate_up_proj
        down = self.down_proj
        if self.spec.stacked_names:
            biases = (self.gate_up_bias, self.down_bias)
            tensors = zip(self.spec.stacked_names, (gate_up, down), biases, strict=True)
            for name, weight, bias in tensors:
                yield Location(name, weight, 0, self.shard, transposed=self.spec.transposed)
                if bias is not None:
                    yield Location(f"{name}_bias", bias, 0, self.shard)
            return
        up_shard = ShardSpec.replicated(self.spec.intermediate_size)
        down_shard = ShardSpec.replicated(self.spec.hidden_size)
        gate_rows = slice(up_shard.size)
        up_rows = slice(up_shard.size, None)
        for index in range(self.shard.size):
            name = f"experts.{self.shard.start + index}"
            yield Location(f"{name}.gate_proj.weight", gate_up, index, up_shard, gate_rows)
            yield Location(f"{name}.up_proj.weight", gate_up, index, up_shard, up_rows)
            yield Location(f"{name}.down_proj.weight", down, index, down_shard, slice(None))

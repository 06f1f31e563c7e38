"""Gated DeltaNet, a token mixer whose state has a fixed size. Each TP rank has its own heads."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from rlmesh.errors import ConfigError
from rlmesh.kernels.delta_net.mixer import TRITON_HEAD_DIMS, state_shapes
from rlmesh.kernels.delta_net.types import DeltaNetHeads, DeltaNetState, DeltaNetWeights
from rlmesh.kernels.ordered import broadcast
from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rounding import cast_weight
from rlmesh.kernels.state_metadata import NO_SLOT, StateMetadata
from rlmesh.models.layers.block import Block, BlockSpec, ForwardContext, StateCache
from rlmesh.models.layers.linear import Linear
from rlmesh.models.layers.locations import Location, part_of, replicated
from rlmesh.models.layers.trial import NUM_TOKENS, Trial
from rlmesh.parallel.columns import ColumnShards
from rlmesh.parallel.sharded_tensor import ShardSpec
from rlmesh.parallel.sharding import Ranks


def _delta_rule_is_invariant(trial: Trial) -> bool:
    """Compare a batch of two sequences with the first alone, cut into pieces."""
    heads = DeltaNetHeads(num_key_heads=1, num_value_heads=3, key_dim=128, value_dim=128)
    shapes = [(heads.conv_size, 4), (3,), (3,), (heads.value_dim,)]
    weights = DeltaNetWeights(*(trial.randn(*shape) for shape in shapes))
    qkvz = trial.randn(NUM_TOKENS, heads.conv_size + heads.value_size)
    ba = trial.randn(NUM_TOKENS, 2 * heads.num_value_heads)
    window, matrix, pending = (
        trial.randn(1, *shape, dtype=torch.float32) for shape in state_shapes(heads, 4)
    )
    state = DeltaNetState(window.to(trial.dtype), matrix, pending)

    def mix(rows: slice, metadata: StateMetadata) -> Tensor:
        return trial.kernels.gated_delta_net(
            qkvz[rows].clone(), ba[rows].clone(), weights, 1e-6, heads, metadata, state
        )

    no_slots = [NO_SLOT, NO_SLOT]
    both = StateMetadata.of([100, NUM_TOKENS - 100], no_slots, no_slots, trial.device)
    whole = mix(slice(None), both)
    for start, stop in pairwise([0, 1, 2, 19, 99, 100]):
        piece = StateMetadata.of([stop - start], [0 if start else NO_SLOT], [0], trial.device)
        if not torch.equal(mix(slice(start, stop), piece), whole[start:stop]):
            return False
    return True


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNetSpec(BlockSpec):
    kernel_checks: ClassVar = {"delta rule": _delta_rule_is_invariant}

    name: str = "linear_attn"
    heads: DeltaNetHeads
    conv_taps: int
    norm_eps: float
    # The folder has in_proj_qkvz and in_proj_ba, with the rows of each key head together, as
    # Qwen3-Next's does. Otherwise it has in_proj_qkv, in_proj_z, in_proj_b and in_proj_a.
    is_stored_by_head: bool = False

    def build(self, kernels: Kernels, ranks: Ranks) -> "GatedDeltaNet":
        dims = {"key": self.heads.key_dim, "value": self.heads.value_dim}
        for kind, dim in dims.items():
            if kernels.fused and dim not in TRITON_HEAD_DIMS:
                raise ConfigError(
                    f"linear_{kind}_head_dim={dim} is not supported by the Triton kernels, which "
                    f"take {', '.join(map(str, TRITON_HEAD_DIMS))}; use kernels='torch-fp32'"
                )
        return GatedDeltaNet(self, kernels, ranks)

    def sharded_sizes(self) -> dict[str, int]:
        return {"linear key heads": self.heads.num_key_heads, "hidden_size": self.hidden_size}

    def num_parameters(self, active_only: bool) -> int:
        heads = self.heads
        rows = heads.conv_size + 2 * heads.value_size + 2 * heads.num_value_heads
        return rows * self.hidden_size + heads.conv_size * self.conv_taps

    def context_flops(self, positions: range) -> int:
        # Each element of the state is decayed, read twice and updated.
        return 7 * len(positions) * self.heads.value_size * self.heads.key_dim


class GatedDeltaNet(Block):
    def __init__(self, spec: GatedDeltaNetSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        tp = ranks.tp
        self.spec = spec
        self.kernels = kernels
        self.tp = tp
        whole = spec.heads
        self.heads = heads = whole._replace(  # on this rank
            num_key_heads=whole.num_key_heads // tp.size,
            num_value_heads=whole.num_value_heads // tp.size,
        )
        dtypes = (kernels.dtype, torch.float32, torch.float32)
        self.cache = StateCache(state_shapes(heads, spec.conv_taps), dtypes)

        key_shard = ShardSpec.split(whole.key_size, tp)
        value_shard = ShardSpec.split(whole.value_size, tp)
        self.conv_shards = [key_shard, key_shard, value_shard]
        self.gate_shard = ShardSpec.split(whole.num_value_heads, tp)
        if spec.is_stored_by_head:
            qkvz_shards = [ShardSpec.split(whole.conv_size + whole.value_size, tp)]
            ba_shards = [ShardSpec.split(2 * whole.num_value_heads, tp)]
            num_fused = 1
        else:
            qkvz_shards = [*self.conv_shards, value_shard]
            ba_shards = [self.gate_shard, self.gate_shard]
            num_fused = 3
        self.in_proj_qkvz = Linear(spec.hidden_size, qkvz_shards, False, kernels, tp, num_fused)
        self.in_proj_ba = Linear(spec.hidden_size, ba_shards, False, kernels, tp)
        self.conv_weight = nn.Parameter(torch.empty(heads.conv_size, 1, spec.conv_taps))
        self.a_log = nn.Parameter(torch.empty(heads.num_value_heads))
        self.dt_bias = nn.Parameter(torch.empty(heads.num_value_heads))
        self.norm_weight = nn.Parameter(torch.empty(heads.value_dim))
        out_shard = ShardSpec.split(spec.hidden_size, tp)
        self.out_proj = Linear(whole.value_size, [out_shard], False, kernels, tp)

    def forward(self, x: Tensor, fp8_x: Quantized | None, context: ForwardContext) -> Tensor:
        heads = self.heads
        tp = self.tp
        qkvz = self.in_proj_qkvz(x, fp8_x)
        ba = self.in_proj_ba(x)
        if self.spec.is_stored_by_head:
            head_values = heads.values_per_key * heads.value_dim
            qkvz = _by_part(qkvz, [heads.key_dim, heads.key_dim, head_values, head_values])
            ba = _by_part(ba, [heads.values_per_key, heads.values_per_key])
        parameters = (self.conv_weight.flatten(1), self.a_log, self.dt_bias, self.norm_weight)
        conv_weight, a_log, dt_bias, norm_weight = (cast_weight(p, x.dtype) for p in parameters)
        if norm_weight.requires_grad:  # so that all ranks' heads are summed in one order
            num_heads = self.spec.heads.num_value_heads
            all_heads = broadcast(norm_weight.float(), (1, num_heads, heads.value_dim))
            norm_weight = ColumnShards.even(tp, num_heads).own(all_heads)[0]
        weights = DeltaNetWeights(conv_weight, a_log, dt_bias, norm_weight.to(x.dtype))
        state = None if context.cache is None else DeltaNetState(*context.cache)
        # Under TP, the result can only be quantised after its all-gather.
        fp8_mixed = None
        if tp.size == 1:
            fp8_mixed = self.kernels.fp8_buffer(len(x), heads.value_size, x.device)
        mixed = self.kernels.gated_delta_net(
            qkvz, ba, weights, self.spec.norm_eps, heads, context.state_metadata, state, fp8_mixed
        )
        return self.out_proj.between_gathers(mixed, fp8_mixed)

    def locations(self) -> Iterator[Location]:
        if self.spec.is_stored_by_head:
            yield from self.in_proj_qkvz.locations("in_proj_qkvz")
            yield from self.in_proj_ba.locations("in_proj_ba")
        else:
            yield from self.in_proj_qkvz.locations("in_proj_qkv", "in_proj_z")
            yield from self.in_proj_ba.locations("in_proj_b", "in_proj_a")
        row = 0
        for index, shard in enumerate(self.conv_shards):
            yield Location(f"{part_of('conv1d', index)}.weight", self.conv_weight, row, shard)
            row += shard.size
        yield Location("A_log", self.a_log, 0, self.gate_shard)
        yield Location("dt_bias", self.dt_bias, 0, self.gate_shard)
        yield replicated("norm.weight", self.norm_weight, self.tp)
        yield from self.out_proj.locations("out_proj")

    def projections(self) -> list[Linear]:
        # b and a have one row for each head, and stay in bf16 in the published FP8 models too.
        return [self.in_proj_qkvz, self.out_proj]

    def activation_bytes_per_token(self) -> int:
        heads = self.heads
        # q, k and v; z, the readouts and the errors; b and a; and out_proj's input.
        own_heads = heads.conv_size + 3 * heads.value_size + 2 * heads.num_value_heads
        return 2 * (own_heads + self.spec.heads.value_size)


def _by_part(x: Tensor, sizes: list[int]) -> Tensor:
    """Reorder columns that go head by head, each with parts of these sizes, to go part by part."""
    parts = x.unflatten(1, (-1, sum(sizes))).split(sizes, dim=2)
    return torch.cat([part.flatten(1) for part in parts], dim=1)

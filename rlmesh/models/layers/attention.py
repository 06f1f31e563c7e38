"""Causal grouped-query attention with RoPE. Each TP rank computes its own heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rope import CacheWrite, QKNorm
from rlmesh.kernels.rounding import cast_weight
from rlmesh.kernels.swiglu import SIGMOID
from rlmesh.models.layers.block import (
    AttentionKind,
    AttentionShape,
    Block,
    BlockSpec,
    ForwardContext,
    RopeSpec,
    TokenCache,
    num_query_key_pairs,
)
from rlmesh.models.layers.linear import Linear
from rlmesh.models.layers.locations import Location
from rlmesh.parallel.columns import ColumnShards
from rlmesh.parallel.sharded_tensor import ShardSpec
from rlmesh.parallel.sharding import Ranks


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    name: str = "self_attn"
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec | None  # it may rotate only the start of each head
    window: int = 0  # a query sees this many keys, its own included; 0 is all
    qk_norm_eps: float | None = None  # if given, each query and key head is RMS-normalised
    qk_norm_offset: float = 0.0  # is added to those norms' weights
    qkv_bias: bool = False
    out_bias: bool = False
    sinks: bool = False  # each head has a learned logit that joins its softmax, as in gpt-oss
    # In q_proj, each query head is followed by a gate, whose sigmoid multiplies the head's output.
    output_gate: bool = False
    is_stored_fused: bool = False  # the folder has one qkv_proj, as Phi's does

    def build(self, kernels: Kernels, ranks: Ranks) -> "Attention":
        return Attention(self, kernels, ranks)

    def sharded_sizes(self) -> dict[str, int]:
        return {"heads": self.num_heads, "hidden_size": self.hidden_size}

    def kv_head_counts(self) -> set[int]:
        return {self.num_kv_heads}

    def attention_shape(self) -> AttentionShape:
        return AttentionShape(self.head_dim, has_window=self.window > 0, has_sinks=self.sinks)

    def num_parameters(self, active_only: bool) -> int:
        num_heads = (3 if self.output_gate else 2) * self.num_heads + 2 * self.num_kv_heads
        return num_heads * self.head_dim * self.hidden_size

    def context_flops(self, positions: range) -> int:
        return 4 * num_query_key_pairs(positions, self.window) * self.num_heads * self.head_dim


class Attention(Block):
    attention_kind: AttentionKind

    def __init__(self, spec: AttentionSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        tp = ranks.tp
        self.spec = spec
        self.kernels = kernels
        self.tp = tp
        self.num_heads = spec.num_heads // tp.size  # on this rank
        self.num_kv_heads = max(spec.num_kv_heads // tp.size, 1)
        self.rope = spec.rope
        self.attention_kind = AttentionKind(self.num_heads // self.num_kv_heads, spec.window)
        self.cache = TokenCache(((self.num_kv_heads, spec.head_dim),) * 2, spec.window)
        self.kv_copies = ranks.copies_of(spec.num_kv_heads)

        num_fused = 3 if spec.is_stored_fused else 1
        self.qkv_proj = Linear(
            spec.hidden_size, self._qkv_shards(), spec.qkv_bias, kernels, tp, num_fused
        )
        self.qk_norm = None
        if spec.qk_norm_eps is not None:  # row 0 is q_norm's weight, and row 1 is k_norm's
            self.qk_norm = nn.Parameter(torch.empty(2, spec.head_dim))
        self.sinks = nn.Parameter(torch.empty(self.num_heads)) if spec.sinks else None
        out_shards = [ShardSpec.split(spec.hidden_size, tp)]
        self.o_proj = Linear(spec.num_heads * spec.head_dim, out_shards, spec.out_bias, kernels, tp)

    def forward(self, x: Tensor, fp8_x: Quantized | None, context: ForwardContext) -> Tensor:
        qkv = self._project(x, fp8_x)
        gate = None
        if self.spec.output_gate:
            queries_and_gates, kv = qkv.split([2 * self.num_heads, 2 * self.num_kv_heads], dim=1)
            queries, gate = queries_and_gates.unflatten(1, (-1, 2)).unbind(2)
            qkv = torch.cat([queries, kv], dim=1)
        q, k, v = self._rotate(qkv, context)
        return self._attend(q, k, v, context, gate)

    def locations(self) -> Iterator[Location]:
        spec = self.spec
        if self.qk_norm is not None:
            shard = ShardSpec.replicated(spec.head_dim, self.tp)
            for row, norm in enumerate(["q_norm", "k_norm"][: len(self.qk_norm)]):
                yield Location(f"{norm}.weight", self.qk_norm, row, shard, inner=slice(None))
        if self.sinks is not None:
            yield Location("sinks", self.sinks, 0, ShardSpec.split(spec.num_heads, self.tp))
        modules = ["qkv_proj"] if spec.is_stored_fused else ["q_proj", "k_proj", "v_proj"]
        yield from self.qkv_proj.locations(*modules[: len(self.qkv_proj.shards)])
        yield from self.o_proj.locations("o_proj")

    def projections(self) -> list[Linear]:
        return [self.qkv_proj, self.o_proj]

    def activation_bytes_per_token(self) -> int:
        spec = self.spec
        bytes_per_query = 12 if spec.output_gate else 6
        own_heads = (8 * self.num_kv_heads + bytes_per_query * self.num_heads) * spec.head_dim
        gathered = 2 * spec.num_heads * spec.head_dim if self.tp.size > 1 else 0
        return own_heads + gathered

    def _qkv_shards(self) -> list[ShardSpec]:
        """Return this rank's rows of q_proj, k_proj and v_proj."""
        spec = self.spec
        q_size = spec.num_heads * spec.head_dim * (2 if spec.output_gate else 1)
        kv_shard = ShardSpec.split(spec.num_kv_heads * spec.head_dim, self.tp, self.kv_copies)
        return [ShardSpec.split(q_size, self.tp), kv_shard, kv_shard]

    def _project(self, x: Tensor, fp8_x: Quantized | None) -> Tensor:
        """Return this rank's query, key and value heads [T, heads, head_dim]."""
        return self.qkv_proj(x, fp8_x).unflatten(1, (-1, self.spec.head_dim))

    def _head_norm(self) -> QKNorm | None:
        spec = self.spec
        if self.qk_norm is None or spec.qk_norm_eps is None:
            return None
        gather_heads = self._gather_heads if self.tp.size > 1 else None
        return QKNorm(self.qk_norm, spec.qk_norm_eps, spec.qk_norm_offset, False, gather_heads)

    def _gather_heads(self, by_head: Tensor) -> Sequence[Tensor]:
        """Return all ranks' query heads and key heads, from this rank's [heads, head_dim]."""
        shards = [ShardSpec.split(self.spec.num_heads, self.tp)]
        if len(by_head) > self.num_heads:
            shards.append(ShardSpec.split(self.spec.num_kv_heads, self.tp, self.kv_copies))
        return (
            ColumnShards(self.tp, shards).gather(by_head[None])[0].tensor_split([shards[0].total])
        )

    def _rotate(self, qkv: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor, Tensor]:
        """Normalise and rotate the heads. On the generator, k and v are then the whole cache."""
        cache = None
        if context.cache and context.slot_mapping is not None:
            keys, values = context.cache
            cache = CacheWrite(keys, values, context.slot_mapping)
        rotation = None if self.rope is None else context.rotations[self.rope]
        return self.kernels.rope(qkv, self.num_heads, rotation, self._head_norm(), cache)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, context: ForwardContext, gate: Tensor | None = None
    ) -> Tensor:
        """Return the block's output [T, D]. `gate` has the shape of q."""
        spec = self.spec
        metadata = context.attn_metadata[self.attention_kind]
        sinks = None if self.sinks is None else cast_weight(self.sinks, q.dtype)
        if self.kv_copies.size > 1 and torch.is_grad_enabled():
            # A key's gradient is a sum over all of its query heads, so each copy computes them all.
            group = ColumnShards.even(self.kv_copies, self.kv_copies.size * self.num_heads)
            sinks = None if sinks is None else group.gather(sinks[None])[0]
            arguments = (k, v, metadata, spec.scale, spec.window, sinks)
            heads = group.own(self.kernels.attention(group.gather(q), *arguments))
        else:
            heads = self.kernels.attention(q, k, v, metadata, spec.scale, spec.window, sinks)
        if gate is not None:
            heads = self.kernels.swiglu(torch.cat([gate, heads], dim=1).flatten(1), None, SIGMOID)
        return self.o_proj.between_gathers(heads.flatten(1))

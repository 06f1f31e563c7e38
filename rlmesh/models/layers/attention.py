"""Causal grouped-query attention with RoPE. Each TP rank computes its own heads."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rope import CacheWrite, QKNorm
from rlmesh.models.layers.block import (
    AttentionKind,
    Block,
    BlockSpec,
    ForwardContext,
    RopeSpec,
    TokenCache,
    num_query_key_pairs,
)
from rlmesh.models.layers.linear import Linear
from rlmesh.models.layers.locations import Location
from rlmesh.parallel.sharded_tensor import ShardSpec
from rlmesh.parallel.sharding import Ranks


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    name: str = "self_attn"
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec
    window: int = 0  # a query sees this many keys, its own included; 0 is all
    qk_norm_eps: float | None = None  # if given, each query and key head is RMS-normalised
    qkv_bias: bool = False
    out_bias: bool = False

    def build(self, kernels: Kernels, ranks: Ranks) -> "Attention":
        return Attention(self, kernels, ranks)

    def sharded_sizes(self) -> dict[str, int]:
        return {"heads": self.num_heads, "hidden_size": self.hidden_size}

    def kv_head_counts(self) -> set[int]:
        return {self.num_kv_heads}

    def num_parameters(self, active_only: bool) -> int:
        return 2 * (self.num_heads + self.num_kv_heads) * self.head_dim * self.hidden_size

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

        kv_copies = ranks.copies_of(spec.num_kv_heads)
        q_shard = ShardSpec.split(spec.num_heads * spec.head_dim, tp)
        kv_shard = ShardSpec.split(spec.num_kv_heads * spec.head_dim, tp, kv_copies)
        out_shard = ShardSpec.split(spec.hidden_size, tp)
        qkv_shards = [q_shard, kv_shard, kv_shard]
        self.qkv_proj = Linear(spec.hidden_size, qkv_shards, spec.qkv_bias, kernels, tp)
        self.qk_norm = None
        if spec.qk_norm_eps is not None:  # row 0 is q_norm's weight, and row 1 is k_norm's
            self.qk_norm = nn.Parameter(torch.empty(2, spec.head_dim))
        self.o_proj = Linear(q_shard.total, [out_shard], spec.out_bias, kernels, tp)

    def forward(self, x: Tensor, fp8_x: Quantized | None, context: ForwardContext) -> Tensor:
        spec = self.spec
        tp = self.tp
        qk_norm = None
        if self.qk_norm is not None and spec.qk_norm_eps is not None:
            qk_norm = QKNorm(self.qk_norm.to(x.dtype), spec.qk_norm_eps)
        cache = None
        if context.cache is not None and context.slot_mapping is not None:
            keys, values = context.cache
            cache = CacheWrite(keys, values, context.slot_mapping)
        qkv = self.qkv_proj(x, fp8_x).unflatten(1, (-1, spec.head_dim))  # [T, H + 2 KV, head_dim]
        rotation = context.rotations[spec.rope]
        q, k, v = self.kernels.rope(qkv, self.num_heads, rotation, qk_norm, cache)
        metadata = context.attn_metadata[self.attention_kind]
        heads = self.kernels.attention(q, k, v, metadata, spec.scale)
        out = self.o_proj(tp.all_gather_columns(heads.flatten(1)))  # [T, D / tp]
        return tp.all_gather_columns(out)

    def locations(self) -> Iterator[Location]:
        if self.qk_norm is not None:
            shard = ShardSpec.replicated(self.spec.head_dim, self.tp)
            for row, norm in enumerate(["q_norm", "k_norm"]):
                yield Location(f"{norm}.weight", self.qk_norm, row, shard, inner=slice(None))
        yield from self.qkv_proj.locations("q_proj", "k_proj", "v_proj")
        yield from self.o_proj.locations("o_proj")

    def projections(self) -> list[Linear]:
        return [self.qkv_proj, self.o_proj]

    def activation_bytes_per_token(self) -> int:
        own_heads = (8 * self.num_kv_heads + 6 * self.num_heads) * self.spec.head_dim
        gathered = 2 * self.spec.num_heads * self.spec.head_dim if self.tp.size > 1 else 0
        return own_heads + gathered

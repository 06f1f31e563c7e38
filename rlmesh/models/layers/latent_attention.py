"""DeepSeek's multi-head latent attention, with only the latent cached.

It has two forms that are equal but for rounding. The expanded form projects each latent up to every
head's key and value. The absorbed form projects the queries down instead, and is then multi-query
attention over the latents themselves. Only that one decodes fast, so every forward pass uses it,
the trainer's too. The gradient need not agree with anything bit for bit, so it is taken from the
expanded form, whose heads are half as wide or less.

Each TP rank computes its own heads, and all of the latent.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlmesh.kernels.latent import LatentNorm, LatentWrite, rotate
from rlmesh.kernels.ordered import broadcast
from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rope import Rotation
from rlmesh.kernels.rounding import cast_weight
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
from rlmesh.models.layers.locations import Location, replicated
from rlmesh.models.layers.trial import NUM_TOKENS, Trial, rows_agree
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.columns import ColumnShards
from rlmesh.parallel.sharded_tensor import ShardSpec
from rlmesh.parallel.sharding import Ranks


def _absorb_is_invariant(trial: Trial) -> bool:
    """Check the steps before and after latent attention, with their matmuls for each head."""
    key_weights, value_weights = trial.randn(2, 2, 128, 512, dtype=trial.kernels.dtype)
    norm = LatentNorm(trial.randn(512), 1e-6)

    def absorb(q: Tensor, compressed: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        rotation = Rotation(cos, sin)
        q, latents = trial.kernels.absorb(q, compressed, key_weights, norm, rotation, True, None)
        return q, latents, trial.kernels.head_matmul(q[..., :512], value_weights)

    q = trial.randn(NUM_TOKENS, 2, 192, dtype=trial.kernels.dtype)
    compressed = trial.randn(NUM_TOKENS, 576)
    cos, sin = trial.randn(2, NUM_TOKENS, 32, dtype=torch.float32)
    return rows_agree(absorb, q, compressed, cos, sin)


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(BlockSpec):
    kernel_checks: ClassVar = {"latent's matmul": _absorb_is_invariant}

    name: str = "self_attn"
    num_heads: int
    q_lora_rank: int | None  # if None, the queries are projected straight from the hidden state
    kv_lora_rank: int  # the latent's size
    nope_dim: int  # the part of a query or key head that is not rotated
    rope_dim: int
    value_dim: int
    scale: float
    rope: RopeSpec
    rope_interleaved: bool
    norm_eps: float
    bias: bool = False  # on the projections down from the hidden state, and on the output

    @property
    def key_dim(self) -> int:
        return self.nope_dim + self.rope_dim

    def build(self, kernels: Kernels, ranks: Ranks) -> "LatentAttention":
        return LatentAttention(self, kernels, ranks)

    def sharded_sizes(self) -> dict[str, int]:
        return {"heads": self.num_heads, "hidden_size": self.hidden_size}

    def attention_shape(self) -> AttentionShape:
        return AttentionShape(self.kv_lora_rank + self.rope_dim, latent_size=self.kv_lora_rank)

    def num_parameters(self, active_only: bool) -> int:
        down = self.hidden_size * ((self.q_lora_rank or 0) + self.kv_lora_rank + self.rope_dim)
        queries = (self.q_lora_rank or self.hidden_size) * self.key_dim
        keys_and_values = self.kv_lora_rank * (self.nope_dim + self.value_dim)
        out = self.value_dim * self.hidden_size
        return down + self.num_heads * (queries + keys_and_values + out)

    def context_flops(self, positions: range) -> int:
        """Count those of the expanded form, which is the model's own and the cheaper."""
        return 2 * num_query_key_pairs(positions) * self.num_heads * (self.key_dim + self.value_dim)


class _UpProjection(Linear):
    """The projection from the latent to each head's key and value, `kv_b_proj`."""

    def __init__(self, spec: LatentAttentionSpec, kernels: Kernels, tp: RankGroup) -> None:
        shard = ShardSpec.split(spec.num_heads * (spec.nope_dim + spec.value_dim), tp)
        super().__init__(spec.kv_lora_rank, [shard], False, kernels, tp)
        self.head_rows = [spec.nope_dim, spec.value_dim]

    def matmul_shapes(self) -> list[tuple[int, int]]:
        nope_dim, value_dim = self.head_rows
        latent_size = self.weight.shape[1]
        shapes = [*super().matmul_shapes(), (latent_size, nope_dim), (value_dim, latent_size)]
        if self.lora_scale is not None:
            shapes.append((latent_size, len(self.lora_a)))
        return shapes

    def weights_by_head(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the keys' and the values' weights [H, rows, latent], with any adapter merged."""
        if self.fp8:  # the matmuls for each head take the quantised weight in `dtype`
            weight = self.kernels.dequantize(self.fp8["weight"], dtype)
        else:
            weight = self.weight.to(dtype)
        if self.lora_scale is not None:
            scaled_a = (self.lora_a.to(dtype) * self.lora_scale).T.contiguous()
            weight = weight + self.kernels.matmul(self.lora_b.to(dtype), scaled_a, None)
        keys, values = weight.unflatten(0, (-1, sum(self.head_rows))).split(self.head_rows, dim=1)
        return keys, values


class _WithGradientOf(torch.autograd.Function):
    """`value`, with the gradient of `function(*inputs)`, which only the backward pass runs."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, function: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return value

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            out = ctx.function(*inputs)
        return None, None, *torch.autograd.grad(out, inputs, d_out)


class LatentAttention(Block):
    attention_kind: AttentionKind

    def __init__(self, spec: LatentAttentionSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        tp = ranks.tp
        self.spec = spec
        self.kernels = kernels
        self.tp = tp
        self.num_heads = spec.num_heads // tp.size  # on this rank
        self.rope = spec.rope
        self.attention_kind = AttentionKind(self.num_heads)
        self.cache = TokenCache(((1, spec.kv_lora_rank + spec.rope_dim),))

        down_shards = [ShardSpec.replicated(spec.kv_lora_rank + spec.rope_dim, tp)]
        self.q_norm = None
        if spec.q_lora_rank is not None:
            down_shards.insert(0, ShardSpec.replicated(spec.q_lora_rank, tp))
            self.q_norm = nn.Parameter(torch.empty(spec.q_lora_rank))
        self.down_proj = Linear(spec.hidden_size, down_shards, spec.bias, kernels, tp)
        q_shard = ShardSpec.split(spec.num_heads * spec.key_dim, tp)
        self.q_proj = Linear(spec.q_lora_rank or spec.hidden_size, [q_shard], False, kernels, tp)
        self.kv_norm = nn.Parameter(torch.empty(spec.kv_lora_rank))
        self.kv_b_proj = _UpProjection(spec, kernels, tp)
        out_shard = ShardSpec.split(spec.hidden_size, tp)
        self.o_proj = Linear(spec.num_heads * spec.value_dim, [out_shard], spec.bias, kernels, tp)

    def forward(self, x: Tensor, fp8_x: Quantized | None, context: ForwardContext) -> Tensor:
        spec = self.spec
        compressed = self.down_proj(x, fp8_x)
        if self.q_norm is None:
            q = self.q_proj(x, fp8_x)
        else:
            q_latent, compressed = compressed.tensor_split([len(self.q_norm)], dim=1)
            q = self.q_proj(
                self.kernels.rms_norm(q_latent, cast_weight(self.q_norm, x.dtype), spec.norm_eps)
            )
        q = q.unflatten(1, (self.num_heads, spec.key_dim))
        kv_norm = LatentNorm(cast_weight(self.kv_norm, x.dtype), spec.norm_eps)

        heads = self._absorbed(q, compressed, kv_norm, context)  # [T, H, value_dim]
        if torch.is_grad_enabled():
            latent, k_rope = compressed.split([spec.kv_lora_rank, spec.rope_dim], dim=1)
            kv = self.kv_b_proj(self.kernels.rms_norm(latent, *kv_norm))
            heads = _WithGradientOf.apply(heads, partial(self._expanded, context), q, kv, k_rope)
        return self.o_proj.between_gathers(heads.flatten(1))

    def locations(self) -> Iterator[Location]:
        if self.q_norm is None:
            yield from self.down_proj.locations("kv_a_proj_with_mqa")
            yield from self.q_proj.locations("q_proj")
        else:
            yield from self.down_proj.locations("q_a_proj", "kv_a_proj_with_mqa")
            yield replicated("q_a_layernorm.weight", self.q_norm, self.tp)
            yield from self.q_proj.locations("q_b_proj")
        yield replicated("kv_a_layernorm.weight", self.kv_norm, self.tp)
        yield from self.kv_b_proj.locations("kv_b_proj")
        yield from self.o_proj.locations("o_proj")

    def projections(self) -> list[Linear]:
        return [self.down_proj, self.q_proj, self.kv_b_proj, self.o_proj]

    def activation_bytes_per_token(self) -> int:
        spec = self.spec
        latents = 4 * ((spec.q_lora_rank or 0) + spec.kv_lora_rank + spec.rope_dim)
        own_heads = 8 * self.num_heads * max(spec.key_dim, spec.value_dim)
        gathered = 2 * spec.num_heads * spec.value_dim if self.tp.size > 1 else 0
        return latents + own_heads + gathered

    @torch.no_grad()
    def _absorbed(
        self, q: Tensor, compressed: Tensor, kv_norm: LatentNorm, context: ForwardContext
    ) -> Tensor:
        """Attend from q [T, H, key_dim] to the latents, and write the new ones to any cache."""
        spec = self.spec
        cache = None
        if context.cache is not None and context.slot_mapping is not None:
            cache = LatentWrite(context.cache[0], context.slot_mapping)
        key_weights, value_weights = self.kv_b_proj.weights_by_head(q.dtype)
        rotation = context.rotations[spec.rope]
        q, latents = self.kernels.absorb(
            q, compressed, key_weights, kv_norm, rotation, spec.rope_interleaved, cache
        )
        metadata = context.attn_metadata[self.attention_kind]
        values = latents[..., : spec.kv_lora_rank]
        out = self.kernels.attention(q, latents, values, metadata, spec.scale)
        return self.kernels.head_matmul(out, value_weights)

    def _expanded(self, context: ForwardContext, q: Tensor, kv: Tensor, k_rope: Tensor) -> Tensor:
        """Attend from q to the output of `kv_b_proj`, and the keys' shared part k_rope [T, R]."""
        spec = self.spec
        rotation = context.rotations[spec.rope]

        def rotated(x: Tensor) -> Tensor:
            return rotate(x, rotation, spec.rope_interleaved, self.kernels.compute_dtype)

        q_nope, q_rope = q.split([spec.nope_dim, spec.rope_dim], dim=2)
        k_nope, v = kv.unflatten(1, (self.num_heads, -1)).split(self.kv_b_proj.head_rows, dim=2)
        q = torch.cat([q_nope, rotated(q_rope)], dim=2)
        # Repeated for all ranks' heads, so that their gradients are summed in one order.
        k_rope = broadcast(rotated(k_rope[:, None]), (len(q), spec.num_heads, spec.rope_dim))
        k = torch.cat([k_nope, ColumnShards.even(self.tp, spec.num_heads).own(k_rope)], dim=2)
        width = max(spec.key_dim, spec.value_dim)  # the backward kernels take only one
        q, k, v = (_padded(x, width) for x in (q, k, v))
        metadata = context.attn_metadata[self.attention_kind]
        return self.kernels.attention(q, k, v, metadata, spec.scale)[..., : spec.value_dim]


def _padded(x: Tensor, width: int) -> Tensor:
    """Widen the heads of x with zeros, without a copy if they are wide enough."""
    return x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2]))

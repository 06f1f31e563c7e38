"""A pre-norm transformer layer and its parts, with Hugging Face's and vLLM's names.

Every projection is column-parallel, even those that Megatron makes row-parallel. Their inputs and
outputs are all-gathered, so no sum is split across ranks. T is packed tokens and D the hidden size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rope import CacheWrite, QKNorm, Rotation
from rlmesh.models.layers.experts import MixtureOfExperts
from rlmesh.models.layers.linear import Linear
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.sharded_tensor import ShardSpec
from rlmesh.parallel.sharding import Ranks


@dataclass(frozen=True)
class ForwardContext:
    """What a layer needs besides its hidden states."""

    attn_metadata: Any  # as `Kernels.prepare_attention` returns it
    rotation: Rotation
    cache: CacheWrite | None
    static_shapes: bool


def scaled(x: Tensor, factor: float) -> Tensor:
    """Return x * factor, without launching a kernel if the factor is 1."""
    return x if factor == 1 else x * factor


class RMSNorm(nn.Module):
    """An RMS norm that first adds the previous block's output to the fp32 residual stream."""

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.eps = spec.norm_eps
        self.residual_scale = spec.residual_scale
        self.weight = nn.Parameter(torch.empty(spec.hidden_size))

    def forward(
        self, hidden: Tensor, residual: Tensor, fp8_out: Quantized | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the normalised sum and the new residual. `fp8_out` gets the former in FP8."""
        weight = self.weight.to(hidden.dtype)
        hidden = scaled(hidden, self.residual_scale)
        return self.kernels.add_rms_norm(hidden, residual, weight, self.eps, fp8_out)


class Attention(nn.Module):
    """Causal grouped-query attention with RoPE. Each TP rank computes its own heads."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        tp = ranks.tp
        self.spec = spec
        self.kernels = kernels
        self.tp = tp
        q_shard = ShardSpec.split(spec.num_heads * spec.head_dim, tp)
        kv_shard = ShardSpec.split(spec.num_kv_heads * spec.head_dim, tp, ranks.kv_copies)
        out_shard = ShardSpec.split(spec.hidden_size, tp)
        qkv_shards = [q_shard, kv_shard, kv_shard]
        self.qkv_proj = Linear(spec.hidden_size, qkv_shards, spec.qkv_bias, kernels, tp)
        # Row 0 is q_norm's weight, and row 1 is k_norm's.
        self.qk_norm = nn.Parameter(torch.empty(2, spec.head_dim)) if spec.qk_norm else None
        self.o_proj = Linear(q_shard.total, [out_shard], spec.out_bias, kernels, tp)

    def forward(self, x: Tensor, fp8_x: Quantized | None, context: ForwardContext) -> Tensor:
        spec = self.spec
        tp = self.tp
        qk_norm = None
        if self.qk_norm is not None:
            qk_norm = QKNorm(self.qk_norm.to(x.dtype), spec.norm_eps)
        qkv = self.qkv_proj(x, fp8_x).unflatten(1, (-1, spec.head_dim))  # [T, H + 2 KV, head_dim]
        num_heads = spec.num_heads // tp.size
        q, k, v = self.kernels.rope(qkv, num_heads, context.rotation, qk_norm, context.cache)
        heads = self.kernels.attention(q, k, v, context.attn_metadata, spec.attention_scale)
        out = self.o_proj(tp.all_gather_columns(heads.flatten(1)))  # [T, D / tp]
        return tp.all_gather_columns(out)


class MLP(nn.Module):
    """A dense SwiGLU MLP."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        tp = ranks.tp
        self.kernels = kernels
        self.tp = tp
        self.intermediate_size = spec.intermediate_size
        up_shard = ShardSpec.split(spec.intermediate_size, tp)
        down_shard = ShardSpec.split(spec.hidden_size, tp)
        self.gate_up_proj = Linear(spec.hidden_size, [up_shard] * 2, spec.mlp_bias, kernels, tp)
        self.down_proj = Linear(spec.intermediate_size, [down_shard], spec.mlp_bias, kernels, tp)

    def forward(self, x: Tensor, fp8_x: Quantized | None) -> Tensor:
        x = self.gate_up_proj(x, fp8_x)
        # Under TP, the activation can only be quantised after its all-gather.
        fp8_activation = None
        if self.tp.size == 1:
            fp8_activation = self.kernels.fp8_buffer(len(x), self.intermediate_size, x.device)
        x = self.kernels.swiglu(x, fp8_activation)
        x = self.tp.all_gather_columns(x)  # [T, intermediate_size]
        return self.tp.all_gather_columns(self.down_proj(x, fp8_activation))


class DecoderLayer(nn.Module):
    """Attention followed by an MLP or a mixture of experts."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks, is_moe: bool) -> None:
        super().__init__()
        self.kernels = kernels
        self.is_moe = is_moe
        self.input_layernorm = RMSNorm(spec, kernels)
        self.self_attn = Attention(spec, kernels, ranks)
        self.post_attention_layernorm = RMSNorm(spec, kernels)
        self.mlp = MixtureOfExperts(spec, kernels, ranks) if is_moe else MLP(spec, kernels, ranks)

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext, recompute: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the MLP's output and the residual stream, which the next norm adds together.

        `hidden` and `residual` [T, D] are that pair from the previous layer. With `recompute`, the
        backward pass recomputes the layer's activations instead of keeping them.
        """
        if not recompute:
            return self._forward(hidden, residual, context)
        return checkpoint(
            self._forward,
            hidden,
            residual,
            context,
            use_reentrant=False,
            preserve_rng_state=False,
            # Stopping early would leave the experts, which FSDP wraps on their own, in mid-call.
            early_stop=not self.is_moe,
        )

    def _forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        # In FP8 each norm also quantises its output, which saves the next matmul a kernel.
        num_tokens, hidden_size = hidden.shape
        fp8_x = self.kernels.fp8_buffer(num_tokens, hidden_size, hidden.device)
        x, residual = self.input_layernorm(hidden, residual, fp8_x)
        x = self.self_attn(x, fp8_x, context)
        if self.is_moe:
            del fp8_x  # the router is not quantised, and the experts get permuted tokens
            x, residual = self.post_attention_layernorm(x, residual)
            return self.mlp(x, context.static_shapes), residual
        x, residual = self.post_attention_layernorm(x, residual, fp8_x)
        return self.mlp(x, fp8_x), residual

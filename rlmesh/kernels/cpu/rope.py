"""RoPE over whole heads without a QK norm. The other cases keep their portable form."""

from typing import Any

import torch
from torch import Tensor

from rlmesh.kernels.cpu.chunks import row_chunks
from rlmesh.kernels.rope import CacheWrite, QKNorm, Rotation, rope_torch


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> Tensor:
    """Write the rotation of x [T, heads, head_dim] by cos and sin [T, head_dim / 2] to `out`."""
    for inputs, outputs, cosines, sines in row_chunks(x, out, cos[:, None], sin[:, None]):
        wide = inputs.to(torch.float32, copy=True)
        x1, x2 = wide.chunk(2, 2)
        swapped = torch.cat([x2, x1], 2).mul_(torch.cat([-sines, sines], 2))
        outputs.copy_(wide.mul_(torch.cat([cosines, cosines], 2)).add_(swapped))
    return out


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, H: int, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        ctx.rotation = rotation
        KV = (qkv.shape[1] - H) // 2
        qk, v = qkv.split([H + KV, KV], dim=1)
        q, k = _rotate(qk, *rotation, qk.new_empty(qk.shape)).split([H, KV], dim=1)
        return q.contiguous(), k.contiguous(), v.contiguous()

    @staticmethod
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor, d_v: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.rotation
        d_qkv = torch.cat([d_q, d_k, d_v], dim=1)
        d_qk = d_qkv[:, : d_q.shape[1] + d_k.shape[1]]
        _rotate(d_qk, cos, -sin, d_qk)
        return d_qkv, None, None


def rope(
    qkv: Tensor,
    num_heads: int,
    rotation: Rotation | None,
    norm: QKNorm | None,
    cache: CacheWrite | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `rope.rope` on a CPU."""
    if norm is not None or rotation is None or 2 * rotation.cos.shape[1] != qkv.shape[2]:
        return rope_torch(qkv, num_heads, rotation, norm, cache, torch.float32)
    q, k, v = _Rope.apply(qkv, num_heads, rotation)
    if cache is None:
        return q, k, v
    cache.keys.index_copy_(0, cache.slots, k)
    cache.values.index_copy_(0, cache.slots, v)
    return q, cache.keys, cache.values

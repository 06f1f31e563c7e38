"""Apply QK norm and RoPE to the fused qkv projection, and write keys and values to the KV cache.

RoPE rotates each head's first half, x1, against its second half, x2, as in Hugging Face's Llama.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.norm import rms_norm_torch

# A program always takes this many heads, so a head's sum has one order under any TP size.
_HEADS_PER_PROGRAM = 8
_BACKWARD_ROWS = 16  # a backward program sums the norm's gradient over this many tokens


class Rotation(NamedTuple):
    """The cos and sin of each token's RoPE angles."""

    cos: Tensor  # [T, head_dim / 2], fp32
    sin: Tensor


class QKNorm(NamedTuple):
    """The RMS norm of each query and key head, as in Qwen3."""

    weight: Tensor  # [2, head_dim]: for queries, for keys
    eps: float


class CacheWrite(NamedTuple):
    """One layer's KV cache, and the slots that the new tokens are written to."""

    keys: Tensor  # [slots, KV, head_dim]
    values: Tensor
    slots: Tensor  # [T], int64


@triton.jit
def _load_halves(ptrs, mask, HALF: tl.constexpr):
    x1 = tl.load(ptrs, mask, 0.0)
    x2 = tl.load(ptrs + HALF, mask, 0.0)
    return x1.to(tl.float32), x2.to(tl.float32)


@triton.jit
def _store_halves(ptrs, x1, x2, mask, HALF: tl.constexpr):
    tl.store(ptrs, x1, mask)
    tl.store(ptrs + HALF, x2, mask)


@triton.jit
def _rstd(x1, x2, eps, HALF: tl.constexpr):
    return tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / (2 * HALF) + eps)[:, None]


@triton.jit
def _rotate(x1, x2, cos, sin):
    return x1 * cos - x2 * sin, x2 * cos + x1 * sin


@triton.jit
def _rotate_back(x1, x2, cos, sin):
    return x1 * cos + x2 * sin, x2 * cos - x1 * sin


@triton.jit
def _rope_kernel(
    qkv_ptr, cos_ptr, sin_ptr, norm_ptr, slots_ptr, q_ptr, k_ptr, v_ptr, eps,
    H: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = token if slots_ptr is None else tl.load(slots_ptr + token)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    mask = (heads < H + 2 * KV) & (dims < HALF)
    is_query = heads < H
    is_value = heads >= H + KV
    offsets = heads * 2 * HALF + dims

    x1, x2 = _load_halves(qkv_ptr + token * (H + 2 * KV) * 2 * HALF + offsets, mask, HALF)
    v_ptrs = v_ptr + (slot * KV - H - KV) * 2 * HALF + offsets
    _store_halves(v_ptrs, x1, x2, mask & is_value, HALF)
    if norm_ptr is not None:
        weight_ptrs = norm_ptr + tl.where(is_query, 0, 2) * HALF + dims
        weight1, weight2 = _load_halves(weight_ptrs, mask, HALF)
        rstd = _rstd(x1, x2, eps, HALF)
        x1 = x1 * rstd * weight1
        x2 = x2 * rstd * weight2
    cos = tl.load(cos_ptr + token * HALF + dims, dims < HALF, 0.0)
    sin = tl.load(sin_ptr + token * HALF + dims, dims < HALF, 0.0)
    x1, x2 = _rotate(x1, x2, cos, sin)
    _store_halves(q_ptr + token * H * 2 * HALF + offsets, x1, x2, mask & is_query, HALF)
    k_ptrs = k_ptr + (slot * KV - H) * 2 * HALF + offsets
    _store_halves(k_ptrs, x1, x2, mask & ~is_query & ~is_value, HALF)


@triton.jit(do_not_specialize=["T"])
def _rope_backward_kernel(
    qkv_ptr, cos_ptr, sin_ptr, norm_ptr, d_qkv_ptr, d_norm_ptr, T, eps,
    H: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Turn the gradient of the query and key heads into that of the projection, in place."""
    program = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    is_qk = (heads < H + KV) & (dims < HALF)
    d_weight1 = tl.zeros((HEADS, BLOCK), tl.float32)
    d_weight2 = tl.zeros((HEADS, BLOCK), tl.float32)
    for i in range(ROWS):
        token = program * ROWS + i
        offsets = (token * (H + 2 * KV) + heads) * 2 * HALF + dims
        mask = is_qk & (token < T)
        cos = tl.load(cos_ptr + token * HALF + dims, (dims < HALF) & (token < T), 0.0)
        sin = tl.load(sin_ptr + token * HALF + dims, (dims < HALF) & (token < T), 0.0)
        d_x1, d_x2 = _load_halves(d_qkv_ptr + offsets, mask, HALF)
        d_x1, d_x2 = _rotate_back(d_x1, d_x2, cos, sin)
        if norm_ptr is not None:
            weight_ptrs = norm_ptr + tl.where(heads < H, 0, 2) * HALF + dims
            weight1, weight2 = _load_halves(weight_ptrs, is_qk, HALF)
            x1, x2 = _load_halves(qkv_ptr + offsets, mask, HALF)
            rstd = _rstd(x1, x2, eps, HALF)
            x1 = x1 * rstd
            x2 = x2 * rstd
            d_weight1 += d_x1 * x1
            d_weight2 += d_x2 * x2
            d_x1 = d_x1 * weight1
            d_x2 = d_x2 * weight2
            projection = tl.sum(d_x1 * x1 + d_x2 * x2, 1)[:, None] / (2 * HALF)
            d_x1 = rstd * (d_x1 - x1 * projection)
            d_x2 = rstd * (d_x2 - x2 * projection)
        # In a small tile, several threads read one element. All must do so before any writes it.
        tl.debug_barrier()
        _store_halves(d_qkv_ptr + offsets, d_x1, d_x2, mask, HALF)
    if norm_ptr is not None:
        d_norm_ptrs = d_norm_ptr + (program * (H + KV) + heads) * 2 * HALF + dims
        _store_halves(d_norm_ptrs, d_weight1, d_weight2, is_qk, HALF)


def _launch_options(H: int, KV: int, rotation: Rotation) -> dict[str, Any]:
    half = rotation.cos.shape[1]
    sizes = {
        "H": H,
        "KV": KV,
        "HALF": half,
        "BLOCK": triton.next_power_of_2(half),
        "HEADS": _HEADS_PER_PROGRAM,
    }
    return {**sizes, "num_warps": 2, "enable_fp_fusion": False}


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, norm_weight: Tensor | None, eps: float, H: int, rotation: Rotation,
        cache: CacheWrite | None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        T, total_heads, head_dim = qkv.shape
        KV = (total_heads - H) // 2
        q = qkv.new_empty(T, H, head_dim)
        if cache is None:
            k = qkv.new_empty(T, KV, head_dim)
            v = qkv.new_empty(T, KV, head_dim)
            slots = None
        else:
            k, v, slots = cache
        _rope_kernel[(T, triton.cdiv(total_heads, _HEADS_PER_PROGRAM))](
            qkv, *rotation, norm_weight, slots, q, k, v, eps, **_launch_options(H, KV, rotation)
        )
        ctx.save_for_backward(None if norm_weight is None else qkv, norm_weight)
        ctx.eps = eps
        ctx.rotation = rotation
        return q, k, v

    @staticmethod
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor, d_v: Tensor) -> tuple[Tensor | None, ...]:
        qkv, norm_weight = ctx.saved_tensors
        T, H, head_dim = d_q.shape
        KV = d_k.shape[1]
        d_qkv = torch.cat([d_q, d_k, d_v], dim=1)
        num_programs = triton.cdiv(T, _BACKWARD_ROWS)
        d_norm = None
        if norm_weight is not None:
            d_norm = d_qkv.new_empty(num_programs, H + KV, head_dim, dtype=torch.float32)
        _rope_backward_kernel[(num_programs, triton.cdiv(H + KV, _HEADS_PER_PROGRAM))](
            qkv, *ctx.rotation, norm_weight, d_qkv, d_norm, T, ctx.eps,
            ROWS=_BACKWARD_ROWS, **_launch_options(H, KV, ctx.rotation),
        )  # fmt: skip
        if d_norm is not None:
            d_q_norm, d_k_norm = d_norm.sum(0).split([H, KV])
            d_norm = torch.stack([d_q_norm.sum(0), d_k_norm.sum(0)])
        return d_qkv, d_norm, None, None, None, None


def rope(
    qkv: Tensor, num_heads: int, rotation: Rotation, norm: QKNorm | None, cache: CacheWrite | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Split qkv [T, H + 2 KV, head_dim] into q, k and v, and normalise and rotate q and k.

    q is [T, H, head_dim]. Without `cache`, k and v are [T, KV, head_dim]. With it they are written
    to the cache, and the whole cache is returned in their place.
    """
    weight, eps = norm or (None, 0.0)
    return _Rope.apply(qkv.contiguous(), weight, eps, num_heads, rotation, cache)


def rope_torch(
    qkv: Tensor,
    num_heads: int,
    rotation: Rotation,
    norm: QKNorm | None,
    cache: CacheWrite | None,
    compute_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `rope` in torch."""
    KV = (qkv.shape[1] - num_heads) // 2
    qk, v = qkv.split([num_heads + KV, KV], dim=1)
    qk = qk.to(compute_dtype)
    if norm is not None:
        q_weight, k_weight = norm.weight.to(compute_dtype)
        weight = torch.cat([q_weight.expand(num_heads, -1), k_weight.expand(KV, -1)])
        qk = rms_norm_torch(qk, weight, norm.eps)
    x1, x2 = qk.chunk(2, dim=-1)
    cos = rotation.cos[:, None]
    sin = rotation.sin[:, None]
    qk = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=-1).to(qkv.dtype)
    q, k = qk.split([num_heads, KV], dim=1)
    if cache is None:
        return q, k, v
    cache.keys.index_copy_(0, cache.slots, k)
    cache.values.index_copy_(0, cache.slots, v)
    return q, cache.keys, cache.values

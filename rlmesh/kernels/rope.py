"""Split the fused q/k/v projection into heads: normalise, rotate, and store keys and values."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.norm import rms_norm_torch

# A program always takes this many heads, so a head's sum has one order whatever their number.
_HEADS = 8
_BACKWARD_ROWS = 16


class Rotation(NamedTuple):
    cos: Tensor  # [T, head_dim / 2], fp32
    sin: Tensor


class QKNorm(NamedTuple):
    """Qwen3's RMS norm of each query and key head."""

    weight: Tensor  # [2, head_dim]: for queries, for keys
    eps: float


class CacheWrite(NamedTuple):
    """Where one layer's new keys and values go."""

    keys: Tensor  # [slots, KV, head_dim]
    values: Tensor
    slots: Tensor  # [T], int64


@triton.jit
def _load_halves(ptrs, inside, HALF: tl.constexpr):
    first, second = tl.load(ptrs, inside, 0.0), tl.load(ptrs + HALF, inside, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_halves(ptrs, first, second, inside, HALF: tl.constexpr):
    tl.store(ptrs, first, inside)
    tl.store(ptrs + HALF, second, inside)


@triton.jit
def _rms_scale(a, b, eps, HALF: tl.constexpr):
    return tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + eps)[:, None]


@triton.jit
def _rope_kernel(
    qkv_ptr, cos_ptr, sin_ptr, norm_ptr, slots_ptr, q_ptr, k_ptr, v_ptr, eps,
    H: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = token if slots_ptr is None else tl.load(slots_ptr + token)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    inside = (heads < H + 2 * KV) & (dims < HALF)
    is_query, is_value = heads < H, heads >= H + KV
    offsets = heads * 2 * HALF + dims

    a, b = _load_halves(qkv_ptr + token * (H + 2 * KV) * 2 * HALF + offsets, inside, HALF)
    v_ptrs = v_ptr + (slot * KV - H - KV) * 2 * HALF + offsets
    _store_halves(v_ptrs, a, b, inside & is_value, HALF)
    if norm_ptr is not None:
        weights = norm_ptr + tl.where(is_query, 0, 2) * HALF + dims
        weight_a, weight_b = _load_halves(weights, inside, HALF)
        scale = _rms_scale(a, b, eps, HALF)
        a, b = a * scale * weight_a, b * scale * weight_b
    cos = tl.load(cos_ptr + token * HALF + dims, dims < HALF, 0.0)
    sin = tl.load(sin_ptr + token * HALF + dims, dims < HALF, 0.0)
    a, b = a * cos - b * sin, b * cos + a * sin
    _store_halves(q_ptr + token * H * 2 * HALF + offsets, a, b, inside & is_query, HALF)
    k_ptrs = k_ptr + (slot * KV - H) * 2 * HALF + offsets
    _store_halves(k_ptrs, a, b, inside & ~is_query & ~is_value, HALF)


@triton.jit(do_not_specialize=["T"])
def _rope_backward_kernel(
    qkv_ptr, cos_ptr, sin_ptr, norm_ptr, grad_ptr, d_norm_ptr, T, eps,
    H: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Turn the gradient of the query and key heads into that of the projection, in place."""
    program = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    rotated = (heads < H + KV) & (dims < HALF)
    d_weight_a = tl.zeros((HEADS, BLOCK), tl.float32)
    d_weight_b = tl.zeros((HEADS, BLOCK), tl.float32)
    for i in range(ROWS):
        token = program * ROWS + i
        offsets, inside = (token * (H + 2 * KV) + heads) * 2 * HALF + dims, rotated & (token < T)
        cos = tl.load(cos_ptr + token * HALF + dims, (dims < HALF) & (token < T), 0.0)
        sin = tl.load(sin_ptr + token * HALF + dims, (dims < HALF) & (token < T), 0.0)
        d_a, d_b = _load_halves(grad_ptr + offsets, inside, HALF)
        d_a, d_b = d_a * cos + d_b * sin, d_b * cos - d_a * sin
        if norm_ptr is not None:
            weights = norm_ptr + tl.where(heads < H, 0, 2) * HALF + dims
            weight_a, weight_b = _load_halves(weights, rotated, HALF)
            a, b = _load_halves(qkv_ptr + offsets, inside, HALF)
            scale = _rms_scale(a, b, eps, HALF)
            a, b = a * scale, b * scale
            d_weight_a += d_a * a
            d_weight_b += d_b * b
            d_a, d_b = d_a * weight_a, d_b * weight_b
            along = tl.sum(d_a * a + d_b * b, 1)[:, None] / (2 * HALF)
            d_a, d_b = scale * (d_a - a * along), scale * (d_b - b * along)
        tl.debug_barrier()  # in a small tile several threads read one element: all before any write
        _store_halves(grad_ptr + offsets, d_a, d_b, inside, HALF)
    if norm_ptr is not None:
        d_norm_ptrs = d_norm_ptr + (program * (H + KV) + heads) * 2 * HALF + dims
        _store_halves(d_norm_ptrs, d_weight_a, d_weight_b, rotated, HALF)


def _head_launch(H: int, KV: int, rotation: Rotation) -> dict[str, Any]:
    half = rotation.cos.shape[1]
    sizes = {"H": H, "KV": KV, "HALF": half, "BLOCK": triton.next_power_of_2(half), "HEADS": _HEADS}
    return {**sizes, "num_warps": 2, "enable_fp_fusion": False}


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, norm_weight: Tensor | None, eps: float, H: int, rotation: Rotation,
        cache: CacheWrite | None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        T, heads, dim = qkv.shape
        KV = (heads - H) // 2
        q = qkv.new_empty(T, H, dim)
        k, v, slots = cache or (qkv.new_empty(T, KV, dim), qkv.new_empty(T, KV, dim), None)
        _rope_kernel[(T, triton.cdiv(heads, _HEADS))](
            qkv, *rotation, norm_weight, slots, q, k, v, eps, **_head_launch(H, KV, rotation)
        )
        ctx.save_for_backward(None if norm_weight is None else qkv, norm_weight)
        ctx.eps, ctx.rotation = eps, rotation
        return q, k, v

    @staticmethod
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor, d_v: Tensor) -> tuple[Tensor | None, ...]:
        qkv, norm_weight = ctx.saved_tensors
        (T, H, dim), KV = d_q.shape, d_k.shape[1]
        grad = torch.cat([d_q, d_k, d_v], dim=1)
        programs = triton.cdiv(T, _BACKWARD_ROWS)
        d_norm = None if qkv is None else grad.new_empty(programs, H + KV, dim, dtype=torch.float32)
        _rope_backward_kernel[(programs, triton.cdiv(H + KV, _HEADS))](
            qkv, *ctx.rotation, norm_weight, grad, d_norm, T, ctx.eps,
            ROWS=_BACKWARD_ROWS, **_head_launch(H, KV, ctx.rotation),
        )  # fmt: skip
        if d_norm is not None:
            d_norm = torch.stack([part.sum(0) for part in d_norm.sum(0).split([H, KV])])
        return grad, d_norm, None, None, None, None


def rope(
    qkv: Tensor, num_heads: int, rotation: Rotation, norm: QKNorm | None, cache: CacheWrite | None
) -> tuple[Tensor, Tensor, Tensor]:
    """qkv [T, H + 2 KV, head_dim] to queries [T, H, head_dim], and keys and values to attend to.

    Those are the whole cache, with the new ones written to it, or else [T, KV, head_dim].
    """
    weight, eps = norm or (None, 0.0)
    return _Rope.apply(qkv.contiguous(), weight, eps, num_heads, rotation, cache)


def rope_torch(
    qkv: Tensor,
    num_heads: int,
    rotation: Rotation,
    norm: QKNorm | None,
    cache: CacheWrite | None,
    wide: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    KV = (qkv.shape[1] - num_heads) // 2
    qk, v = qkv.split([num_heads + KV, KV], dim=1)
    qk = qk.to(wide)
    if norm is not None:
        for_queries, for_keys = norm.weight.to(wide)
        weight = torch.cat([for_queries.expand(num_heads, -1), for_keys.expand(KV, -1)])
        qk = rms_norm_torch(qk, weight, norm.eps)
    (a, b), cos, sin = qk.chunk(2, dim=-1), rotation.cos[:, None], rotation.sin[:, None]
    qk = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(qkv.dtype)
    q, k = qk.split([num_heads, KV], dim=1)
    if cache is None:
        return q, k, v
    return q, cache.keys.index_copy_(0, cache.slots, k), cache.values.index_copy_(0, cache.slots, v)

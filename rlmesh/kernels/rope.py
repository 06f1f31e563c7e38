"""Apply QK norm and RoPE to the fused qkv projection, and write keys and values to the KV cache.

RoPE rotates each head's first half, x1, against its second half, x2, as in Hugging Face's Llama.
Partial RoPE does so within the head's first 2 R values. The kernels then deal the rest, which is
not rotated, to x1 and x2 in equal parts.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.norm import add_offset, rms_norm_torch
from rlmesh.kernels.rounding import rounded
from rlmesh.kernels.sizes import cdiv, next_power_of_2
from rlmesh.kernels.sums import column_sums

# A program always takes this many heads, so a head's sum has one order under any TP size.
_HEADS_PER_PROGRAM = 8
_BACKWARD_ROWS = 16  # a backward program sums the norm's gradient over this many tokens


class Rotation(NamedTuple):
    """The cos and sin of each token's RoPE angles."""

    cos: Tensor  # [T, R], fp32. R is head_dim / 2, or less in partial RoPE
    sin: Tensor


class QKNorm(NamedTuple):
    """The RMS norm of each query and key head, as in Qwen3."""

    weight: Tensor  # [2, head_dim]: for queries, for keys. It is rounded to their dtype
    eps: float
    offset: float = 0.0  # is added to the weight
    values: bool = False  # value heads are normalised too, without a weight, as in Gemma 4
    # Under TP: gathers a gradient [heads, head_dim] of this rank's query and key heads from all
    # ranks, and returns the query heads' and the key heads'.
    gather_heads: Callable[[Tensor], Sequence[Tensor]] | None = None


class CacheWrite(NamedTuple):
    """One layer's KV cache, and the slots that the new tokens are written to."""

    keys: Tensor  # [slots, KV, head_dim]
    values: Tensor
    slots: Tensor  # [T], int64


@triton.jit
def _halves(dims, HALF: tl.constexpr, R: tl.constexpr):
    """Return where in a head each element of x1 is, and each of x2."""
    if R == 0 or R == HALF:
        return dims, dims + HALF
    else:
        return tl.where(dims < R, dims, dims + R), tl.where(dims < R, dims + R, dims + HALF)


@triton.jit
def _load_halves(head_ptrs, dims1, dims2, mask):
    x1 = tl.load(head_ptrs + dims1, mask, 0.0)
    x2 = tl.load(head_ptrs + dims2, mask, 0.0)
    return x1.to(tl.float32), x2.to(tl.float32)


@triton.jit
def _store_halves(head_ptrs, dims1, dims2, x1, x2, mask):
    tl.store(head_ptrs + dims1, x1, mask)
    tl.store(head_ptrs + dims2, x2, mask)


@triton.jit
def _load_weights(norm_ptr, heads, dims1, dims2, mask, H, HALF: tl.constexpr, OFFSET: tl.constexpr):
    weight_ptrs = norm_ptr + tl.where(heads < H, 0, 2) * HALF
    weight1, weight2 = _load_halves(weight_ptrs, dims1, dims2, mask)
    return add_offset(weight1, OFFSET), add_offset(weight2, OFFSET)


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
    OFFSET: tl.constexpr, NORM_VALUES: tl.constexpr, H: tl.constexpr, KV: tl.constexpr,
    HALF: tl.constexpr, R: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = token if slots_ptr is None else tl.load(slots_ptr + token)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    dims1, dims2 = _halves(dims, HALF, R)
    mask = (heads < H + 2 * KV) & (dims < HALF)
    is_query = heads < H
    is_value = heads >= H + KV

    x1, x2 = _load_halves(qkv_ptr + (token * (H + 2 * KV) + heads) * 2 * HALF, dims1, dims2, mask)
    v_ptrs = v_ptr + (slot * KV + heads - H - KV) * 2 * HALF
    if not NORM_VALUES:
        _store_halves(v_ptrs, dims1, dims2, x1, x2, mask & is_value)
    if norm_ptr is not None:
        weight1, weight2 = _load_weights(norm_ptr, heads, dims1, dims2, mask, H, HALF, OFFSET)
        rstd = _rstd(x1, x2, eps, HALF)
        if NORM_VALUES:
            _store_halves(v_ptrs, dims1, dims2, x1 * rstd, x2 * rstd, mask & is_value)
        x1 = x1 * rstd * weight1
        x2 = x2 * rstd * weight2
    if R > 0:
        cos = tl.load(cos_ptr + token * R + dims, dims < R, 1.0)
        sin = tl.load(sin_ptr + token * R + dims, dims < R, 0.0)
        x1, x2 = _rotate(x1, x2, cos, sin)
    _store_halves(q_ptr + (token * H + heads) * 2 * HALF, dims1, dims2, x1, x2, mask & is_query)
    k_ptrs = k_ptr + (slot * KV + heads - H) * 2 * HALF
    _store_halves(k_ptrs, dims1, dims2, x1, x2, mask & ~is_query & ~is_value)


@triton.jit(do_not_specialize=["T"])
def _rope_backward_kernel(
    qkv_ptr, cos_ptr, sin_ptr, norm_ptr, d_qkv_ptr, d_norm_ptr, T, eps,
    OFFSET: tl.constexpr, NORM_VALUES: tl.constexpr, H: tl.constexpr, KV: tl.constexpr,
    HALF: tl.constexpr, R: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Turn the gradient of the heads into that of the projection, in place."""
    program = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    dims1, dims2 = _halves(dims, HALF, R)
    is_qk = (heads < H + KV) & (dims < HALF)
    is_changed = (heads < H + 2 * KV) & (dims < HALF) if NORM_VALUES else is_qk
    d_weight1 = tl.zeros((HEADS, BLOCK), tl.float32)
    d_weight2 = tl.zeros((HEADS, BLOCK), tl.float32)
    for i in range(ROWS):
        token = program * ROWS + i
        offsets = (token * (H + 2 * KV) + heads) * 2 * HALF
        mask = is_changed & (token < T)
        d_x1, d_x2 = _load_halves(d_qkv_ptr + offsets, dims1, dims2, mask)
        if R > 0:
            cos = tl.load(cos_ptr + token * R + dims, (dims < R) & (token < T), 1.0)
            sin = tl.load(sin_ptr + token * R + dims, (dims < R) & (token < T), 0.0)
            if NORM_VALUES:
                cos = tl.where(is_qk, cos, 1.0)
                sin = tl.where(is_qk, sin, 0.0)
            d_x1, d_x2 = _rotate_back(d_x1, d_x2, cos, sin)
        if norm_ptr is not None:
            weight1, weight2 = _load_weights(norm_ptr, heads, dims1, dims2, is_qk, H, HALF, OFFSET)
            if NORM_VALUES:
                weight1 = tl.where(is_qk, weight1, 1.0)
                weight2 = tl.where(is_qk, weight2, 1.0)
            x1, x2 = _load_halves(qkv_ptr + offsets, dims1, dims2, mask)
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
        _store_halves(d_qkv_ptr + offsets, dims1, dims2, d_x1, d_x2, mask)
    if norm_ptr is not None:
        d_norm_ptrs = d_norm_ptr + (program * (H + KV) + heads) * 2 * HALF
        _store_halves(d_norm_ptrs, dims1, dims2, d_weight1, d_weight2, is_qk)


def _launch_options(
    qkv: Tensor, H: int, rotation: Rotation | None, norm: QKNorm | None
) -> dict[str, Any]:
    _, total_heads, head_dim = qkv.shape
    block = next_power_of_2(head_dim // 2)
    return {
        "eps": norm.eps if norm else 0.0,
        "OFFSET": norm.offset if norm else 0.0,
        "NORM_VALUES": norm is not None and norm.values,
        "H": H,
        "KV": (total_heads - H) // 2,
        "HALF": head_dim // 2,
        "R": rotation.cos.shape[1] if rotation else 0,
        "BLOCK": block,
        "HEADS": _HEADS_PER_PROGRAM,
        "num_warps": max(block // 32, 2),
        "enable_fp_fusion": False,
    }


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, norm_weight: Tensor | None, rotation: Rotation | None,
        cache: CacheWrite | None, options: dict[str, Any], norm: QKNorm | None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        T, total_heads, head_dim = qkv.shape
        q = qkv.new_empty(T, options["H"], head_dim)
        if cache is None:
            k = qkv.new_empty(T, options["KV"], head_dim)
            v = qkv.new_empty(T, options["KV"], head_dim)
            slots = None
        else:
            k, v, slots = cache
        norm_weight = None if norm_weight is None else rounded(norm_weight, qkv.dtype)
        ctx.cos_sin = rotation or (None, None)
        ctx.options = options
        ctx.norm = norm
        _rope_kernel[(T, cdiv(total_heads, _HEADS_PER_PROGRAM))](
            qkv, *ctx.cos_sin, norm_weight, slots, q, k, v, **options
        )
        ctx.save_for_backward(None if norm_weight is None else qkv, norm_weight)
        return q, k, v

    @staticmethod
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor, d_v: Tensor) -> tuple[Tensor | None, ...]:
        qkv, norm_weight = ctx.saved_tensors
        T, H, head_dim = d_q.shape
        KV = d_k.shape[1]
        d_qkv = torch.cat([d_q, d_k, d_v], dim=1)
        num_programs = cdiv(T, _BACKWARD_ROWS)
        num_heads = H + 2 * KV if ctx.options["NORM_VALUES"] else H + KV
        d_norm = None
        if norm_weight is not None:
            d_norm = d_qkv.new_empty(num_programs, H + KV, head_dim, dtype=torch.float32)
        _rope_backward_kernel[(num_programs, cdiv(num_heads, _HEADS_PER_PROGRAM))](
            qkv, *ctx.cos_sin, norm_weight, d_qkv, d_norm, T, ROWS=_BACKWARD_ROWS, **ctx.options
        )
        if d_norm is not None:
            d_norm = _sum_heads(column_sums(d_norm), H, ctx.norm)
        return d_qkv, d_norm, None, None, None, None


def _sum_heads(by_head: Tensor, H: int, norm: QKNorm) -> Tensor:
    """Return the norm's gradient from those of this rank's heads [H + KV, head_dim]."""
    parts = norm.gather_heads(by_head) if norm.gather_heads else (by_head[:H], by_head[H:])
    d_weight = by_head.new_empty(2, by_head.shape[1])
    for row, heads in enumerate(parts):
        torch.sum(heads, 0, out=d_weight[row])
    return d_weight


class _WeightByHead(torch.autograd.Function):
    """Repeats the norm's weight [2, head_dim] for each query head and key head."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, H: int, KV: int, norm: QKNorm) -> Tensor:
        ctx.arguments = (H, norm)
        return torch.cat([weight[0].expand(H, -1), weight[1].expand(KV, -1)])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_heads(d_out, *ctx.arguments), None, None, None


def rope(
    qkv: Tensor,
    num_heads: int,
    rotation: Rotation | None,
    norm: QKNorm | None,
    cache: CacheWrite | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split qkv [T, H + 2 KV, head_dim] into q, k and v, and normalise and rotate q and k.

    q is [T, H, head_dim]. Without `cache`, k and v are [T, KV, head_dim]. With it they are written
    to the cache, and the whole cache is returned in their place. KV may be 0.
    """
    options = _launch_options(qkv, num_heads, rotation, norm)
    return _Rope.apply(
        qkv.contiguous(), norm.weight if norm else None, rotation, cache, options, norm
    )


def rope_torch(
    qkv: Tensor,
    num_heads: int,
    rotation: Rotation | None,
    norm: QKNorm | None,
    cache: CacheWrite | None,
    compute_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `rope` in torch."""
    KV = (qkv.shape[1] - num_heads) // 2
    qk, v = qkv.split([num_heads + KV, KV], dim=1)
    qk = qk.to(compute_dtype)
    if norm is not None:
        weight = _WeightByHead.apply(
            norm.weight.to(qkv.dtype).to(compute_dtype), num_heads, KV, norm
        )
        qk = rms_norm_torch(qk, weight, norm.eps, norm.offset, compute_dtype=compute_dtype)
        if norm.values:
            v = rms_norm_torch(v, None, norm.eps, compute_dtype=compute_dtype)
    if rotation is not None:
        R = rotation.cos.shape[1]
        x1, x2, rest = qk.split([R, R, qk.shape[2] - 2 * R], dim=-1)
        cos = rotation.cos[:, None]
        sin = rotation.sin[:, None]
        qk = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, rest], dim=-1)
    q, k = qk.to(qkv.dtype).split([num_heads, KV], dim=1)
    if cache is None:
        return q, k, v
    cache.keys.index_copy_(0, cache.slots, k)
    cache.values.index_copy_(0, cache.slots, v)
    return q, cache.keys, cache.values

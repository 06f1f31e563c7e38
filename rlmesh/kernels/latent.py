"""The steps around latent attention in its absorbed form. None of them has a backward pass.

A token's keys and values are linear in its latent. So the keys' up-projection can be applied to the
queries instead, and that of the values to the attention's output, each as a matmul for each head.
C is the latent's size, and R that of the rotated part of a query or key.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.norm import rms_norm_torch
from rlmesh.kernels.rope import Rotation
from rlmesh.kernels.sizes import cdiv, next_power_of_2

_HEADS_PER_PROGRAM = 32

Matmul = Callable[[Tensor, Tensor, None], Tensor]


class LatentNorm(NamedTuple):
    """The RMS norm of the latent."""

    weight: Tensor  # [C]
    eps: float


class LatentWrite(NamedTuple):
    """One layer's cache of latents, and the slots that the new tokens are written to."""

    latents: Tensor  # [slots, 1, C + R]
    slots: Tensor  # [T], int64


@triton.jit(do_not_specialize=["T"])
def _head_matmul_kernel(
    x_ptr, weights_ptr, out_ptr, T, N, K, x_width, out_width, stride_h, stride_n, stride_k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute one tile of one head's product, in a single pass over K."""
    column_tiles = tl.cdiv(N, BLOCK_N)
    head = tl.program_id(1)
    tokens = tl.program_id(0) // column_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(tokens, T - 1).to(tl.int64)[:, None] * tl.num_programs(1) + head
    ks = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + rows * x_width + ks[None, :]
    weight_ptrs = (
        weights_ptr + head * stride_h + columns[None, :] * stride_n + ks[:, None] * stride_k
    )
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):
        x = tl.load(x_ptrs + k, ks[None, :] < K - k, 0.0)
        mask = (ks[:, None] < K - k) & (columns < N)[None, :]
        acc = tl.dot(x, tl.load(weight_ptrs + k * stride_k, mask, 0.0), acc)
    mask = (tokens < T)[:, None] & (columns < N)[None, :]
    tl.store(out_ptr + rows * out_width + columns[None, :], acc, mask)


@triton.jit
def _store_rotated(
    source_ptrs, target_ptrs, cos, sin, pairs, mask, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """Rotate pairs of columns, and store the pairs' first members before their second ones."""
    first_ptrs = source_ptrs + (2 * pairs if INTERLEAVED else pairs)
    x1 = tl.load(first_ptrs, mask, 0.0).to(tl.float32)
    x2 = tl.load(first_ptrs + (1 if INTERLEAVED else HALF), mask, 0.0).to(tl.float32)
    tl.store(target_ptrs + pairs, x1 * cos - x2 * sin, mask)
    tl.store(target_ptrs + HALF + pairs, x2 * cos + x1 * sin, mask)


@triton.jit
def _latent_rope_kernel(
    q_ptr, compressed_ptr, norm_ptr, cos_ptr, sin_ptr, slots_ptr, absorbed_ptr, latents_ptr,
    compressed_stride, eps,
    H: tl.constexpr, Q_DIM: tl.constexpr, C: tl.constexpr, BLOCK_C: tl.constexpr,
    HALF: tl.constexpr, BLOCK_HALF: tl.constexpr, HEADS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Rotate some of a token's query heads. Its first program also stores the token's latent."""
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK_HALF)
    cos = tl.load(cos_ptr + token * HALF + pairs, pairs < HALF, 0.0)
    sin = tl.load(sin_ptr + token * HALF + pairs, pairs < HALF, 0.0)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    _store_rotated(
        q_ptr + (token * H + heads + 1) * Q_DIM - 2 * HALF,
        absorbed_ptr + (token * H + heads) * (C + 2 * HALF) + C,
        cos[None, :], sin[None, :], pairs[None, :], (heads < H) & (pairs < HALF)[None, :],
        HALF, INTERLEAVED,
    )  # fmt: skip
    if tl.program_id(1) == 0:
        slot = token if slots_ptr is None else tl.load(slots_ptr + token)
        source_ptr = compressed_ptr + token * compressed_stride
        target_ptr = latents_ptr + slot * (C + 2 * HALF)
        columns = tl.arange(0, BLOCK_C)
        latent = tl.load(source_ptr + columns, columns < C, 0.0).to(tl.float32)
        weight = tl.load(norm_ptr + columns, columns < C, 0.0).to(tl.float32)
        latent = latent * tl.rsqrt(tl.sum(latent * latent) / C + eps) * weight
        tl.store(target_ptr + columns, latent, columns < C)
        _store_rotated(
            source_ptr + C, target_ptr + C, cos, sin, pairs, pairs < HALF, HALF, INTERLEAVED
        )


def _launch_head_matmul(x: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    """Multiply the first K columns of x into the first N columns of `out`. Both are contiguous."""
    T, H, x_width = x.shape
    _, N, K = weights.shape
    # Every tile adds K in the same order, so the choice affects speed alone.
    block = 128 if T > 512 else 64
    block_m = block if T > 32 else 16
    _head_matmul_kernel[(cdiv(T, block_m) * cdiv(N, block), H)](
        x, weights, out, T, N, K, x_width, out.shape[2], *weights.stride(), block_m, block, 64,
        num_warps=block // 16, num_stages=3 if block == 128 else 5,
    )  # fmt: skip
    return out


def head_matmul(x: Tensor, weights: Tensor) -> Tensor:
    """Multiply each head of x [T, H, K] by its own weight in `weights` [H, N, K], transposed."""
    out = x.new_empty(*x.shape[:2], weights.shape[1])
    return _launch_head_matmul(x.contiguous(), weights, out)


def absorb(
    q: Tensor,
    compressed: Tensor,
    key_weights: Tensor,
    norm: LatentNorm,
    rotation: Rotation,
    interleaved: bool,
    cache: LatentWrite | None,
) -> tuple[Tensor, Tensor]:
    """Return the queries [T, H, C + R] and the keys [T, 1, C + R] of multi-query attention.

    A head of q [T, H, N + R] has its first N columns multiplied by its `key_weights` [H, N, C]. A
    row of `compressed` [T, C + R] has its first C normalised. The last R of both are rotated, with
    neighbouring columns as pairs if `interleaved`. With `cache` the keys are written to it, and the
    whole cache is returned in their place.
    """
    q = q.contiguous()
    T, H, q_dim = q.shape
    C = key_weights.shape[2]
    half = rotation.cos.shape[1]
    absorbed = q.new_empty(T, H, C + 2 * half)
    latents, slots = cache or (q.new_empty(T, 1, C + 2 * half), None)
    _latent_rope_kernel[(T, cdiv(H, _HEADS_PER_PROGRAM))](
        q, compressed, norm.weight, *rotation, slots, absorbed, latents,
        compressed.stride(0), norm.eps, H, q_dim, C, next_power_of_2(C),
        half, next_power_of_2(half), _HEADS_PER_PROGRAM, interleaved,
        num_warps=2, enable_fp_fusion=False,
    )  # fmt: skip
    return _launch_head_matmul(q, key_weights.mT, absorbed), latents


def head_matmul_torch(x: Tensor, weights: Tensor, matmul: Matmul) -> Tensor:
    """Compute `head_matmul` with one call of `matmul` for each head."""
    heads = zip(x.unbind(1), weights, strict=True)
    return torch.stack([matmul(rows, weight.contiguous(), None) for rows, weight in heads], dim=1)


def absorb_torch(
    q: Tensor,
    compressed: Tensor,
    key_weights: Tensor,
    norm: LatentNorm,
    rotation: Rotation,
    interleaved: bool,
    cache: LatentWrite | None,
    matmul: Matmul,
    compute_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Compute `absorb` in torch."""
    _, N, C = key_weights.shape
    q_latent = head_matmul_torch(q[..., :N], key_weights.mT, matmul)
    q_rope = rotate(q[..., N:], rotation, interleaved, compute_dtype)
    absorbed = torch.cat([q_latent, q_rope], dim=2)
    latent = rms_norm_torch(compressed[:, None, :C], *norm, compute_dtype=compute_dtype)
    k_rope = rotate(compressed[:, None, C:], rotation, interleaved, compute_dtype)
    latents = torch.cat([latent, k_rope], dim=2)
    if cache is None:
        return absorbed, latents
    return absorbed, cache.latents.index_copy_(0, cache.slots, latents)


def rotate(x: Tensor, rotation: Rotation, interleaved: bool, compute_dtype: torch.dtype) -> Tensor:
    """Apply RoPE to x [T, heads, R] as `absorb` does, in differentiable torch operations."""
    wide = x.to(compute_dtype)
    x1, x2 = wide.unflatten(2, (-1, 2)).unbind(3) if interleaved else wide.chunk(2, dim=2)
    cos = rotation.cos[:, None]
    sin = rotation.sin[:, None]
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=2).to(x.dtype)

"""The grouped GEMM of an MoE layer: a matmul for each expert, in one launch of a fixed shape.

The rows are sorted by expert, and `expert_ends` [E] gives the row at which each expert's rows end.
Output rows past the last end are left unwritten.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.matmul import Tile, device_limits
from rlmesh.kernels.sizes import cdiv, next_power_of_2

_WEIGHT_GRAD_TILE = Tile(128, 128, 32, 8, 3)


@triton.jit
def find_tile(expert_ends_ptr, tile, E: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr):
    """Return a row tile's expert, its first row, and the end of that expert's rows.

    Tiles are numbered through all experts. A launch has more than it needs, and those get end 0.
    """
    experts = tl.arange(0, BLOCK_E)
    ends = tl.load(expert_ends_ptr + experts, experts < E, 0)
    starts = tl.load(expert_ends_ptr + experts - 1, (experts > 0) & (experts < E), 0)
    num_tiles = tl.cdiv(ends - starts, BLOCK_M)
    first_tiles = tl.cumsum(num_tiles) - num_tiles
    has_tile = (first_tiles <= tile) & (tile < first_tiles + num_tiles)  # for at most one expert
    first_row = tl.sum(tl.where(has_tile, starts + (tile - first_tiles) * BLOCK_M, 0))
    expert = tl.sum(tl.where(has_tile, experts, 0)).to(tl.int64)
    end_row = tl.sum(tl.where(has_tile, ends, 0))
    return expert, first_row, end_row


@triton.jit
def _grouped_matmul_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, expert_ends_ptr, N, K, stride_n, stride_k,
    E: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # Programs are ordered in groups of eight row tiles, which share their operands in the L2 cache.
    grid_n = tl.cdiv(N, BLOCK_N)
    grid_m = tl.num_programs(0) // grid_n
    program = tl.program_id(0)
    row_tile, column_tile = tl.swizzle2d(program // grid_n, program % grid_n, grid_m, grid_n, 8)
    expert, first_row, end_row = find_tile(expert_ends_ptr, row_tile, E, BLOCK_E, BLOCK_M)
    if end_row > 0:
        rows = first_row + tl.arange(0, BLOCK_M)
        columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
        ks = tl.arange(0, BLOCK_K)
        x_ptrs = x_ptr + rows.to(tl.int64)[:, None] * K + ks[None, :]
        weight_ptr += expert * N * K
        weight_ptrs = weight_ptr + columns[None, :] * stride_n + ks[:, None] * stride_k
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, K, BLOCK_K):
            x = tl.load(x_ptrs + k, (rows < end_row)[:, None] & (ks[None, :] < K - k), 0.0)
            mask = (ks[:, None] < K - k) & (columns < N)[None, :]
            weight = tl.load(weight_ptrs + k * stride_k, mask, 0.0)
            acc = tl.dot(x, weight, acc)
        if bias_ptr is not None:
            bias = tl.load(bias_ptr + expert * N + columns, columns < N, 0.0)
            acc += bias.to(tl.float32)[None, :]
        out_ptrs = out_ptr + rows.to(tl.int64)[:, None] * N + columns[None, :]
        tl.store(out_ptrs, acc, (rows < end_row)[:, None] & (columns < N)[None, :])


@triton.jit
def _grouped_weight_grad_kernel(
    d_out_ptr, x_ptr, d_weight_ptr, expert_ends_ptr, N, K, ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(2)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    first_row = tl.load(expert_ends_ptr + expert - 1, expert > 0, 0)
    end_row = tl.load(expert_ends_ptr + expert)
    acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for start in range(first_row, end_row, BLOCK_ROWS):
        rows = (start + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
        d_out = tl.load(d_out_ptr + rows * N + n[None, :], (rows < end_row) & (n < N)[None, :], 0.0)
        x = tl.load(x_ptr + rows * K + k[None, :], (rows < end_row) & (k < K)[None, :], 0.0)
        acc = tl.dot(tl.trans(d_out), x, acc)
    d_weight_ptrs = d_weight_ptr + (expert.to(tl.int64) * N + n[:, None]) * K + k[None, :]
    mask = (n < N)[:, None] & (k < K)[None, :]
    if ACCUMULATE:
        acc += tl.load(d_weight_ptrs, mask, 0.0)
    tl.store(d_weight_ptrs, acc, mask)


def _choose_tile(rows_per_expert: float, N: int, K: int, device: torch.device) -> Tile:
    """Choose a tile that holds most experts' rows whole, so that their weights are read once."""
    if rows_per_expert <= 8:
        return Tile(16, 64, 128, 4, 3)
    if rows_per_expert <= 48:
        return Tile(64, 128, 64, 4, 4)
    is_large = rows_per_expert >= 256 and min(N, K) >= 2048
    if is_large and device_limits(device).shared_memory_bytes >= 200_000:
        return Tile(128, 256, 64, 8, 4)
    return Tile(128, 128, 64, 8, 3)


def grouped_matmul(
    x: Tensor, weights: Tensor, expert_ends: Tensor, biases: Tensor | None = None
) -> Tensor:
    """Multiply each row of x [M, K] by its expert's weight in `weights` [E, N, K], transposed.

    Each row gets the bits that `matmul` gives it, with its expert's row of `biases` [E, N].
    `weights` may be a transposed view.
    """
    M = len(x)
    E, N, K = weights.shape
    out = x.new_empty(M, N)
    if M == 0:
        return out
    tile = _choose_tile(M / E, N, K, x.device)
    grid_m = M // tile.block_m + min(E, M)  # each expert may end in a partial tile
    _grouped_matmul_kernel[(grid_m * cdiv(N, tile.block_n),)](
        x.contiguous(), weights, biases, out, expert_ends, N, K, *weights.stride()[1:],
        E, next_power_of_2(E), tile.block_m, tile.block_n, tile.block_k,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    return out


def grouped_weight_grad(
    d_out: Tensor, x: Tensor, expert_ends: Tensor, acc: Tensor | None = None
) -> Tensor:
    """Return the weights' fp32 gradient [E, N, K]: each expert's d_out [rows, N].T @ x [rows, K].

    If `acc` is given, the gradient is added to it in place, without being stored first.
    """
    E = len(expert_ends)
    N = d_out.shape[1]
    K = x.shape[1]
    d_weights = x.new_empty(E, N, K, dtype=torch.float32) if acc is None else acc
    tile = _WEIGHT_GRAD_TILE
    _grouped_weight_grad_kernel[(cdiv(N, tile.block_m), cdiv(K, tile.block_n), E)](
        d_out.contiguous(), x.contiguous(), d_weights, expert_ends, N, K, acc is not None,
        tile.block_m, tile.block_n, tile.block_k,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
        maxnreg=128,  # so that an SM holds two programs, and one multiplies while the other stores
    )  # fmt: skip
    return d_weights


def grouped_matmul_torch(
    x: Tensor,
    weights: Tensor,
    expert_ends: Tensor,
    biases: Tensor | None = None,
    *,
    matmul: Callable[[Tensor, Tensor, Tensor | None], Tensor],
) -> Tensor:
    """Compute `grouped_matmul` with one call of `matmul` for each expert that has rows."""
    out = x.new_empty(len(x), weights.shape[1])
    for expert, (start, end) in enumerate(pairwise([0, *expert_ends.tolist()])):
        if start < end:
            bias = None if biases is None else biases[expert]
            out[start:end] = matmul(x[start:end], weights[expert], bias)
    return out


def grouped_weight_grad_torch(
    d_out: Tensor,
    x: Tensor,
    expert_ends: Tensor,
    acc: Tensor | None = None,
    *,
    accumulate_matmul: Callable[[Tensor, Tensor, Tensor], None],
) -> Tensor:
    """Compute `grouped_weight_grad` with one matmul for each expert that has rows."""
    if acc is None:
        acc = x.new_zeros(len(expert_ends), d_out.shape[1], x.shape[1], dtype=torch.float32)
    for total, (start, end) in zip(acc, pairwise([0, *expert_ends.tolist()]), strict=True):
        if start < end:
            accumulate_matmul(total, d_out[start:end].T, x[start:end])
    return acc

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
    expert, first_row, end_row = find_tile(expert_ends_ptr, tl.program_id(0), E, BLOCK_E, BLOCK_M)
    if end_row > 0:
        rows = first_row + tl.arange(0, BLOCK_M)
        columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
        ks = tl.arange(0, BLOCK_K)
        x_ptrs = x_ptr + tl.minimum(rows, end_row - 1).to(tl.int64)[:, None] * K + ks[None, :]
        weight_ptr += expert * N * K
        weight_ptrs = weight_ptr + columns[None, :] * stride_n + ks[:, None] * stride_k
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, K, BLOCK_K):
            x = tl.load(x_ptrs + k, ks[None, :] < K - k, 0.0)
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
    d_out_ptr, x_ptr, d_weight_ptr, expert_ends_ptr, N, K,
    BLOCK: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(2)
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first_row = tl.load(expert_ends_ptr + expert - 1, expert > 0, 0)
    end_row = tl.load(expert_ends_ptr + expert)
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(first_row, end_row, BLOCK_M):
        rows = (start + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        d_out = tl.load(d_out_ptr + rows * N + n[None, :], (rows < end_row) & (n < N)[None, :], 0.0)
        x = tl.load(x_ptr + rows * K + k[None, :], (rows < end_row) & (k < K)[None, :], 0.0)
        acc = tl.dot(tl.trans(d_out), x, acc)
    d_weight_ptrs = d_weight_ptr + (expert.to(tl.int64) * N + n[:, None]) * K + k[None, :]
    tl.store(d_weight_ptrs, acc, (n < N)[:, None] & (k < K)[None, :])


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
    has_few_rows = M <= 32 * E
    block_m = 16 if has_few_rows else 128
    block_n = 64 if has_few_rows else 128
    block_k = 128 if has_few_rows else 64
    grid_m = M // block_m + min(E, M)  # each expert may end in a partial tile
    _grouped_matmul_kernel[(grid_m, triton.cdiv(N, block_n))](
        x.contiguous(), weights, biases, out, expert_ends, N, K, *weights.stride()[1:],
        E, triton.next_power_of_2(E), block_m, block_n, block_k,
        num_warps=4 if has_few_rows else 8, num_stages=3,
    )  # fmt: skip
    return out


def grouped_weight_grad(
    d_out: Tensor, x: Tensor, expert_ends: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return the weights' gradient [E, N, K]: each expert's d_out [rows, N].T @ x [rows, K]."""
    E = len(expert_ends)
    N = d_out.shape[1]
    K = x.shape[1]
    d_weights = x.new_empty(E, N, K, dtype=dtype)
    _grouped_weight_grad_kernel[(triton.cdiv(N, 128), triton.cdiv(K, 128), E)](
        d_out.contiguous(), x.contiguous(), d_weights, expert_ends, N, K,
        BLOCK=128, BLOCK_M=32, num_warps=8,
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
    d_out: Tensor, x: Tensor, expert_ends: Tensor, dtype: torch.dtype, operand_dtype: torch.dtype
) -> Tensor:
    """Compute `grouped_weight_grad` with one library matmul for each expert."""
    d_out = d_out.to(operand_dtype)
    x = x.to(operand_dtype)
    bounds = pairwise([0, *expert_ends.tolist()])
    return torch.stack([(d_out[start:end].T @ x[start:end]).to(dtype) for start, end in bounds])

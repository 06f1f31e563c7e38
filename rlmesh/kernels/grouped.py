"""One matmul for each expert, on rows sorted by expert, in a single launch of a fixed shape.

`ends` [E] gives the row at which each expert's rows end. Rows past the last end are left unwritten.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def find_tile(ends_ptr, tile, E: tl.constexpr, BLOCK_E: tl.constexpr, ROWS: tl.constexpr):
    """A row tile's expert, its first row, and the end of that expert's rows, or 0 if it is spare.

    Tiles are numbered through all experts, and a launch has more than can be needed.
    """
    experts = tl.arange(0, BLOCK_E)
    ends = tl.load(ends_ptr + experts, experts < E, 0)
    starts = tl.load(ends_ptr + experts - 1, (experts > 0) & (experts < E), 0)
    num_tiles = tl.cdiv(ends - starts, ROWS)
    first_tiles = tl.cumsum(num_tiles) - num_tiles
    mine = (first_tiles <= tile) & (tile < first_tiles + num_tiles)
    first = tl.sum(tl.where(mine, starts + (tile - first_tiles) * ROWS, 0))
    return tl.sum(tl.where(mine, experts, 0)).to(tl.int64), first, tl.sum(tl.where(mine, ends, 0))


@triton.jit
def _grouped_matmul_kernel(
    x_ptr, weight_ptr, out_ptr, ends_ptr, N, K, column_stride, depth_stride,
    E: tl.constexpr, BLOCK_E: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    expert, first, end = find_tile(ends_ptr, tl.program_id(0), E, BLOCK_E, ROWS)
    if end > 0:
        rows = first + tl.arange(0, ROWS)
        columns, depth = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        x_ptrs = x_ptr + tl.minimum(rows, end - 1).to(tl.int64)[:, None] * K + depth[None, :]
        weight_ptr += expert * N * K
        weight_ptrs = weight_ptr + columns[None, :] * column_stride + depth[:, None] * depth_stride
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, K, DEPTH):
            x = tl.load(x_ptrs + k, depth[None, :] < K - k, 0.0)
            inside = (depth[:, None] < K - k) & (columns < N)[None, :]
            total = tl.dot(x, tl.load(weight_ptrs + k * depth_stride, inside, 0.0), total)
        out_ptrs = out_ptr + rows.to(tl.int64)[:, None] * N + columns[None, :]
        tl.store(out_ptrs, total, (rows < end)[:, None] & (columns < N)[None, :])


@triton.jit
def _grouped_outer_kernel(
    grad_ptr, x_ptr, out_ptr, ends_ptr, N, K, BLOCK: tl.constexpr, ROWS: tl.constexpr
):
    expert = tl.program_id(2)
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, end = tl.load(ends_ptr + expert - 1, expert > 0, 0), tl.load(ends_ptr + expert)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(first, end, ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        grad = tl.load(grad_ptr + rows * N + n[None, :], (rows < end) & (n < N)[None, :], 0.0)
        x = tl.load(x_ptr + rows * K + k[None, :], (rows < end) & (k < K)[None, :], 0.0)
        total = tl.dot(tl.trans(grad), x, total)
    out_ptrs = out_ptr + (expert.to(tl.int64) * N + n[:, None]) * K + k[None, :]
    tl.store(out_ptrs, total, (n < N)[:, None] & (k < K)[None, :])


def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """x [M, K] @ weights [E, N, K].mT, with the bits of `matmul`. weights may be transposed."""
    M, (E, N, K) = len(x), weights.shape
    out = x.new_empty(M, N)
    rows, columns, depth, num_warps = (16, 64, 128, 4) if M <= 32 * E else (128, 128, 64, 8)
    if M:
        _grouped_matmul_kernel[(M // rows + min(E, M), triton.cdiv(N, columns))](
            x.contiguous(), weights, out, ends, N, K, *weights.stride()[1:],
            E, triton.next_power_of_2(E), rows, columns, depth, num_warps=num_warps, num_stages=3,
        )  # fmt: skip
    return out


def grouped_weight_grad(grad: Tensor, x: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """The weights' gradient [E, N, K]: each expert's grad [rows, N].T @ x [rows, K]."""
    N, K = grad.shape[1], x.shape[1]
    out = x.new_empty(len(ends), N, K, dtype=dtype)
    _grouped_outer_kernel[(triton.cdiv(N, 128), triton.cdiv(K, 128), len(ends))](
        grad.contiguous(), x.contiguous(), out, ends, N, K, BLOCK=128, ROWS=32, num_warps=8
    )
    return out


def grouped_matmul_torch(
    x: Tensor, weights: Tensor, ends: Tensor, matmul: Callable[[Tensor, Tensor, None], Tensor]
) -> Tensor:
    out = x.new_empty(len(x), weights.shape[1])
    for weight, (start, end) in zip(weights, pairwise([0, *ends.tolist()]), strict=True):
        if start < end:
            out[start:end] = matmul(x[start:end], weight, None)
    return out


def grouped_weight_grad_torch(
    grad: Tensor, x: Tensor, ends: Tensor, dtype: torch.dtype, operands: torch.dtype
) -> Tensor:
    grad, x, spans = grad.to(operands), x.to(operands), pairwise([0, *ends.tolist()])
    return torch.stack([(grad[start:end].T @ x[start:end]).to(dtype) for start, end in spans])

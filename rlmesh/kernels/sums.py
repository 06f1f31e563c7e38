"""The backward pass's sums over tokens and over a weight's row, each in an order of its own.

`torch.sum` takes its order from the whole tensor's shape, and so from the size of a shard.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.ordered import ordered_sum, sum_over
from rlmesh.kernels.sizes import cdiv

_LOG_ROWS = 6
_COLUMNS = 32
_LOG_ROW_BLOCK = 8
_ROWS_PER_PROGRAM = 8


@triton.jit
def _sum_by_halves(x, LOG_SIZE: tl.constexpr):
    """Sum the columns of x [n, 2^LOG_SIZE]. tl.sum's order would follow the operand's alignment."""
    for _ in tl.static_range(LOG_SIZE):
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        x = even + odd
    return tl.reshape(x, (x.shape[0],))


@triton.jit(do_not_specialize=["M"])
def _column_sums_kernel(x_ptr, out_ptr, M, N, LOG_ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    ROWS: tl.constexpr = 1 << LOG_ROWS
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    acc = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, M, ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[None, :]
        mask = (rows < M) & (columns < N)[:, None]
        acc += tl.load(x_ptr + rows * N + columns[:, None], mask, 0.0).to(tl.float32)
    tl.store(out_ptr + columns, _sum_by_halves(acc, LOG_ROWS), columns < N)


@triton.jit(do_not_specialize=["M"])
def _row_squares_kernel(x_ptr, out_ptr, M, N, ROWS: tl.constexpr, LOG_BLOCK: tl.constexpr):
    BLOCK: tl.constexpr = 1 << LOG_BLOCK
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        x = tl.load(x_ptr + rows[:, None] * N + columns, (rows < M)[:, None] & (columns < N), 0.0)
        acc += x * x
    tl.store(out_ptr + rows, _sum_by_halves(acc, LOG_BLOCK), rows < M)


def column_sums(x: Tensor) -> Tensor:
    """Sum x [M, ...] over its first dimension in fp32, in an order that depends on M alone."""
    out = x.new_empty(x.shape[1:], dtype=torch.float32)
    N = out.numel()
    _column_sums_kernel[(cdiv(N, _COLUMNS),)](
        x.contiguous(), out, x.shape[0], N, _LOG_ROWS, _COLUMNS
    )
    return out


def column_sums_torch(x: Tensor, compute_dtype: torch.dtype) -> Tensor:
    """Compute `column_sums` in torch."""
    return sum_over(x.to(compute_dtype), 0)[0].float()


def row_squares(x: Tensor) -> Tensor:
    """Sum the squares of each row of x [M, N] in fp32, in an order that depends on N alone."""
    M, N = x.shape
    out = x.new_empty(M)
    _row_squares_kernel[(cdiv(M, _ROWS_PER_PROGRAM),)](
        x, out, M, N, _ROWS_PER_PROGRAM, _LOG_ROW_BLOCK, enable_fp_fusion=False
    )
    return out


def row_squares_torch(x: Tensor, compute_dtype: torch.dtype) -> Tensor:
    """Compute `row_squares` in torch."""
    chunks = (rows.to(compute_dtype) for rows in x.split(max((1 << 22) // x.shape[1], 1)))
    return torch.cat([ordered_sum(rows * rows)[:, 0].float() for rows in chunks])

"""A linear layer's two gradient matmuls in FP8, with the same bits for any shard of its weight.

They are the forward pass's matmul, on other operands. The output's gradient has a scale for each
128 terms of a sum, so none spans the rows of a weight, which TP divides. The input and the weight
have one for each 128 x 128 block. A block may span tokens, as a micro-batch is the same on every
layout.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.fp8 import CUBLAS_K_MULTIPLE, quantized_matmul
from rlmesh.kernels.quantize import BLOCK, FP8_DTYPE, Quantized, scale_for
from rlmesh.kernels.sizes import cdiv

# Below these sizes, quantising takes longer than it saves.
_MIN_TOKENS = 2048
_MIN_FEATURES = 2048


@triton.jit
def _load_block(x_ptr, M, N):
    """Return this program's 128 x 128 block of x [M, N] in fp32, and its rows and its columns."""
    rows = tl.program_id(1).to(tl.int64) * 128 + tl.arange(0, 128)
    columns = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    mask = (rows < M)[:, None] & (columns < N)[None, :]
    x = tl.load(x_ptr + rows[:, None] * N + columns[None, :], mask, 0.0)
    return x.to(tl.bfloat16).to(tl.float32), rows, columns  # a master counts as its rounded copy


@triton.jit(do_not_specialize=["M"])
def _quantize_both_ways_kernel(
    x_ptr, values_ptr, scales_ptr, transposed_ptr, transposed_scales_ptr, M, N, padded_m, padded_n
):
    """Quantise one block of x and of x.T, each row by row. The scales are column-major."""
    x, rows, columns = _load_block(x_ptr, M, N)
    row_scales = scale_for(tl.max(tl.abs(x), 1))
    values = (x * (1 / row_scales)[:, None]).to(tl.float8e4nv)
    tl.store(values_ptr + rows[:, None] * padded_n + columns[None, :], values)
    tl.store(scales_ptr + tl.program_id(0) * padded_m + rows, row_scales)
    column_scales = scale_for(tl.max(tl.abs(x), 0))
    values = (x * (1 / column_scales)[None, :]).to(tl.float8e4nv)
    tl.store(transposed_ptr + columns[:, None] * padded_m + rows[None, :], tl.trans(values))
    tl.store(transposed_scales_ptr + tl.program_id(1) * padded_n + columns, column_scales)


@triton.jit(do_not_specialize=["M"])
def _quantize_transposed_kernel(x_ptr, values_ptr, scales_ptr, M, N, padded_m):
    """Quantise one block of x.T with one scale, which is repeated for each of its rows."""
    x, rows, columns = _load_block(x_ptr, M, N)
    scale = scale_for(tl.max(tl.abs(x)))
    values = (x * (1 / scale)).to(tl.float8e4nv)
    tl.store(values_ptr + columns[:, None] * padded_m + rows[None, :], tl.trans(values))
    tl.store(scales_ptr + columns * tl.num_programs(1) + tl.program_id(1), scale)


def _padded_shape(x: Tensor) -> tuple[int, ...]:
    return tuple(cdiv(size, CUBLAS_K_MULTIPLE) * CUBLAS_K_MULTIPLE for size in x.shape)


def _left_operands(x: Tensor) -> tuple[Quantized, Quantized]:
    """Return x and x.T, quantised and padded with zeros. Their scales lie as cuBLAS reads them."""
    M, N = _padded_shape(x)
    plain, transposed = (
        Quantized(
            x.new_empty(rows, columns, dtype=FP8_DTYPE),
            x.new_empty(columns // BLOCK, rows, dtype=torch.float32).T,
        )
        for rows, columns in ((M, N), (N, M))
    )
    _quantize_both_ways_kernel[(N // BLOCK, M // BLOCK)](
        x.contiguous(), *plain, *transposed, *x.shape, M, N, num_warps=8
    )
    return plain, transposed


def _right_operand(x: Tensor) -> Quantized:
    """Return x.T, quantised as a weight is, and padded with zeros."""
    M, N = _padded_shape(x)
    transposed = Quantized.empty((N, M), x.device, rows_per_scale=BLOCK)
    _quantize_transposed_kernel[(N // BLOCK, M // BLOCK)](
        x.contiguous(), *transposed, *x.shape, M, num_warps=8
    )
    return transposed


def is_faster(num_tokens: int, out_features: int, in_features: int) -> bool:
    """Tell whether the backward pass of a whole layer of these sizes is faster in FP8."""
    return num_tokens >= _MIN_TOKENS and min(out_features, in_features) >= _MIN_FEATURES


class OutputGradient:
    """The gradient d_out [T, N] of a linear layer's output, quantised for both of its matmuls."""

    def __init__(self, d_out: Tensor) -> None:
        self._d_out = d_out
        self._plain, self._transposed = _left_operands(d_out)

    def of_input(self, weight: Tensor, columns: slice = slice(None)) -> Tensor:
        """Return those columns of d_out @ weight [N, K], in the dtype of d_out.

        Some columns of a weight give the whole one's bits if they begin and end with its blocks,
        or if they are chosen by `columns`.
        """
        start, end, _ = columns.indices(weight.shape[1])
        first = start - start % BLOCK
        right = _right_operand(weight[:, first : cdiv(end, BLOCK) * BLOCK])
        out = quantized_matmul(self._plain, right, None, self._d_out.dtype)
        return out[: len(self._d_out), start - first : end - first]

    def of_weight(self, x: Tensor) -> Tensor:
        """Return d_out.T @ x [T, K], in fp32."""
        out = quantized_matmul(self._transposed, _right_operand(x), None, torch.float32)
        return out[: self._d_out.shape[1], : x.shape[1]]

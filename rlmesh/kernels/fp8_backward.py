"""A linear layer's two gradient matmuls in FP8, by cuBLAS, with a scale for each 128 x 128 block.

A block may span tokens, as a micro-batch is the same on every layout.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.fp8 import CUBLAS_K_MULTIPLE
from rlmesh.kernels.quantize import BLOCK, FP8_DTYPE, scale_for
from rlmesh.kernels.sizes import cdiv

# Below these sizes, quantising takes longer than it saves.
_MIN_TOKENS = 2048
_MIN_FEATURES = 2048


class _Operand(NamedTuple):
    """One side of a `torch._scaled_mm`, padded with zeros and laid out as cuBLAS needs it."""

    values: Tensor
    scales: Tensor


@triton.jit(do_not_specialize=["M"])
def _quantize_operand_kernel(
    x_ptr, transposed_ptr, transposed_scales_ptr, values_ptr, scales_ptr, M, N, padded_m, padded_n
):
    """Quantise one block of x [M, N], and store it transposed, with one scale for the block.

    Given `values_ptr`, also store it untransposed, and repeat the scale for each row of both.
    """
    row_block = tl.program_id(1)
    column_block = tl.program_id(0)
    rows = row_block.to(tl.int64) * 128 + tl.arange(0, 128)
    columns = column_block.to(tl.int64) * 128 + tl.arange(0, 128)
    mask = (rows < M)[:, None] & (columns < N)[None, :]
    x = tl.load(x_ptr + rows[:, None] * N + columns[None, :], mask, 0.0)
    x = x.to(tl.bfloat16).to(tl.float32)  # a master weight counts as its rounded copy
    scale = scale_for(tl.max(tl.abs(x)))
    values = (x * (1 / scale)).to(tl.float8e4nv)
    tl.store(transposed_ptr + columns[:, None] * padded_m + rows[None, :], tl.trans(values))
    if values_ptr is None:
        tl.store(transposed_scales_ptr + column_block * tl.num_programs(1) + row_block, scale)
    else:
        tl.store(transposed_scales_ptr + row_block * padded_n + columns, scale)
        tl.store(values_ptr + rows[:, None] * padded_n + columns[None, :], values)
        tl.store(scales_ptr + column_block * padded_m + rows, scale)


def _padded(size: int) -> int:
    return cdiv(size, CUBLAS_K_MULTIPLE) * CUBLAS_K_MULTIPLE


def _left_operands(x: Tensor) -> tuple[_Operand, _Operand]:
    """Quantise x, and return x.T and x as left operands."""
    M = _padded(x.shape[0])
    N = _padded(x.shape[1])
    transposed = x.new_empty(N, M, dtype=FP8_DTYPE)
    transposed_scales = x.new_empty(M // BLOCK, N, dtype=torch.float32)
    values = x.new_empty(M, N, dtype=FP8_DTYPE)
    scales = x.new_empty(N // BLOCK, M, dtype=torch.float32)
    _quantize_operand_kernel[(N // BLOCK, M // BLOCK)](
        x.contiguous(), transposed, transposed_scales, values, scales, *x.shape, M, N, num_warps=8
    )
    return _Operand(transposed, transposed_scales.T), _Operand(values, scales.T)


def _right_operand(x: Tensor) -> _Operand:
    """Quantise x, and return it as a right operand, which is column-major."""
    M = _padded(x.shape[0])
    N = _padded(x.shape[1])
    transposed = x.new_empty(N, M, dtype=FP8_DTYPE)
    transposed_scales = x.new_empty(N // BLOCK, M // BLOCK, dtype=torch.float32)
    _quantize_operand_kernel[(N // BLOCK, M // BLOCK)](
        x.contiguous(), transposed, transposed_scales, None, None, *x.shape, M, N, num_warps=8
    )
    return _Operand(transposed.T, transposed_scales.T)


def _matmul(left: _Operand, right: _Operand, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Return left @ right without the padding."""
    out = torch._scaled_mm(left.values, right.values, left.scales, right.scales, out_dtype=dtype)
    return out[: shape[0], : shape[1]]


def is_faster(num_tokens: int, out_features: int, in_features: int) -> bool:
    """Tell whether the backward pass of a whole layer of these sizes is faster in FP8."""
    return num_tokens >= _MIN_TOKENS and min(out_features, in_features) >= _MIN_FEATURES


class OutputGradient:
    """The gradient d_out [T, N] of a linear layer's output, quantised for both of its matmuls."""

    def __init__(self, d_out: Tensor) -> None:
        self._d_out = d_out
        self._transposed, self._plain = _left_operands(d_out)

    def of_input(self, weight: Tensor) -> Tensor:
        """Return d_out @ weight [N, K], in the dtype of d_out."""
        shape = (len(self._d_out), weight.shape[1])
        return _matmul(self._plain, _right_operand(weight), shape, self._d_out.dtype)

    def of_weight(self, x: Tensor) -> Tensor:
        """Return d_out.T @ x [T, K], in fp32."""
        shape = (self._d_out.shape[1], x.shape[1])
        return _matmul(self._transposed, _right_operand(x), shape, torch.float32)

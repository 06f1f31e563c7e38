"""A projection's two gradient matmuls in FP8, by cuBLAS, with a scale for each 128 x 128 block.

Gradients have to repeat, not to match across batches, so a block may span tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.fp8 import LIBRARY_DEPTH
from rlmesh.kernels.quantize import BLOCK, DTYPE, scale_for

# Below these, quantising takes longer than it saves.
_MIN_TOKENS, _MIN_WIDTH = 2048, 2048


@triton.jit(do_not_specialize=["R"])
def _operands_kernel(
    x_ptr, turned_ptr, turned_scales_ptr, values_ptr, scales_ptr, R, C, padded_rows, padded_columns
):
    """Always x's transpose. Given `values_ptr` also x itself, and a scale for each row of both."""
    row_block, column_block = tl.program_id(1), tl.program_id(0)
    rows = row_block.to(tl.int64) * 128 + tl.arange(0, 128)
    columns = column_block.to(tl.int64) * 128 + tl.arange(0, 128)
    inside = (rows < R)[:, None] & (columns < C)[None, :]
    x = tl.load(x_ptr + rows[:, None] * C + columns[None, :], inside, 0.0).to(tl.float32)
    scale = scale_for(tl.max(tl.abs(x)))
    values = (x * (1 / scale)).to(tl.float8e4nv)
    tl.store(turned_ptr + columns[:, None] * padded_rows + rows[None, :], tl.trans(values))
    if values_ptr is None:
        tl.store(turned_scales_ptr + column_block * tl.num_programs(1) + row_block, scale)
    else:
        tl.store(turned_scales_ptr + row_block * padded_columns + columns, scale)
        tl.store(values_ptr + rows[:, None] * padded_columns + columns[None, :], values)
        tl.store(scales_ptr + column_block * padded_rows + rows, scale)


def _operands(x: Tensor, on_the_left: bool) -> list[tuple[Tensor, Tensor]]:
    """Values and scales, padded with zeros and laid out for cuBLAS.

    They are those of x.T and of x as left operands, or else those of x as a right one.
    """
    R, C = (triton.cdiv(size, LIBRARY_DEPTH) * LIBRARY_DEPTH for size in x.shape)

    def room(rows: int, columns: int) -> tuple[Tensor, Tensor]:
        shape = (columns // BLOCK, rows) if on_the_left else (rows // BLOCK, columns // BLOCK)
        return x.new_empty(rows, columns, dtype=DTYPE), x.new_empty(shape, dtype=torch.float32)

    turned, upright = room(C, R), room(R, C) if on_the_left else None
    _operands_kernel[(C // BLOCK, R // BLOCK)](
        x.contiguous(), *turned, *(upright or (None, None)), *x.shape, R, C, num_warps=8
    )
    if upright is None:
        return [(turned[0].T, turned[1].T)]
    return [(values, scales.T) for values, scales in (turned, upright)]


def pays(num_tokens: int, weight: Tensor) -> bool:
    return num_tokens >= _MIN_TOKENS and min(weight.shape) >= _MIN_WIDTH


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, for_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Those of x [T, K] and weight [N, K], each in its dtype, from that of their product."""

    def product(left: tuple[Tensor, Tensor], right: Tensor, like: Tensor) -> Tensor:
        ((values, scales),) = _operands(right, on_the_left=False)
        out = torch._scaled_mm(left[0], values, left[1], scales, out_dtype=like.dtype)
        return out[: like.shape[0], : like.shape[1]]

    turned, upright = _operands(grad, on_the_left=True)
    return product(upright, weight, x), product(turned, x, weight) if for_weight else None

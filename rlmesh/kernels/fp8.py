"""Matmuls of quantised activations and weights: 128 of K at a time, scaled and added in order.

The weights are the product's rows, and the tokens its columns. So every tile is at least 64 high,
and Hopper does all of them with one instruction, wgmma, whose sums differ from those of mma.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.grouped import find_tile
from rlmesh.kernels.quantize import Quantized, dequantize, quantize, quantize_torch


@triton.jit
def _product(x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, rows, columns, K):
    """[columns, rows] in fp32."""
    depth, num_blocks = tl.arange(0, 128), tl.cdiv(K, 128)
    x_ptrs = x_ptr + rows[None, :] * K + depth[:, None]
    weight_ptrs = weight_ptr + columns[:, None] * K + depth[None, :]
    total = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    for block in range(num_blocks):
        k = block * 128
        x = tl.load(x_ptrs + k, depth[:, None] < K - k, 0.0)
        weight = tl.load(weight_ptrs + k, depth[None, :] < K - k, 0.0)
        x_scales = tl.load(x_scales_ptr + rows * num_blocks + block)
        weight_scales = tl.load(weight_scales_ptr + columns * num_blocks + block)
        total = tl.fma(tl.dot(weight, x), weight_scales[:, None] * x_scales[None, :], total)
    return total


@triton.jit(do_not_specialize=["M"])
def _fp8_matmul_kernel(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, bias_ptr, out_ptr, M, N, K,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, COLUMNS)
    down = tl.cdiv(M, ROWS)
    program = tl.program_id(0)
    row_tile, column_tile = tl.swizzle2d(program // across, program % across, down, across, 8)
    rows = (row_tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = (column_tile * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    # Rows and columns past the edge repeat the last one, and are not stored.
    total = _product(
        x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr,
        tl.minimum(rows, M - 1), tl.minimum(columns, N - 1), K,
    )  # fmt: skip
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns, columns < N, 0.0).to(tl.float32)[:, None]
    inside = (rows < M)[None, :] & (columns < N)[:, None]
    tl.store(out_ptr + rows[None, :] * N + columns[:, None], total, inside)


@triton.jit
def _fp8_grouped_kernel(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, out_ptr, ends_ptr, N, K,
    E: tl.constexpr, BLOCK_E: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    expert, first, end = find_tile(ends_ptr, tl.program_id(0), E, BLOCK_E, ROWS)
    if end > 0:
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        total = _product(
            x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr,
            tl.minimum(rows, end - 1), expert * N + tl.minimum(columns, N - 1), K,
        )  # fmt: skip
        inside = (rows < end)[None, :] & (columns < N)[:, None]
        tl.store(out_ptr + rows[None, :] * N + columns[:, None], total, inside)


def _tile(num_rows: int) -> dict[str, int]:
    if num_rows > 512:
        return {"ROWS": 128, "COLUMNS": 128, "num_warps": 8, "num_stages": 4}
    rows = min(max(triton.next_power_of_2(num_rows), 16), 64)
    return {"ROWS": rows, "COLUMNS": 64, "num_warps": 4, "num_stages": 6}


def matmul(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    """x [M, K], quantised, @ weight [N, K].T + bias [N], rounded once."""
    M, (N, K), tile = len(x), weight.values.shape, _tile(len(x))
    out = x.new_empty(M, N)
    grid = (triton.cdiv(M, tile["ROWS"]) * triton.cdiv(N, tile["COLUMNS"]),)
    _fp8_matmul_kernel[grid](*quantize(x), *weight, bias, out, M, N, K, **tile)
    return out


def grouped_matmul(x: Tensor, weights: Quantized, ends: Tensor) -> Tensor:
    """As the one in bf16, with the bits of `matmul`."""
    M, (E, N, K) = len(x), weights.values.shape
    out, tile = x.new_empty(M, N), _tile(M // E)
    if M:
        grid = (M // tile["ROWS"] + min(E, M), triton.cdiv(N, tile["COLUMNS"]))
        _fp8_grouped_kernel[grid](
            *quantize(x), *weights, out, ends, N, K, E, triton.next_power_of_2(E), **tile
        )
    return out


def emulated(
    x: Tensor, weight: Quantized, last: Tensor | None, product: Callable[..., Tensor]
) -> Tensor:
    """Either of those without FP8 instructions: `product`, an exact one, on the same numbers."""
    return product(dequantize(quantize_torch(x), x.dtype), dequantize(weight, x.dtype), last)


def has_tensor_cores() -> bool:
    """Hopper's, for which these kernels are written. Without a card, the interpreter is running."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9

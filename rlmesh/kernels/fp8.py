"""Matmuls of quantised activations and weights: 128 of K at a time, scaled and added in order.

Every tile is 64 rows high, so Hopper does all of them with one instruction, wgmma, whose sums
differ from those of mma. cuBLAS stands in at the shapes at which it is seen to give the same bits.
"""

from collections.abc import Callable
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.grouped import find_tile
from rlmesh.kernels.matmul import device_limits
from rlmesh.kernels.quantize import BLOCK, Quantized, dequantize, quantize, quantize_torch

_ROWS = tl.constexpr(64)
LIBRARY_DEPTH = 4 * BLOCK  # cuBLAS reads scales four at a time
_LIBRARY_ROWS = 1024  # with fewer, laying the scales out for it costs more than it gains


@triton.jit
def _product(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, rows, columns, K,
    ALIKE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """[rows, columns] in fp32."""
    depth, num_blocks = tl.arange(0, 128), tl.cdiv(K, 128)
    x_ptrs = x_ptr + rows[:, None] * K + depth[None, :]
    weight_ptrs = weight_ptr + columns[None, :] * K + depth[:, None]
    # One scale for all columns saves a load and a product for each, and half of the time.
    scaled = tl.min(columns) if ALIKE else columns[None, :]
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for block in tl.range(num_blocks, num_stages=STAGES):
        k = block * 128
        x = tl.load(x_ptrs + k, depth[None, :] < K - k, 0.0)
        weight = tl.load(weight_ptrs + k, depth[:, None] < K - k, 0.0)
        x_scales = tl.load(x_scales_ptr + rows * num_blocks + block)[:, None]
        weight_scales = tl.load(weight_scales_ptr + scaled * num_blocks + block)
        total = tl.fma(tl.dot(x, weight), x_scales * weight_scales, total)
    return total


@triton.jit(do_not_specialize=["M"])
def _fp8_matmul_kernel(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, bias_ptr, out_ptr, M, N, K,
    COLUMNS: tl.constexpr, ALIKE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, COLUMNS)
    down = tl.cdiv(M, _ROWS)
    program = tl.program_id(0)
    row_tile, column_tile = tl.swizzle2d(program // across, program % across, down, across, 8)
    rows = (row_tile * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)
    columns = (column_tile * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    # Rows and columns past the edge repeat the last one, and are not stored.
    total = _product(
        x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr,
        tl.minimum(rows, M - 1), tl.minimum(columns, N - 1), K, ALIKE, STAGES,
    )  # fmt: skip
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns, columns < N, 0.0).to(tl.float32)[None, :]
    inside = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(out_ptr + rows[:, None] * N + columns[None, :], total, inside)


@triton.jit
def _fp8_grouped_kernel(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, out_ptr, ends_ptr, N, K,
    E: tl.constexpr, BLOCK_E: tl.constexpr,
    COLUMNS: tl.constexpr, ALIKE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    expert, first, end = find_tile(ends_ptr, tl.program_id(0), E, BLOCK_E, _ROWS)
    if end > 0:
        rows = (first + tl.arange(0, _ROWS)).to(tl.int64)
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        total = _product(
            x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr,
            tl.minimum(rows, end - 1), expert * N + tl.minimum(columns, N - 1), K, ALIKE, STAGES,
        )  # fmt: skip
        inside = (rows < end)[:, None] & (columns < N)[None, :]
        tl.store(out_ptr + rows[:, None] * N + columns[None, :], total, inside)


def _tile(num_row_tiles: int, weight: Quantized) -> dict[str, int]:
    """Narrow where that gives more multiprocessors a program; deep where each has only one."""
    multiprocessors = device_limits(weight.values.device)[0]
    waves = num_row_tiles * weight.values.shape[-2] / 64 / multiprocessors
    columns = 32 if waves <= 0.5 else 128 if waves > 4 and weight.alike == BLOCK else 64
    stages = 8 if waves <= 1 else 4
    return {"COLUMNS": columns, "ALIKE": weight.alike % columns == 0, "STAGES": stages}


def matmul(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    """x [M, K], quantised, @ weight [N, K].T + bias [N], rounded once."""
    (M, K), N, done = x.shape, len(weight.values), 0
    (values, scales), out = quantize(x), x.new_empty(M, N)
    suits = x.is_cuda and bias is None and weight.alike == BLOCK and not K % LIBRARY_DEPTH
    rows = M - M % 256  # so that there are few shapes to check
    if suits and rows >= _LIBRARY_ROWS and _library_agrees(rows, N, K, x.dtype, x.device):
        _library(Quantized(values[:rows], scales[:rows]), weight, out[:rows])
        done = rows
    if done < M:
        _in_order(Quantized(values[done:], scales[done:]), weight, bias, out[done:])
    return out


def _in_order(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor) -> Tensor:
    (M, K), N = x.values.shape, len(weight.values)
    tile = _tile(down := triton.cdiv(M, _ROWS.value), weight)
    grid = (down * triton.cdiv(N, tile["COLUMNS"]),)
    _fp8_matmul_kernel[grid](*x, *weight, bias, out, M, N, K, **tile)
    return out


def _library(x: Quantized, weight: Quantized, out: Tensor) -> Tensor:
    scales = x.scales.T.contiguous().T, weight.scales[::BLOCK].contiguous().T
    return torch._scaled_mm(x.values, weight.values.T, *scales, out_dtype=out.dtype, out=out)


@cache
def _library_agrees(M: int, N: int, K: int, dtype: torch.dtype, device: torch.device) -> bool:
    """K's second half cancels its first, which leaves only rounding, in which any change shows."""
    rng = torch.Generator(device).manual_seed(0)
    x, weight = (torch.randn(n, K // 2, generator=rng, dtype=dtype, device=device) for n in (M, N))
    inputs, (values, scales) = quantize(x.repeat(1, 2)), quantize(torch.cat([weight, -weight], 1))
    weights = Quantized(values, scales[::BLOCK].repeat_interleave(BLOCK, 0), BLOCK)
    ours = _in_order(inputs, weights, None, x.new_empty(M, N))
    return torch.equal(_library(inputs, weights, x.new_empty(M, N)), ours)


def grouped_matmul(x: Tensor, weights: Quantized, ends: Tensor) -> Tensor:
    """As the one in bf16, with the bits of `matmul`."""
    M, (E, N, K) = len(x), weights.values.shape
    out, tile = x.new_empty(M, N), _tile(down := M // _ROWS.value + min(E, M), weights)
    if M:
        _fp8_grouped_kernel[(down, triton.cdiv(N, tile["COLUMNS"]))](
            *quantize(x), *weights, out, ends, N, K, E, triton.next_power_of_2(E), **tile
        )
    return out


def emulated(
    x: Tensor, weight: Quantized, bias_or_ends: Tensor | None, product: Callable[..., Tensor]
) -> Tensor:
    """Either of those without FP8 instructions: `product`, an exact one, on the same numbers."""
    return product(
        dequantize(quantize_torch(x), x.dtype), dequantize(weight, x.dtype), bias_or_ends
    )


def has_tensor_cores() -> bool:
    """Hopper's, for which these kernels are written. Without a card, the interpreter is running."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9

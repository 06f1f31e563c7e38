"""Block-scaled FP8 matmuls: K is taken 128 at a time, and the blocks are scaled and added in order.

Every tile has 64 rows, so Hopper does all of them with the wgmma instruction, whose sums differ
from those of mma. cuBLAS is used instead at the shapes at which it is seen to give the same bits.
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
from rlmesh.kernels.sizes import cdiv, next_power_of_2

_BLOCK_M = tl.constexpr(64)
CUBLAS_K_MULTIPLE = 4 * BLOCK  # cuBLAS reads scales four at a time
_CUBLAS_MIN_ROWS = 1024  # with fewer, laying the scales out for cuBLAS costs more than it gains


@triton.jit
def _tile_product(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, rows, columns, K,
    UNIFORM_SCALE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Return one tile [rows, columns] of x @ weight.T, in fp32."""
    ks = tl.arange(0, 128)
    num_blocks = tl.cdiv(K, 128)
    x_ptrs = x_ptr + rows[:, None] * K + ks[None, :]
    weight_ptrs = weight_ptr + columns[None, :] * K + ks[:, None]
    # One scale for all of a tile's columns saves a load and a product for each, and half the time.
    scale_rows = tl.min(columns) if UNIFORM_SCALE else columns[None, :]
    acc = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for block in tl.range(num_blocks, num_stages=STAGES):
        k = block * 128
        x = tl.load(x_ptrs + k, ks[None, :] < K - k, 0.0)
        weight = tl.load(weight_ptrs + k, ks[:, None] < K - k, 0.0)
        x_scales = tl.load(x_scales_ptr + rows * num_blocks + block)[:, None]
        weight_scales = tl.load(weight_scales_ptr + scale_rows * num_blocks + block)
        acc = tl.fma(tl.dot(x, weight), x_scales * weight_scales, acc)
    return acc


@triton.jit(do_not_specialize=["M"])
def _fp8_matmul_kernel(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, bias_ptr, out_ptr, M, N, K,
    BLOCK_N: tl.constexpr, UNIFORM_SCALE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    grid_n = tl.cdiv(N, BLOCK_N)
    grid_m = tl.cdiv(M, _BLOCK_M)
    program = tl.program_id(0)
    row_tile, column_tile = tl.swizzle2d(program // grid_n, program % grid_n, grid_m, grid_n, 8)
    rows = (row_tile * _BLOCK_M + tl.arange(0, _BLOCK_M)).to(tl.int64)
    columns = (column_tile * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    # Rows and columns past the edge repeat the last one, and are not stored.
    acc = _tile_product(
        x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr,
        tl.minimum(rows, M - 1), tl.minimum(columns, N - 1), K, UNIFORM_SCALE, STAGES,
    )  # fmt: skip
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + columns, columns < N, 0.0).to(tl.float32)[None, :]
    mask = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(out_ptr + rows[:, None] * N + columns[None, :], acc, mask)


@triton.jit
def _fp8_grouped_kernel(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, bias_ptr, out_ptr, expert_ends_ptr, N, K,
    E: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_N: tl.constexpr, UNIFORM_SCALE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    expert, first_row, end_row = find_tile(expert_ends_ptr, tl.program_id(0), E, BLOCK_E, _BLOCK_M)
    if end_row > 0:
        rows = (first_row + tl.arange(0, _BLOCK_M)).to(tl.int64)
        columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
        acc = _tile_product(
            x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr,
            tl.minimum(rows, end_row - 1), expert * N + tl.minimum(columns, N - 1), K,
            UNIFORM_SCALE, STAGES,
        )  # fmt: skip
        if bias_ptr is not None:
            bias = tl.load(bias_ptr + expert * N + columns, columns < N, 0.0)
            acc += bias.to(tl.float32)[None, :]
        mask = (rows < end_row)[:, None] & (columns < N)[None, :]
        tl.store(out_ptr + rows[:, None] * N + columns[None, :], acc, mask)


def _tile_options(grid_m: int, weight: Quantized) -> dict[str, int]:
    """Choose narrow tiles where more SMs then get one, and more stages where each has only one."""
    num_sms = device_limits(weight.values.device).num_sms
    num_waves = grid_m * weight.values.shape[-2] / 64 / num_sms
    if num_waves <= 0.5:
        block_n = 32
    elif num_waves > 4 and weight.rows_per_scale == BLOCK:
        block_n = 128
    else:
        block_n = 64
    return {
        "BLOCK_N": block_n,
        "UNIFORM_SCALE": weight.rows_per_scale % block_n == 0,
        "STAGES": 8 if num_waves <= 1 else 4,
    }


def matmul(
    x: Tensor, weight: Quantized, bias: Tensor | None, fp8_x: Quantized | None = None
) -> Tensor:
    """Quantise x [M, K], and return x @ weight [N, K].T + bias [N], rounded once to x's dtype.

    `fp8_x` is `quantize(x)`, if the caller has it already.
    """
    return quantized_matmul(quantize(x) if fp8_x is None else fp8_x, weight, bias, x.dtype)


def quantized_matmul(
    x: Quantized, weight: Quantized, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return x [M, K] @ weight [N, K].T + bias [N], rounded once to `dtype`."""
    M, K = x.values.shape
    N = len(weight.values)
    out = x.values.new_empty(M, N, dtype=dtype)
    suits_cublas = (
        out.is_cuda
        and bias is None
        and weight.rows_per_scale == BLOCK
        and K % CUBLAS_K_MULTIPLE == 0
    )
    rows = M - M % 256  # so that there are few shapes to check
    cublas_rows = 0
    if suits_cublas and rows >= _CUBLAS_MIN_ROWS and _cublas_agrees(rows, N, K, dtype, out.device):
        _cublas_matmul(Quantized(x.values[:rows], x.scales[:rows]), weight, out[:rows])
        cublas_rows = rows
    if cublas_rows < M:
        rest = Quantized(x.values[cublas_rows:], x.scales[cublas_rows:].contiguous())
        _triton_matmul(rest, weight, bias, out[cublas_rows:])
    return out


def _triton_matmul(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor) -> Tensor:
    M, K = x.values.shape
    N = len(weight.values)
    grid_m = cdiv(M, _BLOCK_M.value)
    options = _tile_options(grid_m, weight)
    grid = (grid_m * cdiv(N, options["BLOCK_N"]),)
    _fp8_matmul_kernel[grid](*x, *weight, bias, out, M, N, K, **options)
    return out


def _cublas_matmul(x: Quantized, weight: Quantized, out: Tensor) -> Tensor:
    x_scales = x.scales.T.contiguous().T  # column-major
    weight_scales = weight.scales[::BLOCK].contiguous().T  # one for each 128 x 128 block
    return torch._scaled_mm(
        x.values, weight.values.T, x_scales, weight_scales, out_dtype=out.dtype, out=out
    )


@cache
def _cublas_agrees(M: int, N: int, K: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Tell whether cuBLAS gives the Triton kernel's bits at this shape.

    K's second half cancels its first, which leaves only rounding error, in which any change shows.
    """
    rng = torch.Generator(device).manual_seed(0)
    x = torch.randn(M, K // 2, generator=rng, dtype=torch.bfloat16, device=device)
    weight = torch.randn(N, K // 2, generator=rng, dtype=torch.bfloat16, device=device)
    fp8_x = quantize(x.repeat(1, 2))
    values, scales = quantize(torch.cat([weight, -weight], 1))
    fp8_weight = Quantized(values, scales[::BLOCK].repeat_interleave(BLOCK, 0), BLOCK)
    expected = _triton_matmul(fp8_x, fp8_weight, None, x.new_empty(M, N, dtype=dtype))
    return torch.equal(_cublas_matmul(fp8_x, fp8_weight, torch.empty_like(expected)), expected)


def grouped_matmul(
    x: Tensor,
    weights: Quantized,
    expert_ends: Tensor,
    fp8_x: Quantized | None = None,
    biases: Tensor | None = None,
) -> Tensor:
    """Compute `grouped.grouped_matmul` in FP8. Each row gets the bits that `matmul` gives it."""
    M = len(x)
    E, N, K = weights.values.shape
    out = x.new_empty(M, N)
    if M == 0:
        return out
    if fp8_x is None:
        fp8_x = quantize(x)
    grid_m = M // _BLOCK_M.value + min(E, M)  # each expert may end in a partial tile
    options = _tile_options(grid_m, weights)
    _fp8_grouped_kernel[(grid_m, cdiv(N, options["BLOCK_N"]))](
        *fp8_x, *weights, biases, out, expert_ends, N, K, E, next_power_of_2(E), **options
    )
    return out


def emulated(
    x: Tensor,
    weight: Quantized,
    bias_or_expert_ends: Tensor | None,
    fp8_x: Quantized | None = None,
    *biases: Tensor | None,
    bf16_matmul: Callable[..., Tensor],
) -> Tensor:
    """Emulate `matmul` or `grouped_matmul` on a device without FP8 instructions.

    The quantised numbers are converted back, and multiplied by the batch-invariant `bf16_matmul`.
    """
    if fp8_x is None:
        fp8_x = quantize_torch(x)
    operands = (dequantize(fp8_x, x.dtype), dequantize(weight, x.dtype))
    return bf16_matmul(*operands, bias_or_expert_ends, *biases)


def has_tensor_cores() -> bool:
    """Tell whether these kernels can run: on Hopper, or without a GPU in Triton's interpreter."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9

"""Quantisation to FP8 (E4M3), with an fp32 scale for each 128 elements of a row.

A block's scale is its largest magnitude (amax) over 448, the largest E4M3 value.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.sizes import cdiv

BLOCK = 128
FP8_DTYPE = torch.float8_e4m3fn
_FP8_MAX = tl.constexpr(448.0)
_MIN_AMAX = tl.constexpr(2.0**-100)  # so that a block of zeros has a scale to divide by
_COLUMNS_PER_PROGRAM = 1024


@dataclass(frozen=True)
class Quantized:
    """FP8 values and their scales. It unpacks as that pair.

    A weight has one scale for 128 x 128 values, but repeats it for each row. So any range of rows
    is a valid `Quantized` of its own.
    """

    values: Tensor  # [..., rows, K]
    scales: Tensor  # [..., rows, ceil(K / 128)]
    rows_per_scale: int = 1  # a hint for speed: each run of this many rows has the same scales

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.values, self.scales))

    @staticmethod
    def empty(shape: tuple[int, ...], device: torch.device, rows_per_scale: int = 1) -> "Quantized":
        """Allocate the values and scales for a tensor of this shape, uninitialised."""
        scales_shape = (*shape[:-1], cdiv(shape[-1], BLOCK))
        return Quantized(
            torch.empty(shape, dtype=FP8_DTYPE, device=device),
            torch.empty(scales_shape, dtype=torch.float32, device=device),
            rows_per_scale,
        )

    def copy_(self, source: "Quantized") -> None:
        """Overwrite the values and scales in place."""
        self.values.copy_(source.values)
        self.scales.copy_(source.scales)


@triton.jit
def scale_for(amax):
    """Return the scale of a block whose largest magnitude is `amax`."""
    return tl.div_rn(tl.maximum(amax, _MIN_AMAX), _FP8_MAX)


@triton.jit
def _to_fp8(x, scales):
    """Return x / scales, rounded to the nearest E4M3 value, with ties to even."""
    x = tl.div_rn(x, tl.broadcast_to(scales, x.shape))
    # Adding and subtracting 1.5 * 2^23 times E4M3's spacing at x rounds x to that spacing. The cast
    # is then exact, and so the same on a GPU and in the interpreter, whose own rounding is wrong.
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, (127 - 6) << 23)
    magic = (exponent + (20 << 23) + (1 << 22)).to(tl.float32, bitcast=True)
    return ((x + magic) - magic).to(tl.float8e4nv)


@triton.jit
def store_quantized(x, values_ptr, scales_ptr, row, first_column, K, COLUMNS: tl.constexpr):
    """Quantise and store x [COLUMNS]: a row's columns from `first_column` on, and zero past K."""
    BLOCK_SIZE: tl.constexpr = min(COLUMNS, 128)
    x = tl.reshape(x.to(tl.float32), (COLUMNS // BLOCK_SIZE, BLOCK_SIZE))
    scales = scale_for(tl.max(tl.abs(x), 1))
    blocks = first_column // 128 + tl.arange(0, COLUMNS // BLOCK_SIZE)
    num_blocks = tl.cdiv(K, 128)
    columns = blocks[:, None] * 128 + tl.arange(0, BLOCK_SIZE)[None, :]
    tl.store(values_ptr + row * K + columns, _to_fp8(x, scales[:, None]), columns < K)
    tl.store(scales_ptr + row * num_blocks + blocks, scales, blocks < num_blocks)


@triton.jit
def _quantize_kernel(x_ptr, values_ptr, scales_ptr, K, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    first_column = tl.program_id(1) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    x = tl.load(x_ptr + row * K + columns, columns < K, 0.0)
    store_quantized(x, values_ptr, scales_ptr, row, first_column, K, COLUMNS)


@triton.jit
def _quantize_blocks_kernel(weight_ptr, values_ptr, scales_ptr, K):
    rows = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    offsets = rows[:, None] * K + columns
    weight = tl.load(weight_ptr + offsets, columns < K, 0.0).to(tl.float32)
    scale = scale_for(tl.max(tl.abs(weight)))
    tl.store(values_ptr + offsets, _to_fp8(weight, scale), columns < K)
    tl.store(scales_ptr + rows * tl.num_programs(1) + tl.program_id(1), scale)


@triton.jit
def _dequantize_kernel(values_ptr, scales_ptr, out_ptr, num_rows, K, ROWS: tl.constexpr):
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    mask = (rows < num_rows) & (columns < K)
    values = tl.load(values_ptr + rows * K + columns, mask).to(tl.float32)
    scales = tl.load(scales_ptr + rows * tl.num_programs(1) + tl.program_id(1), rows < num_rows)
    tl.store(out_ptr + rows * K + columns, values * scales, mask)


def dequantize_fused(x: Quantized, dtype: torch.dtype) -> Tensor:
    """Compute `dequantize` of a matrix in one launch, on a card that has FP8."""
    num_rows, K = x.values.shape
    out = torch.empty_like(x.values, dtype=dtype)
    grid = (cdiv(num_rows, 32), cdiv(K, BLOCK))
    _dequantize_kernel[grid](*x, out, num_rows, K, ROWS=32)
    return out


def quantize_blocks(weight: Tensor, out: Quantized) -> None:
    """Quantise a weight into `out` in blocks of 128 x 128. Its rows must be a multiple of 128."""
    K = weight.shape[-1]
    grid = (weight.numel() // K // BLOCK, cdiv(K, BLOCK))
    _quantize_blocks_kernel[grid](weight.contiguous(), *out, K, num_warps=8)


def quantize(x: Tensor) -> Quantized:
    """Quantise activations [T, K], with a scale for each 128 elements of a token."""
    T, K = x.shape
    out = Quantized.empty(x.shape, x.device)
    grid = (T, cdiv(K, _COLUMNS_PER_PROGRAM))
    _quantize_kernel[grid](x.contiguous(), *out, K, _COLUMNS_PER_PROGRAM)
    return out


def quantize_torch(x: Tensor, amax: Tensor | None = None) -> Quantized:
    """Compute `quantize` in torch. The scales follow `amax`, by default `block_amax(x)`."""
    if amax is None:
        amax = block_amax(x)
    amax = amax.clamp(min=_MIN_AMAX.value)
    # Given a scalar divisor, a GPU would multiply by 1 / 448, which rounds differently.
    scales = amax / torch.full_like(amax, _FP8_MAX.value)
    values = (_in_blocks(x) / scales[..., None]).to(FP8_DTYPE).flatten(-2)
    return Quantized(values[..., : x.shape[-1]].contiguous(), scales)


def block_amax(x: Tensor) -> Tensor:
    """Return the largest magnitude in each 128 elements of each row: fp32 [..., ceil(K / 128)]."""
    return _in_blocks(x).abs().amax(-1).float()


def dequantize(x: Quantized, dtype: torch.dtype) -> Tensor:
    """Return values * scales, computed in fp32. Quantising the bf16 result gives x again."""
    # Shifted, E4M3's bits are those of an fp16 that is 256 times smaller. A CPU's own cast is far
    # slower than this.
    bits = x.values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    blocks = _in_blocks(bits.view(torch.float16)).float().mul_(256 * x.scales[..., None])
    return blocks.flatten(-2)[..., : x.values.shape[-1]].to(dtype).contiguous()


def _in_blocks(x: Tensor) -> Tensor:
    """Reshape [..., K] to [..., ceil(K / 128), 128], padded with zeros."""
    padding = -x.shape[-1] % BLOCK
    if padding:
        x = F.pad(x, (0, padding))
    return x.unflatten(-1, (-1, BLOCK))

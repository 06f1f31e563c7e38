"""E4M3 values with an fp32 scale for each 128 of a row: their largest magnitude over 448."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 128
DTYPE = torch.float8_e4m3fn
_LARGEST = tl.constexpr(448.0)
_LEAST_PEAK = tl.constexpr(2.0**-100)  # so that a block of zeros has a scale to divide by
_COLUMNS = 1024


@dataclass(frozen=True)
class Quantized:
    """A weight's block of 128 rows has its scale in each, so any rows of it stand alone."""

    values: Tensor  # [..., rows, K]
    scales: Tensor  # [..., rows, ceil(K / 128)]
    alike: int = 1  # a hint for speed: the rows come in runs of so many that have the same scales

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.values, self.scales))

    @staticmethod
    def empty(shape: tuple[int, ...], device: torch.device, alike: int = 1) -> "Quantized":
        scales = (*shape[:-1], triton.cdiv(shape[-1], BLOCK))
        return Quantized(
            torch.empty(shape, dtype=DTYPE, device=device),
            torch.empty(scales, dtype=torch.float32, device=device),
            alike,
        )


@triton.jit
def scale_for(peak):
    return tl.div_rn(tl.maximum(peak, _LEAST_PEAK), _LARGEST)


@triton.jit
def _rounded(x, scales):
    x = tl.div_rn(x, tl.broadcast_to(scales, x.shape))
    # Adding 1.5 * 2^23 of a value's steps rounds it to them, to even. The cast is then exact, and
    # so the same on a card and in the interpreter, whose own rounding is wrong.
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, (127 - 6) << 23)
    large = (exponent + (20 << 23) + (1 << 22)).to(tl.float32, bitcast=True)
    return ((x + large) - large).to(tl.float8e4nv)


@triton.jit
def store_quantized(x, values_ptr, scales_ptr, row, first, K, COLUMNS: tl.constexpr):
    """x [COLUMNS] is a row's columns from `first` on, and zero past K."""
    WIDTH: tl.constexpr = min(COLUMNS, 128)
    x = tl.reshape(x.to(tl.float32), (COLUMNS // WIDTH, WIDTH))
    scales = scale_for(tl.max(tl.abs(x), 1))
    blocks, num_blocks = first // 128 + tl.arange(0, COLUMNS // WIDTH), tl.cdiv(K, 128)
    columns = blocks[:, None] * 128 + tl.arange(0, WIDTH)[None, :]
    tl.store(values_ptr + row * K + columns, _rounded(x, scales[:, None]), columns < K)
    tl.store(scales_ptr + row * num_blocks + blocks, scales, blocks < num_blocks)


@triton.jit
def _quantize_kernel(x_ptr, values_ptr, scales_ptr, K, COLUMNS: tl.constexpr):
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)
    x = tl.load(x_ptr + row * K + columns, columns < K, 0.0)
    store_quantized(x, values_ptr, scales_ptr, row, first, K, COLUMNS)


@triton.jit
def _quantize_blocks_kernel(weight_ptr, values_ptr, scales_ptr, K):
    rows = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    offsets = rows[:, None] * K + columns
    weight = tl.load(weight_ptr + offsets, columns < K, 0.0).to(tl.float32)
    scale = scale_for(tl.max(tl.abs(weight)))
    tl.store(values_ptr + offsets, _rounded(weight, scale), columns < K)
    tl.store(scales_ptr + rows * tl.num_programs(1) + tl.program_id(1), scale)


def quantize_blocks(weight: Tensor, out: Quantized) -> None:
    """A weight whose rows are whole blocks of 128 x 128."""
    K = weight.shape[-1]
    grid = (weight.numel() // K // BLOCK, triton.cdiv(K, BLOCK))
    _quantize_blocks_kernel[grid](weight.contiguous(), *out, K, num_warps=8)


def reserve(x: Tensor, wanted: bool) -> tuple[Tensor | None, Tensor | None]:
    """Room in which the kernel that makes x also leaves it quantised, for `quantize` to find."""
    if not wanted:
        return None, None
    vars(x)["quantized"] = room = Quantized.empty(x.shape, x.device)
    return room.values, room.scales


def quantize(x: Tensor) -> Quantized:
    """Activations [T, K]."""
    if (ready := vars(x).pop("quantized", None)) is not None:
        return ready
    (T, K), out = x.shape, Quantized.empty(x.shape, x.device)
    _quantize_kernel[(T, triton.cdiv(K, _COLUMNS))](x.contiguous(), *out, K, _COLUMNS)
    return out


def quantize_torch(x: Tensor, peaks: Tensor | None = None) -> Quantized:
    """`peaks` are by default `row_peaks`."""
    peaks = (row_peaks(x) if peaks is None else peaks).clamp(min=_LEAST_PEAK.value)
    scales = peaks / torch.full_like(peaks, _LARGEST.value)  # a GPU would multiply by 1 / 448
    values = (_blocks(x) / scales[..., None]).to(DTYPE).flatten(-2)
    return Quantized(values[..., : x.shape[-1]].contiguous(), scales)


def row_peaks(x: Tensor) -> Tensor:
    return _blocks(x).abs().amax(-1).float()


def dequantize(x: Quantized, dtype: torch.dtype) -> Tensor:
    """Through fp32. Quantising the bf16 result gives x again."""
    # E4M3's bits are those of an fp16 that is 256 times smaller. A CPU's own cast is far slower.
    bits = x.values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    blocks = _blocks(bits.view(torch.float16)).float().mul_(256 * x.scales[..., None])
    return blocks.flatten(-2)[..., : x.values.shape[-1]].to(dtype).contiguous()


def _blocks(x: Tensor) -> Tensor:
    spare = -x.shape[-1] % BLOCK
    return (F.pad(x, (0, spare)) if spare else x).unflatten(-1, (-1, BLOCK))

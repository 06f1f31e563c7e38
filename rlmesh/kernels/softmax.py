"""The passes of a log-softmax that read every logit: block sums, the gradient, and the entropy."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.ordered import ordered_sum
from rlmesh.kernels.truncation import Cutoff, mask, mask_torch

VOCAB_BLOCK = 1024
_NO_CUT = (None, None, None)


class SoftmaxTerm(NamedTuple):
    """It stands for exp(logits * scale - lse) * factors, and 0 wherever `cut` drops the logit."""

    lse: Tensor  # [R]
    factors: Tensor  # [R]
    cut: Cutoff | None = None


@triton.jit
def _block_sums_kernel(
    logits_ptr,
    scales_ptr,
    cut_ptr,
    last_ptr,
    spared_ptr,
    peaks_ptr,
    sums_ptr,
    checksums_ptr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    block = row * tl.num_programs(1) + tl.program_id(1)
    logits = tl.load(logits_ptr + block * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)
    checksum = tl.sum(logits.to(tl.int32, bitcast=True) >> 16) & 0x7FFF
    tl.store(checksums_ptr + block, checksum.to(tl.float32))
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = mask(logits, row, columns, cut_ptr, last_ptr, spared_ptr)
    logits *= tl.load(scales_ptr + row)
    peak = tl.max(logits)
    tl.store(peaks_ptr + block, peak)
    tl.store(sums_ptr + block, tl.sum(tl.exp(logits - tl.where(peak == -float("inf"), 0.0, peak))))


@triton.jit
def _softmax_times_kernel(
    logits_ptr, out_ptr, scale,
    lse_ptr, factors_ptr, cut_ptr, last_ptr, spared_ptr,
    lse2_ptr, factors2_ptr, cut2_ptr, last2_ptr, spared2_ptr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = row * tl.num_programs(1) * BLOCK + columns
    logits = tl.load(logits_ptr + offsets).to(tl.float32)
    dtype = out_ptr.dtype.element_ty
    kept = mask(logits, row, columns, cut_ptr, last_ptr, spared_ptr)
    total = (tl.exp(kept * scale - tl.load(lse_ptr + row)) * tl.load(factors_ptr + row)).to(dtype)
    if lse2_ptr is not None:
        kept = mask(logits, row, columns, cut2_ptr, last2_ptr, spared2_ptr)
        term = tl.exp(kept * scale - tl.load(lse2_ptr + row)) * tl.load(factors2_ptr + row)
        total += term.to(dtype)
    tl.store(out_ptr + offsets, total)


@triton.jit
def _entropy_kernel(logits_ptr, lse_ptr, out_ptr, scale, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    block = row * tl.num_programs(1) + tl.program_id(1)
    logits = tl.load(logits_ptr + block * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)
    logprobs = tl.maximum(logits * scale - tl.load(lse_ptr + row), -1e4)  # 0 * inf would be NaN
    tl.store(out_ptr + block, -tl.sum(tl.exp(logprobs) * logprobs))


def block_sums(logits: Tensor, scales: Tensor, cut: Cutoff | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the peak, sum(exp(logit - peak)) and a checksum of each VOCAB_BLOCK of logits [R, V].

    All are fp32 [R, V / VOCAB_BLOCK]. The first two are of logits * scales [R], where a logit that
    `cut` drops counts as -inf, and a block that is -inf throughout has sum 0. The checksum adds up
    the bf16 bits of all logits modulo 2^15, which makes it 0 for -0.0 and for a block of -inf.
    """
    peaks = scales.new_empty(len(logits), logits.shape[1] // VOCAB_BLOCK)
    sums = torch.empty_like(peaks)
    checksums = torch.empty_like(peaks)
    _block_sums_kernel[peaks.shape](
        logits.contiguous(), scales.contiguous(), *(cut or _NO_CUT), peaks, sums, checksums,
        VOCAB_BLOCK,
        num_warps=2, enable_fp_fusion=False,
    )  # fmt: skip
    return peaks, sums, checksums


def _scaled(logits: Tensor, scale: Tensor | float) -> Tensor:
    return logits.to(torch.float32, copy=True).mul_(scale)


def block_sums_torch(
    logits: Tensor, scales: Tensor, cut: Cutoff | None, wide: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    blocks = _scaled(mask_torch(logits, cut), scales[:, None]).unflatten(1, (-1, VOCAB_BLOCK))
    peaks = blocks.amax(-1)
    shift = peaks.masked_fill(peaks == -torch.inf, 0.0)
    sums = ordered_sum(blocks.sub_(shift[..., None]).to(wide).exp_())[..., 0].float()
    bits = logits.bfloat16().view(torch.int16).unflatten(1, (-1, VOCAB_BLOCK))
    return peaks, sums, (bits.sum(-1, dtype=torch.int16) & 0x7FFF).float()


def weighted_softmax(logits: Tensor, scale: float, terms: Sequence[SoftmaxTerm]) -> Tensor:
    """Add up one or two terms over logits [R, V], each first rounded to the logits' dtype."""
    out = torch.empty_like(logits)
    tensors: list[tuple[Tensor | None, ...]] = [
        (t.lse.contiguous(), t.factors.contiguous(), *(t.cut or _NO_CUT)) for t in terms
    ]
    if len(terms) == 1:
        tensors.append((None, None, *_NO_CUT))
    first, second = tensors
    _softmax_times_kernel[(len(logits), logits.shape[1] // VOCAB_BLOCK)](
        logits.contiguous(), out, scale, *first, *second, VOCAB_BLOCK
    )
    return out


def weighted_softmax_torch(
    logits: Tensor, scale: float, terms: Sequence[SoftmaxTerm], wide: torch.dtype
) -> Tensor:
    values = []
    for lse, factors, cut in terms:
        shifted = _scaled(mask_torch(logits, cut), scale).sub_(lse[:, None])
        values.append(shifted.to(wide).exp_().mul_(factors[:, None]).to(logits.dtype))
    return sum(values[1:], values[0])


def entropy(logits: Tensor, scale: float, lse: Tensor) -> Tensor:
    """Each row's sum of -p log p, for log p = logits [R, V] * scale - lse [R]."""
    out = lse.new_empty(len(logits), logits.shape[1] // VOCAB_BLOCK)
    _entropy_kernel[out.shape](
        logits.contiguous(), lse.contiguous(), out, scale, VOCAB_BLOCK, num_warps=2
    )
    return out.sum(1)


def entropy_torch(logits: Tensor, scale: float, lse: Tensor) -> Tensor:
    logprobs = _scaled(logits, scale).sub_(lse[:, None]).clamp_(min=-1e4)
    return -logprobs.exp().mul_(logprobs).sum(1)

"""The passes of a log-softmax that read every logit: block sums, the gradient, and the entropy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.ordered import ordered_sum

VOCAB_BLOCK = 1024


@triton.jit
def _block_sums_kernel(logits_ptr, scales_ptr, peaks_ptr, sums_ptr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    block = row * tl.num_programs(1) + tl.program_id(1)
    logits = tl.load(logits_ptr + block * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)
    logits *= tl.load(scales_ptr + row)
    peak = tl.max(logits)
    tl.store(peaks_ptr + block, peak)
    tl.store(sums_ptr + block, tl.sum(tl.exp(logits - tl.where(peak == -float("inf"), 0.0, peak))))


@triton.jit
def _softmax_times_kernel(logits_ptr, lse_ptr, factors_ptr, out_ptr, scale, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    offsets = (row * tl.num_programs(1) + tl.program_id(1)) * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + offsets).to(tl.float32) * scale
    tl.store(
        out_ptr + offsets, tl.exp(logits - tl.load(lse_ptr + row)) * tl.load(factors_ptr + row)
    )


@triton.jit
def _entropy_kernel(logits_ptr, lse_ptr, out_ptr, scale, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    block = row * tl.num_programs(1) + tl.program_id(1)
    logits = tl.load(logits_ptr + block * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)
    logprobs = tl.maximum(logits * scale - tl.load(lse_ptr + row), -1e4)  # 0 * inf would be NaN
    tl.store(out_ptr + block, -tl.sum(tl.exp(logprobs) * logprobs))


def block_sums(logits: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """For each VOCAB_BLOCK of logits [R, V] * scales [R]: its peak, and sum(exp(logit - peak)).

    Both are fp32 [R, V / VOCAB_BLOCK]. A block that is -inf throughout has sum 0.
    """
    peaks = scales.new_empty(len(logits), logits.shape[1] // VOCAB_BLOCK)
    sums = torch.empty_like(peaks)
    _block_sums_kernel[peaks.shape](
        logits.contiguous(), scales.contiguous(), peaks, sums, VOCAB_BLOCK,
        num_warps=2, enable_fp_fusion=False,
    )  # fmt: skip
    return peaks, sums


def _scaled(logits: Tensor, scale: Tensor | float) -> Tensor:
    return logits.to(torch.float32, copy=True).mul_(scale)


def block_sums_torch(logits: Tensor, scales: Tensor, wide: torch.dtype) -> tuple[Tensor, Tensor]:
    blocks = _scaled(logits, scales[:, None]).unflatten(1, (-1, VOCAB_BLOCK))
    peaks = blocks.amax(-1)
    shift = peaks.masked_fill(peaks == -torch.inf, 0.0)
    return peaks, ordered_sum(blocks.sub_(shift[..., None]).to(wide).exp_())[..., 0].float()


def softmax_times(logits: Tensor, scale: float, lse: Tensor, factors: Tensor) -> Tensor:
    """exp(logits [R, V] * scale - lse [R]) * factors [R], rounded once to the logits' dtype."""
    out = torch.empty_like(logits)
    _softmax_times_kernel[(len(logits), logits.shape[1] // VOCAB_BLOCK)](
        logits.contiguous(), lse.contiguous(), factors.contiguous(), out, scale, VOCAB_BLOCK
    )
    return out


def softmax_times_torch(
    logits: Tensor, scale: float, lse: Tensor, factors: Tensor, wide: torch.dtype
) -> Tensor:
    shifted = _scaled(logits, scale).sub_(lse[:, None])
    return shifted.to(wide).exp_().mul_(factors[:, None]).to(logits.dtype)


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

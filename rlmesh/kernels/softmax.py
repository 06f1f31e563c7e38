"""The passes of a log-softmax that read every logit: block sums, the gradient, and the entropy."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.ordered import ordered_sum
from rlmesh.kernels.truncation import NO_CUTOFF, Cutoff, apply_cutoff, apply_cutoff_torch

VOCAB_BLOCK = 1024  # TP shards hold whole blocks, so a block's sum is the same on any sharding
_ENTROPY_LOGITS = 1 << 23  # that the entropy's gradient takes at a time, to keep temporaries small


class SoftmaxTerm(NamedTuple):
    """Stands for exp(logits * scale - lse) * weights, and 0 where `cutoff` drops the logit."""

    lse: Tensor  # [R]
    weights: Tensor  # [R]
    cutoff: Cutoff | None = None


@triton.jit
def _block_sums_kernel(
    logits_ptr,
    scales_ptr,
    cutoff_ptr,
    last_column_ptr,
    keep_column_ptr,
    maxima_ptr,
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
    logits = apply_cutoff(logits, row, columns, cutoff_ptr, last_column_ptr, keep_column_ptr)
    logits *= tl.load(scales_ptr + row)
    block_max = tl.max(logits)
    tl.store(maxima_ptr + block, block_max)
    sum_ptr = sums_ptr + block
    shift = tl.where(block_max == -float("inf"), 0.0, block_max)
    tl.store(sum_ptr, tl.sum(tl.exp(logits - shift)))


@triton.jit
def _weighted_softmax_kernel(
    logits_ptr, out_ptr, scale,
    lse_ptr, weights_ptr, cutoff_ptr, last_column_ptr, keep_column_ptr,
    lse2_ptr, weights2_ptr, cutoff2_ptr, last_column2_ptr, keep_column2_ptr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = row * tl.num_programs(1) * BLOCK + columns
    logits = tl.load(logits_ptr + offsets).to(tl.float32)
    dtype = out_ptr.dtype.element_ty
    kept = apply_cutoff(logits, row, columns, cutoff_ptr, last_column_ptr, keep_column_ptr)
    out = (tl.exp(kept * scale - tl.load(lse_ptr + row)) * tl.load(weights_ptr + row)).to(dtype)
    if lse2_ptr is not None:
        kept = apply_cutoff(logits, row, columns, cutoff2_ptr, last_column2_ptr, keep_column2_ptr)
        term = tl.exp(kept * scale - tl.load(lse2_ptr + row)) * tl.load(weights2_ptr + row)
        out += term.to(dtype)
    tl.store(out_ptr + offsets, out)


@triton.jit
def _entropy_kernel(logits_ptr, lse_ptr, out_ptr, scale, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    block = row * tl.num_programs(1) + tl.program_id(1)
    logits = tl.load(logits_ptr + block * BLOCK + tl.arange(0, BLOCK)).to(tl.float32)
    logprobs = tl.maximum(logits * scale - tl.load(lse_ptr + row), -1e4)  # 0 * inf would be NaN
    tl.store(out_ptr + block, -tl.sum(tl.exp(logprobs) * logprobs))


def block_sums(
    logits: Tensor, scales: Tensor, cutoff: Cutoff | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the max, sum(exp(logit - max)) and a checksum of each VOCAB_BLOCK of logits [R, V].

    All are fp32 [R, V / VOCAB_BLOCK]. The first two are of logits * scales [R], where a logit that
    `cutoff` drops counts as -inf, and a block that is -inf throughout has sum 0. The checksum adds
    up the bf16 bits of all logits modulo 2^15, which makes it 0 for -0.0 and for a block of -inf.
    """
    maxima = scales.new_empty(len(logits), logits.shape[1] // VOCAB_BLOCK)
    sums = torch.empty_like(maxima)
    checksums = torch.empty_like(maxima)
    _block_sums_kernel[maxima.shape](
        logits.contiguous(), scales.contiguous(), *(cutoff or NO_CUTOFF),
        maxima, sums, checksums, VOCAB_BLOCK,
        num_warps=2, enable_fp_fusion=False,
    )  # fmt: skip
    return maxima, sums, checksums


def _scaled(logits: Tensor, scale: Tensor | float) -> Tensor:
    return logits.to(torch.float32, copy=True).mul_(scale)


def block_sums_torch(
    logits: Tensor, scales: Tensor, cutoff: Cutoff | None, compute_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `block_sums` in torch."""
    scaled = _scaled(apply_cutoff_torch(logits, cutoff), scales[:, None])
    blocks = scaled.unflatten(1, (-1, VOCAB_BLOCK))
    maxima = blocks.amax(-1)
    shift = maxima.masked_fill(maxima == -torch.inf, 0.0)
    sums = ordered_sum(blocks.sub_(shift[..., None]).to(compute_dtype).exp_())[..., 0].float()
    bits = logits.bfloat16().view(torch.int16).unflatten(1, (-1, VOCAB_BLOCK))
    return maxima, sums, (bits.sum(-1, dtype=torch.int16) & 0x7FFF).float()


def weighted_softmax(logits: Tensor, scale: float, terms: Sequence[SoftmaxTerm]) -> Tensor:
    """Return the sum [R, V] of one or two terms, each first rounded to the logits' dtype.

    This is the dense part of the log-probs' gradient with respect to the logits.
    """
    out = torch.empty_like(logits)
    term_args: list[tuple[Tensor | None, ...]] = [
        (t.lse.contiguous(), t.weights.contiguous(), *(t.cutoff or NO_CUTOFF)) for t in terms
    ]
    if len(terms) == 1:
        term_args.append((None, None, *NO_CUTOFF))
    first, second = term_args
    _weighted_softmax_kernel[(len(logits), logits.shape[1] // VOCAB_BLOCK)](
        logits.contiguous(), out, scale, *first, *second, VOCAB_BLOCK
    )
    return out


def weighted_softmax_torch(
    logits: Tensor, scale: float, terms: Sequence[SoftmaxTerm], compute_dtype: torch.dtype
) -> Tensor:
    """Compute `weighted_softmax` in torch."""
    values = []
    for lse, weights, cutoff in terms:
        shifted = _scaled(apply_cutoff_torch(logits, cutoff), scale).sub_(lse[:, None])
        values.append(shifted.to(compute_dtype).exp_().mul_(weights[:, None]).to(logits.dtype))
    return sum(values[1:], values[0])


def entropy(logits: Tensor, scale: float, lse: Tensor) -> Tensor:
    """Sum -p log p over each VOCAB_BLOCK, for log p = logits [R, V] * scale - lse [R]."""
    out = lse.new_empty(len(logits), logits.shape[1] // VOCAB_BLOCK)
    _entropy_kernel[out.shape](
        logits.contiguous(), lse.contiguous(), out, scale, VOCAB_BLOCK, num_warps=2
    )
    return out


def entropy_torch(logits: Tensor, scale: float, lse: Tensor) -> Tensor:
    """Compute `entropy` in torch."""
    logprobs = _scaled(logits, scale).sub_(lse[:, None]).clamp_(min=-1e4)
    return -ordered_sum(logprobs.exp().mul_(logprobs).unflatten(1, (-1, VOCAB_BLOCK)))[..., 0]


def add_entropy_gradient_(
    d_logits: Tensor, logits: Tensor, scale: float, lse: Tensor, entropies: Tensor, grad: Tensor
) -> None:
    """Add to d_logits [R, V] the gradient of `entropies` [R], which are of the whole vocabulary.

    That is -grad * scale * p * (log p + entropy). Every device computes it in torch.
    """
    num_rows = max(_ENTROPY_LOGITS // logits.shape[1], 1)
    for start in range(0, len(logits), num_rows):
        rows = slice(start, start + num_rows)
        logprobs = _scaled(logits[rows], scale).sub_(lse[rows, None]).clamp_(min=-1e4)
        weighted = logprobs.exp().mul_(-scale * grad[rows, None])
        d_logits[rows] += logprobs.add_(entropies[rows, None]).mul_(weighted)

"""The passes of a log-softmax that read every logit, a few rows at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlmesh.kernels.cpu.chunks import row_chunks
from rlmesh.kernels.cpu.norm import sum_of_squares
from rlmesh.kernels.softmax import VOCAB_BLOCK, SoftmaxTerm
from rlmesh.kernels.truncation import Cutoff, apply_cutoff_torch


def block_sums(
    logits: Tensor, scales: Tensor, cutoff: Cutoff | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `softmax.block_sums` on a CPU, as the sum of the squares of exp(logit / 2)."""
    blocks = apply_cutoff_torch(logits, cutoff).unflatten(1, (-1, VOCAB_BLOCK))
    half_maxima = []
    sums = []
    for some_blocks, half_scales in row_chunks(blocks, scales[:, None, None] / 2):
        halves = some_blocks.to(torch.float32, copy=True).mul_(half_scales)
        half_maxima.append(halves.amax(2, keepdim=True))
        shift = half_maxima[-1].clamp(min=torch.finfo(torch.float32).min)  # of a block of -inf
        sums.append(sum_of_squares(halves.sub_(shift).exp_()))
    bits = logits.bfloat16().view(torch.int16).unflatten(1, (-1, VOCAB_BLOCK))
    checksums = (bits.sum(-1, dtype=torch.int16) & 0x7FFF).float()
    return 2 * torch.cat(half_maxima)[..., 0], torch.cat(sums)[..., 0], checksums


def _logprobs(logits: Tensor, scale: float, lse: Tensor) -> Tensor:
    wide = logits.to(torch.float32, copy=True)
    return (wide if scale == 1 else wide.mul_(scale)).sub_(lse[:, None])


def weighted_softmax(logits: Tensor, scale: float, terms: Sequence[SoftmaxTerm]) -> Tensor:
    """Compute `softmax.weighted_softmax` on a CPU."""
    values = []
    for term in terms:
        kept = apply_cutoff_torch(logits, term.cutoff)
        values.append(torch.empty_like(logits))
        for inputs, lse, weights, outputs in row_chunks(kept, term.lse, term.weights, values[-1]):
            outputs.copy_(_logprobs(inputs, scale, lse).exp_().mul_(weights[:, None]))
    return sum(values[1:], values[0])


def entropy(logits: Tensor, scale: float, lse: Tensor) -> Tensor:
    """Compute `softmax.entropy` on a CPU."""
    sums = []
    for some_logits, some_lse in row_chunks(logits, lse):
        logprobs = _logprobs(some_logits, scale, some_lse).clamp_(min=-1e4)
        sums.append(logprobs.exp().mul_(logprobs).unflatten(1, (-1, VOCAB_BLOCK)).sum(2))
    return -torch.cat(sums)

"""Log-probs of sampled tokens, from a fused LM head and log-softmax that works in chunks.

Only one chunk's logits exist at a time. The backward pass computes them again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlmesh.kernels.devices import widest_float
from rlmesh.kernels.rounding import rounded
from rlmesh.kernels.softmax import VOCAB_BLOCK, SoftmaxTerm, add_entropy_gradient_
from rlmesh.kernels.truncation import Cutoff
from rlmesh.models.decoder import Decoder
from rlmesh.models.distribution import Softmax, find_cutoff, local_columns
from rlmesh.models.layers.embeddings import table_shard
from rlmesh.parallel.collectives import RankGroup
from rlmesh.trainer.packing import pack
from rlmesh.types import Sampling, TokenScores, Trajectory


class Scores(NamedTuple):
    """The scores of a micro-batch's sampled tokens, concatenated."""

    logprobs: Tensor  # under the sampler's distribution, with top-k and top-p
    untruncated_logprobs: Tensor
    logit_checksums: Tensor
    entropies: Tensor  # of the untruncated distribution; empty without gradients
    entropy_sum: Tensor  # over the tokens; 0 without gradients


def chunk_logits(decoder: Decoder, device_type: str, truncates: bool) -> int:
    """Return how many logits one chunk may have."""
    if device_type != "cpu":
        return 1 << 28
    return 1 << (25 if has_no_wide_logits(decoder, device_type, truncates) else 23)


def has_no_wide_logits(decoder: Decoder, device_type: str, truncates: bool) -> bool:
    """Tell whether a CPU's softmax passes upcast only a few rows of a chunk at a time."""
    is_plain = not truncates and decoder.spec.logit_cap is None
    return is_plain and device_type == "cpu" and decoder.kernels.compute_dtype == torch.float32


def _padded_vocab_size(decoder: Decoder) -> int:
    """Return the number of logits on one rank alone. Several ranks may have more padding."""
    return table_shard(decoder.spec.vocab_size, RankGroup()).size


def _chunks(decoder: Decoder, hidden: Tensor, sampling: Sampling) -> list[slice]:
    """Return the rows of `hidden` in each chunk, which are whole tiles of the matmul."""
    max_logits = chunk_logits(decoder, hidden.device.type, sampling.truncates)
    max_rows = max(max_logits // _padded_vocab_size(decoder), 16)
    power_of_two = 1 << (max_rows.bit_length() - 1)  # the largest that fits
    num_rows = max_rows - max_rows % min(power_of_two, 256)
    return [slice(start, start + num_rows) for start in range(0, len(hidden), num_rows)]


class _ChunkScores(NamedTuple):
    """What the backward pass needs of one distribution over a chunk, besides the logits."""

    cutoff: Cutoff | None  # None if it is untruncated
    lse: Tensor
    logprobs: Tensor
    logit_checksums: Tensor


def _score_chunk(
    decoder: Decoder, logits: Tensor, targets: Tensor, sampling: Sampling
) -> list[_ChunkScores]:
    """Score the targets under the untruncated softmax, then the truncated one if they differ."""
    kernels = decoder.kernels
    tp = decoder.ranks.tp
    scales = logits.new_full((len(logits),), sampling.scale, dtype=torch.float32)
    softmaxes = [Softmax.of(logits, scales, kernels, tp)]
    if sampling.truncates:
        top_k = torch.full_like(scales, sampling.top_k, dtype=torch.int64)
        top_p = torch.full_like(scales, sampling.top_p, dtype=widest_float(scales.device))
        # Older weights may have sampled a token that these would drop: it stays possible.
        cutoff = find_cutoff(logits, scales, top_k, top_p, kernels, tp, targets)
        softmaxes.append(Softmax.of(logits, scales, kernels, tp, cutoff))
    return [
        _ChunkScores(s.cutoff, s.row_max + s.log_sum, s.logprobs(targets), s.logit_checksums())
        for s in softmaxes
    ]


def _logit_gradient(
    decoder: Decoder, logits: Tensor, scale: float, targets: Tensor,
    grads: list[tuple[_ChunkScores, Tensor]],
) -> Tensor:  # fmt: skip
    """Return d_logits: the sum of grad * scale * (one-hot - p) over the given distributions."""
    if not grads:
        return torch.zeros_like(logits)
    kernels = decoder.kernels
    terms = []
    at_targets = []
    for scores, grad in grads:
        weights = -grad * scale
        terms.append(SoftmaxTerm(scores.lse, weights, scores.cutoff))
        # 1 - p is formed before anything is rounded.
        at_target = weights * torch.expm1(scores.logprobs.to(kernels.compute_dtype))
        at_targets.append(at_target[:, None].to(logits.dtype))
    d_logits = kernels.weighted_softmax(logits, scale, terms)
    columns, is_local = local_columns(targets[:, None], logits.shape[1], decoder.ranks.tp)
    values = sum(at_targets[1:], at_targets[0]).where(is_local, d_logits.gather(1, columns))
    # On a CPU, scatter_ would copy all of d_logits to fp32 and back.
    rows = torch.arange(len(logits), device=logits.device)[:, None]
    return d_logits.index_put_((rows, columns), values)


def _hidden_gradient(decoder: Decoder, d_logits: Tensor, whole_head: Tensor) -> Tensor:
    """Return d_logits @ the head. Each TP rank sums some rows over the whole vocabulary."""
    tp = decoder.ranks.tp
    if tp.size == 1:
        return decoder.kernels.gradient_matmul(d_logits, whole_head, d_logits.dtype)
    num_rows = len(d_logits)
    by_rank = F.pad(d_logits, (0, 0, 0, -num_rows % tp.size)).unflatten(0, (tp.size, -1))
    parts = tp.all_to_all(by_rank, [1] * tp.size, [1] * tp.size)
    own_rows = torch.cat(list(parts), dim=1)[:, : len(whole_head)]
    d_own = decoder.kernels.gradient_matmul(own_rows, whole_head, d_logits.dtype)
    return tp.all_gather(d_own).flatten(0, 1)[:num_rows]


class _Logprobs(torch.autograd.Function):
    """Maps hidden states [R, D] and the LM head to the scores of `targets` [R].

    The outputs are the checksums, the entropies, the untruncated log-probs and, under top-k or
    top-p, the truncated log-probs.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        lm_head: Tensor,
        targets: Tensor,
        decoder: Decoder,
        sampling: Sampling,
    ) -> tuple[Tensor, ...]:
        kernels = decoder.kernels
        lm_head = rounded(lm_head, hidden.dtype)
        tp = decoder.ranks.tp
        block_entropies = []
        chunks: list[list[_ChunkScores]] = []
        ctx.chunk_rows = _chunks(decoder, hidden, sampling)
        for rows in ctx.chunk_rows:
            logits = decoder.logits(hidden[rows], lm_head)
            chunk = _score_chunk(decoder, logits, targets[rows], sampling)
            chunks.append(chunk)
            if ctx.needs_input_grad[0]:
                block_entropies.append(kernels.entropy(logits, sampling.scale, chunk[0].lse))
        entropies = hidden.new_empty(0, dtype=torch.float32)
        if block_entropies:
            all_blocks = tp.all_gather_columns(torch.cat(block_entropies))
            num_blocks = _padded_vocab_size(decoder) // VOCAB_BLOCK
            entropies = kernels.column_sums(all_blocks[:, :num_blocks].T)
        ctx.save_for_backward(hidden, lm_head, targets, entropies)
        ctx.decoder = decoder
        ctx.scale = sampling.scale
        ctx.chunks = chunks
        ctx.last_logits = logits  # the backward pass begins with the last chunk
        checksums = torch.cat([chunk[0].logit_checksums for chunk in chunks])
        ctx.mark_non_differentiable(checksums)
        ctx.set_materialize_grads(False)  # scores that the loss does not use then cost nothing
        by_distribution = zip(*chunks, strict=True)
        logprobs = [torch.cat([s.logprobs for s in parts]) for parts in by_distribution]
        return checksums, entropies, *logprobs

    @staticmethod
    def backward(
        ctx: Any, _checksums: None, d_entropies: Tensor | None, *grads: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, lm_head, targets, entropies = ctx.saved_tensors
        decoder = ctx.decoder
        kernels = decoder.kernels
        d_hidden = torch.empty_like(hidden)
        d_lm_head = None
        whole_head = decoder.ranks.tp.all_gather(lm_head).flatten(0, 1)
        whole_head = whole_head[: _padded_vocab_size(decoder)]
        for rows, chunk in zip(ctx.chunk_rows[::-1], ctx.chunks[::-1], strict=True):
            if ctx.last_logits is not None:
                logits = ctx.last_logits
                ctx.last_logits = None
            else:
                logits = decoder.logits(hidden[rows], lm_head)
            pairs = zip(chunk, grads, strict=True)
            used = [(scores, grad[rows]) for scores, grad in pairs if grad is not None]
            d_logits = _logit_gradient(decoder, logits, ctx.scale, targets[rows], used)
            if d_entropies is not None:
                add_entropy_gradient_(
                    d_logits, logits, ctx.scale, chunk[0].lse, entropies[rows], d_entropies[rows]
                )
            if decoder.spec.logit_cap is not None:
                kernels.softcap_backward_(d_logits, logits, decoder.spec.logit_cap)
            d_hidden[rows] = _hidden_gradient(decoder, d_logits, whole_head)
            if d_lm_head is not None:
                kernels.accumulate_matmul(d_lm_head, d_logits.T, hidden[rows])
            elif ctx.needs_input_grad[1]:
                d_lm_head = kernels.gradient_matmul(d_logits.T, hidden[rows], torch.float32)
        return d_hidden, d_lm_head, None, None, None


def score(decoder: Decoder, trajectories: Sequence[Trajectory], sampling: Sampling) -> Scores:
    """Run one micro-batch through the decoder, and return the scores of its sampled tokens."""
    batch, targets = pack(trajectories, decoder)
    hidden = decoder(batch)  # under FSDP this gathers the LM head, so it has to come first
    # Rows of zeros add nothing to a gradient, and leave the matmuls few shapes to check.
    num_rows = len(targets)
    if padding := -num_rows % decoder.kernels.row_multiple(num_rows):
        hidden = F.pad(hidden, (0, 0, 0, padding))
        targets = F.pad(targets, (0, padding))
    outputs = _Logprobs.apply(hidden, decoder.lm_head, targets, decoder, sampling)
    checksums, entropies, *logprobs = (output[:num_rows] for output in outputs)
    entropy_sum = decoder.kernels.column_sums(entropies.detach()[:, None])[0]
    return Scores(logprobs[-1], logprobs[0], checksums, entropies, entropy_sum)


def by_trajectory(scores: Scores, trajectories: Sequence[Trajectory]) -> list[TokenScores]:
    """Bring a micro-batch's scores to the host, and split them by trajectory."""
    ends = np.cumsum([trajectory.num_sampled for trajectory in trajectories])[:-1]
    logprobs = np.split(scores.logprobs.detach().cpu().numpy(), ends)
    checksums = np.split(scores.logit_checksums.cpu().numpy().astype(np.uint16), ends)
    return list(map(TokenScores, logprobs, checksums))

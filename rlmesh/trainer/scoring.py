"""Log-probs of sampled tokens, with the logits made and dropped a chunk at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmesh.kernels.devices import widest_float
from rlmesh.kernels.softmax import SoftmaxTerm
from rlmesh.kernels.truncation import Cutoff
from rlmesh.models.decoder import Decoder
from rlmesh.models.distribution import Softmax, find_cutoff, local_columns
from rlmesh.trainer.packing import pack
from rlmesh.types import Sampling, TokenScores, Trajectory


class Scores(NamedTuple):
    """Of all sampled tokens, end to end."""

    logprobs: Tensor  # as the sampler draws them
    untruncated_logprobs: Tensor
    logit_checksums: Tensor
    entropy: Tensor  # the sum over the tokens of this rank's share; 0 without gradients


def chunk_logits(device_type: str) -> int:
    """How many logits exist at one time."""
    return 1 << (23 if device_type == "cpu" else 28)


def _chunks(hidden: Tensor, head: Tensor) -> list[slice]:
    most = max(chunk_logits(hidden.device.type) // len(head), 16)
    num_rows = most - most % min(1 << most.bit_length() - 1, 256)  # whole tiles
    return [slice(start, start + num_rows) for start in range(0, len(hidden), num_rows)]


class _Scored(NamedTuple):
    """What the backward pass needs of one distribution over a chunk, besides the logits."""

    cut: Cutoff | None  # None if it is untruncated
    lse: Tensor
    logprobs: Tensor
    logit_checksums: Tensor


def _score_chunk(
    decoder: Decoder, logits: Tensor, targets: Tensor, sampling: Sampling
) -> list[_Scored]:
    """Score the targets under the untruncated softmax, then the truncated one if they differ."""
    kernels = decoder.kernels
    tp = decoder.ranks.tp
    scales = logits.new_full((len(logits),), sampling.scale, dtype=torch.float32)
    softmaxes = [Softmax.of(logits, scales, kernels, tp)]
    if sampling.truncates:
        top_k = torch.full_like(scales, sampling.top_k, dtype=torch.int64)
        top_p = torch.full_like(scales, sampling.top_p, dtype=widest_float(scales.device))
        # Older weights may have sampled a token that these would drop: it stays possible.
        cut = find_cutoff(logits, scales, top_k, top_p, kernels, tp, targets)
        softmaxes.append(Softmax.of(logits, scales, kernels, tp, cut))
    return [
        _Scored(s.cut, s.peak + s.log_total, s.logprobs(targets), s.logit_checksums())
        for s in softmaxes
    ]


def _logit_gradient(
    decoder: Decoder, logits: Tensor, scale: float, targets: Tensor,
    grads: list[tuple[_Scored, Tensor]],
) -> Tensor:  # fmt: skip
    """Sum grad * scale * (one-hot - p) over the distributions, each with its log-probs' grad."""
    terms = []
    at_targets = []
    for scored, grad in grads:
        factors = -grad * scale
        terms.append(SoftmaxTerm(scored.lse, factors, scored.cut))
        # 1 - p is formed before anything is rounded.
        at_target = factors * torch.expm1(scored.logprobs.to(decoder.kernels.compute_dtype))
        at_targets.append(at_target[:, None].to(logits.dtype))
    d_logits = decoder.kernels.weighted_softmax(logits, scale, terms)
    columns, here = local_columns(targets[:, None], logits.shape[1], decoder.ranks.tp)
    values = sum(at_targets[1:], at_targets[0]).where(here, d_logits.gather(1, columns))
    return d_logits.scatter_(1, columns, values)


class _Logprobs(torch.autograd.Function):
    """Its outputs are the entropy, the checksums, the untruncated log-probs and any truncated."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        decoder: Decoder,
        sampling: Sampling,
    ) -> tuple[Tensor, ...]:
        head = head.to(hidden.dtype)
        entropy = hidden.new_zeros((), dtype=torch.float32)
        chunks: list[list[_Scored]] = []
        for rows in _chunks(hidden, head):
            logits = decoder.logits(hidden[rows], head)
            chunks.append(_score_chunk(decoder, logits, targets[rows], sampling))
            if ctx.needs_input_grad[0]:
                entropy += decoder.kernels.entropy(logits, sampling.scale, chunks[-1][0].lse).sum()
        ctx.save_for_backward(hidden, head, targets)
        ctx.decoder = decoder
        ctx.scale = sampling.scale
        ctx.chunks = chunks
        ctx.last_logits = [logits]  # the backward pass begins with the last chunk
        checksums = torch.cat([chunk[0].logit_checksums for chunk in chunks])
        ctx.mark_non_differentiable(entropy, checksums)
        ctx.set_materialize_grads(False)  # log-probs that the loss does not use then cost nothing
        by_distribution = zip(*chunks, strict=True)
        logprobs = [torch.cat([s.logprobs for s in parts]) for parts in by_distribution]
        return entropy, checksums, *logprobs

    @staticmethod
    def backward(
        ctx: Any, _entropy: None, _checksums: None, *grads: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, head, targets = ctx.saved_tensors
        decoder = ctx.decoder
        d_hidden = torch.empty_like(hidden)
        d_head = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows, chunk in zip(_chunks(hidden, head)[::-1], ctx.chunks[::-1], strict=True):
            is_kept = bool(ctx.last_logits)
            logits = ctx.last_logits.pop() if is_kept else decoder.logits(hidden[rows], head)
            pairs = zip(chunk, grads, strict=True)
            used = [(scored, grad[rows]) for scored, grad in pairs if grad is not None]
            d_logits = _logit_gradient(decoder, logits, ctx.scale, targets[rows], used)
            d_hidden[rows] = decoder.kernels.backward_matmul(d_logits, head, hidden.dtype)
            if d_head is not None:
                decoder.kernels.accumulate_matmul(d_head, d_logits.T, hidden[rows])
        return d_hidden, d_head, None, None, None


def score(decoder: Decoder, trajectories: Sequence[Trajectory], sampling: Sampling) -> Scores:
    batch, targets = pack(trajectories, decoder)
    hidden = decoder(batch)  # first: under FSDP, this is what gathers the head
    entropy, checksums, *logprobs = _Logprobs.apply(
        hidden, decoder.lm_head, targets, decoder, sampling
    )
    return Scores(logprobs[-1], logprobs[0], checksums, entropy)


def by_trajectory(scores: Scores, trajectories: Sequence[Trajectory]) -> list[TokenScores]:
    """Bring a micro-batch's scores to the host, and split them by trajectory."""
    ends = np.cumsum([trajectory.num_sampled for trajectory in trajectories])[:-1]
    logprobs = np.split(scores.logprobs.detach().cpu().numpy(), ends)
    checksums = np.split(scores.logit_checksums.cpu().numpy().astype(np.uint16), ends)
    return list(map(TokenScores, logprobs, checksums))

"""Log-probs of sampled tokens, with the logits made and dropped a chunk at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmesh.contracts import Sampling, Trajectory
from rlmesh.kernels.devices import widest_float
from rlmesh.models.decoder import Decoder
from rlmesh.models.distribution import Softmax, truncate
from rlmesh.trainer.packing import pack


class Scores(NamedTuple):
    """Of all sampled tokens, end to end."""

    logprobs: Tensor  # as the sampler draws them
    untruncated_logprobs: Tensor
    entropy: Tensor  # the sum over the tokens of this rank's share; 0 without gradients


def chunk_logits(device_type: str) -> int:
    """How many logits exist at one time."""
    return 1 << (23 if device_type == "cpu" else 28)


def _chunks(hidden: Tensor, head: Tensor) -> list[slice]:
    most = max(chunk_logits(hidden.device.type) // len(head), 16)
    num_rows = most - most % min(1 << most.bit_length() - 1, 256)  # whole tiles
    return [slice(start, start + num_rows) for start in range(0, len(hidden), num_rows)]


def _softmaxes(
    decoder: Decoder, hidden: Tensor, head: Tensor, targets: Tensor, sampling: Sampling
) -> list[Softmax]:
    """The untruncated softmax, then the truncated one if they differ."""
    kernels, tp, logits = decoder.kernels, decoder.ranks.tp, decoder.logits(hidden, head)
    scales = logits.new_full((len(logits),), sampling.scale, dtype=torch.float32)
    variants = [logits]
    if sampling.truncates:
        top_k = torch.full_like(scales, sampling.top_k, dtype=torch.int64)
        top_p = torch.full_like(scales, sampling.top_p, dtype=widest_float(scales.device))
        # Older weights may have sampled a token that these would drop: it stays possible.
        variants.append(truncate(logits, scales, top_k, top_p, kernels, tp, targets))
    return [Softmax.of(variant, scales, kernels, tp) for variant in variants]


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        decoder: Decoder,
        sampling: Sampling,
    ) -> tuple[Tensor, Tensor]:
        ctx.decoder, ctx.sampling, head = decoder, sampling, head.to(hidden.dtype)
        ctx.save_for_backward(hidden, head, targets)
        chunks, entropy = [], hidden.new_zeros((), dtype=torch.float32)
        for rows in _chunks(hidden, head):
            softmaxes = _softmaxes(decoder, hidden[rows], head, targets[rows], sampling)
            chunks.append(torch.stack([softmax.logprobs(targets[rows]) for softmax in softmaxes]))
            if ctx.needs_input_grad[0]:
                lse = softmaxes[0].peak + softmaxes[0].log_total
                entropy += decoder.kernels.entropy(softmaxes[0].logits, sampling.scale, lse).sum()
        ctx.kept = [softmaxes]  # the backward pass begins with the last chunk
        ctx.mark_non_differentiable(entropy)
        return torch.cat(chunks, dim=1), entropy

    @staticmethod
    def backward(ctx: Any, grads: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, targets = ctx.saved_tensors
        kernels, scale = ctx.decoder.kernels, ctx.sampling.scale
        d_hidden = torch.empty_like(hidden)
        d_head = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in reversed(_chunks(hidden, head)):
            inputs = ctx.decoder, hidden[rows], head, targets[rows], ctx.sampling
            softmaxes = ctx.kept.pop() if ctx.kept else _softmaxes(*inputs)
            terms = []
            for softmax, grad in zip(softmaxes, grads[:, rows], strict=True):
                # grad * scale * (one-hot - p), where 1 - p is formed before anything is rounded
                factors, lse = -grad * scale, softmax.peak + softmax.log_total
                term = kernels.softmax_times(softmax.logits, scale, lse, factors)
                logprobs = softmax.logprobs(targets[rows]).to(kernels.wide)
                at_target = (factors * torch.expm1(logprobs))[:, None].to(term.dtype)
                columns, here = softmax.local(targets[rows, None])
                terms.append(
                    term.scatter_(1, columns, at_target.where(here, term.gather(1, columns)))
                )
            d_logits = sum(terms[1:], terms[0])
            d_hidden[rows] = kernels.backward_matmul(d_logits, head, hidden.dtype)
            if d_head is not None:
                kernels.add_matmul(d_head, d_logits.T, hidden[rows])
        return d_hidden, d_head, None, None, None


def score(decoder: Decoder, trajectories: Sequence[Trajectory], sampling: Sampling) -> Scores:
    batch, targets = pack(trajectories, decoder)
    hidden = decoder(batch)  # first: under FSDP, this is what gathers the head
    logprobs, entropy = _Logprobs.apply(hidden, decoder.head, targets, decoder, sampling)
    return Scores(logprobs[-1], logprobs[0], entropy)


def by_trajectory(pieces: list[Tensor], trajectories: Sequence[Trajectory]) -> list[np.ndarray]:
    """Regroup the values of consecutive micro-batches."""
    ends = np.cumsum([len(trajectory.sampled) for trajectory in trajectories])
    return np.split(torch.cat(pieces).cpu().numpy(), ends[:-1])

"""One trainer rank: its shard of the policy's fp32 master weights, and their update."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.algorithms.losses import SampledTokens, kl_divergence
from rlmesh.config.schema import AlgorithmConfig, TrainerConfig
from rlmesh.kernels.devices import to_device
from rlmesh.kernels.rounding import keeping_rounded_weights
from rlmesh.models.decoder import Decoder
from rlmesh.models.fp8 import as_bf16, requantize
from rlmesh.models.state_dict import sharded_state_dict, trainable_only
from rlmesh.parallel.sharded_tensor import ShardedTensor
from rlmesh.trainer.optimizer import Optimizer
from rlmesh.trainer.scoring import Scores, by_trajectory, score
from rlmesh.types import (
    BatchSize,
    MicrobatchResult,
    OptimStepResult,
    Sampling,
    TokenScores,
    Trajectory,
)

Microbatch = Sequence[Trajectory]
Loss = Callable[[SampledTokens], Tensor]

# What a rank with an empty micro-batch computes, so that it takes part in the collectives.
_DUMMY_MICROBATCH = [Trajectory(np.zeros(2, np.int32), np.array([np.nan, 0], np.float32))]


class _PendingResult(NamedTuple):
    """The result of one micro-batch, still on the device."""

    scores: Scores
    loss: Tensor
    kl: Tensor
    num_clipped: Tensor


class Trainer:
    """Computes log-probs and gradients on one rank, and takes optimizer steps.

    All ranks make each call together, with equally many micro-batches. The ranks of a TP group are
    given the same ones, and each DP rank its own.
    """

    def __init__(self, decoder: Decoder, config: TrainerConfig, algorithm: AlgorithmConfig) -> None:
        self.decoder = decoder
        self.kernels = decoder.kernels
        self.tp = decoder.ranks.tp
        self.config = config
        self.algorithm = Algorithm.of(algorithm)
        self.kl_weight = algorithm.kl
        self.entropy_weight = algorithm.entropy
        decoder.recompute = bool(config.recompute)
        decoder.shard_activations = bool(config.shard_activations)
        self.optimizer = Optimizer(decoder, config)
        requantize(decoder, frozen_too=True)

    def forward_backward(
        self,
        microbatches: Sequence[Microbatch],
        sampling: Sampling,
        size: BatchSize,
        loss: Loss | None = None,
    ) -> list[MicrobatchResult]:
        """Add the micro-batches' gradients to the stored one.

        The loss is averaged over a batch of `size`. Returns a result for each micro-batch that is
        not empty.
        """
        algorithm = self.algorithm if loss is None else replace(self.algorithm, loss=loss)
        pending = []
        with (
            self.decoder.fused_grad_accumulation(),
            # Without recomputation, a forward pass ends with all the rounded weights anyway.
            nullcontext() if self.decoder.recompute else keeping_rounded_weights(),
            torch.autograd.set_multithreading_enabled(False),  # a hand-over costs the host time
        ):
            for microbatch in microbatches:
                if microbatch:
                    pending.append(self._accumulate(microbatch, sampling, size, algorithm))
                else:
                    (score(self.decoder, _DUMMY_MICROBATCH, sampling).logprobs * 0).sum().backward()
        # Nothing is read back until every pass has been launched.
        return [
            MicrobatchResult(
                scores=self._scores_on_tp_rank_0(result.scores, microbatch),
                loss=_to_numpy_scalar(result.loss),
                kl=_to_numpy_scalar(result.kl),
                entropy=float(result.scores.entropy_sum),
                num_clipped=int(result.num_clipped),
            )
            for result, microbatch in zip(pending, filter(None, microbatches), strict=True)
        ]

    def warm_up(self, microbatch: Microbatch) -> None:
        """Run a micro-batch forward and backward, and drop the stored gradient."""
        size = BatchSize(len(microbatch), 1, 1)
        self.forward_backward([microbatch], Sampling(), size, lambda t: t.trainer_logprobs)
        self.zero_grad()

    def optim_step(self, lr: float) -> OptimStepResult:
        """Clip the stored gradient, take an AdamW step if it is finite, and clear it."""
        norm = self.optimizer.clip_gradient(self.config.max_grad_norm)
        is_finite = math.isfinite(norm)
        if is_finite:
            self.optimizer.step(lr)
            requantize(self.decoder)
        self.zero_grad()
        return OptimStepResult(grad_norm=norm, applied=is_finite)

    def zero_grad(self) -> None:
        """Drop the stored gradient."""
        self.decoder.zero_grad()

    @torch.no_grad()
    def logprobs(
        self, microbatches: Sequence[Microbatch], sampling: Sampling
    ) -> list[list[TokenScores]]:
        """Return the scores that `forward_backward` would, for each micro-batch that has any."""
        decoder = self.decoder
        try:
            all_scores = [
                score(decoder, part or _DUMMY_MICROBATCH, sampling) for part in microbatches
            ]
        finally:
            if hasattr(decoder, "reshard"):  # FSDP leaves the root gathered for a backward pass
                decoder.reshard()  # type: ignore[operator]
        pairs = zip(all_scores, microbatches, strict=True)
        return [self._scores_on_tp_rank_0(scores, part) for scores, part in pairs if part]

    @contextmanager
    def using_weights(self, weights: dict[str, ShardedTensor]) -> Iterator[None]:
        """Replace the master weights with earlier `weights` for the duration of the context.

        `weights` is this rank's deduplicated inference state dict. The masters are kept in a copy,
        which fits in the memory that the gradient will need.
        """
        decoder = self.decoder
        masters = trainable_only(sharded_state_dict(decoder), decoder.spec)
        saved = {name: shard.tensor.clone() for name, shard in masters.items()}
        try:
            for name, shard in masters.items():
                shard.tensor[:] = as_bf16(weights, name) if name in weights else 0
                if shard.copies.size > 1:  # only the first of these ranks has the weight
                    shard.tensor.copy_(shard.copies.all_reduce(shard.tensor))
            requantize(decoder)
            yield
        finally:
            for name, shard in trainable_only(sharded_state_dict(decoder), decoder.spec).items():
                shard.tensor.copy_(saved[name])
            requantize(decoder)

    def _accumulate(
        self, microbatch: Microbatch, sampling: Sampling, size: BatchSize, algorithm: Algorithm
    ) -> _PendingResult:
        """Run one micro-batch forward and backward."""
        scores = score(self.decoder, microbatch, sampling)
        tokens = self._sampled_tokens(microbatch, scores)
        loss = algorithm.aggregate_loss(algorithm.token_losses(tokens), microbatch, size)
        kl = torch.zeros_like(loss)
        if tokens.reference_logprobs is not None:
            kl = algorithm.aggregate_loss(kl_divergence(tokens), microbatch, size)
        loss = loss + self.kl_weight * kl
        if self.entropy_weight:
            assert tokens.entropy is not None
            entropy = algorithm.aggregate_loss(tokens.entropy, microbatch, size)
            loss = loss - self.entropy_weight * entropy
        loss.backward()
        with torch.no_grad():
            ratios = algorithm.step_ratios(tokens)
            is_clipped = (ratios < 1 - algorithm.clip_low) | (ratios > 1 + algorithm.clip_high)
        detached = Scores(*(value.detach() for value in scores))
        return _PendingResult(detached, loss.detach(), kl.detach(), is_clipped.sum())

    def _sampled_tokens(self, microbatch: Microbatch, scores: Scores) -> SampledTokens:
        """Gather what the loss needs, with one value for each sampled token."""
        dtype = self.kernels.compute_dtype
        positions = [trajectory.sampled for trajectory in microbatch]
        logprobs = scores.logprobs.to(dtype)

        def gather(values: Sequence[np.ndarray | float | None]) -> Tensor:
            """Concatenate each trajectory's values: an array, one number, or None for NaN."""
            parts = []
            for value, sampled in zip(values, positions, strict=True):
                if isinstance(value, np.ndarray):
                    parts.append(value[sampled])
                else:
                    parts.append(np.full(len(sampled), np.nan if value is None else value))
            return to_device(np.concatenate(parts), self.decoder.device).to(dtype)

        def fill_nan(values: Tensor) -> Tensor:
            """Replace each NaN with the trainer's own log-prob."""
            return torch.where(values.isnan(), logprobs.detach(), values)

        generator = gather([t.logprobs if t.is_sampled else None for t in microbatch])
        if not all(trajectory.is_sampled for trajectory in microbatch):
            generator = fill_nan(generator)
        proximal = None
        if any(t.is_off_policy or t.proximal_logprobs is not None for t in microbatch):
            proximal = fill_nan(gather(list(map(_proximal_logprobs, microbatch))))
        reference = None
        if microbatch[0].reference_logprobs is not None:
            reference = gather([t.reference_logprobs for t in microbatch])
        return SampledTokens(
            trainer_logprobs=logprobs,
            generator_logprobs=generator,
            untruncated_logprobs=scores.untruncated_logprobs.to(dtype),
            reference_logprobs=reference,
            advantages=gather([trajectory.advantages for trajectory in microbatch]),
            sequence_lengths=list(map(len, positions)),
            clip_low=self.algorithm.clip_low,
            clip_high=self.algorithm.clip_high,
            proximal_logprobs=proximal,
            entropy=scores.entropies.to(dtype),
        )

    def _scores_on_tp_rank_0(self, scores: Scores, microbatch: Microbatch) -> list[TokenScores]:
        """Split the scores by trajectory on TP rank 0. The other ranks' would be equal."""
        return by_trajectory(scores, microbatch) if self.tp.rank == 0 else []


def _to_numpy_scalar(value: Tensor) -> np.floating:
    """Bring a 0-d tensor to the host, in its own dtype. A scalar pickles smaller than an array."""
    return value.cpu().numpy().flat[0]


def _proximal_logprobs(trajectory: Trajectory) -> np.ndarray | None:
    """Return the log-probs that its ratio is clipped against. None means the trainer's own."""
    if trajectory.proximal_logprobs is not None:
        return trajectory.proximal_logprobs
    is_on_policy = trajectory.is_sampled and not trajectory.is_off_policy
    return trajectory.logprobs if is_on_policy else None

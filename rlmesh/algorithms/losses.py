"""Losses, one value for each sampled token of a micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlmesh.kernels.ordered import ordered_sum

_EXP_LIMIT = 10.0
_MAX_WEIGHT = 5.0


@dataclass(frozen=True, kw_only=True)
class SampledTokens:
    """What a loss function gets: whole sequences' sampled tokens. Every tensor is [tokens]."""

    trainer_logprobs: Tensor  # under the distribution that is sampled, top-k and top-p included
    generator_logprobs: Tensor  # the same numbers, until the weights that sampled have changed
    untruncated_logprobs: Tensor  # the trainer's, at the same temperature
    reference_logprobs: Tensor | None  # untruncated too; None without a KL term
    advantages: Tensor
    sequence_lengths: list[int]  # how many of the tokens each sequence has, in order
    clip_low: float
    clip_high: float
    proximal_logprobs: Tensor | None = None  # if stale or inexact: the trainer's as its step began

    @property
    def log_ratios(self) -> Tensor:
        return self.trainer_logprobs - self.generator_logprobs

    def sequence_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its sequence."""
        parts = values.split(self.sequence_lengths)
        return torch.cat([ordered_sum(part).expand(len(part)) for part in parts])

    def sequence_mean(self, values: Tensor) -> Tensor:
        return self.sequence_sum(values) / self.sequence_sum(torch.ones_like(values))


def token_ratios(tokens: SampledTokens) -> Tensor:
    return _tame_exp(tokens.log_ratios)


def sequence_ratios(tokens: SampledTokens) -> Tensor:
    """That of the whole sequence's probability, as one action (RLOO)."""
    return _tame_exp(tokens.sequence_sum(tokens.log_ratios))


def geometric_mean_ratios(tokens: SampledTokens) -> Tensor:
    """GSPO's (Zheng et al., 2025)."""
    return _tame_exp(tokens.sequence_mean(tokens.log_ratios))


def clipped_loss(tokens: SampledTokens, ratios: Tensor) -> Tensor:
    """PPO's surrogate: a ratio that has left the range in the advantage's direction stops."""
    clipped = ratios.clamp(1 - tokens.clip_low, 1 + tokens.clip_high)
    return -torch.minimum(ratios * tokens.advantages, clipped * tokens.advantages)


def clipped_weight_loss(tokens: SampledTokens, ratios: Tensor) -> Tensor:
    """CISPO's (MiniMax, 2025): the ratio is a constant weight, so every token keeps a gradient."""
    weights = ratios.detach().clamp(1 - tokens.clip_low, 1 + tokens.clip_high)
    return -weights * tokens.advantages * tokens.trainer_logprobs


def kl_divergence(tokens: SampledTokens) -> Tensor:
    """KL(policy || reference) by the estimator r - log r - 1, which is never negative."""
    assert tokens.reference_logprobs is not None
    log_ratio = tokens.reference_logprobs - tokens.untruncated_logprobs
    values = (_tame_exp(log_ratio) - 1 - log_ratio).clamp(min=0)
    return weighted_if_off_policy(values, tokens, token_ratios)


def weighted_if_off_policy(
    values: Tensor, tokens: SampledTokens, ratios: Callable[[SampledTokens], Tensor]
) -> Tensor:
    """Truncated importance sampling: times the ratio from the generator to the step's start.

    That factor is kept out of the clipping (Hilton et al., 2021), which would stop the gradient
    of all that the steps between have begun to learn.
    """
    if tokens.proximal_logprobs is None:
        return values
    drift = ratios(replace(tokens, trainer_logprobs=tokens.proximal_logprobs))
    return values * drift.clamp(max=_MAX_WEIGHT)


def _tame_exp(x: Tensor) -> Tensor:
    """exp(x), continued along its tangent past _EXP_LIMIT: finite, and still with a gradient."""
    bounded = x.clamp(max=_EXP_LIMIT)
    return bounded.exp() * (1 + (x - bounded))

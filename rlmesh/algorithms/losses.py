"""Importance ratios and losses, with one value for each sampled token of a micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlmesh.kernels.ordered import ordered_sum

_EXP_LIMIT = 10.0
_MAX_IMPORTANCE_WEIGHT = 5.0  # at which importance weights are truncated


@dataclass(frozen=True, kw_only=True)
class SampledTokens:
    """The input of a loss function: whole sequences' sampled tokens. Every tensor is [tokens]."""

    trainer_logprobs: Tensor  # under the distribution that is sampled, top-k and top-p included
    generator_logprobs: Tensor  # the same numbers, until the weights that sampled have changed
    untruncated_logprobs: Tensor  # the trainer's, at the same temperature
    reference_logprobs: Tensor | None  # untruncated too; None without a KL term
    advantages: Tensor
    sequence_lengths: list[int]  # how many of the tokens each sequence has, in order
    clip_low: float
    clip_high: float
    # The trainer's log-probs at the start of the step, if the samples are stale or inexact.
    proximal_logprobs: Tensor | None = None
    # Of the trainer's untruncated distribution at each token, with a gradient. A trainer sets it.
    entropy: Tensor | None = None

    @property
    def log_ratios(self) -> Tensor:
        """The log of each token's importance ratio, trainer over generator."""
        return self.trainer_logprobs - self.generator_logprobs

    def sequence_sum(self, values: Tensor) -> Tensor:
        """Return for each token the sum of `values` over its sequence."""
        parts = values.split(self.sequence_lengths)
        return torch.cat([ordered_sum(part).expand(len(part)) for part in parts])

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Return for each token the mean of `values` over its sequence."""
        return self.sequence_sum(values) / self.sequence_sum(torch.ones_like(values))


def token_ratios(tokens: SampledTokens) -> Tensor:
    """Return each token's own importance ratio (PPO, GRPO)."""
    return _safe_exp(tokens.log_ratios)


def sequence_ratios(tokens: SampledTokens) -> Tensor:
    """Return the ratio of the whole sequence's probability, as one action (RLOO)."""
    return _safe_exp(tokens.sequence_sum(tokens.log_ratios))


def geometric_mean_ratios(tokens: SampledTokens) -> Tensor:
    """Return the geometric mean of the sequence's token ratios (GSPO; Zheng et al., 2025)."""
    return _safe_exp(tokens.sequence_mean(tokens.log_ratios))


def clipped_loss(tokens: SampledTokens, ratios: Tensor) -> Tensor:
    """Return PPO's clipped surrogate loss.

    A token has no gradient once its ratio has left the range in its advantage's direction.
    """
    clipped = ratios.clamp(1 - tokens.clip_low, 1 + tokens.clip_high)
    return -torch.minimum(ratios * tokens.advantages, clipped * tokens.advantages)


def clipped_weight_loss(tokens: SampledTokens, ratios: Tensor) -> Tensor:
    """Return CISPO's loss (MiniMax, 2025).

    The clipped ratio is a constant weight on the log-prob, so every token keeps a gradient.
    """
    weights = ratios.detach().clamp(1 - tokens.clip_low, 1 + tokens.clip_high)
    return -weights * tokens.advantages * tokens.trainer_logprobs


def cross_entropy(tokens: SampledTokens) -> Tensor:
    """Return the loss of supervised fine-tuning, which takes no advantage."""
    return -tokens.untruncated_logprobs


def kl_divergence(tokens: SampledTokens) -> Tensor:
    """Estimate KL(policy || reference) with k3, r - log r - 1, which is never negative."""
    assert tokens.reference_logprobs is not None
    log_ratio = tokens.reference_logprobs - tokens.untruncated_logprobs
    values = (_safe_exp(log_ratio) - 1 - log_ratio).clamp(min=0)
    return importance_weighted(values, tokens, token_ratios)


def importance_weighted(
    values: Tensor, tokens: SampledTokens, ratios: Callable[[SampledTokens], Tensor]
) -> Tensor:
    """Apply truncated importance sampling, if the tokens have proximal log-probs.

    The weight is the ratio of the proximal policy to the generator's. As in decoupled PPO (Hilton
    et al., 2021), it is kept out of the clipping, which would otherwise stop the gradient of all
    that the steps since sampling have begun to learn.
    """
    if tokens.proximal_logprobs is None:
        return values
    weights = ratios(replace(tokens, trainer_logprobs=tokens.proximal_logprobs))
    return values * weights.clamp(max=_MAX_IMPORTANCE_WEIGHT)


def _safe_exp(x: Tensor) -> Tensor:
    """Return exp(x), continued linearly past _EXP_LIMIT to stay finite and keep a gradient."""
    bounded = x.clamp(max=_EXP_LIMIT)
    return bounded.exp() * (1 + (x - bounded))

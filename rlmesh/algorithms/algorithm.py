"""The named RL algorithms. Each is an advantage, a ratio, a surrogate loss and an aggregation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlmesh.algorithms import advantages, losses
from rlmesh.algorithms.losses import SampledTokens
from rlmesh.config.schema import AlgorithmConfig
from rlmesh.errors import ConfigError, RunError, describe_user_error
from rlmesh.kernels.devices import to_device
from rlmesh.kernels.ordered import ordered_sum
from rlmesh.samples import with_lists
from rlmesh.types import BatchSize, Episode, Group, Trajectory

_Episode = TypeVar("_Episode", bound=Episode)


@dataclass(frozen=True)
class Algorithm:
    """The parts of a policy-gradient algorithm. The defaults are GRPO's."""

    advantage: Callable[[Group], Sequence[float]] = advantages.standardized
    ratios: Callable[[SampledTokens], Tensor] = losses.token_ratios
    surrogate: Callable[[SampledTokens, Tensor], Tensor] = losses.clipped_loss
    mean_over: Literal["episodes", "sequences", "tokens", "max_tokens"] = "episodes"
    clip_low: float = 0.2
    clip_high: float = 0.2
    resamples: int = 0  # rounds of DAPO's dynamic sampling
    loss: Callable[[SampledTokens], Tensor] | None = None  # a user's or SFT's, for the surrogate

    @staticmethod
    def of(config: AlgorithmConfig) -> "Algorithm":
        """Return the named algorithm, with the parts that the config sets in place of its own."""
        overrides: dict[str, Any] = {
            "clip_low": config.clip_low,
            "clip_high": config.clip_high,
            "resamples": config.resamples,
            "advantage": config.advantage,
            "loss": config.loss,
        }
        given = {name: value for name, value in overrides.items() if value is not None}
        return replace(_ALGORITHMS[config.name], **given)

    def with_advantages(self, episodes: Sequence[_Episode]) -> list[_Episode]:
        """Return one group's episodes with their advantages.

        An episode without a reward is left out of the baseline, and gets no advantage.
        """
        scored: list[Episode] = [episode for episode in episodes if episode.reward is not None]
        if self.advantage not in _BUILT_IN_ADVANTAGES:  # users' functions get lists, not arrays
            scored = list(map(with_lists, scored))
        values = (
            _call_user_function("advantage", self.advantage, Group(episodes=scored))
            if scored
            else []
        )
        try:
            numbers = [float(value) for value in values]
        except (TypeError, ValueError):
            numbers = []
        if len(numbers) != len(scored) or not all(map(math.isfinite, numbers)):
            raise RunError(
                f"algorithm.advantage must return a finite number for each of the group's "
                f"{len(scored)} episodes, not {values!r:.80}"
            )
        remaining = iter(numbers)
        return [e if e.reward is None else replace(e, advantage=next(remaining)) for e in episodes]

    def step_ratios(self, tokens: SampledTokens) -> Tensor:
        """Return the ratios that are clipped: those to the proximal policy, at the step's start."""
        if tokens.proximal_logprobs is None:
            return self.ratios(tokens)
        return self.ratios(replace(tokens, generator_logprobs=tokens.proximal_logprobs))

    def token_losses(self, tokens: SampledTokens) -> Tensor:
        """Return the loss of each token, without the KL term and the entropy bonus."""
        if self.loss is None:
            values = self.surrogate(tokens, self.step_ratios(tokens))
            return losses.importance_weighted(values, tokens, self.ratios)
        values = _call_user_function("loss", self.loss, tokens)
        if not isinstance(values, Tensor) or values.shape != tokens.advantages.shape:
            raise RunError("algorithm.loss must return a tensor with one value for each token")
        if not values.requires_grad:
            raise RunError("algorithm.loss has no gradient; it must use tokens.trainer_logprobs")
        return values

    def check_loss(self, has_reference: bool, has_proximal: bool = False) -> None:
        """Try the loss on two short sequences, and raise ConfigError if it fails."""
        logprobs = torch.tensor([-1.0, -2.0, -0.5], requires_grad=True)
        tokens = SampledTokens(
            trainer_logprobs=logprobs,
            generator_logprobs=logprobs.detach(),
            untruncated_logprobs=logprobs,
            reference_logprobs=logprobs.detach() if has_reference else None,
            advantages=torch.tensor([1.0, 1.0, -1.0]),
            sequence_lengths=[2, 1],
            clip_low=self.clip_low,
            clip_high=self.clip_high,
            proximal_logprobs=logprobs.detach() if has_proximal else None,
            entropy=-logprobs,
        )
        try:
            with torch.enable_grad():
                self.token_losses(tokens)
        except RunError as error:
            raise ConfigError(str(error)) from error.__cause__

    def aggregate_loss(
        self, values: Tensor, batch: Sequence[Trajectory], size: BatchSize
    ) -> Tensor:
        """Reduce one micro-batch's token losses to its share of the whole batch's mean loss.

        With "sequences", an episode counts as the sum of its sequences' means.
        """
        if self.mean_over in ("episodes", "sequences"):
            counts = [t.num_sampled for t in batch]
            lengths = counts
            if self.mean_over == "episodes":
                lengths = [t.num_sampled + t.other_tokens for t in batch]
            divisors = to_device(np.repeat(lengths, counts), values.device)
            return ordered_sum(values / divisors.to(values))[0] / size.episodes
        if self.mean_over == "tokens":
            return ordered_sum(values)[0] / size.sampled_tokens
        return ordered_sum(values)[0] / (size.episodes * size.max_tokens)


_BUILT_IN_ADVANTAGES = (advantages.standardized, advantages.centered, advantages.leave_one_out)
_ALGORITHMS = {
    "grpo": Algorithm(),
    "dapo": Algorithm(mean_over="tokens", clip_high=0.28, resamples=3),
    "dr_grpo": Algorithm(advantages.centered, mean_over="max_tokens"),
    "rloo": Algorithm(advantages.leave_one_out, losses.sequence_ratios, mean_over="sequences"),
    "gspo": Algorithm(ratios=losses.geometric_mean_ratios, clip_low=3e-4, clip_high=4e-4),
    "cispo": Algorithm(
        surrogate=losses.clipped_weight_loss, mean_over="tokens", clip_low=1, clip_high=4
    ),
    "sft": Algorithm(mean_over="tokens", loss=losses.cross_entropy),
    # The advantage is not standardised, so that a reward's weight sets it against the teacher.
    "distill": Algorithm(advantages.centered, mean_over="tokens"),
}


def _call_user_function(field: str, function: Callable[[Any], Any], argument: Any) -> Any:
    """Call a function that may be a user's. If it raises, name its config field in a RunError."""
    try:
        return function(argument)
    except Exception as error:
        raise RunError(f"algorithm.{field} raised {describe_user_error(error)}") from error

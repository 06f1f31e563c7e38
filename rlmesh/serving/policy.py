"""The policy that a session's meshes hold: score samples with it, update it, and publish it."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlmesh.algorithms.pickled_loss import PickledLoss
from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError
from rlmesh.samples import Sample, split_by_version
from rlmesh.serving.meshes import Meshes
from rlmesh.serving.parity import ParityCheck
from rlmesh.serving.trajectories import at_sampled_tokens, batch_size, trajectory_of
from rlmesh.trainer.batching import added_positions
from rlmesh.types import (
    ForwardBackwardResult,
    MicrobatchResult,
    OptimStepResult,
    Parity,
    Sampling,
    TokenScores,
    Trajectory,
)


class Policy:
    """Runs samples through the trainer and the reference, and knows the state of the weights.

    Its caller must have checked the arguments, and must make one call of the trainer at a time.
    """

    def __init__(self, meshes: Meshes, config: Config) -> None:
        self._meshes = meshes
        self._config = config
        rollout = config.rollout
        self._default_sampling = Sampling(rollout.temperature, rollout.top_k, rollout.top_p)
        if config.algorithm.name == "sft":  # its cross-entropy is of the model's own distribution
            self._default_sampling = Sampling()
        self.is_published = True  # the masters are still those of the newest version
        self.has_gradient = False

    @property
    def version(self) -> int:
        """The newest version of the weights that has been published."""
        return self._meshes.versions.newest

    def is_off_policy(self, sample: Sample) -> bool:
        """Tell whether the sample is trained on with decoupled PPO, as it is stale or inexact.

        That holds for all of a sample that was cut. Its current tokens then have a weight of 1.
        """
        return sample.version not in (None, self.version) or not self._config.exact

    async def logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        """Score the samples with the master weights."""
        found = [_unscored(sample) for sample in samples]
        async for index, scores in self._scores(samples, None):
            found[index] = at_sampled_tokens(scores.logprobs, samples[index])
        return found

    async def reference_logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        """Score the samples with the reference model, or raise ConfigError if none runs."""
        reference = self._meshes.reference
        if reference is None:
            raise ConfigError(
                "there is no reference model; set algorithm.kl or reference.model, or open the "
                "session with reference=True"
            )
        found = [_unscored(sample) for sample in samples]
        for sampling, indices in self._by_sampling(samples).items():
            trajectories = [trajectory_of(samples[index]) for index in indices]
            scores = await reference.score(trajectories, sampling.temperature)
            for index, logprobs in zip(indices, scores, strict=True):
                found[index] = at_sampled_tokens(logprobs, samples[index])
        return found

    async def check_parity(self, samples: Sequence[Sample]) -> Parity | None:
        """Score each token with the weights of its own version, and compare."""
        samples = [part for sample in samples for part in split_by_version(sample)]
        check = ParityCheck(self._config.exact)
        kept = sorted(self._meshes.versions.kept)
        for version in dict.fromkeys(sample.version for sample in samples):
            if version is None:
                raise ConfigError("a sample of your own tokens has no version to be checked with")
            if version not in kept:
                raise ConfigError(
                    f"a sample is of version {version}, and the trainer keeps only {kept}; "
                    "rollout.staleness says how many it keeps besides the newest"
                )
            own = [sample for sample in samples if sample.version == version]
            if self._is_current(own[0]):
                found = [pair async for pair in self._scores(own, None)]
            else:
                async with self._meshes.guard.temporary_weights():
                    found = [pair async for pair in self._scores(own, version)]
            for index, scores in found:
                check.add(own[index], scores)
        return check.result()

    async def forward_backward(
        self,
        samples: Sequence[Sample],
        inputs: dict[str, Sequence[Any]],
        loss: PickledLoss | None,
        batch: Sequence[Sample],
        return_logprobs: bool,
    ) -> ForwardBackwardResult:
        """Add to the gradient. `inputs` has a value for each sample, by `Trajectory`'s field."""
        size = await asyncio.to_thread(batch_size, batch, self._config.rollout.max_tokens)
        check = ParityCheck(self._config.exact)
        logprobs = [_unscored(sample) for sample in samples] if return_logprobs else []
        results: list[MicrobatchResult] = []
        trained: list[Trajectory] = []
        accumulate = self.has_gradient
        self.has_gradient = False  # so that a call that fails drops the gradient
        for sampling, indices in self._by_sampling(samples).items():
            trajectories = [self._trajectory(samples[n], inputs, n) for n in indices]
            by_start = {}
            async for part, result in self._meshes.trainer.forward_backward(
                trajectories, sampling, size, loss, accumulate
            ):
                for index, scores in zip(indices[part], result.scores, strict=True):
                    self._check_current_tokens(check, samples[index], scores)
                    if return_logprobs:
                        logprobs[index] = at_sampled_tokens(scores.logprobs, samples[index])
                by_start[part.start] = replace(result, scores=[])
            results += [by_start[start] for start in sorted(by_start)]
            trained += trajectories
            accumulate = True
        flops = await asyncio.to_thread(self._flops, trained)
        self.has_gradient = True
        num_tokens = sum(trajectory.num_sampled for trajectory in trained)
        return ForwardBackwardResult(
            loss=_total([result.loss for result in results]),
            logprobs=logprobs,
            parity=check.result(),
            kl=_total([r.kl for r in results]) if "reference_logprobs" in inputs else None,
            entropy=sum(result.entropy for result in results) / num_tokens,
            clipped=sum(result.num_clipped for result in results) / num_tokens,
            num_tokens=num_tokens,
            flops=flops,
        )

    async def optim_step(self, lr: float) -> OptimStepResult:
        """Apply the stored gradient to the master weights, and clear it."""
        await self._meshes.guard.begin_update()
        self.has_gradient = False
        result = await self._meshes.trainer.optim_step(lr)
        if result.applied and lr:  # a rate of 0 changes only Adam's state
            self.is_published = False
        return result

    async def publish(self, version: int) -> None:
        """Publish the master weights as `version`."""
        await self._meshes.guard.begin_update()
        await self._meshes.publish(version)
        self.is_published = True

    def _check_current_tokens(
        self, check: ParityCheck, sample: Sample, scores: TokenScores
    ) -> None:
        """Compare the masters' scores of a sample at those tokens that these very weights drew."""
        newest = split_by_version(sample)[-1]
        if self._is_current(newest):
            is_own = newest.mask[sample.mask]
            check.add(newest, TokenScores(scores.logprobs[is_own], scores.logit_checksums[is_own]))

    def _is_current(self, sample: Sample) -> bool:
        """Tell whether the masters are the very weights that drew the sample."""
        return self.is_published and sample.version == self.version

    def _by_sampling(self, samples: Sequence[Sample]) -> dict[Sampling, list[int]]:
        """Return the indices of the samples that have a trained token, by their distribution."""
        indices = defaultdict(list)
        for index, sample in enumerate(samples):
            if sample.mask.any():
                sampling = sample.origin.sampling if sample.origin else self._default_sampling
                indices[sampling].append(index)
        return indices

    def _trajectory(
        self, sample: Sample, inputs: dict[str, Sequence[Any]], index: int
    ) -> Trajectory:
        return trajectory_of(
            sample,
            is_off_policy=self.is_off_policy(sample),
            **{name: values[index] for name, values in inputs.items()},
        )

    async def _scores(
        self, samples: Sequence[Sample], version: int | None
    ) -> AsyncIterator[tuple[int, TokenScores]]:
        """Yield each sample's index and its scores, under the masters or a kept `version`."""
        for sampling, indices in self._by_sampling(samples).items():
            trajectories = [trajectory_of(samples[index]) for index in indices]
            async for part, found in self._meshes.trainer.logprobs(trajectories, sampling, version):
                for index, scores in zip(indices[part], found, strict=True):
                    yield index, scores

    def _flops(self, trajectories: Sequence[Trajectory]) -> int:
        spec = self._meshes.placement.spec
        forward = sum(
            spec.forward_flops(added_positions(trajectories, index), trajectory.num_sampled)
            for index, trajectory in enumerate(trajectories)
        )
        return (2 if spec.lora_rank else 3) * forward


def _unscored(sample: Sample) -> np.ndarray:
    """Return NaN for every token. It takes no memory, as most are replaced."""
    return np.broadcast_to(np.float32("nan"), sample.tokens.shape)


def _total(shares: Sequence[np.floating]) -> float:
    """Add them in order, and round to fp32."""
    return float(np.float32(sum(shares[1:], shares[0])))

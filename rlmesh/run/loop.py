"""The RL loop: one step."""

import asyncio
import logging
import time
from dataclasses import replace

import numpy as np

from rlmesh.algorithms.schedule import learning_rate
from rlmesh.errors import RunError
from rlmesh.recipes.batch import Example, minibatches
from rlmesh.recipes.collector import Batch, Collector
from rlmesh.recipes.parity import logprob_gap
from rlmesh.report.metrics import episode_metrics, update_metrics
from rlmesh.report.recorder import Recorder
from rlmesh.rollout.episodes import sampling_of
from rlmesh.types import Gradient, Metrics, Progress

logger = logging.getLogger(__name__)


_MAX_IDLE_STEPS = 3


class Loop:
    def __init__(self, collector: Collector, recorder: Recorder, progress: Progress) -> None:
        self.collector, self.recorder, self.progress = collector, recorder, progress
        self.config, self.meshes = collector.config, collector.meshes
        self.sampling = sampling_of(self.config.rollout, self.config.rollout.temperature)
        self.weights = asyncio.Lock()  # held by whoever changes them, and by a checkpoint
        self.is_whole = True  # the trainer and the logs are at `progress`, and not half past it

    async def train_step(self, last_step: int) -> None:
        """Take the next batch, learn from it, and publish the new weights.

        It waits for that batch, and its update for a checkpoint that is still being written.
        """
        config, meshes, step = self.config, self.meshes, self.progress.step + 1
        lr, started = learning_rate(config.trainer, step, config.steps), time.perf_counter()
        sent_before, gradients = meshes.versions.sent_bytes, list[Gradient]()
        line: Metrics = {"logprob_gap": None}
        async with meshes.profiled(step == config.profile_step):
            batch = await self.collector.next_batch(self.progress, last_step)
            timed, is_fresh = batch.timed, not batch.is_stale
            parts = minibatches(batch.groups, config.algorithm.minibatches)
            if parts and config.rollout.rescore and not is_fresh:
                line["stale_logprob_gap"] = await self._rescore(batch, parts)
            if parts:
                with timed("update"):
                    is_off_policy = self.collector.is_off_policy(batch)
                    if is_off_policy and len(parts) * config.algorithm.epochs > 1:
                        await self._note_proximal_logprobs(parts)
                    gradient, line["logprob_gap"] = await self._backward(parts[0], is_fresh)
                gradients.append(gradient)

            async with self.weights:
                self.is_whole, rest = False, (parts * config.algorithm.epochs)[1:]
                await timed.of("update", self._update(gradients, rest, lr))
                idle_steps = self._count_idle(gradients, batch)
                await timed.of("sync", meshes.versions.publish(step))
                try:
                    await timed.of("sync", meshes.spread(step))
                finally:  # the trainer has taken the step, whatever becomes of the generators
                    line |= {
                        "lr": lr,
                        "seconds": time.perf_counter() - started,
                        "sync_bytes": meshes.versions.sent_bytes - sent_before,
                    }
                    self._record(batch, gradients, line, last_step)
                    self.progress = Progress(step, batch.drawn.position, idle_steps)
                    self.is_whole = True

    async def _backward(self, part: list[Example], is_fresh: bool) -> tuple[Gradient, float | None]:
        """The gap exists only where the trainer has the very weights that sampled."""
        size, config = Example.size(part, self.config.rollout.max_tokens), self.config
        if not config.algorithm.kl and config.algorithm.loss is None:
            part = [e for e in part if e.episode.advantage] or part[:1]  # the rest would add 0
        sequences = Example.sequences(part)
        inputs = [trajectory for _, trajectory, _ in sequences]
        references = [logprobs for _, _, logprobs in sequences] if config.algorithm.kl else None
        gradient = await self.meshes.backward(inputs, references, self.sampling, size)
        if not is_fresh:
            return gradient, None
        episodes = [example.episode for example, _, _ in sequences]
        return gradient, logprob_gap(episodes, inputs, gradient.trainer_logprobs, config.exact)

    async def _note_proximal_logprobs(self, parts: list[list[Example]]) -> None:
        """The later updates are clipped against the weights that the first one finds."""
        examples = [example for part in parts for example in part]
        inputs = [trajectory for example in examples for trajectory in example.trajectories]
        found = iter(await self.meshes.logprobs(inputs, self.sampling))
        for example in examples:
            example.trajectories[:] = [
                replace(t, proximal_logprobs=next(found)) for t in example.trajectories
            ]

    async def _rescore(self, batch: Batch, parts: list[list[Example]]) -> float:
        """The gap of some stale episodes, with the trainer put back to their version."""
        examples, config = [example for part in parts for example in part], self.config
        order = np.random.default_rng([config.seed, batch.step]).permutation(len(examples))
        sequences = Example.sequences([examples[n] for n in order[: config.rollout.rescore]])
        inputs = [trajectory for _, trajectory, _ in sequences]
        async with self.weights:
            self.is_whole = False
            found = await self.meshes.rescore(inputs, self.sampling, batch.version)
            self.is_whole = True
        return logprob_gap([e.episode for e, _, _ in sequences], inputs, found, config.exact)

    async def _update(
        self, gradients: list[Gradient], rest: list[list[Example]], lr: float
    ) -> None:
        """Apply the first gradient, and then find and apply those of the other minibatches."""
        if gradients and gradients[0].is_finite:
            await self.meshes.apply(lr)
        for part in rest:
            gradients.append((await self._backward(part, is_fresh=False))[0])
            if gradients[-1].is_finite:
                await self.meshes.apply(lr)

    def _record(
        self, batch: Batch, gradients: list[Gradient], own: Metrics, last_step: int
    ) -> None:
        plan, timed = self.collector.plan, batch.timed
        episodes = [example.episode for group in batch.groups for example in group]
        line = episode_metrics(batch.step, episodes, timed, is_mix=len(plan.train) > 1)
        line |= update_metrics(gradients, timed, plan.placement.trainer_peak_flops)
        line |= timed.metrics() | {"skipped_prompts": sum(batch.drawn.skipped)}
        self.recorder.step(line | own, episodes, last_step)

    def _count_idle(self, gradients: list[Gradient], batch: Batch) -> int:
        """Report skipped updates, and return how many steps in a row have now made none."""
        num_skipped = sum(not gradient.is_finite for gradient in gradients)
        if num_skipped < len(gradients):
            if num_skipped:
                logger.warning(
                    f"step {batch.step} skips {num_skipped} of its {len(gradients)} updates: the "
                    "gradient is not finite"
                )
            return 0
        cause = "the gradient is not finite" if gradients else "every episode was left out"
        rewards = (example.episode.reward for group in batch.groups for example in group)
        if not gradients and any(reward is not None for reward in rewards):
            cause = "every group was filtered out, as all of its rewards were equal"
        if (idle_steps := self.progress.idle_steps + 1) >= _MAX_IDLE_STEPS:
            self.is_whole = True  # this step has changed no weight
            raise RunError(f"{idle_steps} steps in a row made no update: {cause}")
        logger.warning(f"step {batch.step} makes no update: {cause}")
        return idle_steps

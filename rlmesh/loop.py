"""The RL loop: one step, and one evaluation."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

from rlmesh.algorithms.recipes import Algorithm
from rlmesh.algorithms.schedule import learning_rate
from rlmesh.batch import Example, is_instructive, minibatches, trajectories
from rlmesh.contracts import Episode, Evaluation, Gradient, Metrics
from rlmesh.errors import RunError
from rlmesh.mesh.meshes import Meshes
from rlmesh.parity import logprob_gap
from rlmesh.plan import Plan
from rlmesh.report.evaluation import summarize
from rlmesh.report.metrics import Stopwatch, episode_metrics, update_metrics
from rlmesh.report.progress import warn
from rlmesh.rewards.pool import Pool
from rlmesh.tasks.mix import draw, draw_spares
from rlmesh.tasks.prompts import Prompt, Prompts
from rlmesh.tasks.rollout import Rollout, Stream

_MAX_IDLE_STEPS = 3


class Loop:
    def __init__(self, plan: Plan, meshes: Meshes) -> None:
        self.plan, self.config, self.meshes = plan, plan.config, meshes
        self.algorithm, rollout = Algorithm.of(self.config.algorithm), self.config.rollout
        self.pool = Pool(rollout.reward_timeout_s, rollout.reward_workers)
        self.committing = asyncio.Lock()  # held from a step's update until that step is recorded
        self.began = time.perf_counter()
        self.step = 0  # steps done, and so the version of the weights
        self.position = (0,) * len(plan.train)  # in each task's data
        self.idle_steps = 0  # in a row, without an update

    async def train_step(self, record: Callable[[Metrics, list[Episode]], None]) -> None:
        """Sample with the present weights, learn from that, and hand the generator the new ones."""
        config, meshes, timed = self.config, self.meshes, Stopwatch(self.began)
        drawn = draw(self.plan.train, config.seed, self.position, config.rollout.prompts)
        for prompts, num_skipped in zip(self.plan.train, drawn.skipped, strict=True):
            _report_skipped(num_skipped, prompts)
        lr = learning_rate(config.trainer, self.step + 1, config.steps)

        async with meshes.profiled(self.step + 1 == config.profile_step):
            groups = await self._collect(drawn.prompts, timed)
            batches = minibatches(groups, config.algorithm.minibatches) * config.algorithm.epochs
            gradients, gap = list[Gradient](), None
            if batches:
                gradient, gap = await timed.of("update", self._backward(batches[0], is_first=True))
                gradients.append(gradient)
            async with self.committing:
                self._check_progress(gradients, groups)
                self.step, self.position, sent = self.step + 1, drawn.position, None
                try:
                    try:
                        await timed.of("update", self._update(gradients, batches[1:], lr))
                    finally:
                        sent = await timed.of("sync", meshes.sync_weights(self.step))
                finally:  # the trainer has taken the step, whatever became of the rest
                    episodes = [example.episode for group in groups for example in group]
                    line = {
                        "logprob_gap": gap,
                        "lr": lr,
                        "sync_bytes": sent,
                        "skipped_prompts": sum(drawn.skipped),
                    }
                    record(self._metrics(episodes, gradients, timed) | line, episodes)

    async def evaluate(self) -> Evaluation:
        config, prompts, first_draw = self.config.eval, list[Prompt](), 0
        for task in self.plan.held_out:
            fitting, num_rows = list(task.in_order(first_draw)), len(task.split.table.rows)
            _report_skipped(num_rows - len(fitting), task)
            prompts, first_draw = prompts + fitting, first_draw + num_rows
        rollout = self.rollout(self.plan.held_out, Stream.EVAL, config.temperature)
        episodes = await rollout.episodes(prompts, config.samples)
        weights = {task.split.task.name: task.split.task.weight for task in self.plan.held_out}
        return summarize(self.step, episodes, config, weights, len(self.plan.train) > 1)

    def restart_workers(self) -> None:
        self.pool.close()
        self.pool = Pool(self.pool.timeout_s, self.config.rollout.reward_workers)

    def rollout(self, tasks: Sequence[Prompts], stream: Stream, temperature: float) -> Rollout:
        splits, config = {prompts.task: prompts.split for prompts in tasks}, self.config
        parts = self.meshes.sample, splits, self.plan.chat, self.pool
        return Rollout(*parts, config.rollout, config.seed, stream, temperature)

    async def _collect(self, prompts: list[Prompt], timed: Stopwatch) -> list[list[Example]]:
        """With resampling, further groups replace the tied ones, which stay without advantages."""
        config, rounds = self.config.rollout, self.algorithm.resamples
        groups = await self._sample(prompts, Stream.TRAIN, 0, timed)
        for round_ in range(rounds):
            if (missing := config.prompts - sum(map(is_instructive, groups))) <= 0:
                break
            first, count = (
                (self.step * rounds + round_) * config.prompts,
                min(2 * missing, config.prompts),
            )
            spares = draw_spares(self.plan.train, self.config.seed, first, count)
            groups += await self._sample(spares, Stream.SPARE, len(groups), timed)
        wanted = [group for group in groups if is_instructive(group) or not rounds]
        for group in wanted[: config.prompts]:
            episodes = self.algorithm.with_advantages([example.episode for example in group])
            group[:] = [e._replace(episode=new) for e, new in zip(group, episodes, strict=True)]
        return groups

    async def _sample(
        self, prompts: list[Prompt], stream: Stream, first_group: int, timed: Stopwatch
    ) -> list[list[Example]]:
        """Rewards work beside generation, and the reference beside the last of them."""
        size, temperature = self.config.rollout.group_size, self.config.rollout.temperature
        examples: list[Example] = []

        async def consult_reference(episodes: list[Episode]) -> None:
            examples.extend(Example(episode, trajectories(episode), []) for episode in episodes)
            if self.config.algorithm.kl and (sequences := Example.sequences(examples)):
                scoring = self.meshes.reference_logprobs([t for _, t, _ in sequences], temperature)
                found = await timed.of("reference", scoring)
                for (example, _, _), logprobs in zip(sequences, found, strict=True):
                    example.reference_logprobs.append(logprobs)

        rollout = self.rollout(self.plan.train, stream, temperature)
        episodes = await rollout.episodes(prompts, size, first_group, timed, consult_reference)
        scored = [
            e._replace(episode=episode) for e, episode in zip(examples, episodes, strict=True)
        ]
        return [scored[start : start + size] for start in range(0, len(scored), size)]

    async def _backward(
        self, batch: list[Example], is_first: bool
    ) -> tuple[Gradient, float | None]:
        """The gap exists only before the step's first update."""
        size, config = Example.size(batch, self.config.rollout.max_tokens), self.config
        if not config.algorithm.kl and config.algorithm.loss is None:
            batch = [e for e in batch if e.episode.advantage] or batch[:1]  # the rest would add 0
        sequences = Example.sequences(batch)
        inputs = [trajectory for _, trajectory, _ in sequences]
        references = [logprobs for _, _, logprobs in sequences] if config.algorithm.kl else None
        sampling = self.rollout([], Stream.TRAIN, config.rollout.temperature).sampling
        gradient = await self.meshes.backward(inputs, references, sampling, size)
        if not is_first:
            return gradient, None
        episodes = [example.episode for example, _, _ in sequences]
        return gradient, logprob_gap(episodes, inputs, gradient.trainer_logprobs, config.exact)

    async def _update(
        self, gradients: list[Gradient], rest: list[list[Example]], lr: float
    ) -> None:
        """Apply the first gradient, and then find and apply those of the other minibatches."""
        if gradients and math.isfinite(gradients[0].norm):
            await self.meshes.apply(lr)
        for batch in rest:
            gradients.append((await self._backward(batch, is_first=False))[0])
            if math.isfinite(gradients[-1].norm):
                await self.meshes.apply(lr)
            else:
                warn(f"step {self.step} omits an update: the gradient is not finite")

    def _metrics(
        self, episodes: list[Episode], gradients: list[Gradient], timed: Stopwatch
    ) -> Metrics:
        line = episode_metrics(self.step, episodes, timed, is_mix=len(self.plan.train) > 1)
        peak = self.plan.placement.trainer_peak_flops
        return line | update_metrics(gradients, timed, peak) | timed.metrics()

    def _check_progress(self, gradients: list[Gradient], groups: list[list[Example]]) -> None:
        if gradients and math.isfinite(gradients[0].norm):
            self.idle_steps = 0
            return
        cause = "the gradient is not finite" if gradients else "every episode was left out"
        if not gradients and any(e.episode.reward is not None for group in groups for e in group):
            cause = "every group was filtered out, as all of its rewards were equal"
        self.idle_steps += 1
        if self.idle_steps >= _MAX_IDLE_STEPS:
            raise RunError(f"{self.idle_steps} steps in a row made no update: {cause}")
        warn(f"step {self.step + 1} makes no update: {cause}")


def _report_skipped(num_skipped: int, prompts: Prompts) -> None:
    if num_skipped:
        warn(
            f"skipped {num_skipped} prompts of {prompts.split.table.name} with more than "
            f"{prompts.max_length} tokens; raise rollout.max_context to use them"
        )

"""Episodes for training, sampled as soon as their weights exist, and for evaluation."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.recipes.batch import Example, has_reward_variance, trajectories
from rlmesh.report.evaluation import HeldOut, RewardInfo, summarize
from rlmesh.rollout.episodes import Rollout, Stream
from rlmesh.rollout.mix import Drawn, draw, draw_spares
from rlmesh.rollout.prompts import Prompt, Prompts
from rlmesh.run.plan import Plan
from rlmesh.serving.meshes import Meshes
from rlmesh.timing import Stopwatch
from rlmesh.types import Episode, Evaluation, Progress
from rlmesh.workers.pool import Pool

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    """What one step trains on."""

    step: int
    version: int
    drawn: Drawn
    timed: Stopwatch
    groups: list[list[Example]]

    @property
    def is_stale(self) -> bool:
        return self.version < self.step - 1


class Collector:
    def __init__(self, plan: Plan, meshes: Meshes, pool: Pool, began: float) -> None:
        """`began` is when the run did, by `time.perf_counter`."""
        self.plan, self.config, self.meshes, self.pool = plan, plan.config, meshes, pool
        self._algorithm, self._began = Algorithm.of(plan.config.algorithm), began
        self._ahead: dict[int, tuple[Batch, asyncio.Task[None]]] = {}  # by step

    async def next_batch(self, progress: Progress, last_step: int) -> Batch:
        """It first starts every batch up to `last_step` whose weights exist.

        Step n gets version n - 1 - staleness, or the oldest there is, whatever the timing.
        """
        config, position, first = self.config, progress.position, progress.step + 1
        for step in range(first, max(min(first + config.rollout.staleness, last_step), first) + 1):
            if step not in self._ahead:
                version = max(step - 1 - config.rollout.staleness, min(self.meshes.versions.kept))
                drawn = await asyncio.to_thread(  # as pictures take time to fetch and decode
                    draw, self.plan.train, config.seed, position, config.rollout.prompts
                )
                batch = Batch(step, version, drawn, Stopwatch(self._began), [])
                self._ahead[step] = batch, asyncio.create_task(self._fill(batch))
            position = self._ahead[step][0].drawn.position
        batch, filling = self._ahead.pop(first)
        await filling
        return batch

    async def drop(self) -> None:
        """Give up the batches that run ahead. They come out the same when started again."""
        tasks, self._ahead = [task for _, task in self._ahead.values()], {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def evaluate(self, version: int) -> Evaluation:
        config = self.config.eval
        prompts: list[Prompt] = []
        parts: list[HeldOut] = []
        first_draw = 0
        for task in self.plan.held_out:
            split = task.split
            fitting = await asyncio.to_thread(list[Prompt], task.in_order(first_draw))
            num_skipped = len(split.table.rows) - len(fitting)
            _report_skipped(num_skipped, task)
            rewards = [RewardInfo(f.name, f.weight, f.built_in) for f in split.rewards]
            parts.append(HeldOut(split.task.name, split.task.weight, rewards, num_skipped))
            prompts += fitting
            first_draw += len(split.table.rows)
        rollout = self.rollout(self.plan.held_out, Stream.EVAL, config.temperature, version)
        episodes = await rollout.episodes(prompts, config.samples)
        return summarize(version, episodes, config, parts, len(self.plan.train) > 1)

    def is_off_policy(self, batch: Batch) -> bool:
        return batch.is_stale or not self.config.exact

    def rollout(
        self, tasks: Sequence[Prompts], stream: Stream, temperature: float, version: int
    ) -> Rollout:
        splits, config = {prompts.task: prompts.split for prompts in tasks}, self.config
        pools = self.meshes.pools
        ask = partial(self.plan.judges.ask, lambda name: pools[name].router.open_group(0, 1))
        parts = (
            partial(pools["generator"].router.open_group, version),
            splits,
            self.plan.chat,
            self.pool,
        )
        return Rollout(*parts, config.rollout, config.seed, stream, temperature, ask)

    async def _fill(self, batch: Batch) -> None:
        """With resampling, further groups replace the tied ones, which stay without advantages."""
        config, rounds, groups = self.config.rollout, self._algorithm.resamples, batch.groups
        for prompts, num_skipped in zip(self.plan.train, batch.drawn.skipped, strict=True):
            _report_skipped(num_skipped, prompts)
        await self._add(batch, batch.drawn.prompts, Stream.TRAIN)
        for round_ in range(rounds):
            if (missing := config.prompts - sum(map(has_reward_variance, groups))) <= 0:
                break
            first = ((batch.step - 1) * rounds + round_) * config.prompts
            count = min(2 * missing, config.prompts)
            spares = await asyncio.to_thread(
                draw_spares, self.plan.train, self.config.seed, first, count
            )
            await self._add(batch, spares, Stream.SPARE)
        wanted = [group for group in groups if has_reward_variance(group) or not rounds]
        for group in wanted[: config.prompts]:
            episodes = self._algorithm.with_advantages([example.episode for example in group])
            group[:] = [e._replace(episode=new) for e, new in zip(group, episodes, strict=True)]

    async def _add(self, batch: Batch, prompts: list[Prompt], stream: Stream) -> None:
        """Rewards work beside generation, and the reference beside the last of them."""
        size, temperature = self.config.rollout.group_size, self.config.rollout.temperature
        examples, timed = list[Example](), batch.timed

        async def consult_reference(episodes: list[Episode]) -> None:
            is_off_policy = self.is_off_policy(batch)
            examples.extend(Example(e, trajectories(e, is_off_policy), []) for e in episodes)
            if self.config.algorithm.kl and (sequences := Example.sequences(examples)):
                scoring = self.meshes.reference_logprobs([t for _, t, _ in sequences], temperature)
                found = await timed.of("reference", scoring)
                for (example, _, _), logprobs in zip(sequences, found, strict=True):
                    example.reference_logprobs.append(logprobs)

        rollout = self.rollout(self.plan.train, stream, temperature, batch.version)
        episodes = await rollout.episodes(
            prompts, size, len(batch.groups), timed, consult_reference
        )
        scored = [e._replace(episode=new) for e, new in zip(examples, episodes, strict=True)]
        batch.groups.extend(scored[start : start + size] for start in range(0, len(scored), size))


def _report_skipped(num_skipped: int, prompts: Prompts) -> None:
    if num_skipped:
        logger.warning(
            f"skipped {num_skipped} prompts of {prompts.split.table.name} with more than "
            f"{prompts.max_length} tokens{' or a bad picture' if prompts.images else ''}; raise "
            "rollout.max_context to use longer ones"
        )

"""Each step's scored episodes, sampled as soon as their weights exist."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.rollout.episodes import RngStream
from rlmesh.rollout.manager import RolloutManager
from rlmesh.rollout.mix import draw_prompts, draw_replacements
from rlmesh.rollout.prompts import Prompt, PromptDataset
from rlmesh.samples import ArrayEpisode, Sample
from rlmesh.steps import Batch, StepLog
from rlmesh.timing import Stopwatch

logger = logging.getLogger(__name__)
ReferenceLogprobs = Callable[[list[Sample]], Awaitable[list[np.ndarray]]]


class BatchQueue:
    def __init__(
        self,
        rollout_manager: RolloutManager,
        tasks: Sequence[PromptDataset],
        reference: ReferenceLogprobs,
        began: float,
    ) -> None:
        """`reference` is asked if there is a KL term. The run `began` at that `perf_counter`."""
        self._rollout_manager = rollout_manager
        self._tasks = tasks
        self._config = rollout_manager.config
        self._reference = reference
        self._began = began
        self._ahead: dict[int, tuple[Batch, asyncio.Task[None]]] = {}  # by step

    async def next(self, log: StepLog) -> Batch:
        """Return that step's batch, having started every later one whose weights exist.

        Step n gets version n - 1 - staleness, or the oldest there is, whatever the timing.
        """
        furthest = max(min(log.step + self._config.rollout.staleness, log.last_step), log.step)
        position = log.position
        for step in range(log.step, furthest + 1):
            if step not in self._ahead:
                self._ahead[step] = await self._start(step, position)
            position = self._ahead[step][0].position
        batch, filling = self._ahead.pop(log.step)
        await filling
        return batch

    async def drop(self) -> None:
        """Give up the batches that run ahead. They come out the same when started again."""
        tasks = [task for _, task in self._ahead.values()]
        self._ahead = {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _start(
        self, step: int, position: tuple[int, ...]
    ) -> tuple[Batch, asyncio.Task[None]]:
        config = self._config
        # On a thread, as images take time to fetch and decode.
        drawn = await asyncio.to_thread(
            draw_prompts, self._tasks, config.seed, position, config.rollout.prompts
        )
        for prompts, num_skipped in zip(self._tasks, drawn.skipped, strict=True):
            prompts.report_skipped(num_skipped)
        batch = Batch(
            step=step,
            version=max(step - 1 - config.rollout.staleness, self._rollout_manager.oldest_version),
            is_exact=config.exact,
            position=drawn.position,
            skipped_prompts=sum(drawn.skipped),
            stopwatch=Stopwatch(self._began),
        )
        return batch, asyncio.create_task(self._fill(batch, drawn.prompts))

    async def _fill(self, batch: Batch, prompts: list[Prompt]) -> None:
        """Play the prompts. With resampling, further groups replace those with tied rewards."""
        wanted = self._config.rollout.prompts
        rounds = Algorithm.of(self._config.algorithm).resamples
        await self._add(batch, prompts, RngStream.TRAIN)
        for round_ in range(rounds):
            missing = wanted - sum(map(has_reward_variance, batch.groups))
            if missing <= 0:
                break
            first = ((batch.step - 1) * rounds + round_) * wanted
            spares = await asyncio.to_thread(
                draw_replacements, self._tasks, self._config.seed, first, min(2 * missing, wanted)
            )
            await self._add(batch, spares, RngStream.RESAMPLE)
        usable = [group for group in batch.groups if not rounds or has_reward_variance(group)]
        batch.groups_to_train = usable[:wanted]

    async def _add(self, batch: Batch, prompts: list[Prompt], stream: RngStream) -> None:
        """Rewards work beside generation, and the reference beside the last of them."""
        config = self._config

        async def ask_reference(episodes: list[ArrayEpisode]) -> None:
            if config.algorithm.kl and (places := Batch.sequences(episodes)):
                samples = [episode.samples[number] for episode, number in places]
                found = await batch.stopwatch.measure("reference", self._reference(samples))
                keys = [(episode.group, episode.episode, number) for episode, number in places]
                batch.reference_logprobs.update(zip(keys, found, strict=True))

        size = config.rollout.group_size
        rollout = self._rollout_manager.rollout(
            self._tasks, stream, config.rollout.temperature, batch.version
        )
        episodes = await rollout.run(
            prompts, size, len(batch.groups), batch.stopwatch, ask_reference
        )
        batch.groups += [episodes[start : start + size] for start in range(0, len(episodes), size)]


def has_reward_variance(group: Sequence[ArrayEpisode]) -> bool:
    """Tell whether a group's rewards differ. If not, all of its advantages are 0."""
    return len({episode.reward for episode in group} - {None}) > 1

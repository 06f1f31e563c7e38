"""The queue of each step's scored episodes, which are sampled as soon as their weights exist."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.config.validation import uses_reference
from rlmesh.rollout.episodes import RngStream
from rlmesh.rollout.manager import RolloutManager
from rlmesh.rollout.mix import ActiveRows, AllRowsRetired, draw_prompts, draw_replacements
from rlmesh.rollout.prompts import Prompt, PromptDataset
from rlmesh.rollout.retiring import active_rows
from rlmesh.samples import ArrayEpisode, Sample
from rlmesh.steps import Batch, StepLog
from rlmesh.timing import Stopwatch
from rlmesh.types import Streaks

logger = logging.getLogger(__name__)

ReferenceLogprobs = Callable[[list[Sample]], Awaitable[list[np.ndarray]]]


class _PendingBatch(NamedTuple):
    batch: Batch
    filling: asyncio.Task[None]  # samples and scores the batch's episodes


class BatchQueue:
    """Produces one batch for each step, up to `rollout.staleness` steps ahead of training."""

    def __init__(
        self,
        rollout_manager: RolloutManager,
        tasks: Sequence[PromptDataset],
        reference_logprobs: ReferenceLogprobs,
        run_start_s: float,
    ) -> None:
        """Create an empty queue.

        `reference_logprobs` is called only for a KL term or a teacher. `run_start_s` is the value
        of `time.perf_counter` at which the run began.
        """
        self._rollout_manager = rollout_manager
        self._tasks = tasks
        self._config = rollout_manager.config
        self._reference_logprobs = reference_logprobs
        self._run_start_s = run_start_s
        self._pending: dict[int, _PendingBatch] = {}  # by step

    async def next(self, log: StepLog) -> Batch:
        """Return the batch of `log.step`, and start every later batch whose weights exist.

        It waits until the generators and the reward workers have finished that batch. Step n is
        sampled with version n - 1 - staleness, or with the oldest there is, whatever the timing.
        It passes over the rows that were retired by step n - 1 - staleness, and raises
        AllRowsRetired if those are all.
        """
        if log.unfinished:
            logger.warning(
                f"the unfinished groups of rows {[group.row for group in log.unfinished]} are not "
                "trained on, as rollout.tokens_per_version is no longer set"
            )
        furthest_step = min(log.step + self._config.rollout.staleness, log.last_step)
        position = log.position
        for step in range(log.step, max(furthest_step, log.step) + 1):
            if step not in self._pending:
                try:
                    self._pending[step] = await self._start(step, position, log.streaks)
                except AllRowsRetired:
                    if step == log.step:
                        raise
                    break  # the steps before it are still to be trained
            position = self._pending[step].batch.position
        batch, filling = self._pending.pop(log.step)
        await filling
        return batch

    async def drop(self) -> None:
        """Cancel the batches that run ahead. They come out the same when started again."""
        tasks = [pending.filling for pending in self._pending.values()]
        self._pending = {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _start(
        self, step: int, position: tuple[int, ...], streaks: Sequence[Streaks]
    ) -> _PendingBatch:
        """Draw a step's prompts, and begin to sample their episodes in the background."""
        staleness = self._config.rollout.staleness
        active = await asyncio.to_thread(active_rows, streaks, step - 1 - staleness)
        batch, prompts = await self._draw(step, position, active)
        return _PendingBatch(batch, asyncio.create_task(self._fill(batch, prompts, active)))

    async def _draw(
        self, step: int, position: tuple[int, ...], active: ActiveRows
    ) -> tuple[Batch, list[Prompt]]:
        """Return a step's batch, still empty, and its prompts."""
        config = self._config
        # On a thread, as images take time to fetch and decode.
        drawn = await asyncio.to_thread(
            draw_prompts, self._tasks, config.seed, position, config.rollout.prompts, active
        )
        for dataset, num_skipped in zip(self._tasks, drawn.skipped, strict=True):
            dataset.report_skipped(num_skipped)
        batch = Batch(
            step=step,
            version=max(step - 1 - config.rollout.staleness, self._rollout_manager.oldest_version),
            is_exact=config.exact,
            position=drawn.position,
            skipped_prompts=sum(drawn.skipped),
            stopwatch=Stopwatch(self._run_start_s),
        )
        return batch, drawn.prompts

    async def _draw_replacements(
        self, step: int, round_index: int, count: int, active: ActiveRows
    ) -> list[Prompt]:
        """Return the prompts of one round of resampling: `count`, but at most `rollout.prompts`."""
        config = self._config
        num_rounds = Algorithm.of(config.algorithm).resamples
        first_index = ((step - 1) * num_rounds + round_index) * config.rollout.prompts
        count = min(count, config.rollout.prompts)
        return await asyncio.to_thread(
            draw_replacements, self._tasks, config.seed, first_index, count, active
        )

    async def _fill(self, batch: Batch, prompts: list[Prompt], active: ActiveRows) -> None:
        """Sample and score a group for each prompt, and choose the groups to train on.

        With resampling (DAPO's dynamic sampling), further groups replace those with tied rewards.
        """
        num_groups = self._config.rollout.prompts
        num_rounds = Algorithm.of(self._config.algorithm).resamples
        await self._add_groups(batch, prompts, RngStream.TRAIN)
        for round_index in range(num_rounds):
            num_missing = num_groups - sum(map(has_reward_variance, batch.groups))
            if num_missing <= 0:
                break
            count = 2 * num_missing
            replacements = await self._draw_replacements(batch.step, round_index, count, active)
            await self._add_groups(batch, replacements, RngStream.RESAMPLE)
        usable = [group for group in batch.groups if not num_rounds or has_reward_variance(group)]
        batch.groups_to_train = usable[:num_groups]

    async def _add_groups(self, batch: Batch, prompts: list[Prompt], rng_stream: RngStream) -> None:
        """Sample and score a group for each prompt, and append the groups to the batch.

        Rewards score each episode as it ends, and the reference each group.
        """
        size = self._config.rollout.group_size
        assert batch.version is not None
        rollout = self._rollout_manager.rollout(
            self._tasks, rng_stream, self._config.rollout.temperature, batch.version
        )
        episodes = await rollout.run(
            prompts,
            size,
            first_group=len(batch.groups),
            stopwatch=batch.stopwatch,
            on_generated=partial(self._add_reference_logprobs, batch),
        )
        batch.groups += [episodes[start : start + size] for start in range(0, len(episodes), size)]

    async def _add_reference_logprobs(self, batch: Batch, episodes: list[ArrayEpisode]) -> None:
        """Store the reference's log-probs of one group in the batch."""
        for key, logprobs in (await self._score_with_reference(batch, episodes)).items():
            batch.reference_logprobs[episodes[0].group, *key] = logprobs

    async def _score_with_reference(
        self, batch: Batch, episodes: list[ArrayEpisode]
    ) -> dict[tuple[int, int], np.ndarray]:
        """Return a group's reference log-probs by episode and sequence, if they are needed."""
        if not uses_reference(self._config.algorithm):
            return {}
        sequences = Batch.sequences(episodes)
        samples = [episode.samples[index] for episode, index in sequences]
        logprobs = await batch.stopwatch.measure("reference", self._reference_logprobs(samples))
        keys = [(episode.episode, index) for episode, index in sequences]
        return dict(zip(keys, logprobs, strict=True))


def has_reward_variance(group: Sequence[ArrayEpisode]) -> bool:
    """Return whether a group's rewards differ. If they do not, all of its advantages are 0."""
    return len({episode.reward for episode in group} - {None}) > 1

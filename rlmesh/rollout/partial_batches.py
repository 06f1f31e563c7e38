"""The batches of partial rollouts: a step trains on the groups that have become whole in it."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.rewards.failures import Failures
from rlmesh.rollout.batches import BatchQueue, ReferenceLogprobs, has_reward_variance
from rlmesh.rollout.cuts import CutGroup, LatestVersion
from rlmesh.rollout.episodes import RngStream, StartedGroup, in_group, stop_groups
from rlmesh.rollout.manager import RolloutManager
from rlmesh.rollout.mix import ActiveRows, AllRowsRetired
from rlmesh.rollout.pacing import Pacer
from rlmesh.rollout.prompts import Prompt, PromptDataset
from rlmesh.rollout.retiring import active_rows
from rlmesh.samples import ArrayEpisode
from rlmesh.steps import Batch, StepLog
from rlmesh.timing import Stopwatch
from rlmesh.types import DrawnGroup

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _RunningGroup:
    """A group that has been started, and that no batch has taken yet."""

    drawn: DrawnGroup
    needed: LatestVersion
    failures: Failures
    work: StartedGroup
    generating: asyncio.Future[list[ArrayEpisode]]

    async def wait_until_whole_or_past(self, version: int) -> None:
        """Block until every episode has ended, or one needs weights later than `version`."""
        passing = asyncio.create_task(self.needed.wait_for(version + 1))
        either: list[asyncio.Future[Any]] = [passing, self.generating]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            passing.cancel()
        if self.generating.done():
            self.generating.result()  # raises an episode's error


class PartialBatchQueue(BatchQueue):
    """Produces the batches of a run with `rollout.tokens_per_version`.

    Step n starts its groups under version n - 1, and lets the unfinished ones go on under it. A
    group is trained on by the step after its last version, whatever the timing.
    """

    def __init__(
        self,
        rollout_manager: RolloutManager,
        tasks: Sequence[PromptDataset],
        reference_logprobs: ReferenceLogprobs,
        run_start_s: float,
    ) -> None:
        super().__init__(rollout_manager, tasks, reference_logprobs, run_start_s)
        self._running: dict[DrawnGroup, _RunningGroup] = {}
        self._available = LatestVersion(0)
        self._pacer = Pacer()

    async def next(self, log: StepLog) -> Batch:
        """Return the groups that are whole under the weights that `log.step` starts from.

        It waits for the generators to finish or cut each group, and for the whole ones' rewards.
        Those of `log.unfinished` that are not running, as after a restart, are played again. It
        raises AllRowsRetired if it has neither a row to draw nor a group to finish.
        """
        version = log.step - 1
        self._available.rise_to(version)
        earlier = [await self._resume(drawn, version) for drawn in log.unfinished]
        groups = [group for group in earlier if group is not None]
        active = await asyncio.to_thread(active_rows, log.streaks, version)
        try:
            batch, prompts = await self._draw(log.step, log.position, active)
        except AllRowsRetired:
            if not groups:
                raise
            stopwatch = Stopwatch(self._run_start_s)
            batch = Batch(log.step, version, self._config.exact, log.position, 0, stopwatch)
            prompts = []
        groups += await self._start_groups(prompts, RngStream.TRAIN, version)
        batch.version = version
        batch.unfinished = ()
        await self._add_whole_groups(batch, groups)
        await self._replace_tied_groups(batch, active)
        return batch

    async def drop(self) -> None:
        """Cancel the unfinished groups. They come out the same when they are played again."""
        groups = self._running.values()
        self._running = {}
        await stop_groups([g.work for g in groups], [g.generating for g in groups])

    async def _replace_tied_groups(self, batch: Batch, active: ActiveRows) -> None:
        """Choose the groups to train on. With resampling, one new group replaces each tied one."""
        num_rounds = Algorithm.of(self._config.algorithm).resamples
        num_judged = 0
        for round_index in range(num_rounds):
            num_tied = sum(not has_reward_variance(group) for group in batch.groups[num_judged:])
            num_judged = len(batch.groups)
            if not num_tied:
                break
            prompts = await self._draw_replacements(batch.step, round_index, num_tied, active)
            groups = await self._start_groups(prompts, RngStream.RESAMPLE, batch.step - 1)
            await self._add_whole_groups(batch, groups)
        batch.groups_to_train = [
            group for group in batch.groups if not num_rounds or has_reward_variance(group)
        ]

    async def _add_whole_groups(self, batch: Batch, groups: list[_RunningGroup]) -> None:
        """Add each group to the batch's scored groups, or else to its unfinished ones."""
        version = batch.step - 1
        references: dict[DrawnGroup, dict[tuple[int, int], np.ndarray]] = {}

        async def score_if_whole(group: _RunningGroup) -> None:
            await batch.stopwatch.measure("generate", group.wait_until_whole_or_past(version))
            if group.needed.version <= version:
                await self._pacer.wait()
                episodes = group.generating.result()
                references[group.drawn] = await self._score_with_reference(batch, episodes)

        await asyncio.gather(*map(score_if_whole, groups))
        whole = [group for group in groups if group.needed.version <= version]
        assert batch.version is not None
        assert batch.unfinished is not None
        batch.version = min([batch.version, *(group.drawn.version for group in whole)])
        batch.unfinished += tuple(g.drawn for g in groups if g.needed.version > version)

        numbered = list(enumerate(whole, len(batch.groups)))
        await batch.stopwatch.measure("reward", asyncio.gather(*(g.work.scoring for g in whole)))

        failures = Failures(self._config.rollout.reward_on_failure)
        for group in whole:
            failures.add(group.failures)
        for number, group in numbered:
            await self._pacer.wait()
            rewards = self._tasks[group.drawn.task].split.rewards
            scored = (failures.with_set_reward(e, rewards) for e in group.work.scoring.result())
            batch.groups.append([in_group(episode, number) for episode in scored])
            for key, logprobs in references[group.drawn].items():
                batch.reference_logprobs[number, *key] = logprobs
            del self._running[group.drawn]
        failures.review()

    async def _resume(self, drawn: DrawnGroup, version: int) -> _RunningGroup | None:
        """Return an unfinished group, started again if need be, or None if its row is gone."""
        if drawn in self._running:
            return self._running[drawn]
        dataset = self._tasks[drawn.task]
        prompt = None
        if drawn.start_of_rows == dataset.order.start and drawn.row < dataset.num_rows:
            prompt = await asyncio.to_thread(dataset.prompt, drawn.row, drawn.draw_index)
        if prompt is None:
            logger.warning(
                f"the unfinished group of row {drawn.row} from step {drawn.version + 1} is not "
                "trained on, as its task's rows have changed"
            )
            return None
        # A run may be resumed with a smaller staleness.
        first_version = max(drawn.version, self._rollout_manager.oldest_version)
        return self._start_group(drawn._replace(version=first_version), prompt, version)

    async def _start_groups(
        self, prompts: list[Prompt], rng_stream: RngStream, version: int
    ) -> list[_RunningGroup]:
        groups = []
        for place, prompt in enumerate(prompts):
            assert prompt.row is not None
            await self._pacer.wait()
            drawn = DrawnGroup(
                version=version,
                place=place,
                task=prompt.task,
                start_of_rows=self._tasks[prompt.task].order.start,
                row=prompt.row,
                rng_stream=int(rng_stream),
                draw_index=prompt.draw_index,
            )
            groups.append(self._start_group(drawn, prompt, version))
        return groups

    def _start_group(self, drawn: DrawnGroup, prompt: Prompt, version: int) -> _RunningGroup:
        """Start a group from its first version, in the step that starts from `version`."""
        settings = self._config.rollout
        assert settings.tokens_per_version is not None
        last_version = drawn.version + settings.staleness
        if version < self._config.steps:  # the run's last step leaves no group unfinished
            last_version = min(last_version, self._config.steps - 1)
        cut = CutGroup(
            self._rollout_manager.meshes.open_group,
            self._available,
            range(drawn.version, last_version + 1),
            settings.tokens_per_version,
            settings.group_size,
        )
        rollout = self._rollout_manager.rollout(
            self._tasks, RngStream(drawn.rng_stream), settings.temperature, drawn.version
        )
        failures = Failures()
        work = replace(rollout, pacer=self._pacer).start_group(
            prompt, drawn.place, cut.episodes, failures
        )
        group = _RunningGroup(drawn, cut.needed, failures, work, asyncio.gather(*work.generating))
        self._running[drawn] = group
        return group

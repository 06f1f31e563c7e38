"""Run a recipe's steps: count them, record each one, and stop the run if none makes an update."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from rlmesh.errors import RunError
from rlmesh.report.evaluation import summarize
from rlmesh.report.metrics import step_metrics
from rlmesh.report.recorder import Recorder
from rlmesh.rollout.manager import RolloutManager
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.retiring import current_streaks, retired_metrics, streaks_after
from rlmesh.run.plan import Plan
from rlmesh.serving.meshes import Meshes
from rlmesh.steps import Batch, EvaluatedSet, StepLog
from rlmesh.types import WEIGHTS_DIGEST, Evaluation, Progress

logger = logging.getLogger(__name__)

_MAX_IDLE_STEPS = 3  # steps in a row without an update, at which the run stops


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The functions through which a run drives a recipe on one set of meshes."""

    step: Callable[[StepLog], Awaitable[None]]  # trains a step; syncs the weights if they changed
    sync_weights: Callable[[], Awaitable[int]]
    # Takes sets of rows, a version of the weights, and the most rows to use of each set.
    evaluate: Callable[[Sequence[PromptDataset], int, int | None], Awaitable[list[EvaluatedSet]]]
    reset: Callable[[], Awaitable[None]]  # drops whatever it has begun for the steps to come


class Loop:
    """Runs a recipe step by step on one set of meshes, and knows how far it has got."""

    def __init__(
        self,
        plan: Plan,
        meshes: Meshes,
        rollout_manager: RolloutManager,
        recipe: Recipe,
        recorder: Recorder,
        progress: Progress,
    ) -> None:
        self.plan = plan
        self.rollout_manager = rollout_manager
        self.meshes = meshes
        self.recipe = recipe
        self.recorder = recorder
        self.progress = progress
        self._versions = self.meshes.versions
        self._guard = self.meshes.guard
        self._is_mix = len(plan.train) > 1
        self._pass_reward = plan.config.eval.pass_reward

    async def train_step(self, last_step: int) -> None:
        """Train and record the next step. No batch is sampled for a step after `last_step`.

        The step waits while the episode log is more than a step behind, and its first update waits
        for a checkpoint that is being written.
        """
        progress = self.progress
        streaks = current_streaks(self.plan.train, progress.streaks, self._pass_reward)
        log = StepLog(progress.step + 1, last_step, progress.position, streaks, progress.unfinished)
        started = time.perf_counter()
        sent_bytes_before = self._versions.sent_bytes
        await self.recorder.catch_up()
        async with self.meshes.profiled(log.step == self.plan.config.profile_step):
            try:
                await self.recipe.step(log)
                assert log.batch is not None
                self._check_updates(log, log.batch)
                if not log.has_updated:  # the unchanged weights still become this step's version
                    await log.batch.stopwatch.measure("sync", self.recipe.sync_weights())
            finally:
                # Once its weights are published the step counts, whatever has failed since.
                try:
                    if self._versions.newest == log.step:
                        self._record(log, time.perf_counter() - started, sent_bytes_before)
                finally:
                    self._guard.end_step(is_consistent=self.progress.step == log.step)

    async def evaluate(self) -> Evaluation:
        """Score the held-out rows with the present weights, and record and return the summary."""
        config = self.plan.config.eval
        sets = await self.recipe.evaluate(self.plan.held_out, self.progress.step, config.rows)
        evaluation = summarize(self.progress.step, sets, config, self._is_mix)
        await self.recorder.record_evaluation(evaluation, sets)
        return evaluation

    async def evaluate_other(self, datasets: Sequence[PromptDataset]) -> Evaluation:
        """Score all of some other rows of one task, and record nothing."""
        sets = await self.recipe.evaluate(datasets, self.progress.step, None)
        return summarize(self.progress.step, sets, self.plan.config.eval, is_mix=False)

    async def reset_recipe(self) -> None:
        """Make the recipe drop whatever it has begun for the steps to come."""
        await self.recipe.reset()

    def _record(self, log: StepLog, seconds: float, sent_bytes_before: int) -> None:
        """Record a step's metrics and episodes, and count the step as done."""
        assert log.batch is not None
        peak_flops = self.meshes.placement.trainer_peak_flops
        sync_bytes = self._versions.sent_bytes - sent_bytes_before
        line = step_metrics(log, self._is_mix, peak_flops, seconds, sync_bytes)
        tasks = self.plan.train
        streaks = tuple(
            streaks_after(log.batch, tasks[one.task], one, self._pass_reward) for one in log.streaks
        )
        line |= retired_metrics(tasks, streaks)
        line[WEIGHTS_DIGEST] = self._versions.digest
        self.recorder.record_step(line, log.batch.episodes, log.last_step)
        idle_steps = 0 if log.has_updated else self.progress.idle_steps + bool(log.batch.groups)
        unfinished = log.batch.unfinished or ()
        self.progress = Progress(log.step, log.batch.position, idle_steps, streaks, unfinished)

    def _check_updates(self, log: StepLog, batch: Batch) -> None:
        """Warn of skipped updates, and raise RunError if too many steps in a row have made none."""
        if log.has_updated:
            if num_skipped := sum(not step.applied for _, step in log.updates):
                logger.warning(
                    f"step {log.step} skips {num_skipped} of its {len(log.updates)} updates: the "
                    "gradient is not finite"
                )
            return
        if not batch.groups:  # the staleness bounds the number of such steps in a row
            logger.info(f"Step {log.step} makes no update, as none of its groups is whole yet.")
            return
        if log.updates:
            cause = "the gradient is not finite"
        elif any(episode.advantage is not None for episode in batch.episodes):
            cause = (
                "algorithm.mask_truncated left no episode, as all were cut off; raise "
                "rollout.max_tokens"
            )
        elif any(episode.reward is not None for episode in batch.episodes):
            cause = "every group was filtered out, as all of its rewards were equal"
        else:
            cause = "every episode was left out"
        idle_steps = self.progress.idle_steps + 1
        if idle_steps >= _MAX_IDLE_STEPS:
            self._guard.end_step(is_consistent=True)  # this step has changed no weight
            raise RunError(f"{idle_steps} steps in a row made no update: {cause}")
        logger.warning(f"step {log.step} makes no update: {cause}")

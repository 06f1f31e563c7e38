"""Run a recipe's steps: keep count of them, put each on record, and stop if none learns."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rlmesh.errors import RunError
from rlmesh.report.evaluation import EvalTask, RewardInfo, summarize
from rlmesh.report.metrics import step_metrics
from rlmesh.report.recorder import Recorder
from rlmesh.rollout.manager import RolloutManager
from rlmesh.run.plan import Plan
from rlmesh.steps import Batch, StepLog
from rlmesh.types import Episode, Evaluation, Progress

logger = logging.getLogger(__name__)
_MAX_IDLE_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a run needs of a recipe on one set of meshes."""

    step: Callable[[StepLog], Awaitable[None]]  # it syncs the weights if it has changed them
    sync_weights: Callable[[], Awaitable[int]]
    evaluate: Callable[[int], Awaitable[tuple[list[Episode], list[int]]]]
    reset: Callable[[], Awaitable[None]]  # drops whatever it has begun for the steps to come


class Loop:
    def __init__(
        self,
        plan: Plan,
        rollout_manager: RolloutManager,
        recipe: Recipe,
        recorder: Recorder,
        progress: Progress,
    ) -> None:
        self.plan = plan
        self.rollout_manager = rollout_manager
        self.meshes = rollout_manager.meshes
        self.recipe = recipe
        self.recorder = recorder
        self.progress = progress

    async def train_step(self, last_step: int) -> None:
        """Run the next step. Its first update waits for a checkpoint that is being written."""
        meshes = self.meshes
        log = StepLog(self.progress.step + 1, last_step, self.progress.position)
        started = time.perf_counter()
        sent_before = meshes.versions.sent_bytes
        await self.recorder.catch_up()
        async with meshes.profiled(log.step == self.plan.config.profile_step):
            try:
                await self.recipe.step(log)
                assert log.batch is not None
                self._review_updates(log, log.batch)
                if not log.has_updated:  # a version's number is its step's all the same
                    await log.batch.stopwatch.measure("sync", self.recipe.sync_weights())
            finally:
                # Once its weights are published the step counts, whatever has failed since.
                try:
                    if meshes.versions.newest == log.step:
                        self._record(log, time.perf_counter() - started, sent_before)
                finally:
                    meshes.guard.end_step(is_consistent=self.progress.step == log.step)

    async def evaluate(self) -> Evaluation:
        episodes, skipped = await self.recipe.evaluate(self.progress.step)
        parts = []
        for prompts, num_skipped in zip(self.plan.held_out, skipped, strict=True):
            split = prompts.split
            rewards = [RewardInfo(f.name, f.weight, f.built_in) for f in split.rewards]
            parts.append(EvalTask(split.task.name, split.task.weight, rewards, num_skipped))
        is_mix = len(self.plan.train) > 1
        return summarize(self.progress.step, episodes, self.plan.config.eval, parts, is_mix)

    def _record(self, log: StepLog, seconds: float, sent_before: int) -> None:
        assert log.batch is not None
        line = step_metrics(log, len(self.plan.train) > 1, self.plan.placement.trainer_peak_flops)
        line["seconds"] = seconds
        line["sync_bytes"] = self.meshes.versions.sent_bytes - sent_before
        self.recorder.step(line, log.batch.episodes, log.last_step)
        idle_steps = 0 if log.has_updated else self.progress.idle_steps + 1
        self.progress = Progress(log.step, log.batch.position, idle_steps)

    def _review_updates(self, log: StepLog, batch: Batch) -> None:
        """Warn of skipped updates, and raise RunError if too many steps in a row have made none."""
        if log.has_updated:
            if num_skipped := sum(not step.applied for _, step in log.updates):
                logger.warning(
                    f"step {log.step} skips {num_skipped} of its {len(log.updates)} updates: the "
                    "gradient is not finite"
                )
            return
        if log.updates:
            cause = "the gradient is not finite"
        elif any(episode.reward is not None for episode in batch.episodes):
            cause = "every group was filtered out, as all of its rewards were equal"
        else:
            cause = "every episode was left out"
        if (idle_steps := self.progress.idle_steps + 1) >= _MAX_IDLE_STEPS:
            self.meshes.guard.end_step(is_consistent=True)  # this step has changed no weight
            raise RunError(f"{idle_steps} steps in a row made no update: {cause}")
        logger.warning(f"step {log.step} makes no update: {cause}")

"""Everything that shows a run: its folder, its page, the terminal and the sinks."""

import asyncio
import logging
import time
from contextlib import suppress

from rlmesh.config.schema import Config
from rlmesh.report import progress
from rlmesh.report.advice import Adviser, ConstantRewards, unreachable_passes
from rlmesh.report.evaluation import evaluation_metrics
from rlmesh.report.metrics import before_training
from rlmesh.report.page import GroupSections, write_page
from rlmesh.report.scaling import scaling_section
from rlmesh.report.sinks import Sink
from rlmesh.report.table import MetricsTable
from rlmesh.samples import ArrayEpisode
from rlmesh.store.checkpoints import Checkpoint
from rlmesh.store.episode_log import first_line
from rlmesh.store.folder import RunFolder
from rlmesh.store.resuming import Identity
from rlmesh.types import Evaluation, Metrics

logger = logging.getLogger(__name__)


_PAGE_SHARE = 0.01  # of the run's time, at most, goes to rewriting its page


class Recorder:
    def __init__(self, config: Config, identity: Identity) -> None:
        self.folder, self.metrics = RunFolder(config, identity), MetricsTable()
        self._adviser, self._groups, self._warnings = (
            Adviser(config.rollout),
            GroupSections(),
            list[str](),
        )
        self.constant_rewards = ConstantRewards(config.steps, isinstance(config.task, list))
        self._said_of_passes: set[str] = set()
        names, project = dict.fromkeys(config.report.sinks), config.report.project
        self._sinks = [Sink(name, project, self.folder.path) for name in names]
        self._next_page = 0.0
        self._max_logged = None
        if (limit := config.report.max_logged_episodes) is not None:
            group_size = config.rollout.group_size
            self._max_logged = max(limit // group_size, 1) * group_size

    def rewind(self, checkpoint: Checkpoint | None) -> None:
        """Forget the steps after it, or all, as they will be recorded again."""
        step = checkpoint.progress.step if checkpoint else 0
        self.metrics = MetricsTable(self.folder.rewind(step))
        self._groups = GroupSections.up_to(step, self.folder.episodes.lines_of)
        if checkpoint and not any(line["step"] == step for line in self.metrics[-1:]):
            self.metrics.append(checkpoint.metrics)  # an evaluation was being added to it
            self.folder.write_metrics(checkpoint.metrics)
        if checkpoint is self.folder.first_checkpoint:
            self.constant_rewards.recall(self.metrics)
        if checkpoint and step not in self._groups.sections:
            logger.warning(f"episodes.jsonl does not reach step {step}; it goes on from there")

    async def catch_up(self) -> None:
        """Wait until the episodes of all but the last step are written."""
        await asyncio.to_thread(self.folder.episodes.catch_up)

    def is_evaluated(self, step: int) -> bool:
        return any(line["step"] == step and "eval_reward" in line for line in self.metrics[-1:])

    def step(self, metrics: Metrics, episodes: list[ArrayEpisode], last_step: int) -> None:
        step = int(metrics["step"] or 0)
        logged = episodes[: self._max_logged]
        self.folder.episodes.append(step, logged)
        self.metrics.append(metrics)
        self._groups.add(step, (first_line(step, episode) for episode in logged))
        progress.show_step(metrics, last_step)
        for warning in self._adviser.review(step, episodes):
            self._warn(warning)
        for warning in self.constant_rewards.review(step, episodes):
            self._warn(warning)
        self._publish(metrics)

    def evaluation(self, evaluation: Evaluation) -> None:
        if not self.metrics:
            self.metrics.append(before_training())
        line = self.metrics[-1]
        for key in [key for key in line if key.startswith("eval_")]:
            del line[key]  # an earlier evaluation of this step may have had other rewards
        line.update(added := evaluation_metrics(evaluation))
        progress.show_evaluation(evaluation)
        for warning in unreachable_passes(evaluation):
            if warning not in self._said_of_passes:
                self._said_of_passes.add(warning)
                self._warn(warning)
        self._publish({"step": evaluation.step, **added})

    def scaling(self, pool: str, before: int, after: int, reason: str) -> None:
        step = self.metrics[-1]["step"] if self.metrics else 0
        event = {"step": step, "time": time.time(), "pool": pool, "from": before, "to": after}
        change = f"stays at {after}" if before == after else f"{before} -> {after}"
        logger.info(f"{pool}: {change} replicas ({reason})")
        with suppress(OSError):  # a full disk is for the next step to report
            self.folder.write_scaling(event | {"reason": reason})
            self.write_page()

    def write_page(self) -> None:
        started, run = time.perf_counter(), self.folder.path
        write_page(
            run / "report.html",
            {run.name: self.metrics},
            self._groups,
            self._warnings,
            scaling_section(run),
        )
        self._next_page = started + (time.perf_counter() - started) / _PAGE_SHARE

    def close(self) -> None:
        try:
            if self.metrics:
                self.write_page()
        finally:
            for sink in self._sinks:
                sink.close()
            self.folder.close()

    def _warn(self, warning: str) -> None:
        logger.warning(warning)
        self._warnings = [*self._warnings[-3:], warning]

    def _publish(self, added: Metrics) -> None:
        self.folder.write_metrics(self.metrics[-1])
        for sink in self._sinks:
            sink.send(added)
        if time.perf_counter() >= self._next_page:
            self.write_page()

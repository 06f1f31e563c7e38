"""Record a run's steps and evaluations in its folder, its report, the terminal and the sinks."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from rlmesh.config.schema import Config
from rlmesh.report import progress
from rlmesh.report.advice import Adviser, ConstantRewards, unreachable_passes
from rlmesh.report.changes import setting_changes
from rlmesh.report.evaluation import evaluation_metrics
from rlmesh.report.held_out import held_out_section
from rlmesh.report.metrics import empty_metrics
from rlmesh.report.page import GroupSections, write_page
from rlmesh.report.scaling import scaling_section
from rlmesh.report.sinks import Sink
from rlmesh.report.table import MetricsTable
from rlmesh.samples import ArrayEpisode
from rlmesh.steps import EvaluatedSet
from rlmesh.store.checkpoints import Checkpoint
from rlmesh.store.episode_log import first_line
from rlmesh.store.folder import RunFolder, is_evaluated
from rlmesh.store.resuming import Identity
from rlmesh.types import WEIGHTS_DIGEST, Evaluation, Metrics

logger = logging.getLogger(__name__)

_PAGE_TIME_SHARE = 0.01  # at most this share of the run's time goes to rewriting report.html
_WARNINGS_ON_PAGE = 4


class Recorder:
    """Holds the run folder, and sends whatever happens in the run to every place that shows it."""

    def __init__(self, config: Config, identity: Identity) -> None:
        """Claim the run folder, and start a process for each of `report.sinks`."""
        self.folder = RunFolder(config, identity)
        self.metrics = MetricsTable()  # the lines of metrics.jsonl
        self._episode_log = self.folder.episodes
        self._adviser = Adviser(config.rollout)
        self._constant_rewards = ConstantRewards(config.steps, isinstance(config.task, list))
        self._group_sections = GroupSections()
        self._held_out_html = ""
        self._warnings: list[str] = []  # the latest ones, for the page
        self._pass_warnings: set[str] = set()  # those about pass@k, each of which is given once
        self._sinks = [
            Sink(name, config.report.project, self.folder.path)
            for name in dict.fromkeys(config.report.sinks)
        ]
        self._next_page_s = 0.0  # by `time.perf_counter`
        self._max_logged_episodes = None
        if config.report.max_logged_episodes is not None:
            group_size = config.rollout.group_size
            num_groups = max(config.report.max_logged_episodes // group_size, 1)
            self._max_logged_episodes = num_groups * group_size

    def rewind(self, checkpoint: Checkpoint | None) -> None:
        """Drop the steps after `checkpoint`, or all steps for None, as they will be run again."""
        step = checkpoint.progress.step if checkpoint else 0
        self.metrics = MetricsTable(self.folder.rewind(step))
        self._group_sections = GroupSections.up_to(step, self._episode_log.lines_of)
        if checkpoint and not (self.metrics and self.metrics[-1]["step"] == step):
            # The run was killed while it was rewriting that line to add an evaluation.
            self.metrics.append(_without_evaluation(checkpoint.metrics))
            self.folder.write_metrics(self.metrics[-1])
        self._held_out_html = held_out_section(self.folder.eval_episodes, self.metrics)
        if checkpoint is self.folder.first_checkpoint:
            self._constant_rewards.recall(self.metrics)
        has_episodes = checkpoint is not None and checkpoint.metrics.get("episodes") != 0
        if has_episodes and step not in self._group_sections.sections:
            logger.warning(f"episodes.jsonl does not reach step {step}; it goes on from there")

    async def catch_up(self) -> None:
        """Wait until the log's thread has written the episodes of all but the last step."""
        await asyncio.to_thread(self._episode_log.catch_up)

    async def flush(self) -> None:
        """Wait until the log's thread has written the episodes of every step."""
        await asyncio.to_thread(self._episode_log.flush)

    def is_evaluated(self, step: int) -> bool:
        """Return whether `step` is the last one recorded, and has an evaluation."""
        last_line = self.metrics[-1] if self.metrics else {}
        return last_line.get("step") == step and is_evaluated(last_line)

    def forget_rewards(self, task: str | None) -> None:
        """Forget which of a task's rewards have varied, as it has been given others."""
        self._constant_rewards.forget(task)

    def record_step(self, metrics: Metrics, episodes: list[ArrayEpisode], last_step: int) -> None:
        """Record a training step, and warn if its episodes show that the run cannot learn."""
        step = int(metrics["step"] or 0)
        logged = episodes[: self._max_logged_episodes]
        self._episode_log.append(step, logged)
        self.metrics.append(metrics)
        self._group_sections.add(step, (first_line(step, episode) for episode in logged))
        progress.show_step(metrics, last_step)
        for warning in self._adviser.review(step, episodes):
            self._warn(warning)
        for warning in self._constant_rewards.review(step, episodes):
            self._warn(warning)
        self._publish(metrics)

    async def record_evaluation(self, evaluation: Evaluation, sets: Sequence[EvaluatedSet]) -> None:
        """Log an evaluation's episodes, and then add its figures to the line of the last step.

        Both replace those of an earlier evaluation of that step.
        """
        log = self.folder.eval_episodes
        if self.is_evaluated(evaluation.step):
            self.metrics[-1] = _without_evaluation(self.metrics[-1])
            self.folder.write_metrics(self.metrics[-1])
        await asyncio.to_thread(log.write_evaluation, evaluation.step, sets)
        added = evaluation_metrics(evaluation)
        lines = [*self.metrics, {"step": evaluation.step, **added}]
        self._held_out_html = await asyncio.to_thread(held_out_section, log, lines)
        if not self.metrics:
            self.metrics.append(empty_metrics())
        self.metrics[-1].update(added)
        progress.show_evaluation(evaluation)
        for warning in unreachable_passes(evaluation):
            if warning not in self._pass_warnings:
                self._pass_warnings.add(warning)
                self._warn(warning)
        self._publish({"step": evaluation.step, **added})

    def record_scaling(self, pool: str, before: int, after: int, reason: str) -> None:
        """Record that a pool has gone from `before` replicas to `after`, or has failed to."""
        event = {
            "step": self.metrics[-1]["step"] if self.metrics else 0,
            "time": time.time(),
            "pool": pool,
            "from": before,
            "to": after,
            "reason": reason,
        }
        change = f"stays at {after}" if before == after else f"{before} -> {after} replicas"
        logger.info(f"{pool}: {change} ({reason})")
        with suppress(OSError):  # a full disk is for the next step to report
            self.folder.write_scaling(event)
            self.write_page()

    def write_page(self) -> None:
        """Rewrite report.html now. The longer that takes, the later a step will do it again."""
        started = time.perf_counter()
        run_folder = self.folder.path
        write_page(
            run_folder / "report.html",
            {run_folder.name: self.metrics},
            self._group_sections,
            self._warnings,
            scaling_section(run_folder),
            self._held_out_html,
            {run_folder.name: setting_changes(run_folder)},
        )
        self._next_page_s = started + (time.perf_counter() - started) / _PAGE_TIME_SHARE

    def close(self) -> None:
        """Write the report a last time, let the sinks finish, and release the run folder."""
        try:
            if self.metrics:
                self.write_page()
        finally:
            for sink in self._sinks:
                sink.close()
            self.folder.close()

    def _warn(self, warning: str) -> None:
        logger.warning(warning)
        self._warnings = [*self._warnings, warning][-_WARNINGS_ON_PAGE:]

    def _publish(self, added: Metrics) -> None:
        """Write the last line of metrics, send its `added` part to the sinks, update the page."""
        self.folder.write_metrics(self.metrics[-1])
        for sink in self._sinks:
            sink.send({name: value for name, value in added.items() if name != WEIGHTS_DIGEST})
        if time.perf_counter() >= self._next_page_s:
            self.write_page()


def _without_evaluation(line: Metrics) -> Metrics:
    return {key: value for key, value in line.items() if not key.startswith("eval_")}

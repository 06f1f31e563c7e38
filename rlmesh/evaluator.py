"""Evaluate a model's folder on generators and judges alone, as a run would evaluate its policy."""

import logging
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from pathlib import Path

from rlmesh.config.schema import Config
from rlmesh.interrupts import interruptible_result
from rlmesh.mesh.faults import RetryBudget, run_until_failure
from rlmesh.mesh.hosts import open_cluster
from rlmesh.models.hf.export import exported_step
from rlmesh.recipes.evaluate import evaluate
from rlmesh.report.advice import unreachable_passes
from rlmesh.report.evaluation import evaluation_metrics, summarize
from rlmesh.report.held_out import held_out_section
from rlmesh.report.page import write_page
from rlmesh.report.progress import show_evaluation
from rlmesh.rollout.manager import RolloutManager
from rlmesh.run.event_loop import EventLoopThread
from rlmesh.run.plan import Plan, make_evaluation_plan
from rlmesh.serving.generators import GeneratorMeshes
from rlmesh.steps import EvaluatedSet
from rlmesh.store.eval_folder import EvalFolder, check_eval_out
from rlmesh.types import Episode
from rlmesh.workers.pool import Pool

logger = logging.getLogger(__name__)


def evaluate_model(config: Config) -> Path:
    """Evaluate `config.model` on the held-out rows, and return the folder with the results."""
    out = check_eval_out(config.out)
    plan = make_evaluation_plan(config)
    logger.info(plan.placement.describe())
    for dataset in plan.held_out:
        if not dataset.split.rewards:
            logger.warning(
                f"{dataset.split.table.name} has no reward, so its rows are answered and not "
                "scored. A held-out loss or KL needs a trainer: for that, use python -m "
                "rlmesh.train with --steps 0"
            )
    with ExitStack() as cleanup:
        folder = EvalFolder(out)
        cleanup.callback(folder.close)
        events = EventLoopThread()
        cleanup.callback(events.stop)
        opened = AsyncExitStack()
        cleanup.callback(lambda: events.run(opened.aclose()))
        work = events.submit(_start_and_evaluate(plan, folder.logs, opened))
        cleanup.callback(work.cancel)
        _record(plan, folder, interruptible_result(work))
    return folder.path


async def _start_and_evaluate(plan: Plan, logs: Path, opened: AsyncExitStack) -> list[EvaluatedSet]:
    """Start the meshes and the reward workers, which `opened` is to stop, and evaluate."""
    config = plan.config
    cluster = await opened.enter_async_context(open_cluster(config, logs))
    opened.push_async_callback(plan.judges.close)
    meshes = GeneratorMeshes(plan.placement, cluster, RetryBudget(config.faults.retries))
    opened.push_async_callback(meshes.stop)
    pool = Pool(config.rollout.reward_timeout_s, config.rollout.reward_workers)
    opened.callback(pool.close)
    await run_until_failure(meshes.failure, meshes.start_from_disk())
    rollout_manager = RolloutManager(config, plan.chat, plan.judges, meshes, pool)
    evaluating = evaluate(rollout_manager, plan.held_out, version=0, max_rows=config.eval.rows)
    return await run_until_failure(meshes.failure, evaluating)


def _record(plan: Plan, folder: EvalFolder, sets: list[EvaluatedSet]) -> None:
    """Show and write the results. Those of a run's export carry its step, as the run's own do."""
    config = plan.config
    step = exported_step(Path(config.model).expanduser()) or 0

    def with_step(episode: Episode) -> Episode:
        return episode if episode.version is None else replace(episode, version=step)

    sets = [replace(one, episodes=list(map(with_step, one.episodes))) for one in sets]
    evaluation = summarize(step, sets, config.eval, is_mix=isinstance(config.task, list))
    show_evaluation(evaluation, title=str(config.model))
    warnings = list(unreachable_passes(evaluation))
    for warning in warnings:
        logger.warning(warning)
    line = {"step": step, **evaluation_metrics(evaluation)}
    folder.write(config, step, line, sets)
    held_out_html = held_out_section(folder.episodes, [line])
    runs = {str(config.model): [line]}
    write_page(folder.path / "report.html", runs, None, warnings, held_out_html=held_out_html)

"""Show a run's progress in the terminal."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence

from rlmesh.report.evaluation import Estimate, leaves, main_figures
from rlmesh.types import Evaluation, Metrics

logger = logging.getLogger(__name__)

_NUM_EXAMPLES = 3  # held-out answers that are shown after an evaluation
# The metrics on a step's line, with their format specs.
_STEP_FORMATS = {
    "reward": ".3f",
    "loss": ".5f",
    "kl": ".4f",
    "entropy": ".2f",
    "grad_norm": ".3g",
    "logprob_gap": "",
    "stale_logprob_gap": "",
    "retired_rows": "",
    "unfinished_groups": "",
}


@contextlib.contextmanager
def progress_bar(first_step: int, last_step: int) -> Iterator[Callable[[int], None]]:
    """Keep a bar with the time left below the log's lines, if the output is a terminal.

    This yields a function, which is to be called with the number of each finished step.
    """
    from rich import progress

    if not (sys.stdout and sys.stdout.isatty()):
        yield lambda step: None
        return
    columns = (
        "step",
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        "ETA",
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,
        redirect_stderr=sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("", total=last_step, completed=first_step)
        bar.update(task, advance=1e-9)  # a first point in time, so that one step gives an estimate
        yield lambda step: bar.update(task, completed=step)


def show_step(metrics: Metrics, last_step: int) -> None:
    """Log one line with a step's main metrics."""
    values = [
        f"{name} {metrics[name]:{spec}}"
        for name, spec in _STEP_FORMATS.items()
        if metrics.get(name) is not None
    ]
    values.append(f"{metrics['seconds']:.1f} s")
    if left_out := metrics.get("left_out_episodes"):
        values.append(f"({left_out} of {metrics['episodes']} episodes left out)")
    logger.info("  ".join([f"step {metrics['step']}/{last_step}", *values]))


def show_evaluation(evaluation: Evaluation, title: str | None = None) -> None:
    """Log an evaluation's figures, and a few of its prompts with their answers."""
    episodes = evaluation.episodes
    figures = main_figures(evaluation)
    details = [_describe_passes(evaluation)] if evaluation.pass_at else []
    if evaluation.left_out:
        num_scorable = sum(len(leaf.episodes) for leaf in leaves(evaluation) if leaf.pass_at)
        details.append(f"{evaluation.left_out} of {num_scorable} episodes left out")
    if evaluation.skipped_prompts:
        details.append(f"{evaluation.skipped_prompts} rows skipped")
    if len(evaluation.pass_at) > 1:
        rates = evaluation.pass_at.items()
        details += [f"pass@{k} {rate:.3f}" for k, rate in rates if rate is not None]
    # The first figure of each task or set, or else the reward functions.
    first = next(iter(figures), "")
    parts = {
        name: main_figures(part).get(first, Estimate())
        for name, part in (evaluation.tasks or evaluation.sets).items()
    } or {name: Estimate(value) for name, value in evaluation.rewards.items()}
    if len(parts) > 1:
        details += [f"{name} {_format(one)}" for name, one in parts.items() if one.mean is not None]
    summary = ", ".join(f"eval_{name} {_format(figure)}" for name, figure in figures.items())
    summary = summary or f"{len(episodes)} episodes, with no reward to score them"
    if details:
        summary += f" ({', '.join(details)})"
    logger.info(f"{title or f'held-out, after step {evaluation.step}'}: {summary}")
    first_of_each_row = [episode for episode in episodes if episode.episode == 0]
    for episode in first_of_each_row[:_NUM_EXAMPLES]:
        asked = [message["content"] for message in episode.messages if message["role"] == "user"]
        question = asked[-1] if asked else ""
        logger.info(f"    {_shorten(question)!r} -> {_shorten(episode.completion)!r}")


def show_changes(evaluations: Sequence[Evaluation], last_step: int) -> None:
    """Log how each main figure has changed between the first evaluation and the last."""
    values: dict[str, list[tuple[int, float]]] = {}
    for evaluation in evaluations:
        for name, figure in main_figures(evaluation).items():
            if figure.mean is not None:
                values.setdefault(name, []).append((evaluation.step, figure.mean))
    for name, points in values.items():
        if len(points) > 1:
            start, before = points[0]
            end, after = points[-1]
            span = "" if (start, end) == (0, last_step) else f" between steps {start} and {end}"
            logger.info(f"eval_{name} went from {before:.3f} to {after:.3f}{span}.")


def _format(figure: Estimate) -> str:
    if figure.mean is None:
        return "none"
    return f"{figure.mean:.3f}" + ("" if figure.stderr is None else f" +/- {figure.stderr:.3f}")


def _describe_passes(evaluation: Evaluation) -> str:
    """Say how many episodes passed. They are called "right" where one reward of 0 or 1 decides."""
    scored = [episode for episode in evaluation.episodes if episode.reward is not None]
    if not scored:
        return "no episode scored"
    counts = f"{evaluation.passed} of {len(scored)}"
    values = [list(episode.rewards.values()) for episode in scored]
    if all(value in ([0], [1]) for value in values) and values.count([1]) == evaluation.passed:
        return f"{counts} right"
    return f"{counts} passed {' and '.join(evaluation.deciding_rewards)}".rstrip()


def _shorten(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:58]} ... {text[-57:]}"

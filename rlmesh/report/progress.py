"""Progress in the terminal. No text from a model or a data file can act on the terminal."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from rlmesh.contracts import Evaluation, Metrics

_EXAMPLES = 3


def printable(text: str) -> str:
    """`text` with its control characters spelled out, line breaks aside."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    with contextlib.suppress(BrokenPipeError):  # a reader that has left is no reason to stop a run
        print(
            printable(text).encode(encoding, "backslashreplace").decode(encoding),
            file=file,
            flush=True,
        )


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


@contextlib.contextmanager
def live(first_step: int, last_step: int) -> Iterator[Callable[[int], None]]:
    """In a terminal, a bar with the time left stays below the lines. Call it with each step."""
    from rich import progress

    if not (sys.stdout and sys.stdout.isatty()):
        yield lambda step: None
        return
    columns = (
        *(
            "step",
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
        ),
        *("ETA", progress.TimeRemainingColumn()),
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


@contextlib.contextmanager
def chatter_to(log_file: Path) -> Iterator[None]:
    """Send to a file what libraries write to the process's standard error meanwhile."""
    with log_file.open("ab") as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def show_step(metrics: Metrics, last_step: int) -> None:
    formats = {
        "reward": ".3f",
        "loss": ".5f",
        "kl": ".4f",
        "entropy": ".2f",
        "grad_norm": ".3g",
        "logprob_gap": "",
        "stale_logprob_gap": "",
    }
    values = [
        f"{k} {metrics[k]:{form}}" for k, form in formats.items() if metrics.get(k) is not None
    ]
    say("  ".join([f"step {metrics['step']}/{last_step}", *values, f"{metrics['seconds']:.1f} s"]))


def show_evaluation(evaluation: Evaluation) -> None:
    episodes = evaluation.episodes
    reward = "none" if evaluation.reward is None else f"{evaluation.reward:.3f}"
    figures = [
        f"pass@{k} {value:.3f}"
        for k, value in evaluation.pass_at.items()
        if len(evaluation.pass_at) > 1
    ]
    parts = {name: task.reward for name, task in evaluation.tasks.items()} or evaluation.rewards
    figures += [
        f"{name} {value:.3f}"
        for name, value in parts.items()
        if value is not None and len(parts) > 1
    ]
    if all(episode.reward in (0, 1) for episode in episodes):
        tally = f"{sum(episode.reward == 1 for episode in episodes)} of {len(episodes)} right"
    else:
        tally = f"{len(episodes)} episodes"
    details = ", ".join([tally, *figures])
    say(f"held-out, after step {evaluation.step}: eval_reward {reward} ({details})")
    for episode in [episode for episode in episodes if episode.episode == 0][:_EXAMPLES]:
        asked = [message["content"] for message in episode.messages if message["role"] == "user"]
        say(f"    {_shorten(asked[-1] if asked else '')!r} -> {_shorten(episode.completion)!r}")


def _shorten(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:58]} ... {text[-57:]}"

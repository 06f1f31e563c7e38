"""Whether a run's time and memory grow faster than its work."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from random_models import SMALL_QWEN3, save_model

from benchmarks.bench import Bench
from benchmarks.contender import Contender
from benchmarks.work import UNTIMED_STEPS, Work

_STEPS, _ROWS, _MB = 20, 10_000, 1e6
_FIGURES = [("the start", "s"), ("a step", "s"), ("the driver", "MB"), ("all memory", "MB")]
_PEER = "the small run"


def growth(bench: Bench) -> None:
    """Ten times the steps, the data's rows, and a step's prompts. A tenth is left for noise.

    The model is a toy, so that the run's own costs show. The episodes are long, so that a driver
    that kept those of 180 steps would gain over 40 MB.
    """
    work, model = Work(2, 32, 500, 4), save_model(Path(bench.folder()), SMALL_QWEN3)

    def running(work: Work, num_rows: int, in_file: bool = False) -> closing[Contender]:
        config = replace(work.config(model, Path(bench.folder()), num_rows), device="cpu")
        if in_file:
            file = Path(bench.folder()) / "train.jsonl"
            file.write_text("\n".join(map(json.dumps, config.task.data)))
            config.task.data = file
        return bench.start("rlmesh", "ours.Run", config)

    def compare(
        what: str, large: Contender, limits: list[int | None], in_file: bool = False
    ) -> None:
        large.call("run", UNTIMED_STEPS)
        with running(work, _ROWS, in_file) as small:
            small.call("run", UNTIMED_STEPS)
            found = _measure_in_turns(large, small)
        for (kind, unit), more, less, limit in zip(_FIGURES, *found, limits, strict=True):
            if limit is not None:
                figures, ratio = f"{more:.2f} {unit} | {less:.2f} {unit}", more / less
                verdict = f"{limit}x", ratio <= 1.1 * limit
                bench.report(
                    f"Ten times the {what}: {kind}", _PEER, figures, f"{ratio:.2f}x", *verdict
                )

    with running(work, _ROWS) as run:
        run.call("run", _STEPS)
        before = run.call("memory")[0] / _MB
        run.call("run", 8 * _STEPS)
        compare("steps", run, [None, 1, None, 1])
        after = run.call("memory")[0] / _MB
    figures, gained = f"{after:.0f} MB | {before:.0f} MB", after - before
    label = "Ten times the steps: the driver"
    bench.report(label, "its first tenth", figures, f"{gained:+.1f} MB", "10 MB", gained < 10)
    for what, in_file in (("rows of a file", True), ("rows of a list", False)):
        with running(work, 10 * _ROWS, in_file) as run:
            compare(what, run, [10, 1, 1, 1], in_file)
    with running(work._replace(prompts=10 * work.prompts), _ROWS) as run:
        compare("prompts", run, [None, 10, 1, 10])


def _measure_in_turns(*runs: Contender) -> list[list[float]]:
    """`_FIGURES` of each. A shared machine's speed drifts by more than the tenth allowed."""
    turns = [[run.call("run", 1).seconds for run in runs] for _ in range(_STEPS)]
    return [
        [run.wait(), fmean(seconds), *(size / _MB for size in run.call("memory"))]
        for run, seconds in zip(runs, zip(*turns, strict=True), strict=True)
    ]

"""What two CPU runs on the same cores cost each other."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.bench import Bench
from benchmarks.contender import Contender

_MOST_SLOWDOWN = 2.5
_MOST_COST_ALONE = 1.05  # which is left for noise


def neighbours(bench: Bench) -> None:
    """Steps of the quickstart: two runs at once, one alone, and one whose threads always spin."""
    os.environ.pop("OMP_WAIT_POLICY", None)

    def running(**environment: str) -> closing[Contender]:
        config = bench.quickstart()
        config.trainer.lr = 0
        return bench.start("rlmesh", "ours.Run", config, **environment)

    # That is OpenMP's default, but a run leaves the spinning alone once it is set.
    with running() as first, running(GOMP_SPINCOUNT="300000") as spinning:
        for run in (first, spinning):
            run.call("run", 1)
        turns = [[run.call("run", 1).seconds for run in (first, spinning)] for _ in range(5)]
        alone_s, spinning_s = map(min, zip(*turns, strict=True))
        with running() as second, ThreadPoolExecutor(2) as pool:
            second.call("run", 1)
            timings = pool.map(lambda run: run.call("run", bench.repeats + 1), (first, second))
            together_s = max(timing.seconds for timing in timings)

    for work, against, ours, theirs, most in [
        ("Quickstart step beside another run", "alone", together_s, alone_s, _MOST_SLOWDOWN),
        ("Quickstart step alone", "always spinning", alone_s, spinning_s, _MOST_COST_ALONE),
    ]:
        figures = f"{ours:.2f} s | {theirs:.2f} s"
        ratio = ours / theirs
        bench.report(work, against, figures, f"{ratio:.2f}x", f"at most {most}x", ratio <= most)

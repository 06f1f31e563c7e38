"""How long the command line takes to start with warm caches, and to replace a killed generator."""

import json
import time
from pathlib import Path

from driver import Driver, ranks

from benchmarks.bench import SMALLEST, Bench
from benchmarks.comparisons import GRPO_STEP
from benchmarks.contender import ContenderError

_MOST_START_S = 20
_MOST_REPLACEMENT_S = 10
# A file as a user would write it. One of this package would import torch before the run begins.
_CONFIG = """
import rlmesh

def length(completion):
    return len(completion)

def run():
    config = rlmesh.Config(model={model!r}, task=rlmesh.Task({rows!r}, length), steps=1000)
    config.checkpoint_every = 0
    config.chat.template = None
    config.algorithm.kl = 0.01
    config.rollout.prompts = {work.prompts}
    config.rollout.group_size = {work.samples}
    config.rollout.max_tokens = {work.new_tokens}
    config.rollout.max_context = {work.context}
    return config
"""


def restart(bench: Bench) -> None:
    """The first run only fills the caches. A replacement's time is what it adds to two steps."""
    work = bench.sized(GRPO_STEP)
    folder = Path(bench.folder())
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in work.rows(1024)))
    model = bench.spec(SMALLEST).folder
    (folder / "run.py").write_text(_CONFIG.format(model=str(model), rows=str(rows), work=work))
    config = f"{folder / 'run.py'}:run"

    def seconds_for(run: Driver, num_steps: int) -> float:
        started = time.perf_counter()
        try:
            run.reach(run.step + num_steps)
        except TimeoutError as error:
            raise ContenderError(f"rlmesh failed: {error}") from None
        return time.perf_counter() - started

    with Driver(config, folder / "cold") as run:
        seconds_for(run, 2)
    with Driver(config, folder / "warm") as run:
        start_s = seconds_for(run, 1)
        seconds_for(run, 1)
        plain_s = seconds_for(run, 2)
        for process in ranks(run.out, "generator"):
            process.kill()
        replacement_s = seconds_for(run, 2) - plain_s

    for label, seconds, most in [
        ("Start and first step, Qwen3-0.6B, warm caches", start_s, _MOST_START_S),
        ("Replacing a killed generator", replacement_s, _MOST_REPLACEMENT_S),
    ]:
        bench.report(label, "", f"{seconds:.1f} s | ", "", f"{most} s", seconds <= most)

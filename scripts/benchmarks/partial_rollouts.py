"""Steps in which one episode in 20 is ten times as long, with and without partial rollouts."""

import time
import zlib
from pathlib import Path
from typing import Literal

from random_models import SMALL_QWEN3, save_model

import rlmesh
from benchmarks.bench import SMALLEST, Bench
from benchmarks.work import Work, text_checksum

_ONE_IN = 20
_LONG_TURNS = 10
_STALENESS = 4
_TARGET = 1.5
_TOY_VOCAB_SIZE = 4096


async def mostly_short(chat: rlmesh.Conversation) -> None:
    """Take one turn, or ten. The first answer decides, so a group has both kinds."""
    if zlib.crc32((await chat.send()).encode()) % _ONE_IN == 0:
        for _ in range(_LONG_TURNS - 1):
            await chat.send("On")


class Steps:
    """A run, which is stopped by any gap."""

    def __init__(self, config: rlmesh.Config) -> None:
        self.experiment = rlmesh.Experiment(config)

    def run(self, num_steps: int) -> tuple[int, float]:
        """Return the tokens that were trained on, and the seconds up to the last step's metrics."""
        started = time.time()
        lines = self.experiment.train(steps=num_steps).metrics
        seconds = (self.experiment.out / "metrics.jsonl").stat().st_mtime - started
        return sum(int(line["sampled_tokens"] or 0) for line in lines), seconds


def partial_rollouts_on_a_cpu(bench: Bench) -> None:
    """A toy model. Its vocabulary is large enough that few turns end early by chance."""
    shape = SMALL_QWEN3 | {"vocab_size": _TOY_VOCAB_SIZE, "max_position_embeddings": 1024}
    model = save_model(Path(bench.folder()), shape, _TOY_VOCAB_SIZE)
    _compare(bench, model, Work(8, 8, 16, 32), "cpu", num_steps=8)


def partial_rollouts_on_a_gpu(bench: Bench) -> None:
    """Qwen3-0.6B's shape, with random weights."""
    work = bench.sized(Work(16, 8, 256, 256))
    _compare(bench, bench.spec(SMALLEST).folder, work, "auto", num_steps=2 if bench.tiny else 8)


def _compare(
    bench: Bench, model: Path, work: Work, device: Literal["auto", "cpu"], num_steps: int
) -> None:
    """At a learning rate of 0, so that every side samples the same episodes for the same rows.

    The first steps are not timed, so as much is unfinished when the timing begins as when it ends.
    """
    tokens_per_version = work.new_tokens * _LONG_TURNS // (_STALENESS + 1)

    def tokens_per_second(staleness: int, tokens_per_version: int | None = None) -> float:
        config = work.config(model, Path(bench.folder()))
        config.task = rlmesh.Task(config.task.data, text_checksum, episode=mostly_short)
        config.device = device
        config.chat.template = "auto"
        config.algorithm.kl = 0
        config.trainer.lr = 0
        config.steps = 1000  # the last step would finish every group
        config.rollout.max_context = work.prompt_tokens + _LONG_TURNS * (work.new_tokens + 32)
        config.rollout.staleness = staleness
        config.rollout.tokens_per_version = tokens_per_version
        with bench.start("rlmesh", "partial_rollouts.Steps", config) as side:
            side.call("run", _STALENESS)
            tokens, seconds = side.call("run", bench.repeats * num_steps)
        return tokens / seconds

    ours = tokens_per_second(_STALENESS, tokens_per_version)
    label = f"Partial rollouts of {work}, one episode in {_ONE_IN} with {_LONG_TURNS} turns"
    for staleness, target in ((0, _TARGET), (_STALENESS, 0)):
        theirs = tokens_per_second(staleness)
        bench.report(
            label,
            f"whole episodes at staleness {staleness}",
            f"{ours:,.0f} tokens/s | {theirs:,.0f} tokens/s",
            f"{ours / theirs:.2f}x",
            f"{target}x" if target else "",
            ours >= target * theirs,
        )

"""A step of SFT against TRL's, on the same rows in the same order, and their losses."""

import os
import random
import string
from collections.abc import Callable
from functools import partial
from typing import Any

import rlmesh
from benchmarks.bench import PEER_ON_A_CPU, SMALLEST, Bench
from benchmarks.work import UNTIMED_STEPS
from rlmesh.configs.fields import NAMES

# ChatML without the line break after an answer's end token, which TRL would train on too.
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    "{{ '' if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPREAD = 0.4  # the standard deviation of a length's logarithm, which is about GSM8K's
_TIMED_STEPS = 8


def sft_on_a_cpu(bench: Bench) -> None:
    """SmolLM2-135M on rows as long as GSM8K's, 8 a step as is TRL's default."""

    def text(rng: random.Random, num_tokens: int) -> str:
        return " ".join(rng.choices(NAMES, k=num_tokens))

    config = _config(bench, "HuggingFaceTB/SmolLM2-135M-Instruct", 8, text, 60, 110)
    config.chat.template = _CHATML
    config.device = "cpu"
    _compare(bench, f"SFT step of 8 rows, 60 + 110, {os.cpu_count()} CPU cores", config)


def sft_on_a_gpu(bench: Bench) -> None:
    """Qwen3-0.6B's shape, with random weights and a token for each letter."""

    def text(rng: random.Random, num_tokens: int) -> str:
        return "".join(rng.choices(string.ascii_letters, k=num_tokens))

    lengths = (20, 6) if bench.tiny else (256, 512)
    config = _config(bench, bench.spec(SMALLEST).folder, 16, text, *lengths)
    _compare(bench, "SFT step of 16 rows, {} + {}".format(*lengths), config)


def _config(
    bench: Bench,
    model: Any,
    rows_per_step: int,
    text: Callable[[random.Random, int], str],
    prompt_tokens: int,
    answer_tokens: int,
) -> rlmesh.Config:
    rng = random.Random(0)

    def turn(role: str, median_tokens: int) -> list[dict[str, str]]:
        length = round(median_tokens * rng.lognormvariate(0, _SPREAD))
        return [{"role": role, "content": text(rng, length)}]

    steps = UNTIMED_STEPS + _TIMED_STEPS
    rows = [
        {"prompt": turn("user", prompt_tokens), "completion": turn("assistant", answer_tokens)}
        for _ in range(steps * rows_per_step)
    ]
    config = rlmesh.Config(model=model, task=rlmesh.Task(rows, shuffle=False), steps=steps)
    config.out = bench.folder()
    config.checkpoint_every = 0
    config.algorithm.name = "sft"
    config.rollout.prompts = rows_per_step
    config.trainer.lr = 1e-4
    config.trainer.schedule = "cosine"
    config.trainer.weight_decay = 0.1
    return config


def _compare(bench: Bench, label: str, config: rlmesh.Config) -> None:
    """TRL runs with fp32 weights and moments, as rlmesh does, and with faster bf16 ones."""
    with bench.start("rlmesh", "ours.Run", config) as run:
        run.call("run", UNTIMED_STEPS - 1)  # its start has taken one
        seconds = run.call("run", _TIMED_STEPS).seconds
        losses = run.call("losses")

    def with_trl(dtype: str) -> tuple[float, list[float]]:
        environment = PEER_ON_A_CPU if config.device == "cpu" else {}
        with bench.start("trl", "peers.TrlSft", config, dtype, **environment) as peer:
            return peer.call("run")

    for dtype in ("float32", "bfloat16"):
        if not (found := bench.of_peer("trl", partial(with_trl, dtype))):
            return bench.race(label, "", seconds, None)
        their_seconds, their_losses = found
        peer = f"trl, weights in {dtype}"
        bench.race(label, peer, seconds, their_seconds, 1.5)
        pairs = zip(losses, their_losses, strict=True)
        difference = max(abs(ours / theirs - 1) for ours, theirs in pairs)
        figures = " | ".join(f"{x[0]:.4f} to {x[-1]:.4f}" for x in (losses, their_losses))
        bench.report(
            "Its loss, and the most that a step's differs", peer, figures, f"{difference:.2%}"
        )

"""A real model on GSM8K, against TRL with vLLM: one step, and the time to a result."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any

import rlmesh
from benchmarks.bench import SMALLEST, Bench
from benchmarks.comparisons import VLLM_ENVIRONMENT
from benchmarks.contender import ContenderError
from benchmarks.device import BusyMeter
from benchmarks.plot import Curve, accuracy_plot
from benchmarks.work import UNTIMED_STEPS, text_checksum
from rlmesh.config.registry import load_config
from rlmesh.rollout.split import Split

_TRL_STEPS = 100


def gsm8k_config(bench: Bench) -> rlmesh.Config:
    """Return `gsm8k_small`, with its rows in the form that both sides read."""
    config = load_config("gsm8k_small")
    config.model = bench.text_model or config.model
    config.out = bench.folder()
    config.checkpoint_every = 0
    if bench.tiny and not os.environ.get("GSM8K_FOLDER"):
        rows = [{"question": f"What is {n} + {n}?", "answer": f"#### {2 * n}"} for n in range(16)]
        config.task = replace(config.task, data=rows, eval_data=rows)

    def rows_of(held_out: bool) -> list[dict[str, Any]]:
        try:
            rows = Split.open(config.task, "task", held_out).table.rows
        except rlmesh.ConfigError as error:
            raise ContenderError(f"there is no GSM8K; set $GSM8K_FOLDER: {error}") from None
        return [
            {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}
            for row in rows
        ]

    config.task = rlmesh.Task(rows_of(False), config.task.reward, eval_data=rows_of(True))
    if bench.tiny:
        config.model = bench.spec(SMALLEST).folder
        config.task.reward = _toy_reward
        config.rollout.prompts = 2
        config.rollout.group_size = 4
        config.rollout.max_tokens = 6
        config.rollout.max_context = 512
        config.steps = 4
        config.eval.every = 2
        config.eval.rows = 4
    return config


def _toy_reward(completion: str, answer: str) -> float:
    """Pass every other completion, as a toy model gets no answer right."""
    return float(text_checksum(completion) < 0.5)


def real_step(bench: Bench) -> None:
    config = gsm8k_config(bench)
    config.task.eval_data = None
    config.eval.every = 0
    if not bench.tiny:
        config.rollout.prompts = 64
    rollout = config.rollout
    label = f"GRPO step on GSM8K, {rollout.prompts} x {rollout.group_size}"
    num_steps = bench.repeats + 1

    with bench.start("rlmesh", "ours.Run", config) as run, BusyMeter() as meter:
        run.call("run", UNTIMED_STEPS - 1)  # its start has taken one
        started = time.time()
        ours = run.call("run", num_steps)
        our_share = meter.share(started, started + num_steps * ours.seconds)

    def with_trl() -> tuple[float, float, float]:
        arguments = (config, UNTIMED_STEPS + num_steps)
        with (
            bench.start("trl", "peers.TrlLearner", *arguments, **VLLM_ENVIRONMENT) as peer,
            BusyMeter() as meter,
        ):
            steps = peer.call("train")[UNTIMED_STEPS:]
        seconds = fmean(step.ended - step.began for step in steps)
        tokens = fmean(step.sampled_tokens for step in steps)
        return seconds, tokens, meter.share(steps[0].began, steps[-1].ended)

    busy = f"{our_share:.0%} | "
    if theirs := bench.of_peer("trl", with_trl):
        seconds, tokens, their_share = theirs
        sampled = f"{ours.sampled_tokens:,.0f} and {tokens:,.0f} tokens sampled"
        bench.race(f"{label} ({sampled})", "trl", ours.seconds, seconds, 4.0)
        busy += f"{their_share:.0%}"
    else:
        bench.race(label, "", ours.seconds, None)
    against = "trl" if theirs else ""
    bench.report(f"{label}: the card is busy", against, busy, "", "85%", our_share >= 0.85)


def time_to_result(bench: Bench) -> None:
    """Both sides' seconds count from their process's start, and leave later evaluations out."""
    runs: dict[str, list[Curve]] = {}
    for seed in range(bench.seeds):
        config = replace(gsm8k_config(bench), seed=seed)
        runs.setdefault("rlmesh", []).append(_our_curve(bench, config))
        _save(bench, config, runs)
        if theirs := bench.of_peer("trl", partial(_trl_curve, bench, config)):
            runs.setdefault("TRL", []).append(theirs)
            _save(bench, config, runs)

    ours = _mean_curve(runs["rlmesh"])
    seeds = _counted_seeds(bench.seeds)
    if "TRL" not in runs:
        figures = f"{ours[0][1]:.1%} to {ours[-1][1]:.1%} in {ours[-1][0]:.0f} s | "
        return bench.report(f"Held-out pass@1 on GSM8K, {seeds}", "", figures, "")
    theirs = _mean_curve(runs["TRL"])
    their_seconds, accuracy = theirs[-1]
    # The time to an accuracy moves with the evaluations' noise, and this one does not.
    our_seconds, our_accuracy = ours[len(theirs) - 1]
    label = f"As many steps on GSM8K, to a pass@1 of {our_accuracy:.1%} and {accuracy:.1%}, {seeds}"
    bench.race(label, "trl", our_seconds, their_seconds)

    label = f"Time to TRL's last pass@1 on GSM8K, {accuracy:.1%} from {ours[0][1]:.1%}, {seeds}"
    if reached := [seconds for seconds, value in ours if value >= accuracy]:
        return bench.race(label, "trl", reached[0], their_seconds, 4.0)
    figures = f"not in {ours[-1][0]:.0f} s | {their_seconds:.0f} s"
    bench.report(label, "trl", figures, "", "4.0x", met=False)


def _our_curve(bench: Bench, config: rlmesh.Config) -> Curve:
    with bench.start("rlmesh", "ours.Learner", config) as run:
        start_seconds = run.wait()
        lines = run.call("train")
    durations = [start_seconds]
    for before, line in pairwise(lines):
        # From the end of one step to that of the next, unless an evaluation lies between them.
        is_after_evaluation = "eval_pass@1" in before
        durations.append(line["seconds"] if is_after_evaluation else _end(line) - _end(before))
    return [
        (seconds, line["eval_pass@1"])
        for seconds, line in zip(accumulate(durations), lines, strict=True)
        if "eval_pass@1" in line
    ]


def _end(line: dict[str, float]) -> float:
    return line["sync_started"] + line["sync_seconds"]


def _trl_curve(bench: Bench, config: rlmesh.Config) -> Curve:
    """Its weights are saved as it goes, and then given rlmesh's evaluation, for the same noise."""
    config = replace(config, out=bench.folder())
    num_steps = config.steps if bench.tiny else _TRL_STEPS
    with bench.start("trl", "peers.TrlLearner", config, num_steps, **VLLM_ENVIRONMENT) as peer:
        start_seconds = peer.wait()
        steps = peer.call("train")
    times = accumulate((step.ended - step.began for step in steps), initial=start_seconds)
    models = [config.model, *(step.saved_model for step in steps)]
    with bench.start("evaluation", "ours.Evaluator", config) as evaluator:
        return [
            (seconds, evaluator.call("accuracy", model, bench.folder()))
            for seconds, model in zip(times, models, strict=True)
            if model is not None
        ]


def _mean_curve(curves: Sequence[Curve]) -> Curve:
    return [
        (fmean(seconds for seconds, _ in points), fmean(accuracy for _, accuracy in points))
        for points in zip(*curves, strict=True)
    ]


def _save(bench: Bench, config: rlmesh.Config, runs: dict[str, list[Curve]]) -> None:
    """Write every seed's points so far, and the plot of their means."""
    (bench.logs / "time-to-result.json").write_text(json.dumps(runs))
    means = {
        f"{name}, {config.eval.every * (len(curves[0]) - 1)} steps": _mean_curve(curves)
        for name, curves in runs.items()
    }
    title = f"Held-out pass@1 on GSM8K, {_counted_seeds(len(runs['rlmesh']))}"
    (bench.logs / "time-to-result.svg").write_text(accuracy_plot(means, title))


def _counted_seeds(count: int) -> str:
    return f"{count} seed{'s' * (count > 1)}"

"""An evaluation's figures: mean rewards and pass@k, for each task and for their mix."""

import math
from collections.abc import Sequence
from itertools import groupby
from statistics import fmean

from rlmesh.config.schema import EvalConfig
from rlmesh.contracts import Episode, Evaluation, Metrics
from rlmesh.report.metrics import mean, mean_rewards


def pass_at(k: int, num_samples: int, num_passed: int) -> float:
    """The unbiased estimate of Chen et al. (2021)."""
    return 1 - math.comb(num_samples - num_passed, k) / math.comb(num_samples, k)


def summarize(
    step: int,
    episodes: list[Episode],
    config: EvalConfig,
    weights: dict[str | None, float],
    is_mix: bool,
) -> Evaluation:
    """`weights` are the tasks', by name."""
    tasks = {
        name: _of_task(step, [e for e in episodes if e.task == name], config) for name in weights
    }
    if not is_mix:
        return next(iter(tasks.values()))

    def weighted(values: Sequence[float | None]) -> float | None:
        pairs = [(v, w) for v, w in zip(values, weights.values(), strict=True) if v is not None]
        return fmean([v for v, _ in pairs], [w for _, w in pairs]) if pairs else None

    passes = {k: weighted([task.pass_at[k] for task in tasks.values()]) or 0.0 for k in _ks(config)}
    return Evaluation(
        step=step,
        reward=weighted([task.reward for task in tasks.values()]),
        rewards={},
        pass_at=passes,
        tasks={str(name): task for name, task in tasks.items()},
        episodes=episodes,
    )


def evaluation_metrics(evaluation: Evaluation, suffix: str = "") -> Metrics:
    line: Metrics = {f"eval_reward{suffix}": evaluation.reward}
    line |= {f"eval_reward{suffix}/{name}": value for name, value in evaluation.rewards.items()}
    line |= {f"eval_pass@{k}{suffix}": value for k, value in evaluation.pass_at.items()}
    for name, task in evaluation.tasks.items():
        line |= evaluation_metrics(task, f"/{name}")
    return line


def _ks(config: EvalConfig) -> list[int]:
    return sorted({config.samples, *(1 << n for n in range(config.samples.bit_length()))})


def _of_task(step: int, episodes: list[Episode], config: EvalConfig) -> Evaluation:
    """An episode that was left out does not pass."""
    passed = [
        sum(e.reward is not None and e.reward >= config.pass_reward for e in group)
        for _, group in groupby(episodes, key=lambda episode: episode.group)
    ]
    return Evaluation(
        step=step,
        reward=mean(episode.reward for episode in episodes),
        rewards=mean_rewards(episodes),
        pass_at={k: fmean(pass_at(k, config.samples, n) for n in passed) for k in _ks(config)},
        tasks={},
        episodes=episodes,
    )

"""Summarize an evaluation: mean rewards and pass@k, for each task and for their mix."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from rlmesh.config.schema import EvalConfig
from rlmesh.report.metrics import mean, mean_rewards
from rlmesh.types import Episode, Evaluation, Metrics

_ANSWER_GRADERS = ("exact_match", "math_answer")
_PENALTIES = ("length_penalty",)
_FULL_REWARD = 1.0


class RewardInfo(NamedTuple):
    """What pass@k needs to know of a reward."""

    name: str
    weight: float
    built_in: str | None  # its function's name, if that is of `rlmesh.rewards`

    @property
    def is_penalty(self) -> bool:
        return self.weight < 0 or self.built_in in _PENALTIES


class EvalTask(NamedTuple):
    """What a summary needs to know of one evaluated task."""

    name: str | None
    weight: float
    rewards: Sequence[RewardInfo]
    skipped_prompts: int


def pass_at(k: int, num_samples: int, num_passed: int) -> float:
    """Return the chance that at least one of k samples passes, given how many of a row's did.

    This is the unbiased estimate of Chen et al. (2021).
    """
    return 1 - math.comb(num_samples - num_passed, k) / math.comb(num_samples, k)


def summarize(
    step: int, episodes: list[Episode], config: EvalConfig, tasks: Sequence[EvalTask], is_mix: bool
) -> Evaluation:
    """Return one task's figures, or a mix's weighted means with each task's own."""
    results = [
        _summarize_task(step, [e for e in episodes if e.task == task.name], config, task)
        for task in tasks
    ]
    if not is_mix:
        return results[0]

    def weighted_mean(values: Sequence[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        weights = [
            task.weight for task, value in zip(tasks, values, strict=True) if value is not None
        ]
        return fmean(known, weights) if known else None

    return Evaluation(
        step=step,
        reward=weighted_mean([result.reward for result in results]),
        rewards={},
        pass_at={
            k: weighted_mean([result.pass_at[k] for result in results]) for k in _k_values(config)
        },
        tasks={str(task.name): result for task, result in zip(tasks, results, strict=True)},
        episodes=episodes,
        passed=sum(result.passed for result in results),
        skipped_prompts=sum(result.skipped_prompts for result in results),
    )


def evaluation_metrics(evaluation: Evaluation, suffix: str = "") -> Metrics:
    """Return an evaluation's keys of metrics.jsonl. Those of a mix's task get a `suffix`."""
    line: Metrics = {f"eval_reward{suffix}": evaluation.reward}
    line |= {f"eval_reward{suffix}/{name}": value for name, value in evaluation.rewards.items()}
    line |= {f"eval_pass@{k}{suffix}": value for k, value in evaluation.pass_at.items()}
    for name, rates in evaluation.pass_at_by_reward.items():
        line |= {f"eval_pass@{k}{suffix}/{name}": value for k, value in rates.items()}
    line[f"eval_episodes{suffix}"] = len(evaluation.episodes)
    line[f"eval_left_out_episodes{suffix}"] = evaluation.left_out
    line[f"eval_skipped_prompts{suffix}"] = evaluation.skipped_prompts
    for name, task in evaluation.tasks.items():
        line |= evaluation_metrics(task, f"/{name}")
    return line


def _k_values(config: EvalConfig) -> list[int]:
    """Return each k for which pass@k is reported: the powers of two, and `eval.samples`."""
    return sorted({config.samples, *(1 << n for n in range(config.samples.bit_length()))})


def _summarize_task(
    step: int, episodes: list[Episode], config: EvalConfig, task: EvalTask
) -> Evaluation:
    """Return the figures of one task.

    An episode passes if its total reward reaches `eval.pass_reward`. Without that setting, it
    needs 1 from each built-in answer grader, or if there is none, from each reward that is no
    penalty.
    """
    non_penalties = [reward for reward in task.rewards if not reward.is_penalty]
    graders = [reward for reward in non_penalties if reward.built_in in _ANSWER_GRADERS]
    deciding = []
    if config.pass_reward is None:
        deciding = [reward.name for reward in graders or non_penalties]
    min_total = _FULL_REWARD if config.pass_reward is None else config.pass_reward

    def passes(episode: Episode) -> bool | None:
        if episode.reward is None:
            return None
        if not deciding:
            return episode.reward >= min_total
        return all(_is_full_reward(episode.rewards[name]) for name in deciding)

    outcomes = [passes(episode) for episode in episodes]
    by_reward = {}
    if len(task.rewards) > 1:
        for reward in non_penalties:
            is_full = [_is_full_reward(episode.rewards.get(reward.name)) for episode in episodes]
            by_reward[reward.name] = _pass_rates(episodes, is_full, config)
    return Evaluation(
        step=step,
        reward=mean(episode.reward for episode in episodes),
        rewards=mean_rewards(episodes),
        pass_at=_pass_rates(episodes, outcomes, config),
        tasks={},
        episodes=episodes,
        passed=outcomes.count(True),
        deciding_rewards=tuple(deciding),
        pass_at_by_reward=by_reward,
        skipped_prompts=task.skipped_prompts,
    )


def _is_full_reward(value: float | None) -> bool | None:
    """Return whether a reward's value passes, or None if it has no value."""
    return None if value is None else value >= _FULL_REWARD


def _pass_rates(
    episodes: Sequence[Episode], outcomes: Sequence[bool | None], config: EvalConfig
) -> dict[int, float | None]:
    """Return pass@k over the known outcomes. A row with fewer than k counts with those it has."""
    rows = defaultdict[int, list[bool]](list)
    for episode, outcome in zip(episodes, outcomes, strict=True):
        if outcome is not None:
            rows[episode.group].append(outcome)
    return {
        k: mean(pass_at(min(k, len(row)), len(row), sum(row)) for row in rows.values())
        for k in _k_values(config)
    }

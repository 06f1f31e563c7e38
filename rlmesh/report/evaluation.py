"""An evaluation's figures: mean rewards and pass@k, for each task and for their mix."""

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
    """One task's part in an evaluation."""

    name: str | None
    weight: float
    rewards: Sequence[RewardInfo]
    skipped_prompts: int


def pass_at(k: int, num_samples: int, num_passed: int) -> float:
    """The unbiased estimate of Chen et al. (2021)."""
    return 1 - math.comb(num_samples - num_passed, k) / math.comb(num_samples, k)


def summarize(
    step: int, episodes: list[Episode], config: EvalConfig, parts: Sequence[EvalTask], is_mix: bool
) -> Evaluation:
    """Return one task's figures, or a mix's weighted means with each task's own."""
    tasks = [
        _of_task(step, [e for e in episodes if e.task == part.name], config, part) for part in parts
    ]
    if not is_mix:
        return tasks[0]

    def weighted(values: Sequence[float | None]) -> float | None:
        pairs = [(v, part.weight) for v, part in zip(values, parts, strict=True) if v is not None]
        return fmean([v for v, _ in pairs], [w for _, w in pairs]) if pairs else None

    return Evaluation(
        step=step,
        reward=weighted([task.reward for task in tasks]),
        rewards={},
        pass_at={k: weighted([task.pass_at[k] for task in tasks]) for k in _ks(config)},
        tasks={str(part.name): task for part, task in zip(parts, tasks, strict=True)},
        episodes=episodes,
        passed=sum(task.passed for task in tasks),
        skipped_prompts=sum(task.skipped_prompts for task in tasks),
    )


def evaluation_metrics(evaluation: Evaluation, suffix: str = "") -> Metrics:
    line: Metrics = {f"eval_reward{suffix}": evaluation.reward}
    line |= {f"eval_reward{suffix}/{name}": value for name, value in evaluation.rewards.items()}
    line |= {f"eval_pass@{k}{suffix}": value for k, value in evaluation.pass_at.items()}
    for name, own in evaluation.pass_at_by_reward.items():
        line |= {f"eval_pass@{k}{suffix}/{name}": value for k, value in own.items()}
    line[f"eval_episodes{suffix}"] = len(evaluation.episodes)
    line[f"eval_left_out_episodes{suffix}"] = evaluation.left_out
    line[f"eval_skipped_prompts{suffix}"] = evaluation.skipped_prompts
    for name, task in evaluation.tasks.items():
        line |= evaluation_metrics(task, f"/{name}")
    return line


def _ks(config: EvalConfig) -> list[int]:
    return sorted({config.samples, *(1 << n for n in range(config.samples.bit_length()))})


def _of_task(step: int, episodes: list[Episode], config: EvalConfig, part: EvalTask) -> Evaluation:
    earned = [reward for reward in part.rewards if not reward.is_penalty]
    graders = [reward for reward in earned if reward.built_in in _ANSWER_GRADERS]
    deciding = [reward.name for reward in graders or earned] if config.pass_reward is None else []
    least_total = _FULL_REWARD if config.pass_reward is None else config.pass_reward

    def passes(episode: Episode) -> bool | None:
        if episode.reward is None:
            return None
        if not deciding:
            return episode.reward >= least_total
        return all(_is_full(episode.rewards[name]) for name in deciding)

    outcomes = [passes(episode) for episode in episodes]
    by_reward = {
        name: _pass_rates(episodes, [_is_full(e.rewards.get(name)) for e in episodes], config)
        for name, _, _ in earned
        if len(part.rewards) > 1
    }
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
        skipped_prompts=part.skipped_prompts,
    )


def _is_full(value: float | None) -> bool | None:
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
        for k in _ks(config)
    }

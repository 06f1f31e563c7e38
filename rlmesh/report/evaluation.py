"""Summarize an evaluation: its means with their standard errors, for each set, task and mix."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from rlmesh.config.schema import EvalConfig
from rlmesh.report.metrics import mean, mean_extras, mean_rewards
from rlmesh.rewards.passing import PassRule, is_full_reward
from rlmesh.steps import EvaluatedSet, RewardInfo, RowTotal
from rlmesh.types import Episode, Evaluation, Metrics


class Estimate(NamedTuple):
    """A mean and its standard error."""

    mean: float | None = None
    stderr: float | None = None


def estimate(rows: Sequence[RowTotal]) -> Estimate:
    """Return the mean of all values, and its standard error with each row as one cluster.

    For rows of equal size, that is the standard deviation of their means over the root of their
    number. The values of one row are correlated, so they do not count as independent.
    """
    rows = [row for row in rows if row.size]
    if not rows:
        return Estimate()
    size = sum(row.size for row in rows)
    average = sum(row.total for row in rows) / size
    if len(rows) == 1:
        return Estimate(average)
    deviation = math.hypot(*(row.total - average * row.size for row in rows))
    return Estimate(average, deviation * math.sqrt(len(rows) / (len(rows) - 1)) / size)


def pass_at(k: int, num_samples: int, num_passed: int) -> float:
    """Return the chance that at least one of k samples passes, given how many of a row's did.

    This is the unbiased estimate of Chen et al. (2021).
    """
    return 1 - math.comb(num_samples - num_passed, k) / math.comb(num_samples, k)


def summarize(
    step: int, sets: Sequence[EvaluatedSet], config: EvalConfig, is_mix: bool
) -> Evaluation:
    """Return the figures of the sets, among which those of one task are neighbours.

    A task's figures are the means of its named sets', and a mix's are its tasks' weighted means.
    """
    tasks = {}
    weights = []
    for task, neighbours in groupby(sets, key=lambda one: one.task):
        own = list(neighbours)
        results = [_summarize_set(step, one, config) for one in own]
        result = results[0]
        if own[0].name is not None:
            named = dict(zip((str(one.name) for one in own), results, strict=True))
            result = replace(_combine(results, [1.0] * len(own)), sets=named)
        tasks[str(task)] = result
        weights.append(own[0].weight)
    results = list(tasks.values())
    return replace(_combine(results, weights), tasks=tasks) if is_mix else results[0]


def main_figures(evaluation: Evaluation) -> dict[str, Estimate]:
    """Return those of "reward", "loss" and "kl" that an evaluation has, in that order."""
    figures = {}
    if evaluation.pass_at:
        figures["reward"] = Estimate(evaluation.reward, evaluation.reward_stderr)
    if evaluation.loss is not None:
        figures["loss"] = Estimate(evaluation.loss, evaluation.loss_stderr)
    if evaluation.kl is not None:
        figures["kl"] = Estimate(evaluation.kl, evaluation.kl_stderr)
    return figures


def leaves(evaluation: Evaluation) -> list[Evaluation]:
    """Return the evaluation of each set, of every task."""
    parts = (evaluation.tasks or evaluation.sets).values()
    return [leaf for part in parts for leaf in leaves(part)] or [evaluation]


def evaluation_metrics(evaluation: Evaluation, suffix: str = "") -> Metrics:
    """Return an evaluation's keys of metrics.jsonl. Those of a task or a set get a `suffix`."""
    line: Metrics = {}
    for name, figure in main_figures(evaluation).items():
        line[f"eval_{name}{suffix}"] = figure.mean
        line[f"eval_{name}_stderr{suffix}"] = figure.stderr
    line |= {f"eval_reward{suffix}/{name}": value for name, value in evaluation.rewards.items()}
    if evaluation.rewards:
        extras = mean_extras(evaluation.episodes)
        line |= {f"eval_reward{suffix}/{key}": value for key, value in extras.items()}
    for k, value in evaluation.pass_at.items():
        line[f"eval_pass@{k}{suffix}"] = value
        line[f"eval_pass@{k}_stderr{suffix}"] = evaluation.pass_at_stderr[k]
    for name, rates in evaluation.pass_at_by_reward.items():
        line |= {f"eval_pass@{k}{suffix}/{name}": value for k, value in rates.items()}
    episodes = evaluation.episodes
    if episodes or evaluation.pass_at:
        line[f"eval_episodes{suffix}"] = len(episodes)
        line[f"eval_mean_length{suffix}"] = mean(episode.sampled_tokens for episode in episodes)
        line[f"eval_cut_off_episodes{suffix}"] = sum(e.finish == "length" for e in episodes)
    if evaluation.pass_at:
        line[f"eval_left_out_episodes{suffix}"] = evaluation.left_out
    line[f"eval_skipped_prompts{suffix}"] = evaluation.skipped_prompts
    for name, part in (evaluation.tasks or evaluation.sets).items():
        line |= evaluation_metrics(part, f"{suffix}/{name}")
    return line


def _combine(parts: Sequence[Evaluation], weights: Sequence[float]) -> Evaluation:
    """Return the weighted means of the figures that the parts have, and the sums of counts."""

    def combined(figure: Callable[[Evaluation], tuple[float | None, float | None]]) -> Estimate:
        known = [
            (value, stderr, weight)
            for (value, stderr), weight in zip(map(figure, parts), weights, strict=True)
            if value is not None
        ]
        if not known:
            return Estimate()
        values, _, known_weights = zip(*known, strict=True)
        errors = [stderr * weight for _, stderr, weight in known if stderr is not None]
        stderr = math.hypot(*errors) / sum(known_weights) if len(errors) == len(known) else None
        return Estimate(fmean(values, known_weights), stderr)

    def pass_rate(k: int) -> Estimate:
        return combined(lambda part: (part.pass_at.get(k), part.pass_at_stderr.get(k)))

    reward = combined(lambda part: (part.reward, part.reward_stderr))
    loss = combined(lambda part: (part.loss, part.loss_stderr))
    kl = combined(lambda part: (part.kl, part.kl_stderr))
    rates = {k: pass_rate(k) for k in sorted({k for part in parts for k in part.pass_at})}
    return Evaluation(
        step=parts[0].step,
        reward=reward.mean,
        reward_stderr=reward.stderr,
        rewards={},
        pass_at={k: rate.mean for k, rate in rates.items()},
        pass_at_stderr={k: rate.stderr for k, rate in rates.items()},
        loss=loss.mean,
        loss_stderr=loss.stderr,
        kl=kl.mean,
        kl_stderr=kl.stderr,
        tasks={},
        episodes=[episode for part in parts for episode in part.episodes],
        passed=sum(part.passed for part in parts),
        skipped_prompts=sum(part.skipped_prompts for part in parts),
    )


def _k_values(config: EvalConfig) -> list[int]:
    """Return each k for which pass@k is reported: the powers of two, and `eval.samples`."""
    return sorted({config.samples, *(1 << n for n in range(config.samples.bit_length()))})


def _summarize_set(step: int, evaluated: EvaluatedSet, config: EvalConfig) -> Evaluation:
    """Return the figures of one set."""
    loss = estimate(evaluated.measures.get("loss", ()))
    kl = estimate(evaluated.measures.get("kl", ()))
    result = Evaluation(
        step=step,
        reward=None,
        rewards={},
        pass_at={},
        loss=loss.mean,
        loss_stderr=loss.stderr,
        kl=kl.mean,
        kl_stderr=kl.stderr,
        tasks={},
        episodes=evaluated.episodes,
        skipped_prompts=evaluated.skipped_prompts,
    )
    return _with_rewards(result, evaluated.rewards, config) if evaluated.rewards else result


def _with_rewards(
    result: Evaluation, rewards: Sequence[RewardInfo], config: EvalConfig
) -> Evaluation:
    """Return one set's figures with the mean rewards and pass@k of its episodes."""
    episodes = result.episodes
    rule = PassRule(rewards, config.pass_reward)
    outcomes = [rule.passes(episode) for episode in episodes]
    by_reward = {}
    if len(rewards) > 1:
        for reward in rule.non_penalties:
            is_full = [is_full_reward(episode.rewards.get(reward.name)) for episode in episodes]
            rates = _pass_rates(episodes, is_full, config)
            by_reward[reward.name] = {k: rate.mean for k, rate in rates.items()}
    rates = _pass_rates(episodes, outcomes, config)
    rows = _by_row(episodes, [episode.reward for episode in episodes])
    return replace(
        result,
        reward=mean(episode.reward for episode in episodes),
        reward_stderr=estimate([RowTotal(sum(row), len(row)) for row in rows]).stderr,
        rewards=mean_rewards(episodes),
        pass_at={k: rate.mean for k, rate in rates.items()},
        pass_at_stderr={k: rate.stderr for k, rate in rates.items()},
        passed=outcomes.count(True),
        deciding_rewards=tuple(rule.deciding),
        pass_at_by_reward=by_reward,
    )


def _pass_rates(
    episodes: Sequence[Episode], outcomes: Sequence[bool | None], config: EvalConfig
) -> dict[int, Estimate]:
    """Return pass@k over the known outcomes. A row with fewer than k counts with those it has."""
    rows = _by_row(episodes, outcomes)
    rates = {}
    for k in _k_values(config):
        chances = [pass_at(min(k, len(row)), len(row), row.count(True)) for row in rows]
        stderr = estimate([RowTotal(chance, 1) for chance in chances]).stderr
        rates[k] = Estimate(mean(chances), stderr)
    return rates


def _by_row(episodes: Sequence[Episode], values: Sequence[float | None]) -> list[list[float]]:
    """Group the episodes' values by row, without those that are None."""
    rows = defaultdict[int, list[float]](list)
    for episode, value in zip(episodes, values, strict=True):
        if value is not None:
            rows[episode.group].append(value)
    return list(rows.values())

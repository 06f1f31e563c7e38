"""Compute a step's line of metrics.jsonl."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from rlmesh.samples import ArrayEpisode, is_left_out
from rlmesh.steps import StepLog
from rlmesh.timing import Stopwatch
from rlmesh.types import Episode, ForwardBackwardResult, Metrics, OptimStepResult


def elapsed_seconds(metrics: Sequence[Metrics]) -> float:
    """Return when the last of these steps ended, in seconds since the run began."""
    if not metrics:
        return 0
    return (metrics[-1].get("sync_started") or 0) + (metrics[-1].get("sync_seconds") or 0)


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def mean_rewards(episodes: Sequence[Episode]) -> dict[str, float | None]:
    """Return the unweighted mean of each reward function, by its name."""
    names = dict.fromkeys(name for episode in episodes for name in episode.rewards)
    return {name: mean(episode.rewards.get(name) for episode in episodes) for name in names}


def mean_extras(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the mean of each further number that the rewards have returned, by "REWARD/KEY"."""
    numbers = defaultdict[str, list[float]](list)
    for episode in episodes:
        for key, value in episode.extras.items():
            if not isinstance(value, str):
                numbers[key].append(value)
    return {key: fmean(values) for key, values in numbers.items()}


def empty_metrics() -> Metrics:
    """Return the keys that every line has, as step 0 has them. It has a line if it is evaluated."""
    unknown = ("reward", "loss", "grad_norm", "kl", "staleness", "seconds", "logprob_gap")
    return {"step": 0, **dict.fromkeys(unknown)}


def episode_metrics(
    step: int, episodes: Sequence[Episode], stopwatch: Stopwatch, is_mix: bool
) -> Metrics:
    """Return the metrics of a step's rollout: rewards, token counts and what was left out."""
    line = empty_metrics() | {"step": step, "reward": mean(e.reward for e in episodes)}
    for task in dict.fromkeys(episode.task for episode in episodes):
        task_episodes = [episode for episode in episodes if episode.task == task]
        prefix = f"reward/{task}" if is_mix else "reward"
        line[prefix] = mean(episode.reward for episode in task_episodes)
        line |= {f"{prefix}/{name}": value for name, value in mean_rewards(task_episodes).items()}
        line |= {f"{prefix}/{key}": value for key, value in mean_extras(task_episodes).items()}
    for episode in episodes:
        for name in episode.verdicts:
            key = f"unparsed_verdicts/{name}"
            line[key] = (line.get(key) or 0) + (episode.rewards[name] is None)
    group_rewards: dict[int, set[float]] = {}
    for episode in episodes:
        if episode.reward is not None:
            group_rewards.setdefault(episode.group, set()).add(episode.reward)
    num_tokens = sum(episode.sampled_tokens for episode in episodes)
    versions = [episode.version for episode in episodes if episode.version is not None]
    return line | {
        "staleness": step - 1 - min(versions, default=step - 1),
        "episodes": len(episodes),
        "sampled_tokens": num_tokens,
        "mean_length": mean(episode.sampled_tokens for episode in episodes),
        "sampled_tokens_per_second": num_tokens / stopwatch.seconds["generate"],
        "draft_acceptance": _draft_acceptance(episodes),
        "cut_off_episodes": sum(episode.finish == "length" for episode in episodes),
        "left_out_episodes": sum(map(is_left_out, episodes)),
        "failed_rewards": sum(bool(episode.errors) for episode in episodes),
        "tied_groups": sum(len(rewards) == 1 for rewards in group_rewards.values()),
    }


def _draft_acceptance(episodes: Sequence[Episode]) -> float | None:
    """Return the share of the drafted tokens that were accepted, or None if there were none."""
    sampled = [episode for episode in episodes if isinstance(episode, ArrayEpisode)]
    num_drafted = sum(episode.num_drafted for episode in sampled)
    return sum(episode.num_accepted for episode in sampled) / num_drafted if num_drafted else None


def step_metrics(
    log: StepLog, is_mix: bool, peak_flops: float | None, seconds: float, sync_bytes: int
) -> Metrics:
    """Return a step's metrics of its rollout, its updates, its phases and its parity checks.

    The whole step took `seconds`, and sent `sync_bytes` of weights between hosts.
    """
    batch = log.batch
    assert batch is not None
    if batch.version is None:  # nothing was sampled
        line = empty_metrics() | {"step": log.step, "episodes": len(batch.episodes)}
        line["trained_tokens"] = sum(episode.sampled_tokens for episode in batch.episodes)
    else:
        line = episode_metrics(log.step, batch.episodes, batch.stopwatch, is_mix)
    line |= update_metrics(log.updates, batch.stopwatch, peak_flops)
    if log.kl is not None:
        line["kl"] = log.kl
    line |= batch.stopwatch.metrics()
    line |= {"skipped_prompts": batch.skipped_prompts, "lr": log.lr}
    if batch.unfinished is not None:
        line["unfinished_groups"] = len(batch.unfinished)
    # An update checks only the tokens of the present weights.
    in_updates = [result.parity for result, _ in log.updates if result.parity is not None]
    besides = [parity for parity in log.parities if parity is not None]
    checked = besides + in_updates
    by_key = {"logprob_gap": checked}
    if batch.is_stale:
        by_key = {"logprob_gap": in_updates, "stale_logprob_gap": besides}
    for key, parities in by_key.items():
        if parities:
            line[key] = float(np.max([parity.logprob_gap for parity in parities]))
    if checked:
        line["checked_tokens"] = sum(parity.checked_tokens for parity in checked)
        line["mismatched_tokens"] = sum(parity.mismatched_tokens for parity in checked)
    return line | {"seconds": seconds, "sync_bytes": sync_bytes}


def update_metrics(
    updates: Sequence[tuple[ForwardBackwardResult, OptimStepResult]],
    stopwatch: Stopwatch,
    peak_flops: float | None,
) -> Metrics:
    """Return means over the updates that were made, and how many were made and skipped."""
    applied = [result for result, step in updates if step.applied]
    seconds = stopwatch.seconds["update"] or 1.0
    return {
        "loss": mean(result.loss for result in applied),
        "grad_norm": mean(step.grad_norm for _, step in updates if step.applied),
        "kl": mean(result.kl for result in applied),
        "entropy": mean(result.entropy for result in applied),
        "clipped": mean(result.clipped for result in applied),
        "updates": len(applied),
        "skipped_updates": len(updates) - len(applied),
        "trained_tokens_per_second": sum(result.num_tokens for result in applied) / seconds,
        "mfu": peak_flops and sum(result.flops for result, _ in updates) / seconds / peak_flops,
    }

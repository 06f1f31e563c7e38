"""A step's line of metrics."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from rlmesh.timing import Stopwatch
from rlmesh.types import Episode, Gradient, Metrics


def elapsed(metrics: Sequence[Metrics]) -> float:
    """When the last of these steps ended, on the clock of their phases."""
    return sum(
        line.get(key) or 0 for line in metrics[-1:] for key in ("sync_started", "sync_seconds")
    )


def mean(values: Iterable[float | None]) -> float | None:
    """Of those that are not None."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def mean_rewards(episodes: Sequence[Episode]) -> dict[str, float | None]:
    """Each function's own, by its name."""
    names = {name: None for episode in episodes for name in episode.rewards}
    return {name: mean(episode.rewards.get(name) for episode in episodes) for name in names}


def before_training() -> Metrics:
    """The line of step 0, which exists for its evaluation."""
    unknown = ("reward", "loss", "grad_norm", "kl", "staleness", "seconds", "logprob_gap")
    return {"step": 0, **dict.fromkeys(unknown)}


def episode_metrics(
    step: int, episodes: Sequence[Episode], timed: Stopwatch, is_mix: bool
) -> Metrics:
    line = before_training() | {"step": step, "reward": mean(e.reward for e in episodes)}
    for task in dict.fromkeys(episode.task for episode in episodes):
        own, prefix = (
            [e for e in episodes if e.task == task],
            f"reward/{task}" if is_mix else "reward",
        )
        line[prefix] = mean(episode.reward for episode in own)
        line |= {f"{prefix}/{name}": value for name, value in mean_rewards(own).items()}
    for episode in episodes:
        for name in episode.verdicts:
            key = f"unparsed_verdicts/{name}"
            line[key] = (line.get(key) or 0) + (episode.rewards[name] is None)
    groups: dict[int, set[float]] = {}
    for episode in episodes:
        if episode.reward is not None:
            groups.setdefault(episode.group, set()).add(episode.reward)
    num_tokens = sum(episode.sampled_tokens for episode in episodes)
    versions = [episode.version for episode in episodes if episode.version is not None]
    return line | {
        "staleness": step - 1 - min(versions, default=step - 1),
        "episodes": len(episodes),
        "sampled_tokens": num_tokens,
        "sampled_tokens_per_second": num_tokens / timed.seconds["generate"],
        "cut_off_episodes": sum(episode.finish == "length" for episode in episodes),
        "left_out_episodes": sum(episode.reward is None for episode in episodes),
        "tied_groups": sum(len(rewards) == 1 for rewards in groups.values()),
    }


def update_metrics(
    gradients: Sequence[Gradient], timed: Stopwatch, peak_flops: float | None
) -> Metrics:
    """Return means over the updates that were made, and how many were made and skipped."""
    applied = [gradient for gradient in gradients if gradient.is_finite]
    seconds = timed.seconds["update"] or 1.0
    num_tokens = sum(len(part) for gradient in applied for part in gradient.trainer_logprobs)
    return {
        "loss": mean(gradient.loss for gradient in applied),
        "grad_norm": mean(gradient.norm for gradient in applied),
        "kl": mean(gradient.kl for gradient in applied),
        "entropy": mean(gradient.entropy for gradient in applied),
        "clipped": mean(gradient.clipped for gradient in applied),
        "updates": len(applied),
        "skipped_updates": len(gradients) - len(applied),
        "trained_tokens_per_second": num_tokens / seconds,
        "mfu": peak_flops and sum(gradient.flops for gradient in gradients) / seconds / peak_flops,
    }

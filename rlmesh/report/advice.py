"""Say in words when a run cannot learn."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rlmesh.config.schema import RolloutConfig
from rlmesh.report.metrics import mean
from rlmesh.types import Episode, Evaluation, Metrics

_PATIENCE = 3


class Adviser:
    """It speaks at step 1, and later once a trouble has lasted for some steps."""

    def __init__(self, config: RolloutConfig) -> None:
        self.config, self.streaks = config, Counter[str]()

    def review(self, step: int, episodes: Sequence[Episode]) -> list[str]:
        warnings = []
        for kind, trouble in (("ties", _ties(episodes)), ("cuts", self._cuts(episodes))):
            self.streaks[kind] = self.streaks[kind] + 1 if trouble else 0
            if trouble and (step == 1 or self.streaks[kind] == _PATIENCE < step):
                warnings.append(f"step {step}: {trouble}")
        return warnings

    def _cuts(self, episodes: Sequence[Episode]) -> str | None:
        cut = [episode.reward for episode in episodes if episode.finish == "length"]
        ended = mean(episode.reward for episode in episodes if episode.finish != "length")
        # Where ending earns more, the reward is already teaching the model to be brief.
        if 2 * len(cut) <= len(episodes) or (ended is not None and ended > (mean(cut) or 0)):
            return None
        return (
            f"{len(cut)} of {len(episodes)} completions were cut off, so the reward seldom sees an "
            f"ending. Raise rollout.max_tokens={self.config.max_tokens} or "
            f"rollout.max_context={self.config.max_context}, or ask for shorter answers"
        )


@dataclass
class _RewardHistory:
    steps: set[int] = field(default_factory=set)  # in which it scored a group's episodes alike
    values: set[float] = field(default_factory=set)
    is_settled: bool = False  # it has varied, or been warned of


class ConstantRewards:
    """Warns once of each reward that never tells two episodes of a group apart."""

    def __init__(self, last_step: int, is_mix: bool) -> None:
        self._last_step = last_step
        self._is_mix = is_mix
        self._histories = defaultdict[tuple[str | None, str], _RewardHistory](_RewardHistory)
        self._earlier_means = defaultdict[str, set[float]](set)

    def recall(self, metrics: Sequence[Metrics]) -> None:
        """Take in the steps before a resume. A reward whose mean has moved counts as varied."""
        self._earlier_means.clear()
        for line in metrics:
            for key, value in line.items():
                if key.startswith("reward/") and value is not None:
                    self._earlier_means[key].add(value)

    def forget(self, task: str | None) -> None:
        """Start afresh on a task whose rewards have been replaced."""
        for key in [key for key in self._histories if key[0] == task]:
            del self._histories[key]
        prefix = self._prefix(task)
        for name in [name for name in self._earlier_means if name.startswith(prefix)]:
            del self._earlier_means[name]

    def review(self, step: int, episodes: Sequence[Episode]) -> Iterator[str]:
        """Yield a warning after a few steps without variation, or at a shorter run's end."""
        groups = defaultdict[tuple[str | None, str, int], list[float]](list)
        for episode in episodes:
            for name, value in episode.rewards.items():
                if value is not None:
                    groups[episode.task, name, episode.group].append(value)
        for (task, name, _), values in groups.items():
            history = self._histories[task, name]
            if len(set(values)) > 1:
                history.is_settled = True
            elif len(values) > 1 and not history.is_settled:
                history.steps.add(step)
                history.values.add(values[0])

        for (task, name), history in self._histories.items():
            is_due = len(history.steps) >= (1 if step == self._last_step else _PATIENCE)
            if history.is_settled or not is_due:
                continue
            history.is_settled = True
            means = self._earlier_means[self._prefix(task) + name]
            if len(means) > 1 or not means <= history.values:
                continue
            label = f"reward {name} of task {task}" if self._is_mix else f"reward {name}"
            how = "within a group: it differs only between rows"
            if len(history.values) == 1:
                how = f"from {min(history.values):g}"
            yield f"step {step}: {label} has never varied {how}, so it has taught nothing"

    def _prefix(self, task: str | None) -> str:
        return f"reward/{task}/" if self._is_mix else "reward/"


def unreachable_passes(evaluation: Evaluation) -> Iterator[str]:
    """Yield a warning for each reward whose scale seems to let no episode pass.

    It gives values other than 0 and never 1, although another deciding reward does give 1.
    """
    for task in evaluation.tasks.values() or [evaluation]:
        values = {
            name: [episode.rewards.get(name) or 0 for episode in task.episodes]
            for name in task.deciding_rewards
        }
        short = [name for name in values if max(values[name], default=0) < 1]
        for name in short:
            if any(values[name]) and len(short) < len(values):
                yield (
                    f"pass@k is 0, as it needs 1 from reward {name}, which no episode earned. If "
                    "none can, scale that reward to 1 and give it a weight, a negative one for a "
                    "penalty, or set eval.pass_reward"
                )


def _ties(episodes: Sequence[Episode]) -> str | None:
    scored = [episode for episode in episodes if episode.reward is not None]
    if not scored or len({(e.group, e.reward) for e in scored}) > len({e.group for e in scored}):
        return None
    return (
        "within every group all rewards are equal, so there is nothing to learn from. For row "
        f"{scored[0].row}, {scored[0].completion!r:.200} earned {scored[0].reward}. Unless the "
        "task is solved, check the reward, give partial credit, or raise rollout.group_size"
    )

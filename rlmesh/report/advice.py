"""Warn when a run's episodes show that it cannot learn, and say what to change."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rlmesh.config.schema import RolloutConfig
from rlmesh.report.evaluation import leaves
from rlmesh.report.metrics import mean
from rlmesh.types import Episode, Evaluation, Metrics

_PATIENCE_STEPS = 3  # steps


class Adviser:
    """Warns of groups whose rewards are all tied, and of completions that are mostly cut off.

    It warns at step 1, and later once a problem has lasted for some steps in a row.
    """

    def __init__(self, config: RolloutConfig) -> None:
        self.config = config
        self._streaks = Counter[str]()  # for each kind of problem, the steps in a row with it

    def review(self, step: int, episodes: Sequence[Episode]) -> list[str]:
        """Return the warnings that are due after this step."""
        problems = {"tied": _tied_rewards(episodes), "cut off": self._cut_off_completions(episodes)}
        warnings = []
        for kind, problem in problems.items():
            self._streaks[kind] = self._streaks[kind] + 1 if problem else 0
            # A problem that has lasted since step 1 was reported then.
            has_persisted = self._streaks[kind] == _PATIENCE_STEPS and step > _PATIENCE_STEPS
            if problem and (step == 1 or has_persisted):
                warnings.append(f"step {step}: {problem}")
        return warnings

    def _cut_off_completions(self, episodes: Sequence[Episode]) -> str | None:
        """Return a warning if most completions hit the length limit, and ending earns no more."""
        cut_off = [episode.reward for episode in episodes if episode.finish == "length"]
        has_rewards = any(episode.rewards or episode.reward is not None for episode in episodes)
        if 2 * len(cut_off) <= len(episodes) or not has_rewards:
            return None
        ended_reward = mean(episode.reward for episode in episodes if episode.finish != "length")
        # Where ending earns more, the reward is already teaching the model to be brief.
        if ended_reward is not None and ended_reward > (mean(cut_off) or 0):
            return None
        return (
            f"{len(cut_off)} of {len(episodes)} completions were cut off, so the reward seldom "
            f"sees an ending. Raise rollout.max_tokens={self.config.max_tokens} or "
            f"rollout.max_context={self.config.max_context}, or ask for shorter answers"
        )


@dataclass
class _RewardHistory:
    """What has been seen of one reward of one task."""

    steps: set[int] = field(default_factory=set)  # in which it scored a group's episodes alike
    values: set[float] = field(default_factory=set)  # that it gave those groups
    is_settled: bool = False  # it has varied, or been warned of


class ConstantRewards:
    """Warns once of each reward that has never differed between two episodes of a group."""

    def __init__(self, last_step: int, is_mix: bool) -> None:
        self._last_step = last_step
        self._is_mix = is_mix
        self._histories = defaultdict[tuple[str | None, str], _RewardHistory](_RewardHistory)
        self._earlier_means = defaultdict[str, set[float]](set)

    def recall(self, metrics: Sequence[Metrics]) -> None:
        """Read the metrics from before a resume. A reward whose mean has moved counts as varied."""
        self._earlier_means.clear()
        for line in metrics:
            for key, value in line.items():
                if key.startswith("reward/") and value is not None:
                    self._earlier_means[key].add(value)

    def forget(self, task: str | None) -> None:
        """Forget the history of a task whose rewards have been replaced."""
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
            is_due = len(history.steps) >= (1 if step == self._last_step else _PATIENCE_STEPS)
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
        """Return what the keys of a task's rewards begin with in metrics.jsonl."""
        return f"reward/{task}/" if self._is_mix else "reward/"


def unreachable_passes(evaluation: Evaluation) -> Iterator[str]:
    """Yield a warning for each reward whose scale seems to let no episode pass.

    It gives values other than 0 and never 1, although another deciding reward does give 1.
    """
    for task in leaves(evaluation):
        values = {
            name: [episode.rewards.get(name) or 0 for episode in task.episodes]
            for name in task.deciding_rewards
        }
        never_full = [name for name in values if max(values[name], default=0) < 1]
        for name in never_full:
            if any(values[name]) and len(never_full) < len(values):
                yield (
                    f"pass@k is 0, as it needs 1 from reward {name}, which no episode earned. If "
                    "none can, scale that reward to 1 and give it a weight, a negative one for a "
                    "penalty, or set eval.pass_reward"
                )


def _tied_rewards(episodes: Sequence[Episode]) -> str | None:
    """Return a warning if no group has two different rewards."""
    scored = [episode for episode in episodes if episode.reward is not None]
    num_groups = len({episode.group for episode in scored})
    num_distinct = len({(episode.group, episode.reward) for episode in scored})
    if not scored or num_distinct > num_groups:
        return None
    return (
        "within every group all rewards are equal, so there is nothing to learn from. For row "
        f"{scored[0].row}, {scored[0].completion!r:.200} earned {scored[0].reward}. Unless the "
        "task is solved, check the reward, give partial credit, or raise rollout.group_size"
    )

"""The rule by which an episode passes, for pass@k and for retiring rows."""

from collections.abc import Sequence

from rlmesh.steps import RewardInfo
from rlmesh.types import Episode

_ANSWER_GRADERS = ("exact_match", "math_answer", "unit_tests")
_PENALTIES = ("length_penalty",)
_FULL_REWARD = 1.0


class PassRule:
    """An episode passes if its total reward reaches `eval.pass_reward`.

    Without that setting, it needs 1 from each built-in answer grader, or if there is none, from
    each reward that is no penalty.
    """

    def __init__(self, rewards: Sequence[RewardInfo], pass_reward: float | None) -> None:
        self.non_penalties = [r for r in rewards if r.weight >= 0 and r.built_in not in _PENALTIES]
        graders = [reward for reward in self.non_penalties if reward.built_in in _ANSWER_GRADERS]
        self.deciding: list[str] = []  # the rewards that must each give 1
        if pass_reward is None:
            self.deciding = [reward.name for reward in graders or self.non_penalties]
        self._min_total = _FULL_REWARD if pass_reward is None else pass_reward

    def passes(self, episode: Episode) -> bool | None:
        """Return whether the episode passes, or None if it was left out."""
        if episode.reward is None:
            return None
        if not self.deciding:
            return episode.reward >= self._min_total
        if episode.errors.keys() & self.deciding:
            return False
        # A None here is from a function of TRL's that does not apply to the row.
        results = {is_full_reward(episode.rewards[name]) for name in self.deciding} - {None}
        return all(results) if results else None


def is_full_reward(value: float | None) -> bool | None:
    """Return whether a reward's value passes, or None if it has no value."""
    return None if value is None else value >= _FULL_REWARD

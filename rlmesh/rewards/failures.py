"""What the failures of users' functions mean for their episodes, and for the run."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from rlmesh.errors import RunError
from rlmesh.rewards.function import RewardFunction, Signature
from rlmesh.types import Episode

logger = logging.getLogger(__name__)
_Episode = TypeVar("_Episode", bound=Episode)


class Failures:
    """Collects the failures of users' functions in one batch."""

    def __init__(self, set_reward: float | None = None) -> None:
        """`set_reward` is `rollout.reward_on_failure`."""
        self._set_reward = set_reward
        self._failed: dict[Signature, list[tuple[str, str]]] = {}
        self._returned: set[Signature] = set()
        self._given_set_reward: set[Signature] = set()  # those for whose failure it was given

    def note(self, function: Signature, kind: str, place: str, detail: object) -> None:
        """Record the outcome of one call on the row at `place`."""
        if kind == "returned":
            function.has_returned = True
            self._returned.add(function)
        else:
            self._failed.setdefault(function, []).append((f"on {place}: {detail}", kind))

    def add(self, other: "Failures") -> None:
        """Take in the outcomes that have been noted in `other`."""
        self._returned |= other._returned
        for function, failed in other._failed.items():
            self._failed.setdefault(function, []).extend(failed)

    def with_set_reward(self, episode: _Episode, functions: Sequence[RewardFunction]) -> _Episode:
        """Return an episode of the finished batch, with the set reward if that is its due.

        It is not where another reward's None leaves the episode out. Nor is it for a function that
        has failed on the whole batch, or a broken reward would never stop the run.
        """
        if self._set_reward is None or not episode.errors:
            return episode
        failed = {function.signature for function in functions if function.name in episode.errors}
        others = (f for f in functions if f.none_leaves_out and f.signature not in failed)
        if any(episode.rewards[f.name] is None for f in others) or not failed <= self._returned:
            return episode
        self._given_set_reward |= failed
        return replace(episode, reward=self._set_reward)

    def descriptions(self) -> Iterator[str]:
        """Yield one failure of each function that has any, with its traceback."""
        for function, failed in self._failed.items():
            yield f"{function.label} failed {min(failed)[0]}"

    def review(self) -> None:
        """Warn once for each function that failed. Raise RunError if one has only ever raised."""
        for function, failed in self._failed.items():
            example = min(failed)[0]
            if not function.has_returned and all(kind == "raised" for _, kind in failed):
                raise RunError(f"{function.label} raised on every episode, as {example}")
            effect = f"failed, leaving out {len(failed)} episodes"
            if function in self._given_set_reward:
                effect = (
                    f"failed for {len(failed)} episodes, to which "
                    f"rollout.reward_on_failure={self._set_reward:g} applies"
                )
            logger.warning(f"{function.label} {effect}, as {example}")

"""Episodes as the trainer and the reference take them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlmesh.types import BatchSize, Episode, Trajectory


class Example(NamedTuple):
    episode: Episode
    trajectories: list[Trajectory]  # for each of its sequences
    reference_logprobs: list[np.ndarray]  # likewise, or empty without a reference

    @staticmethod
    def sequences(examples: Sequence["Example"]) -> list[tuple["Example", Trajectory, Any]]:
        """Each with its advantage and reference. A group's first ones, with one prompt, adjoin."""
        places = [(e, n) for e in examples for n in range(len(e.trajectories))]
        return [
            (
                example,
                replace(example.trajectories[n], advantage=example.episode.advantage or 0.0),
                example.reference_logprobs[n] if example.reference_logprobs else None,
            )
            for example, n in sorted(places, key=lambda place: (place[0].episode.group, place[1]))
        ]

    @staticmethod
    def size(examples: Sequence["Example"], max_tokens: int) -> BatchSize:
        num_tokens = sum(len(t.sampled) for example in examples for t in example.trajectories)
        return BatchSize(len(examples), num_tokens, max_tokens)


def trajectories(episode: Episode, is_off_policy: bool = False) -> list[Trajectory]:
    """Only sampled tokens carry a loss."""
    found, total = [], episode.sampled_tokens
    for tokens, listed in episode.sequences if total else ():
        logprobs = np.array(listed, np.float32)  # None becomes NaN
        sampled = np.flatnonzero(~np.isnan(logprobs))
        trajectory = Trajectory(
            np.array(tokens, np.int32),
            sampled,
            logprobs[sampled],
            other_tokens=total - len(sampled),
            is_off_policy=is_off_policy,
            images=episode.images,
        )
        found.append(trajectory)
    return found


def has_reward_variance(group: Sequence[Example]) -> bool:
    return len({example.episode.reward for example in group} - {None}) > 1


def minibatches(groups: Sequence[Sequence[Example]], count: int) -> list[list[Example]]:
    """The examples that have an advantage, in up to `count` parts of whole groups."""
    used = [[e for e in group if e.episode.advantage is not None] for group in groups]
    used = [group for group in used if group]
    parts = np.array_split(np.arange(len(used)), count)
    return [[example for n in part for example in used[n]] for part in parts if len(part)]

"""The records of a step and of an evaluation, which a recipe fills in and the run reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rlmesh.samples import ArrayEpisode
from rlmesh.timing import Stopwatch
from rlmesh.types import (
    DrawnGroup,
    Episode,
    ForwardBackwardResult,
    OptimStepResult,
    Parity,
    Streaks,
)


@dataclass
class Batch:
    """The scored episodes that one step trains on."""

    step: int
    version: int | None  # the oldest weights that sampled it; None if its answers are given
    is_exact: bool  # the config's `exact`
    position: tuple[int, ...]  # afterwards: the rows drawn from each task
    skipped_prompts: int
    stopwatch: Stopwatch
    groups: list[list[ArrayEpisode]] = field(default_factory=list)
    groups_to_train: list[list[ArrayEpisode]] = field(default_factory=list)  # after resampling
    # By group, episode and sequence, where there is a KL term or a teacher.
    reference_logprobs: dict[tuple[int, int, int], np.ndarray] = field(default_factory=dict)
    unfinished: tuple[DrawnGroup, ...] | None = None  # afterwards; None without partial rollouts

    @property
    def episodes(self) -> list[ArrayEpisode]:
        return [episode for group in self.groups for episode in group]

    @property
    def is_stale(self) -> bool:
        """Whether any of it was sampled with older weights than those that its step starts from."""
        return self.version is not None and self.version < self.step - 1

    @property
    def is_off_policy(self) -> bool:
        """Whether the generator's log-probs may differ from the trainer's as the step starts."""
        return self.is_stale or not self.is_exact

    @staticmethod
    def sequences(episodes: Sequence[ArrayEpisode]) -> list[tuple[ArrayEpisode, int]]:
        """Return (episode, index in its `samples`) for every sequence, by group and then by index.

        The first sequences of a group begin with the same prompt. As neighbours they share the
        most of a forward pass.
        """
        pairs = [(episode, index) for episode in episodes for index in range(len(episode.samples))]
        return sorted(pairs, key=lambda pair: (pair[0].group, pair[1]))


@dataclass
class StepLog:
    """What happened in one step. The run sets the first five fields, and the recipe the rest."""

    step: int
    last_step: int  # nothing is sampled for a later one
    position: tuple[int, ...]  # before the step: the rows drawn from each task
    streaks: tuple[Streaks, ...] = ()  # before the step, of the tasks that retire rows
    unfinished: tuple[DrawnGroup, ...] = ()  # before the step
    lr: float | None = None
    kl: float | None = None  # the recipe's own measure, in place of the KL term's
    batch: Batch | None = None
    parities: list[Parity | None] = field(default_factory=list)  # besides those of the updates
    updates: list[tuple[ForwardBackwardResult, OptimStepResult]] = field(default_factory=list)

    @property
    def has_updated(self) -> bool:
        """Whether any optimizer step has changed the weights."""
        return any(step.applied for _, step in self.updates)


class RewardInfo(NamedTuple):
    """What pass@k needs to know of a reward."""

    name: str
    weight: float
    built_in: str | None  # its function's name, if that is of `rlmesh.rewards`


class RowTotal(NamedTuple):
    """The sum of the values of one row, such as its samples' rewards, and their number."""

    total: float
    size: int


@dataclass(frozen=True, kw_only=True)
class EvaluatedSet:
    """What an evaluation found on one set of rows."""

    task: str | None = None  # its task's name
    name: str | None = None  # its own, if it is one of several named sets
    weight: float = 1.0  # of its task in the mix
    rewards: Sequence[RewardInfo]
    episodes: list[Episode]
    answers: dict[int, dict[str, str]] = field(default_factory=dict)  # by row and column
    skipped_prompts: int = 0
    measures: dict[str, list[RowTotal]] = field(default_factory=dict)  # "loss" or "kl"

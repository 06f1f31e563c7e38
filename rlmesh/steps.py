"""The records through which a recipe and the run around it share one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlmesh.samples import ArrayEpisode
from rlmesh.timing import Stopwatch
from rlmesh.types import ForwardBackwardResult, OptimStepResult, Parity


@dataclass
class Batch:
    """The scored episodes that one step trains on."""

    step: int
    version: int  # of the weights that sampled it
    is_exact: bool
    position: tuple[int, ...]  # afterwards: the rows drawn from each task
    skipped_prompts: int
    stopwatch: Stopwatch
    groups: list[list[ArrayEpisode]] = field(default_factory=list)
    groups_to_train: list[list[ArrayEpisode]] = field(default_factory=list)  # after resampling
    # By group, episode and sequence, where there is a KL term.
    reference_logprobs: dict[tuple[int, int, int], np.ndarray] = field(default_factory=dict)

    @property
    def episodes(self) -> list[ArrayEpisode]:
        return [episode for group in self.groups for episode in group]

    @property
    def is_stale(self) -> bool:
        return self.version < self.step - 1

    @property
    def is_off_policy(self) -> bool:
        return self.is_stale or not self.is_exact

    @staticmethod
    def sequences(episodes: Sequence[ArrayEpisode]) -> list[tuple[ArrayEpisode, int]]:
        """Return each sequence as its episode and its number, in the order that shares the most.

        A group's first sequences begin with one prompt, and so come together.
        """
        places = [(episode, n) for episode in episodes for n in range(len(episode.samples))]
        return sorted(places, key=lambda place: (place[0].group, place[1]))


@dataclass
class StepLog:
    """The run says which step it is, and the recipe fills in the rest as it goes."""

    step: int
    last_step: int  # nothing is sampled for a later one
    position: tuple[int, ...]  # before the step: the rows drawn from each task
    lr: float | None = None
    batch: Batch | None = None
    parities: list[Parity | None] = field(default_factory=list)  # besides those of the updates
    updates: list[tuple[ForwardBackwardResult, OptimStepResult]] = field(default_factory=list)

    @property
    def has_updated(self) -> bool:
        return any(step.applied for _, step in self.updates)

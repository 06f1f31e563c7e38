"""Split a batch into micro-batches, and those across the data-parallel ranks."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from rlmesh.types import Trajectory


def added_positions(trajectories: Sequence[Trajectory], index: int) -> range:
    """Return the positions of a trajectory's inputs that it does not share with the one before.

    The shared prefix may be a system message, a group's prompt, or part of an answer too. The last
    sampled token is only ever a target, and never an input.
    """
    current = trajectories[index]
    if index == 0:
        return range(current.last_sampled)
    previous = trajectories[index - 1]
    length = min(current.last_sampled, previous.last_sampled)
    differs = current.tokens[:length] != previous.tokens[:length]
    if current.images != previous.images:  # equal image tokens then stand for different images
        differs |= current.tokens[:length] == (current.images or previous.images)[0].token
    return range(differs.argmax() if differs.any() else length, current.last_sampled)


def microbatches(trajectories: Sequence[Trajectory], max_tokens: int) -> Iterator[slice]:
    """Yield slices of the trajectories with at most `max_tokens` inputs and as many targets.

    A trajectory that is longer than that gets a micro-batch of its own.
    """
    start = 0
    num_inputs = 0
    num_targets = 0
    for index, trajectory in enumerate(trajectories):
        num_inputs += len(added_positions(trajectories, index))
        num_targets += trajectory.num_sampled
        if index > start and max(num_inputs, num_targets) > max_tokens:
            yield slice(start, index)
            start = index
            num_inputs = trajectory.last_sampled
            num_targets = trajectory.num_sampled
    if trajectories:
        yield slice(start, len(trajectories))


def split_across_ranks(
    trajectories: Sequence[Trajectory], max_tokens: int, num_ranks: int
) -> list[list[slice]]:
    """Return each rank's micro-batches. Ranks get consecutive shares with about as many tokens.

    All ranks get equally many micro-batches, because FSDP and the experts' all-to-all need every
    rank in every pass. So a rank's last ones may be empty.
    """
    sizes = np.array([len(added_positions(trajectories, n)) for n in range(len(trajectories))])
    midpoints = sizes.cumsum() - sizes / 2
    boundaries = np.searchsorted(midpoints, sizes.sum() * np.arange(1, num_ranks) / num_ranks)
    shares = []
    for first, end in pairwise([0, *boundaries.tolist(), len(trajectories)]):
        parts = microbatches(trajectories[first:end], max_tokens)
        shares.append([slice(first + part.start, first + part.stop) for part in parts])
    num_passes = max(map(len, shares))
    return [share + [slice(0, 0)] * (num_passes - len(share)) for share in shares]

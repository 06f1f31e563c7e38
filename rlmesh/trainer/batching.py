"""Cut a batch into micro-batches, and split those across the data-parallel ranks."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from rlmesh.types import Trajectory


def added_positions(trajectories: Sequence[Trajectory], index: int) -> range:
    """Return the positions of a trajectory's inputs that it does not share with the one before.

    What is shared may be a system message, a group's prompt, or some of an answer too. The last
    sampled token is only ever a target.
    """
    this = trajectories[index]
    if index == 0:
        return range(this.last_sampled)
    previous = trajectories[index - 1]
    length = min(this.last_sampled, previous.last_sampled)
    differs = this.tokens[:length] != previous.tokens[:length]
    if this.images != previous.images:
        differs |= this.tokens[:length] == (this.images or previous.images)[0].token
    return range(differs.argmax() if differs.any() else length, this.last_sampled)


def microbatches(trajectories: Sequence[Trajectory], max_tokens: int) -> Iterator[slice]:
    """Yield runs of at most `max_tokens` inputs and as many targets. A longer one goes alone."""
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
    """Return each rank's micro-batches. The ranks get consecutive shares of about equal work.

    All get equally many, because FSDP and the experts' all-to-all need every rank in every pass.
    So a rank's last ones may be empty.
    """
    sizes = np.array([len(added_positions(trajectories, n)) for n in range(len(trajectories))])
    middles = sizes.cumsum() - sizes / 2
    inner_edges = np.searchsorted(middles, sizes.sum() * np.arange(1, num_ranks) / num_ranks)
    shares = []
    for first, end in pairwise([0, *inner_edges.tolist(), len(trajectories)]):
        parts = microbatches(trajectories[first:end], max_tokens)
        shares.append([slice(first + part.start, first + part.stop) for part in parts])
    num_passes = max(map(len, shares))
    return [share + [slice(0, 0)] * (num_passes - len(share)) for share in shares]

"""Split a batch into micro-batches, and those across the data-parallel ranks."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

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


def microbatches(trajectories: Sequence[Trajectory], max_tokens: int) -> list[slice]:
    """Cut the trajectories into the fewest slices with at most `max_tokens` inputs and targets.

    The slices are about equally large. A trajectory that is longer than that goes alone.
    """
    sizes = [
        (len(added_positions(trajectories, index)), trajectory.last_sampled, trajectory.num_sampled)
        for index, trajectory in enumerate(trajectories)
    ]

    def starts(limit: int) -> list[int]:
        found = []
        num_inputs = num_targets = limit + 1
        for index, (num_added, num_alone, num_sampled) in enumerate(sizes):
            num_inputs += num_added
            num_targets += num_sampled
            if max(num_inputs, num_targets) > limit:
                found.append(index)
                num_inputs = num_alone
                num_targets = num_sampled
        return found

    fewest = len(starts(max_tokens))
    limit = bisect_left(range(max_tokens), True, key=lambda limit: len(starts(limit)) <= fewest)
    return [slice(*bounds) for bounds in pairwise([*starts(limit), len(trajectories)])]


def split_across_ranks(
    trajectories: Sequence[Trajectory], max_tokens: int, num_ranks: int
) -> list[list[slice]]:
    """Return each rank's micro-batches, which are those of one rank, dealt in turn.

    All ranks get equally many, because FSDP and the experts' all-to-all need every rank in every
    pass. So a rank's last one may be empty.
    """
    parts = microbatches(trajectories, max_tokens)
    parts += [slice(0, 0)] * (-len(parts) % num_ranks)
    return [parts[rank::num_ranks] for rank in range(num_ranks)]

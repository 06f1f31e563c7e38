"""The actor whose memory holds the state of a host's trainer ranks, and outlives them.

It loads torch only when it has to write a checkpoint.
"""

import os
import pickle
from pathlib import Path
from typing import NamedTuple

from monarch.actor import Actor, endpoint

from rlmesh.placement.host_memory import free_host_bytes

NUM_BUFFERS = 2  # for each rank, so that one is whole while the other is written


class RankState(NamedTuple):
    """The size of one rank's state."""

    num_bytes: int
    pickled_layout: bytes  # a `StateLayout`


class KeeperActor(Actor):
    """Owns anonymous files, which the ranks map and fill."""

    @endpoint
    async def allocate(
        self, states: dict[int, RankState], planned_spare_bytes: int | None
    ) -> dict[int, list[str]] | None:
        """Return each rank's files, or None if they would take over half of the spare memory."""
        spare_bytes = free_host_bytes()
        if planned_spare_bytes is not None:
            spare_bytes = min(spare_bytes, planned_spare_bytes)
        if NUM_BUFFERS * sum(state.num_bytes for state in states.values()) > spare_bytes // 2:
            return None
        self._states = states
        self._files = {
            rank: [_anonymous_file(state.num_bytes) for _ in range(NUM_BUFFERS)]
            for rank, state in states.items()
        }
        return self._files

    @endpoint
    async def save(
        self, buffer: int, kinds: list[str], folder: Path
    ) -> dict[str, list[int]] | OSError:
        """Write the files that the ranks would, from that buffer of each. An error is returned."""
        from rlmesh.trainer import state
        from rlmesh.weights.shared_memory import SharedRegion

        files: dict[str, list[int]] = {}
        try:
            for rank, (num_bytes, pickled_layout) in self._states.items():
                memory = SharedRegion(num_bytes, self._files[rank][buffer]).map()
                files |= state.save(pickle.loads(pickled_layout).views(memory, kinds), folder, rank)
        except OSError as error:
            return error
        return files


def _anonymous_file(num_bytes: int) -> str:
    descriptor = os.memfd_create("rlmesh-state")
    os.posix_fallocate(descriptor, 0, num_bytes)
    return f"/proc/{os.getpid()}/fd/{descriptor}"

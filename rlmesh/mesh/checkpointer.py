"""One trainer rank's part of a checkpoint."""

import mmap
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path

import torch

from rlmesh.models.fp8 import requantize
from rlmesh.models.state_dict import deduplicated, sharded_state_dict, trainable_only
from rlmesh.parallel.sharded_tensor import ShardedTensor
from rlmesh.store.checkpoints import Checkpoint, Files
from rlmesh.trainer.flat_state import State, StateLayout
from rlmesh.trainer.trainer import Trainer
from rlmesh.weights.shared_memory import SharedRegion
from rlmesh.weights.transfer import Publisher


def kinds_of(versions: list[int]) -> list[str]:
    """Name the kinds of tensor in a checkpoint that has these earlier versions."""
    return ["master", "moment1", "moment2", *(f"version{version}" for version in versions)]


class RankCheckpointer:
    """Saves and restores a rank's master weights, Adam's moments and published versions."""

    def __init__(self, trainer: Trainer, publisher: Publisher, num_versions: int) -> None:
        self._decoder = trainer.decoder
        self._optimizer = trainer.optimizer
        self._publisher = publisher
        self._rank = self._decoder.ranks.world.rank
        self._moments = [self._optimizer.sharded_moments(order) for order in (1, 2)]
        self._num_versions = num_versions
        self._buffers: list[list[dict[str, ShardedTensor]]] = []  # each has a list of the kinds

    @cached_property
    def layout(self) -> StateLayout:
        """That of a buffer with room for as many earlier versions as there can be."""
        return StateLayout.of(self._state(list(range(self._num_versions - 1))))

    def save(self, folder: Path, versions: list[int]) -> tuple[int, Files]:
        """Write this rank's files. Return the number of optimizer steps, and the files' checksums.

        It reads the trainer's own memory. So it may run beside a forward or backward pass, but not
        beside an optimizer step.
        """
        from rlmesh.trainer import state  # slow to import, and the other roles never need it

        return self._optimizer.num_steps, state.save(self._state(versions), folder, self._rank)

    def map_buffers(self, files: list[str]) -> None:
        """Map a keeper's files, each of which has room for the `layout`."""
        kinds = kinds_of(list(range(self._num_versions - 1)))
        for file in files:
            memory = SharedRegion(self.layout.num_bytes, file).map()
            memory[:: mmap.PAGESIZE] = 0  # so that no copy waits for page faults
            self._buffers.append(list(self.layout.views(memory, kinds).values()))

    def copy(self, buffer: int, versions: list[int]) -> int:
        """Copy what `save` would write into a buffer, and return the number of optimizer steps."""
        device = self._decoder.device
        kinds = zip(self._buffers[buffer], self._state(versions).values(), strict=False)
        with nullcontext() if device.type == "cpu" else torch.Stream(device):
            for targets, sources in kinds:
                for name, source in sources.items():
                    targets[name].tensor.copy_(source.tensor)
        return self._optimizer.num_steps

    def restore(self, checkpoint: Checkpoint, versions: list[int]) -> None:
        """Load the checkpoint in place. All ranks must call this together."""
        from rlmesh.trainer import state

        self._optimizer.num_steps = checkpoint.updates
        masters = trainable_only(sharded_state_dict(self._decoder), self._decoder.spec)
        kinds = [masters, *self._moments, *map(self._publisher.copy_of, versions)]
        state.load(dict(zip(kinds_of(versions), kinds, strict=True)), checkpoint.path)
        requantize(self._decoder)

    def _state(self, versions: list[int]) -> State:
        """Return the rows that this rank, and no other, is to save."""
        kinds = [
            self._publisher.masters,
            *map(deduplicated, self._moments),
            *map(self._publisher.copy_of, versions),
        ]
        return dict(zip(kinds_of(versions), kinds, strict=True))

"""One trainer rank's part of a checkpoint."""

from pathlib import Path

from rlmesh.models.fp8 import requantize
from rlmesh.models.state_dict import deduplicated, sharded_state_dict, trainable_only
from rlmesh.parallel.sharded_tensor import ShardedTensor
from rlmesh.store.checkpoints import Checkpoint, Files
from rlmesh.trainer.trainer import Trainer
from rlmesh.weights.transfer import Publisher


class RankCheckpointer:
    """Saves and restores a rank's master weights, Adam's moments and published versions."""

    def __init__(self, trainer: Trainer, publisher: Publisher) -> None:
        self._decoder = trainer.decoder
        self._optimizer = trainer.optimizer
        self._publisher = publisher
        self._rank = self._decoder.ranks.world.rank
        self._moments = {f"moment{n}": self._optimizer.sharded_moments(n) for n in (1, 2)}

    def save(self, folder: Path, versions: list[int]) -> tuple[int, Files]:
        """Write this rank's files. Return the number of optimizer steps, and the files' checksums.

        It reads the trainer's own memory. So it may run beside a forward or backward pass, but not
        beside an optimizer step.
        """
        from rlmesh.trainer import state  # slow to import, and the other roles never need it

        moments = {name: deduplicated(shards) for name, shards in self._moments.items()}
        tensors = {"master": self._publisher.masters, **moments, **self._version_copies(versions)}
        return self._optimizer.num_steps, state.save(tensors, folder, self._rank)

    def restore(self, checkpoint: Checkpoint, versions: list[int]) -> None:
        """Load the checkpoint in place. All ranks must call this together."""
        from rlmesh.trainer import state

        self._optimizer.num_steps = checkpoint.updates
        masters = trainable_only(sharded_state_dict(self._decoder), self._decoder.spec)
        tensors = {"master": masters, **self._moments, **self._version_copies(versions)}
        state.load(tensors, checkpoint.path)
        requantize(self._decoder)

    def _version_copies(self, versions: list[int]) -> dict[str, dict[str, ShardedTensor]]:
        return {f"version{version}": self._publisher.copy_of(version) for version in versions}

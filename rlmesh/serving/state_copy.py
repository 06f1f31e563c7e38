"""The driver's side of the copy of the trainer's state that is kept in the hosts' memory."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from rlmesh.errors import RunError
from rlmesh.mesh.checkpointer import kinds_of
from rlmesh.mesh.keeper import NUM_BUFFERS, KeeperActor
from rlmesh.mesh.processes import Cluster, Processes
from rlmesh.placement.placement import Placement
from rlmesh.placement.roles import DeviceSlot
from rlmesh.serving.trainer import TrainerMesh
from rlmesh.store.checkpoints import Files

logger = logging.getLogger(__name__)


class StateCopy:
    """A keeper on each of the trainer's hosts. Creating this spawns them.

    A keeper that fails ends the copying, and nothing else.
    """

    def __init__(self, placement: Placement, cluster: Cluster, trainer: TrainerMesh) -> None:
        self._placement = placement
        self._trainer = trainer
        self._host_of_rank = [slot.host for slot in trainer.mesh.role.device_slots]
        self._hosts = sorted(set(self._host_of_rank))
        advice = "set faults.state_copy=False"
        self._processes = Processes("keeper", self._hosts, cluster, False, advice)
        self._keepers = self._processes.spawn(KeeperActor)
        self._preparing: asyncio.Task[None] | None = None
        self._is_prepared = False
        self._whole_buffer = 0
        self._processes.failure.add_done_callback(self._warn_of_failure)

    @property
    def is_ready(self) -> bool:
        return self._is_prepared and not self._processes.failure.done()

    @property
    def is_reachable(self) -> bool:
        return self.is_ready and not self._processes.has_lost_host

    def prepare(self) -> None:
        """Begin to allocate the memory, while the trainer, which must be up, goes on."""
        self._preparing = asyncio.create_task(self._prepare())

    async def update(self, versions: list[int]) -> int:
        """Copy the masters, the moments and `versions`, and return Adam's steps.

        If this raises, the last copy is still whole.
        """
        buffer = (self._whole_buffer + 1) % NUM_BUFFERS
        num_updates = await self._trainer.copy_state(buffer, versions)
        self._whole_buffer = buffer
        return num_updates

    async def save(self, folder: Path, versions: list[int]) -> Files:
        """Write the last copy, which has these `versions`, as the trainer would have."""
        arguments = (self._whole_buffer, kinds_of(versions), folder)
        parts = await self._processes.call(self._keepers, lambda a: a.save, lambda _: arguments)
        if errors := [part for part in parts if isinstance(part, OSError)]:
            raise errors[0]
        return {name: check for files in parts for name, check in files.items()}

    async def stop(self) -> None:
        self._processes.failure.remove_done_callback(self._warn_of_failure)
        if self._preparing is not None:
            self._preparing.cancel()
        await self._processes.stop()

    async def _prepare(self) -> None:
        with suppress(RunError):  # the supervisor hears of the trainer's, and of a lost host
            states = await self._trainer.state_sizes()
            # The plan knows a CPU's memory, of which the ranks have not yet taken all theirs.
            spare = self._placement.spare_bytes()

            def arguments(index: int) -> tuple[object, ...]:
                host = self._hosts[index]
                own = [rank for rank, at in enumerate(self._host_of_rank) if at == host]
                return {rank: states[rank] for rank in own}, spare.get(DeviceSlot(host, None))

            by_host = await self._processes.call(self._keepers, lambda a: a.allocate, arguments)
            if None in by_host:
                logger.info(
                    "Host memory has no room for copies of the trainer's state, so after a fault "
                    "of the trainer the run goes back to its last checkpoint."
                )
                self._processes.failure.remove_done_callback(self._warn_of_failure)
                await self._processes.stop()
                return
            await self._processes.mark_started()
            files = {rank: own for by_rank in by_host for rank, own in by_rank.items()}
            self._is_prepared = await self._trainer.map_state_buffers(files)

    def _warn_of_failure(self, failure: asyncio.Future[RunError]) -> None:
        logger.warning(f"{failure.result()}; this trainer's state is no longer copied to memory")

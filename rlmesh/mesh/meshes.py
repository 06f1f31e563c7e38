"""The driver's side of the roles: start them, call them, stop them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import monarch.actor
import numpy as np

from rlmesh.contracts import BatchSize, Gradient, Sampling, Trajectory
from rlmesh.errors import Fault, RunError
from rlmesh.mesh.actors import CheckpointActor
from rlmesh.mesh.faults import Keeper, Retries
from rlmesh.mesh.placement import Placement
from rlmesh.mesh.processes import Processes, Site
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.mesh.router import Router
from rlmesh.mesh.seating import Role
from rlmesh.mesh.versions import Versions
from rlmesh.report.checkpoints import Checkpoint, Files
from rlmesh.weights import store
from rlmesh.weights.transfer import Route

_QUEUED_BATCHES = 2  # a replica is given this many times the sequences that it runs at once
_log = logging.getLogger(__name__)


def _log_fault(failure: Any) -> None:
    """Monarch's own hook raises KeyboardInterrupt. Instead, the call that meets a fault raises."""
    _log.debug("%s", failure)


class Meshes:
    """Generators and the reference are replaced as they fail. Any other failure sets `lost`."""

    def __init__(self, placement: Placement, site: Site, retries: Retries) -> None:
        monarch.actor.unhandled_fault_hook = _log_fault
        self.placement, self.site, self._retries = placement, site, retries
        self.lost: asyncio.Future[RunError] = asyncio.get_running_loop().create_future()
        self.trainer = RoleMesh(placement.roles[0], site)
        self.versions = Versions(self.trainer, placement.num_versions)
        self.router = Router(self.versions, _QUEUED_BATCHES * placement.limits.max_sequences)
        self.is_up = False
        self._savers = self.trainer.processes.spawn(CheckpointActor)
        self._keepers: list[Keeper] = []
        self._reference: RoleMesh | None = None  # while it is up
        self._scoring = asyncio.Lock()  # so that no call's time limit runs while it waits its turn
        self._started = AsyncExitStack()
        self._depend_on(self.trainer.processes, self.trainer.stop)

    async def start(self, checkpoint: Checkpoint | None) -> None:
        """When this returns, every role is up and the staleness window's versions are published."""
        placement, generators = self.placement, self.placement.roles_of("generator")
        route = asyncio.get_running_loop().create_future()

        async def start(mesh: RoleMesh) -> None:
            await mesh.start(placement, await asyncio.shield(route))

        for role in placement.roles[1:]:
            self._keep(role, start)
        between_hosts = len(self.site.hosts) > 1
        route.set_result(Route(await self._start_store(), generators[0].sharding, between_hosts))
        await start(self.trainer)
        step = checkpoint.progress.step if checkpoint else 0
        if checkpoint is not None:
            earlier = [v for v in checkpoint.versions if v > step - placement.num_versions]
            await self.trainer.call("restore", checkpoint, earlier)
            for version in earlier:
                self.versions.kept[version] = await self.versions.publish_whole(version)
        await self.sync_weights(step)
        await self.router.until(
            lambda: len(self.router.replicas) == len(generators) and not self.roles_down()
        )
        self.is_up = True

    def lose(self, reason: Any) -> None:
        if not self.lost.done():
            self.lost.set_result(reason)

    def roles_down(self) -> list[str]:
        return [keeper.mesh.role.name for keeper in self._keepers if not keeper.is_up]

    async def reference_logprobs(
        self, trajectories: list[Trajectory], temperature: float
    ) -> list[np.ndarray]:
        """It waits for a reference that is being replaced."""
        async with self._scoring:
            while True:
                await self.router.until(
                    lambda: (
                        self._reference is not None and not self._reference.processes.lost.done()
                    )
                )
                assert self._reference is not None
                with suppress(Fault):
                    return (await self._reference.call("score", trajectories, temperature))[0]

    async def backward(
        self,
        trajectories: list[Trajectory],
        reference_logprobs: list[np.ndarray] | None,
        sampling: Sampling,
        size: BatchSize,
    ) -> Gradient:
        arguments = (trajectories, reference_logprobs, sampling, size)
        return (await self.trainer.call("backward", *arguments))[0]

    async def rescore(
        self, trajectories: list[Trajectory], sampling: Sampling, version: int
    ) -> list[np.ndarray]:
        return (await self.trainer.call("rescore", trajectories, sampling, version))[0]

    async def apply(self, lr: float) -> None:
        await self.trainer.call("apply", lr)

    async def sync_weights(self, version: int) -> None:
        """A replica that is at work takes the new version later, when a group needs it."""
        await self.versions.publish(version)
        await self.router.spread(version)

    async def save(self, folder: Path, versions: list[int]) -> tuple[int, Files]:
        """Write the trainer's tensors. Returns the number of its updates, and the files."""
        parts = await self.trainer.processes.call(
            self._savers, "save", lambda _: (folder, versions)
        )
        if errors := [part for part in parts if isinstance(part, OSError)]:
            raise errors[0]
        return parts[0][0], {name: check for _, files in parts for name, check in files.items()}

    @asynccontextmanager
    async def profiled(self, wanted: bool) -> AsyncIterator[None]:
        """Save a trace of each rank's work in logs/, unless that work fails."""
        meshes = [self.trainer, *(k.mesh for k in self._keepers if k.is_up)] if wanted else []

        def trace(mesh: RoleMesh, rank: int) -> list[Path]:
            return [self.site.logs / f"trace-{mesh.role.name}-rank{rank}.json.gz"]

        await asyncio.gather(*(mesh.call("start_profile") for mesh in meshes))
        yield
        await asyncio.gather(*(m.call_each("save_profile", partial(trace, m)) for m in meshes))

    async def export(self, folder: Path, chat_template: str | None, in_fp8: bool) -> None:
        await self.trainer.call("export", folder, chat_template, in_fp8)

    async def stop(self) -> None:
        """The generators go first, as they have the trainer's memory mapped."""
        await asyncio.gather(*(keeper.stop() for keeper in self._keepers))
        await self._started.aclose()

    def _keep(self, role: Role, start: Callable[[RoleMesh], Awaitable[None]]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) is not None:
                self.lose(error)

        serve = self.router.serve if role.kind == "generator" else self._serve_reference
        self._keepers.append(
            Keeper(partial(RoleMesh, role, self.site), start, serve, self._retries)
        )
        self._keepers[-1].task.add_done_callback(ended)

    async def _serve_reference(self, mesh: RoleMesh) -> None:
        self._reference = mesh
        self.router.notify()
        await asyncio.Future()

    def _depend_on(self, processes: Processes, stop: Callable[[], Awaitable[None]]) -> None:
        processes.lost.add_done_callback(lambda lost: self.lose(lost.result()))
        self._started.push_async_callback(stop)

    async def _start_store(self) -> store.Store | None:
        if not store.is_installed():
            return None
        if len(self.site.hosts) == 1:  # it will hold handles only, and needs no process of its own
            return await store.Store.start(self.trainer.processes.procs[0].slice(ranks=slice(1)))
        volumes = Processes("store", None, self.site, True, "lower rollout.staleness")
        self._depend_on(volumes, volumes.stop)
        started = await store.Store.start(volumes.procs[0])
        await volumes.mark_started()
        return started

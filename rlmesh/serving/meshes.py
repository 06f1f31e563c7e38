"""The driver's side of the roles: start them, call them, stop them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import monarch.actor
import numpy as np

from rlmesh.errors import Fault, RunError
from rlmesh.mesh.actors import CheckpointActor
from rlmesh.mesh.faults import Launcher, Restarter, Retries
from rlmesh.mesh.processes import Processes, Site
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.placement.placement import Placement
from rlmesh.serving.pool import ReplicaPool
from rlmesh.serving.reference import ReferenceMesh
from rlmesh.serving.router import Router
from rlmesh.serving.versions import FixedVersion, Versions
from rlmesh.store.checkpoints import Checkpoint, Files
from rlmesh.types import BatchSize, Gradient, Sampling, Trajectory
from rlmesh.weights import store
from rlmesh.weights.transfer import Route

logger = logging.getLogger(__name__)


_QUEUED_BATCHES = 2  # a replica is given this many times the sequences that it runs at once
_SPREAD_S = 5


def _log_fault(failure: Any) -> None:
    """Monarch's own hook raises KeyboardInterrupt. Instead, the call that meets a fault raises."""
    logger.debug("%s", failure)


class Meshes:
    """Generators, judges and the reference are replaced. Any other failure sets `lost`."""

    def __init__(self, placement: Placement, site: Site, retries: Retries) -> None:
        monarch.actor.unhandled_fault_hook = _log_fault
        self.placement, self.site, self._retries = placement, site, retries
        self.lost: asyncio.Future[RunError] = asyncio.get_running_loop().create_future()
        self.trainer = RoleMesh(placement.roles[0], site)
        self.versions = Versions(self.trainer, placement.num_versions)
        self.pools: dict[str, ReplicaPool] = {}
        self.is_up = False
        self._savers = self.trainer.processes.spawn(CheckpointActor)
        self._reference: ReferenceMesh | None = None
        self._started = AsyncExitStack()
        self._depend_on(self.trainer.processes, self.trainer.stop)

    async def start(self, checkpoint: Checkpoint | None) -> None:
        """When this returns, every role is up and the staleness window's versions are published."""
        placement, generators = self.placement, self.placement.roles_of("generator")
        route = asyncio.get_running_loop().create_future()

        async def start(mesh: RoleMesh) -> None:
            await mesh.start(placement, await asyncio.shield(route))

        launcher = Launcher(self.site, start, self._retries)
        for name in ("generator", *placement.judges):
            roles = [role for role in placement.roles if role.pool == name]
            capacity = _QUEUED_BATCHES * placement.seen_by(roles[0]).limits.max_sequences
            router = Router(FixedVersion() if roles[0].judge else self.versions, capacity)
            self.pools[name] = ReplicaPool(roles, router, launcher, self.lose)
        for role in placement.roles_of("reference"):
            self._reference = ReferenceMesh(role, launcher, self.lose)
        between_hosts = len(self.site.hosts) > 1
        route.set_result(Route(await self._start_store(), generators[0].sharding, between_hosts))
        await start(self.trainer)
        step = checkpoint.progress.step if checkpoint else 0
        if checkpoint is not None:
            earlier = [v for v in checkpoint.versions if v > step - placement.num_versions]
            await self.trainer.call("restore", checkpoint, earlier)
            for version in earlier:
                self.versions.kept[version] = await self.versions.publish_whole(version)
        await self.versions.publish(step)
        self.pools["generator"].router.notify()
        for pool in self.pools.values():
            await pool.settled()
        if self._reference is not None:
            await self._reference.up()
        self.is_up = True

    def lose(self, reason: Any) -> None:
        if not self.lost.done():
            self.lost.set_result(reason)

    def roles_down(self) -> list[str]:
        return [restarter.role.name for restarter in self._restarters if not restarter.is_up]

    @property
    def present_placement(self) -> Placement:
        roles = [self.trainer.role, *(restarter.role for restarter in self._restarters)]
        return replace(self.placement, roles=roles)

    async def reference_logprobs(
        self, trajectories: list[Trajectory], temperature: float
    ) -> list[np.ndarray]:
        assert self._reference is not None
        return await self._reference.score(trajectories, temperature)

    async def backward(
        self,
        trajectories: list[Trajectory],
        reference_logprobs: list[np.ndarray] | None,
        sampling: Sampling,
        size: BatchSize,
    ) -> Gradient:
        arguments = (trajectories, reference_logprobs, sampling, size)
        return (await self.trainer.call("backward", *arguments))[0]

    async def logprobs(
        self, trajectories: list[Trajectory], sampling: Sampling
    ) -> list[np.ndarray]:
        return (await self.trainer.call("logprobs", trajectories, sampling))[0]

    async def rescore(
        self, trajectories: list[Trajectory], sampling: Sampling, version: int
    ) -> list[np.ndarray]:
        return (await self.trainer.call("rescore", trajectories, sampling, version))[0]

    async def apply(self, lr: float) -> None:
        await self.trainer.call("apply", lr)

    async def spread(self, version: int) -> None:
        """Wait for the idle replicas to load it, but not for one that may be hung."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.pools["generator"].router.spread(version), _SPREAD_S)

    async def save(self, folder: Path, versions: list[int]) -> tuple[int, Files]:
        """Write the trainer's tensors. Returns the number of its updates, and the files."""
        parts = await self.trainer.processes.call_aside(self._savers, "save", folder, versions)
        if errors := [part for part in parts if isinstance(part, OSError)]:
            raise errors[0]
        return parts[0][0], {name: check for _, files in parts for name, check in files.items()}

    @asynccontextmanager
    async def profiled(self, wanted: bool) -> AsyncIterator[None]:
        """Save a trace of each rank's work in logs/, unless that work fails."""
        meshes = [self.trainer, *(k.mesh for k in self._restarters if k.is_up)] if wanted else []

        def trace(mesh: RoleMesh, rank: int) -> list[Path]:
            return [self.site.logs / f"trace-{mesh.role.name}-rank{rank}.json.gz"]

        async def on_each(call: Callable[[RoleMesh], Awaitable[Any]]) -> None:
            for outcome in await asyncio.gather(*map(call, meshes), return_exceptions=True):
                if isinstance(outcome, Exception) and not isinstance(outcome, Fault):
                    raise outcome

        await on_each(lambda mesh: mesh.call("start_profile"))
        yield
        await on_each(lambda mesh: mesh.call_each("save_profile", partial(trace, mesh)))
        if wanted:
            logger.info(f"The profiler's traces: {self.site.logs / 'trace-*.json.gz'}")

    async def export(
        self,
        folder: Path,
        chat_template: str | None,
        in_fp8: bool,
        step: int,
        end_tokens: Sequence[int],
    ) -> None:
        await self.trainer.call("export", folder, chat_template, in_fp8, step, end_tokens)

    async def stop(self) -> None:
        """The generators go first, as they have the trainer's memory mapped."""
        self.lose(Fault("the meshes have been stopped"))  # so that no pool grows meanwhile
        reference = [self._reference.stop()] if self._reference else []
        await asyncio.gather(*(pool.stop() for pool in self.pools.values()), *reference)
        await self._started.aclose()

    @property
    def _restarters(self) -> list[Restarter]:
        replicas = [member.restarter for pool in self.pools.values() for member in pool.members]
        return replicas + ([self._reference.restarter] if self._reference else [])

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

"""The driver's side of the roles: start them, call them, stop them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlmesh.errors import Fault, RunError
from rlmesh.mesh.faults import Launcher, Restarter, RetryBudget
from rlmesh.mesh.processes import Cluster, Processes
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.placement.placement import Placement
from rlmesh.serving.guard import WeightsGuard
from rlmesh.serving.pool import ReplicaPool
from rlmesh.serving.reference import ReferenceMesh
from rlmesh.serving.router import RequestGroup, Router
from rlmesh.serving.trainer import TrainerMesh
from rlmesh.serving.versions import FixedVersion, Versions
from rlmesh.store.checkpoints import Checkpoint
from rlmesh.weights import store
from rlmesh.weights.transfer import TransferConfig

logger = logging.getLogger(__name__)


_QUEUED_BATCHES = 2  # a replica is given this many times the sequences that it runs at once
_LOAD_PATIENCE_S = 5


class Meshes:
    """Generators, judges and the reference are replaced. Any other failure sets `lost`."""

    def __init__(self, placement: Placement, cluster: Cluster, retries: RetryBudget) -> None:
        self.placement, self.cluster, self.retries = placement, cluster, retries
        self.failure: asyncio.Future[RunError] = asyncio.get_running_loop().create_future()
        self.trainer = TrainerMesh(placement, cluster)
        self.versions = Versions(self.trainer.mesh, placement.num_versions)
        self.pools: dict[str, ReplicaPool] = {}
        self.is_up = False
        self.guard = WeightsGuard()
        self.reference: ReferenceMesh | None = None
        self._started = AsyncExitStack()
        self._depend_on(self.trainer.mesh.processes, self.trainer.mesh.stop)

    async def start(self, checkpoint: Checkpoint | None) -> None:
        """When this returns, every role is up and the staleness window's versions are published."""
        placement, generators = self.placement, self.placement.roles_of("generator")
        route = asyncio.get_running_loop().create_future()

        async def start(mesh: RoleMesh) -> None:
            await mesh.start(placement, await asyncio.shield(route))

        launcher = Launcher(self.cluster, start, self.retries)
        for name in ("generator", *placement.judges):
            roles = [role for role in placement.roles if role.pool == name]
            capacity = _QUEUED_BATCHES * placement.for_role(roles[0]).limits.max_sequences
            router = Router(FixedVersion() if roles[0].judge else self.versions, capacity)
            self.pools[name] = ReplicaPool(roles, router, launcher, self.fail)
        for role in placement.roles_of("reference"):
            self.reference = ReferenceMesh(role, launcher, self.fail)
        between_hosts = len(self.cluster.hosts) > 1
        route.set_result(
            TransferConfig(await self._start_store(), generators[0].sharding, between_hosts)
        )
        await start(self.trainer.mesh)
        step = checkpoint.progress.step if checkpoint else 0
        if checkpoint is not None:
            earlier = [v for v in checkpoint.versions if v > step - placement.num_versions]
            await self.trainer.restore(checkpoint, earlier)
            for version in earlier:
                self.versions.kept[version] = await self.versions.publish_full(version)
        await self.versions.publish(step)
        self.pools["generator"].router.notify()
        for pool in self.pools.values():
            await pool.wait_until_settled()
        if self.reference is not None:
            await self.reference.up()
        self.is_up = True

    def fail(self, reason: Any) -> None:
        if not self.failure.done():
            self.failure.set_result(reason)

    def roles_down(self) -> list[str]:
        return [restarter.role.name for restarter in self._restarters if not restarter.is_up]

    @property
    def current_placement(self) -> Placement:
        roles = [self.trainer.mesh.role, *(restarter.role for restarter in self._restarters)]
        return replace(self.placement, roles=roles)

    def open_group(self, version: int, episodes: int) -> RequestGroup:
        """Give so many episodes a place on one of the policy's generators."""
        return self.pools["generator"].router.open_group(version, episodes)

    def open_question(self, judge: str) -> RequestGroup:
        """Give one question a place on a replica of that judge."""
        return self.pools[judge].router.open_group(0, 1)

    async def publish(self, version: int) -> None:
        """Make the masters `version`, once nothing samples with the versions that it replaces."""
        router = self.pools["generator"].router
        if outdated := self.versions.outdated_by(version):
            await router.until(lambda: not router.needs(max(outdated)))
        await self.versions.publish(version)

    async def wait_until_loaded(self, version: int) -> None:
        """Wait for the idle replicas to load it, but not for one that may be hung."""
        router = self.pools["generator"].router
        with suppress(TimeoutError):
            await asyncio.wait_for(router.wait_until_loaded(version), _LOAD_PATIENCE_S)

    @asynccontextmanager
    async def profiled(self, wanted: bool) -> AsyncIterator[None]:
        """Save a trace of each rank's work in logs/, unless that work fails."""
        meshes = (
            [self.trainer.mesh, *(k.mesh for k in self._restarters if k.is_up)] if wanted else []
        )

        def trace(mesh: RoleMesh, rank: int) -> list[Path]:
            return [self.cluster.logs / f"trace-{mesh.role.name}-rank{rank}.json.gz"]

        async def on_each(call: Callable[[RoleMesh], Awaitable[Any]]) -> None:
            for outcome in await asyncio.gather(*map(call, meshes), return_exceptions=True):
                if isinstance(outcome, Exception) and not isinstance(outcome, Fault):
                    raise outcome

        await on_each(lambda mesh: mesh.call(lambda actor: actor.start_profile))
        yield
        await on_each(
            lambda mesh: mesh.call_each(lambda actor: actor.save_profile, partial(trace, mesh))
        )
        if wanted:
            logger.info(f"The profiler's traces: {self.cluster.logs / 'trace-*.json.gz'}")

    async def stop(self) -> None:
        """The generators go first, as they have the trainer's memory mapped."""
        self.fail(Fault("the meshes have been stopped"))  # so that no pool grows meanwhile
        reference = [self.reference.stop()] if self.reference else []
        await asyncio.gather(*(pool.stop() for pool in self.pools.values()), *reference)
        await self._started.aclose()

    @property
    def _restarters(self) -> list[Restarter]:
        replicas = [member.restarter for pool in self.pools.values() for member in pool.members]
        return replicas + ([self.reference.restarter] if self.reference else [])

    def _depend_on(self, processes: Processes, stop: Callable[[], Awaitable[None]]) -> None:
        processes.failure.add_done_callback(lambda lost: self.fail(lost.result()))
        self._started.push_async_callback(stop)

    async def _start_store(self) -> store.Store | None:
        if not store.is_installed():
            return None
        if (
            len(self.cluster.hosts) == 1
        ):  # it will hold handles only, and needs no process of its own
            return await store.Store.start(
                self.trainer.mesh.processes.procs[0].slice(ranks=slice(1))
            )
        volumes = Processes("store", None, self.cluster, True, "lower rollout.staleness")
        self._depend_on(volumes, volumes.stop)
        started = await store.Store.start(volumes.procs[0])
        await volumes.mark_started()
        return started

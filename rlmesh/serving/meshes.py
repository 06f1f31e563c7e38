"""All the meshes of a session, from the driver's side: start them, reach them, stop them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rlmesh.errors import Fault, RunError
from rlmesh.mesh.faults import Launcher, Restarter, RetryBudget
from rlmesh.mesh.processes import Cluster, Processes
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.mesh.standby import Standby
from rlmesh.parallel.sharding import Sharding
from rlmesh.placement.placement import Placement
from rlmesh.serving.generators import GeneratorMeshes
from rlmesh.serving.guard import WeightsGuard
from rlmesh.serving.reference import ReferencePool
from rlmesh.serving.trainer import TrainerMesh
from rlmesh.serving.versions import WeightVersions
from rlmesh.store.checkpoints import Checkpoint
from rlmesh.trainer.packing import warm_up_batch
from rlmesh.weights import store
from rlmesh.weights.relay import RelayActor
from rlmesh.weights.transfer import TransferConfig

logger = logging.getLogger(__name__)

_LOAD_TIMEOUT_S = 5  # of `wait_until_loaded`
_COMPILED_KERNELS = ("triton",)


class Meshes(GeneratorMeshes):
    """The trainer, the pools of generators and judges, the reference and the store.

    A generator, a judge or the reference is restarted when it fails. Any other error, or one of
    those failing for good, sets `failure`, after which the whole set must be stopped.
    """

    versions: WeightVersions

    def __init__(
        self,
        placement: Placement,
        cluster: Cluster,
        retries: RetryBudget,
        standby: Standby | None = None,
    ) -> None:
        """Spawn the trainer. The other roles are later taken from `standby`, or else spawned."""
        super().__init__(placement, cluster, retries)
        self._standby = standby or Standby()
        self.trainer = TrainerMesh(placement, cluster)
        self._trainer_mesh = self.trainer.mesh
        self.versions = WeightVersions(self._trainer_mesh, placement.num_versions)
        self.guard = WeightsGuard()
        self.reference: ReferencePool | None = None
        self.is_up = False
        self._is_cold = placement.kernels in _COMPILED_KERNELS
        self._exit_stack = AsyncExitStack()
        self._depend_on(self._trainer_mesh.failure, self._trainer_mesh.stop)

    @property
    def current_placement(self) -> Placement:
        """The placement with the replicas that exist now, which scaling may have changed."""
        roles = [self._trainer_mesh.role, *(restarter.role for restarter in self._restarters)]
        return replace(self.placement, roles=roles)

    async def start(self, checkpoint: Checkpoint | None) -> None:
        """Start every role, and publish the first weights, from `checkpoint` if there is one."""
        # All processes are spawned at once, and wait for the store only to build their models.
        transfer: asyncio.Future[TransferConfig] = asyncio.get_running_loop().create_future()

        async def start_mesh(mesh: RoleMesh) -> None:
            await mesh.start(self.placement, await asyncio.shield(transfer))

        launcher = Launcher(self.cluster, start_mesh, self.retries, self._standby)
        generators = self.placement.roles_of("generator")
        if generators:
            self._start_pools(launcher)
        if references := self.placement.roles_of("reference"):
            self.reference = ReferencePool(references, launcher, self.fail)
        transfer.set_result(await self._start_transfer())
        await start_mesh(self._trainer_mesh)
        if checkpoint is not None:
            await self._restore(checkpoint)
        await self.versions.publish(checkpoint.progress.step if checkpoint else 0)
        if generators:
            self._policy_router.notify()
        for pool in self.pools.values():
            await pool.wait_until_settled()
        if self.reference is not None:
            await self.reference.wait_until_up()
        self.is_up = True

    async def begin_warm_up(self) -> None:
        """Have the trainer and the reference load their kernels while the first batch is sampled.

        Call this between steps, as it drops any gradient. Later calls queue behind these.
        """
        if not (self._is_cold and "generator" in self.pools):
            return
        self._is_cold = False
        batch = warm_up_batch(self.placement.limits.max_context)
        calls = [partial(self._trainer_mesh.call, lambda actor: actor.warm_up, batch)]
        if reference := self.reference:
            calls += [partial(reference.score, batch, temperature=1.0)] * len(reference.restarters)

        async def make(call: Callable[[], Awaitable[Any]]) -> None:
            with suppress(RunError):  # the mesh has noted it, or the next call meets it again
                await call()

        for call in calls:
            self._exit_stack.callback(asyncio.create_task(make(call)).cancel)
        await asyncio.sleep(0)  # send them now, before any real gradient

    def roles_down(self) -> list[str]:
        """Return the names of the restartable roles that are not up at the moment."""
        return [restarter.role.name for restarter in self._restarters if not restarter.is_up]

    async def publish(self, version: int) -> None:
        """Publish the master weights as `version`.

        It blocks until the groups that sample with the versions that this evicts have ended.
        """
        evicted = self.versions.evicted_by(version)
        if evicted:
            await self._policy_router.wait_until_unused(max(evicted))
        await self.versions.publish(version)

    async def wait_until_loaded(self, version: int) -> None:
        """Wait for the idle generators to load `version`, but briefly, as one may be hung."""
        if "generator" not in self.pools:
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self._policy_router.wait_until_loaded(version), _LOAD_TIMEOUT_S)

    @asynccontextmanager
    async def profiled(self, enabled: bool) -> AsyncIterator[None]:
        """Profile every rank during the block, and save the traces in logs/ unless it raises."""
        meshes = []
        if enabled:
            meshes = [self._trainer_mesh, *(r.mesh for r in self._restarters if r.is_up)]
        await _gather_ignoring_faults(
            mesh.call(lambda actor: actor.start_profile) for mesh in meshes
        )
        yield
        await _gather_ignoring_faults(self._save_profile(mesh) for mesh in meshes)
        if enabled:
            logger.info(f"The profiler's traces: {self.cluster.logs / 'trace-*.json.gz'}")

    async def go_on_standby(self) -> None:
        """Have the sound meshes of all roles but the trainer outlast `stop`, on the standby."""
        self.fail(Fault("the meshes have been stopped"))
        await asyncio.gather(*(restarter.go_on_standby() for restarter in self._restarters))

    async def stop(self) -> None:
        """Stop every mesh. The trainer goes after the generators, which have its memory mapped."""
        stops = [super().stop()]
        if self.reference is not None:
            stops.append(self.reference.stop())
        await asyncio.gather(*stops)
        await self._exit_stack.aclose()

    @property
    def _restarters(self) -> list[Restarter]:
        restarters = [restarter for pool in self.pools.values() for restarter in pool.restarters]
        if self.reference is not None:
            restarters += self.reference.restarters
        return restarters

    def _depend_on(
        self, failure: asyncio.Future[RunError], stop: Callable[[], Awaitable[None]]
    ) -> None:
        """Fail along with a part that cannot be restarted alone, and stop it at the end."""
        failure.add_done_callback(lambda _: self.fail(failure.result()))
        self._exit_stack.push_async_callback(stop)

    async def _start_transfer(self) -> TransferConfig:
        """Start the store and, if there are several hosts, a relay on each."""
        generators = self.placement.roles_of("generator")
        sharding = generators[0].sharding if generators else Sharding()
        if not (generators and store.is_installed()):
            return TransferConfig(None, sharding)
        if len(self.cluster.hosts) == 1:
            # It will hold only handles, and so needs no process of its own.
            started = await store.Store.start(self._trainer_mesh.processes.first_process)
            return TransferConfig(started, sharding)
        volumes = Processes(
            "store", None, self.cluster, uses_store=True, memory_advice="lower rollout.staleness"
        )
        self._depend_on(volumes.failure, volumes.stop)
        started = await store.Store.start(volumes.proc_meshes[0])
        relays = volumes.spawn(RelayActor, started, self.placement.num_versions)
        await volumes.mark_started()
        return TransferConfig(started, sharding, tuple(relays))

    async def _restore(self, checkpoint: Checkpoint) -> None:
        """Restore the trainer, and publish the earlier versions that the staleness still allows."""
        too_old = checkpoint.progress.step - self.placement.num_versions
        versions = [version for version in checkpoint.versions if version > too_old]
        await self.trainer.check(checkpoint)
        await self.trainer.restore(checkpoint, versions)
        for version in versions:
            await self.versions.publish_restored(version)

    async def _save_profile(self, mesh: RoleMesh) -> None:
        await mesh.call_each(
            lambda actor: actor.save_profile,
            lambda rank: [self.cluster.logs / f"trace-{mesh.role.name}-rank{rank}.json.gz"],
        )


async def _gather_ignoring_faults(calls: Iterable[Awaitable[Any]]) -> None:
    """Await all the calls, and raise the first error that is not a `Fault`."""
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, Exception) and not isinstance(outcome, Fault):
            raise outcome

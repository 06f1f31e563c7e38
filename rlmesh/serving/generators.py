"""The meshes that sample: the pools of the policy's generators, and of the judges."""

import asyncio
from typing import Any

from rlmesh.errors import ConfigError, Fault, RunError
from rlmesh.mesh.faults import Launcher, RetryBudget
from rlmesh.mesh.processes import Cluster
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.placement.placement import Placement
from rlmesh.serving.pool import ReplicaPool
from rlmesh.serving.router import RequestGroup, Router
from rlmesh.serving.versions import FixedVersion, WeightVersions
from rlmesh.weights.transfer import TransferConfig

_QUEUED_BATCHES = 2  # a replica is given this many times the sequences that it runs at once


class GeneratorMeshes:
    """The pools of generators and judges. By themselves, they sample with the weights on disk.

    A replica is restarted when it fails. One that fails for good sets `failure`.
    """

    def __init__(self, placement: Placement, cluster: Cluster, retries: RetryBudget) -> None:
        self.placement = placement
        self.cluster = cluster
        self.retries = retries
        self.failure: asyncio.Future[RunError] = asyncio.get_running_loop().create_future()
        self.versions: WeightVersions | FixedVersion = FixedVersion()
        self.pools: dict[str, ReplicaPool] = {}  # "generator", and each judge by its name

    async def start_from_disk(self) -> None:
        """Start the roles of a placement that has no trainer, and wait until they serve."""
        [generator, *_] = self.placement.roles_of("generator")
        transfer = TransferConfig(None, generator.sharding)

        async def start_mesh(mesh: RoleMesh) -> None:
            await mesh.start(self.placement, transfer)

        self._start_pools(Launcher(self.cluster, start_mesh, self.retries))
        for pool in self.pools.values():
            await pool.wait_until_settled()

    def fail(self, error: Any) -> None:
        """Set `failure`, unless an earlier error has."""
        if not self.failure.done():
            self.failure.set_result(error)

    def open_group(self, version: int, episodes: int) -> RequestGroup:
        """Open a group of so many episodes on one of the policy's generators."""
        return self._policy_router.open_group(version, episodes)

    def open_question(self, judge: str) -> RequestGroup:
        """Open a group of one request on a replica of that judge."""
        return self.pools[judge].router.open_group(version=0, episodes=1)

    async def stop(self) -> None:
        """Stop every replica."""
        self.fail(Fault("the meshes have been stopped"))  # so that no pool grows meanwhile
        await asyncio.gather(*(pool.stop() for pool in self.pools.values()))

    @property
    def _policy_router(self) -> Router:
        if "generator" not in self.pools:
            raise ConfigError(
                "this run has no generator, as SFT starts one only to score task.eval_data with a "
                "reward; to sample, open an rlmesh.Session on the run's model/ folder"
            )
        return self.pools["generator"].router

    def _start_pools(self, launcher: Launcher) -> None:
        for name in ("generator", *self.placement.judges):
            roles = [role for role in self.placement.roles if role.pool == name]
            limits = self.placement.for_role(roles[0]).limits
            versions = FixedVersion() if roles[0].judge else self.versions
            router = Router(versions, capacity=_QUEUED_BATCHES * limits.max_sequences)
            self.pools[name] = ReplicaPool(roles, router, launcher, self.fail)

"""The driver's side of the roles: start them, call them, stop them."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import monarch.actor
import numpy as np

from rlmesh.config.schema import ClusterConfig
from rlmesh.contracts import BatchSize, Gradient, Request, Sample, Sampling, Trajectory
from rlmesh.errors import RunError
from rlmesh.mesh.actors import Assignment, prepare_process
from rlmesh.mesh.hosts import on_one_machine, open_hosts
from rlmesh.mesh.placement import Placement
from rlmesh.mesh.replica import Replica
from rlmesh.mesh.role_mesh import RoleMesh, stop_procs
from rlmesh.weights import store
from rlmesh.weights.transfer import Route

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_log = logging.getLogger(__name__)


def _log_fault(failure: Any) -> None:
    """Monarch's own hook raises KeyboardInterrupt. Instead, the call that meets a fault raises."""
    _log.debug("%s", failure)


class Meshes:
    def __init__(self, placement: Placement, cluster: ClusterConfig, logs: Path) -> None:
        self.placement, self.cluster, self.logs = placement, cluster, logs
        self._started = AsyncExitStack()

    async def start(self) -> None:
        """When this returns, the generators have version 0."""
        monarch.actor.unhandled_fault_hook = _log_fault
        placement, started = self.placement, self._started
        meeting = started.enter_context(
            tempfile.TemporaryDirectory(prefix=".ranks-", dir=self.logs)
        )
        hosts = await started.enter_async_context(open_hosts(self.cluster, self.logs))
        environment = _LOOPBACK if on_one_machine(self.cluster) else {}
        meshes = []
        # They stop in reverse, as the generators have the trainer's memory mapped.
        for role in placement.roles:
            uses_store = store.is_installed() and role.kind != "reference"
            meshes.append(RoleMesh(role, hosts, self.logs, environment, uses_store))
            started.push_async_callback(meshes[-1].stop)
        self._meshes, self._trainer = meshes, meshes[0]
        self._generators = [mesh for mesh in meshes if mesh.role.kind == "generator"]
        self._replicas = list(map(Replica, self._generators))
        self._reference = meshes[-1] if meshes[-1].role.kind == "reference" else None

        route = Route(
            await self._start_store(hosts), self._generators[0].role.sharding, len(hosts) > 1
        )

        def assignment(mesh: RoleMesh, rank: int) -> list[Assignment]:
            return [Assignment(placement, mesh.role, rank, Path(meeting, mesh.role.name), route)]

        await asyncio.gather(
            *(mesh.call_each("start", partial(assignment, mesh)) for mesh in meshes)
        )
        await self.sync_weights(0)

    async def sample(self, request: Request) -> Sample:
        """A prompt's samples and turns all go to one replica, which has their keys in its cache."""
        _, _, draw, *_ = request.noise_key
        return await self._replicas[draw % len(self._replicas)].sample(request)

    async def reference_logprobs(
        self, trajectories: list[Trajectory], temperature: float
    ) -> list[np.ndarray]:
        assert self._reference is not None
        return (await self._reference.call("score", trajectories, temperature))[0]

    async def backward(
        self,
        trajectories: list[Trajectory],
        reference_logprobs: list[np.ndarray] | None,
        sampling: Sampling,
        size: BatchSize,
    ) -> Gradient:
        arguments = (trajectories, reference_logprobs, sampling, size)
        return (await self._trainer.call("backward", *arguments))[0]

    async def apply(self, lr: float) -> None:
        await self._trainer.call("apply", lr)

    async def sync_weights(self, version: int) -> int:
        """Returns the bytes that were put in the store for other hosts."""
        behind, num_bytes = self._generators, 0
        for whole in (False, True):  # the changes do not fit a generator that missed a version
            published = await self._trainer.call("publish", version, whole)
            num_bytes += sum(part.num_bytes for part in published)
            fetched = await asyncio.gather(*(m.call("fetch", version, published) for m in behind))
            behind = [mesh for mesh, ranks in zip(behind, fetched, strict=True) if not all(ranks)]
            if not behind:
                return num_bytes
        raise RunError(f"version {version} of the weights was damaged on its way to the generator")

    @asynccontextmanager
    async def profiled(self, wanted: bool) -> AsyncIterator[None]:
        """Save a trace of each rank's work in logs/, unless that work fails."""
        meshes = self._meshes if wanted else []

        def trace(mesh: RoleMesh, rank: int) -> list[Path]:
            return [self.logs / f"trace-{mesh.role.name}-rank{rank}.json.gz"]

        await asyncio.gather(*(mesh.call("start_profile") for mesh in meshes))
        yield
        await asyncio.gather(*(m.call_each("save_profile", partial(trace, m)) for m in meshes))

    async def export(self, folder: Path, chat_template: str | None) -> None:
        await self._trainer.call("export", folder, chat_template)

    async def stop(self) -> None:
        await self._started.aclose()

    async def _start_store(self, hosts: monarch.actor.HostMesh) -> store.Store | None:
        if not store.is_installed():
            return None
        if len(hosts) == 1:  # it will hold handles only, and needs no process of its own
            procs = self._trainer.procs[0].slice(ranks=slice(1))
        else:
            prepare = partial(prepare_process, self.logs / "store.log", {}, True)
            procs = hosts.spawn_procs({"ranks": 1}, prepare, name="store")
            self._started.push_async_callback(stop_procs, procs)
        try:
            return await store.Store.start(procs)
        except Exception as error:
            raise RunError(f"TorchStore did not start; see {self.logs}") from error

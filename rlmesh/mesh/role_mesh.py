"""The driver's handle on one role: its actors, and calls to all of its ranks."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rlmesh.errors import RunError
from rlmesh.mesh.actors import GeneratorActor, ReferenceActor, TrainerActor
from rlmesh.mesh.assignment import RankAssignment
from rlmesh.mesh.processes import Cluster, Endpoint, Processes
from rlmesh.placement.placement import Placement
from rlmesh.placement.roles import Role
from rlmesh.weights import store
from rlmesh.weights.transfer import TransferConfig

_ACTORS = {
    "generator": GeneratorActor,
    "judge": GeneratorActor,
    "trainer": TrainerActor,
    "reference": ReferenceActor,
}
_MEMORY_ADVICE = {
    "generator": "lower rollout.prompts or rollout.max_context, or raise generator.tp",
    "trainer": "lower trainer.microbatch_tokens or rollout.staleness, or set trainer.recompute",
    "judge": "lower Judge.max_context, or raise Judge.tp",
    "reference": "lower trainer.microbatch_tokens, or raise reference.tp",
}


class RoleMesh:
    """One process and one actor for each rank of a role. Creating it spawns them."""

    def __init__(self, role: Role, cluster: Cluster) -> None:
        self.role = role
        uses_store = store.is_installed() and role.kind in ("trainer", "generator")
        hosts = [slot.host for slot in role.device_slots]
        uses_vllm = _ACTORS[role.kind] is GeneratorActor
        advice = _MEMORY_ADVICE[role.kind]
        self.processes = Processes(role.name, hosts, cluster, uses_store, advice, uses_vllm)
        self._actors = self.processes.spawn(_ACTORS[role.kind])
        self._silence_s = cluster.faults.silence_s
        # An update takes as long as its batch needs, and to mistake it for a hang costs a restart.
        self._timeout_s = None if role.kind == "trainer" else cluster.faults.call_timeout_s

    @property
    def failure(self) -> asyncio.Future[RunError]:
        """The future that gets the cause when any rank fails, or the mesh is stopped."""
        return self.processes.failure

    @property
    def is_up(self) -> bool:
        return self.processes.is_started and not self.failure.done()

    async def start(self, placement: Placement, transfer: TransferConfig) -> None:
        """Have every rank build its part of the role's model. One that has done so connects."""
        if self.processes.is_started:
            if self.role.kind == "generator":
                await self.call(lambda actor: actor.connect, transfer)
            return
        own_placement = placement.for_role(self.role)
        rendezvous = await self.processes.open_rendezvous() if len(self._actors) > 1 else None

        def arguments(rank: int) -> list[RankAssignment]:
            return [RankAssignment(own_placement, self.role, rank, rendezvous, transfer)]

        await self.call_each(lambda actor: actor.start, arguments)
        await self.processes.mark_started()
        if self.role.kind == "trainer" and len(self._actors) > 1:
            self.processes.watch_for_deadlock()

    async def disconnect(self) -> None:
        """Have it drop its requests and let go of the trainer's memory, or else count as failed."""
        if self.role.kind in ("generator", "judge"):
            with suppress(RunError):
                await self.processes.call(
                    self._actors, lambda actor: actor.disconnect, lambda _: (), self._silence_s
                )

    async def call(self, endpoint: Endpoint, *arguments: Any) -> list[Any]:
        """Call every rank with the same arguments, and return the results by rank."""
        return await self.call_each(endpoint, lambda _: arguments)

    async def call_first(self, endpoint: Endpoint, data: Any, *arguments: Any) -> Any:
        """Call every rank, but send `data` only to rank 0, and return only its result."""
        results = await self.call_each(
            endpoint, lambda rank: [data if rank == 0 else None, *arguments]
        )
        return results[0]

    async def call_each(
        self, endpoint: Endpoint, arguments: Callable[[int], Sequence[Any]]
    ) -> list[Any]:
        """Call every rank with `arguments(rank)`, and return the results by rank."""
        return await self.processes.call(self._actors, endpoint, arguments, self._timeout_s)

    async def stop(self) -> None:
        await self.processes.stop()

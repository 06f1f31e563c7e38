"""The actors of one role, and calls to all of its ranks."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

from rlmesh.mesh.actors import Assignment, GeneratorActor, ReferenceActor, TrainerActor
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
    def __init__(self, role: Role, cluster: Cluster) -> None:
        uses_store = store.is_installed() and role.kind in ("trainer", "generator")
        hosts = [seat.host for seat in role.device_slots]
        self.role, self._meeting = role, cluster.logs / f".ranks-{uuid.uuid4().hex}"
        self.processes = Processes(role.name, hosts, cluster, uses_store, _MEMORY_ADVICE[role.kind])
        self._actors = self.processes.spawn(_ACTORS[role.kind])
        # An update takes as long as its batch needs, and costs a restart if taken for hung.
        self._limit_s = None if role.kind == "trainer" else cluster.faults.call_timeout_s

    async def start(self, placement: Placement, route: TransferConfig) -> None:
        await self.call_each(
            lambda actor: actor.start,
            lambda rank: [
                Assignment(placement.for_role(self.role), self.role, rank, self._meeting, route)
            ],
        )
        await self.processes.mark_started()

    async def call(self, endpoint: Endpoint, *arguments: Any) -> list[Any]:
        return await self.call_each(endpoint, lambda _: arguments)

    async def call_first(self, endpoint: Endpoint, data: Any, *arguments: Any) -> Any:
        """Call every rank, but send `data` only to the first, and return only its answer."""
        answers = await self.call_each(endpoint, lambda rank: [None if rank else data, *arguments])
        return answers[0]

    async def call_each(
        self, endpoint: Endpoint, arguments: Callable[[int], Sequence[Any]]
    ) -> list[Any]:
        return await self.processes.call(self._actors, endpoint, arguments, self._limit_s)

    async def stop(self) -> None:
        await self.processes.stop()
        self._meeting.unlink(missing_ok=True)

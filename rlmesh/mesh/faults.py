"""How often a role is started again, and the loop that does so for those that hold no state."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from rlmesh.errors import Fault, RunError
from rlmesh.mesh.processes import Cluster
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.placement.roles import Role
from rlmesh.weights.store import StoreFault

logger = logging.getLogger(__name__)


_Result = TypeVar("_Result")


class RetryBudget:
    def __init__(self, limit: int) -> None:
        self._limit, self._faults = limit, dict[str, list[Fault]]()

    def record(self, role: str, fault: Fault, remedy: str) -> None:
        """Raises the role's first cause once it has had its retries."""
        (faults := self._faults.setdefault(role, [])).append(fault)
        if len(faults) > self._limit:
            first = self._faults.pop(role)[0]
            raise RunError(
                f"{first}. That is the first of {len(faults)} faults with no new step between, and "
                f"faults.retries={self._limit}"
            )
        logger.warning(f"{fault}; {remedy}")

    def reset(self, except_for: Collection[str]) -> None:
        """The run has got further than ever. That says nothing for a role that is still down."""
        self._faults = {role: self._faults[role] for role in except_for if role in self._faults}


async def run_until_failure(
    lost: asyncio.Future[RunError], work: Coroutine[Any, Any, _Result]
) -> _Result:
    """The work's result. If `lost` comes first, the work is cancelled and the reason raised."""
    task = asyncio.create_task(work)
    either: list[asyncio.Future[Any]] = [task, lost]
    try:
        await asyncio.wait(either, return_when="FIRST_COMPLETED")
    finally:
        is_unfinished = task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    if is_unfinished:
        raise lost.result()
    return task.result()


@dataclass(frozen=True)
class Launcher:
    """How any mesh but the trainer's is started."""

    cluster: Cluster
    start: Callable[[RoleMesh], Awaitable[None]]
    retries: RetryBudget


class Restarter:
    """Keeps a mesh of one role running `serve`, and replaces it after each fault of its own."""

    def __init__(
        self, role: Role, launcher: Launcher, serve: Callable[[RoleMesh], Awaitable[None]],
        may_replace: Callable[[], bool] = lambda: True,
    ) -> None:  # fmt: skip
        self.role, self.mesh = role, RoleMesh(role, launcher.cluster)
        self._launcher, self._serve, self._may_replace = launcher, serve, may_replace
        self.task = asyncio.create_task(self._keep())

    @property
    def is_up(self) -> bool:
        return self.mesh.processes.is_started and not self.mesh.processes.failure.done()

    async def ending(self) -> BaseException | None:
        """Wait until `task` has ended or been cancelled. Returns its error."""
        await asyncio.wait([self.task])
        return None if self.task.cancelled() else self.task.exception()

    async def _keep(self) -> None:
        while True:
            try:
                return await run_until_failure(self.mesh.processes.failure, self._live())
            except Fault as fault:
                is_its_own = self.mesh.processes.failure.done() and not isinstance(
                    fault, StoreFault
                )
                if not (is_its_own and self._may_replace()):
                    raise
                self._launcher.retries.record(self.role.name, fault, "replacing it")
            await self.mesh.stop()
            self.mesh = RoleMesh(self.role, self._launcher.cluster)

    async def _live(self) -> None:
        await self._launcher.start(self.mesh)
        await self._serve(self.mesh)

"""How often a role is started again, and the loop that does so for those that hold no state."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, TypeVar

from rlmesh.errors import Fault, RunError
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.report.progress import warn
from rlmesh.weights.store import StoreFault

_Result = TypeVar("_Result")


class Retries:
    def __init__(self, limit: int) -> None:
        self._limit, self._faults = limit, dict[str, list[Fault]]()

    def note(self, role: str, fault: Fault, remedy: str) -> None:
        """Raises the role's first cause once it has had its retries."""
        (faults := self._faults.setdefault(role, [])).append(fault)
        if len(faults) > self._limit:
            first = self._faults.pop(role)[0]
            raise RunError(
                f"{first}. That is the first of {len(faults)} faults with no new step between, and "
                f"faults.retries={self._limit}. A process that dies without a word in its log has "
                "often run out of host memory"
            )
        warn(f"{fault}; {remedy}")

    def forgive(self, except_for: Collection[str]) -> None:
        """The run has got further than ever. That says nothing for a role that is still down."""
        self._faults = {role: self._faults[role] for role in except_for if role in self._faults}


async def unless(lost: asyncio.Future[RunError], work: Coroutine[Any, Any, _Result]) -> _Result:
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


class Keeper:
    """Keeps a mesh of one role running `serve`, and replaces it after each fault of its own."""

    def __init__(
        self, spawn: Callable[[], RoleMesh], start: Callable[[RoleMesh], Awaitable[None]],
        serve: Callable[[RoleMesh], Awaitable[None]], retries: Retries,
    ) -> None:  # fmt: skip
        self.mesh = spawn()
        self._spawn, self._start, self._serve, self._retries = spawn, start, serve, retries
        self.task = asyncio.create_task(self._keep())

    @property
    def is_up(self) -> bool:
        return self.mesh.processes.is_started and not self.mesh.processes.lost.done()

    async def stop(self) -> None:
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)
        await self.mesh.stop()

    async def _keep(self) -> None:
        while True:
            try:
                return await unless(self.mesh.processes.lost, self._live())
            except Fault as fault:
                if not self.mesh.processes.lost.done() or isinstance(fault, StoreFault):
                    raise  # the trainer's or the store's
                self._retries.note(self.mesh.role.name, fault, "replacing it")
            await self.mesh.stop()
            self.mesh = self._spawn()

    async def _live(self) -> None:
        await self._start(self.mesh)
        await self._serve(self.mesh)

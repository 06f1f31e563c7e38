"""Fault tolerance: the budget of restarts, and the loop that restarts a role without state."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rlmesh.errors import Fault, RunError
from rlmesh.mesh.processes import Cluster
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.mesh.standby import Standby
from rlmesh.placement.roles import Role
from rlmesh.weights.store import StoreFault

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class RetriesUsedUp(RunError):
    """Starting a role again has not cured its faults."""


class RetryBudget:
    """Counts each role's faults since the run last made progress."""

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self._faults: dict[str, list[Fault]] = {}

    def record(self, role: str, fault: Fault, remedy: str) -> None:
        """Log a fault and its remedy. With no retry left, raise with the first fault."""
        faults = self._faults.setdefault(role, [])
        faults.append(fault)
        if len(faults) > self._max_retries:
            del self._faults[role]
            count = f"is the first of {len(faults)} faults with no new step between"
            raise RetriesUsedUp(
                f"{faults[0]}. That {count if self._max_retries else 'is a fault'}, and "
                f"faults.retries={self._max_retries}"
            )
        logger.warning(f"{fault}; {remedy}")

    def reset(self, except_for: Collection[str]) -> None:
        """Forget the faults, as the run has got further than ever before.

        That proves nothing about the roles that are still down, so pass those in `except_for`.
        """
        self._faults = {role: self._faults[role] for role in except_for if role in self._faults}


async def run_until_failure(
    failure: asyncio.Future[RunError], coroutine: Coroutine[Any, Any, _Result]
) -> _Result:
    """Return the coroutine's result. If `failure` is set first, cancel it and raise that error."""
    task = asyncio.create_task(coroutine)
    either: list[asyncio.Future[Any]] = [task, failure]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        was_unfinished = task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    if was_unfinished:
        raise failure.result()
    return task.result()


@dataclass(frozen=True)
class Launcher:
    """What it takes to start, or to restart, any mesh but the trainer's."""

    cluster: Cluster
    start: Callable[[RoleMesh], Awaitable[None]]
    retries: RetryBudget
    standby: Standby = field(default_factory=Standby)  # meshes to take in place of new ones


class Restarter:
    """Keeps one mesh of a role running `serve`, and replaces the mesh whenever it fails."""

    def __init__(
        self,
        role: Role,
        launcher: Launcher,
        serve: Callable[[RoleMesh], Awaitable[None]],
        may_restart: Callable[[], bool] = lambda: True,
    ) -> None:
        self.role = role
        self.mesh = launcher.standby.take(role, launcher.cluster)
        self._is_on_standby = False
        self._launcher = launcher
        self._serve = serve
        self._may_restart = may_restart
        self._task = asyncio.create_task(self._run())

    @property
    def is_up(self) -> bool:
        return self.mesh.is_up

    def cancel(self) -> None:
        """Stop serving and restarting. The mesh's processes stay until `stop_mesh`."""
        self._task.cancel()

    async def wait(self) -> BaseException | None:
        """Wait until it has ended or been cancelled. Return the error that ended it, if any."""
        await asyncio.wait([self._task])
        return None if self._task.cancelled() else self._task.exception()

    async def stop_mesh(self) -> None:
        if not self._is_on_standby:
            await self.mesh.stop()

    async def go_on_standby(self) -> None:
        """Cancel it, and leave its mesh running for a later restarter, if that mesh is sound."""
        if self.is_up and not self.mesh.processes.has_lost_host and not self._task.done():
            self._is_on_standby = True
            self._launcher.standby.add(self.mesh)
            self.cancel()
            await self.wait()
            await self.mesh.disconnect()

    async def _run(self) -> None:
        """Start a mesh and serve with it, again after each fault of that mesh's own.

        It blocks in `serve`, until that returns, the mesh fails, or `cancel` is called.
        """
        while True:
            try:
                return await run_until_failure(self.mesh.failure, self._start_and_serve())
            except Fault as fault:
                is_own_fault = self.mesh.failure.done() and not isinstance(fault, StoreFault)
                if not (is_own_fault and self._may_restart()):
                    raise
                self._launcher.retries.record(self.role.name, fault, "replacing it")
            await self.mesh.stop()
            self.mesh = RoleMesh(self.role, self._launcher.cluster)

    async def _start_and_serve(self) -> None:
        await self._launcher.start(self.mesh)
        await self._serve(self.mesh)

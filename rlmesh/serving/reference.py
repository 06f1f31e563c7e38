"""The reference's mesh, whose work is done again if it has to be replaced."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rlmesh.errors import Fault
from rlmesh.mesh.faults import Launcher, Restarter
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.placement.roles import Role
from rlmesh.serving.trainer import CALL_BYTES, runs_of
from rlmesh.types import Trajectory


class ReferenceMesh:
    def __init__(self, role: Role, launcher: Launcher, lose: Callable[[Any], None]) -> None:
        self.restarter, self._started = Restarter(role, launcher, self._serve), asyncio.Event()
        self._turn = asyncio.Lock()  # so that no call's time limit runs while it waits for another
        self._life = asyncio.create_task(self._see_off(lose))

    async def up(self) -> RoleMesh:
        while not self.restarter.is_up:
            self._started.clear()
            await self._started.wait()
        return self.restarter.mesh

    async def score(
        self, trajectories: Sequence[Trajectory], temperature: float
    ) -> AsyncIterator[tuple[slice, list[np.ndarray]]]:
        """Yield runs of the trajectories, each with the log-probs of its sampled tokens."""
        for part in runs_of([trajectory.num_bytes for trajectory in trajectories], CALL_BYTES):
            yield part, await self._call(trajectories[part], temperature)

    async def _call(
        self, trajectories: Sequence[Trajectory], temperature: float
    ) -> list[np.ndarray]:
        async with self._turn:
            while True:
                with suppress(Fault):
                    mesh = await self.up()
                    return await mesh.call_first(
                        lambda actor: actor.score, trajectories, temperature
                    )

    async def stop(self) -> None:
        self.restarter.task.cancel()
        await self._life

    async def _serve(self, mesh: RoleMesh) -> None:
        self._started.set()
        await asyncio.Future()

    async def _see_off(self, lose: Callable[[Any], None]) -> None:
        if error := await self.restarter.ending():
            lose(error)
        await self.restarter.mesh.stop()

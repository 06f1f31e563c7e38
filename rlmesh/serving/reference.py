"""The driver's side of the reference model. A call is repeated if its mesh has to be restarted."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress

import numpy as np

from rlmesh.errors import Fault
from rlmesh.mesh.faults import Launcher, Restarter
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.placement.roles import Role
from rlmesh.serving.trainer import CALL_BYTES, runs_of
from rlmesh.types import Trajectory


class ReferenceMesh:
    """Keeps the reference's mesh running, and scores trajectories on it."""

    def __init__(
        self, role: Role, launcher: Launcher, on_fatal_error: Callable[[BaseException], None]
    ) -> None:
        """Start the mesh. `on_fatal_error` gets the error if it cannot be restarted."""
        self.restarter = Restarter(role, launcher, self._serve)
        self._started = asyncio.Event()
        # One call at a time, so that no call's timeout runs while it waits for another.
        self._call_lock = asyncio.Lock()
        self._cleanup = asyncio.create_task(self._stop_when_ended(on_fatal_error))

    async def wait_until_up(self) -> RoleMesh:
        """Return the mesh. While it is down this blocks, until the restarter has started one."""
        while not self.restarter.is_up:
            self._started.clear()
            await self._started.wait()
        return self.restarter.mesh

    async def score(
        self, trajectories: Sequence[Trajectory], temperature: float
    ) -> AsyncIterator[tuple[slice, list[np.ndarray]]]:
        """Yield slices of the trajectories, each with the log-probs of its sampled tokens."""
        for part in runs_of([trajectory.num_bytes for trajectory in trajectories], CALL_BYTES):
            yield part, await self._score_with_retries(trajectories[part], temperature)

    async def stop(self) -> None:
        self.restarter.cancel()
        await self._cleanup

    async def _score_with_retries(
        self, trajectories: Sequence[Trajectory], temperature: float
    ) -> list[np.ndarray]:
        """Make one call. After a fault it waits for the restarted mesh, and calls that."""
        async with self._call_lock:
            while True:
                with suppress(Fault):
                    mesh = await self.wait_until_up()
                    return await mesh.call_first(
                        lambda actor: actor.score, trajectories, temperature
                    )

    async def _serve(self, mesh: RoleMesh) -> None:
        """Announce that the mesh is up, and block until the restarter cancels this."""
        self._started.set()
        await asyncio.Future()

    async def _stop_when_ended(self, on_fatal_error: Callable[[BaseException], None]) -> None:
        """Wait until the restarter has given up or been cancelled, and stop its mesh."""
        error = await self.restarter.wait()
        if error is not None:
            on_fatal_error(error)
        await self.restarter.stop_mesh()

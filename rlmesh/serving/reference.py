"""The driver's side of the reference model: one queue, from which each replica takes its work."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, islice
from math import ceil
from typing import NamedTuple

import numpy as np

from rlmesh.errors import Fault, RunError
from rlmesh.mesh.faults import Launcher, Restarter
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.placement.roles import Role
from rlmesh.serving.trainer import CALL_BYTES, runs_of
from rlmesh.types import Trajectory


class _Part(NamedTuple):
    """Trajectories that fit in one call, and the future of their log-probs."""

    trajectories: Sequence[Trajectory]
    temperature: float
    num_bytes: int
    logprobs: asyncio.Future[list[np.ndarray]]


class ReferencePool:
    """Keeps the reference's replicas running, and scores trajectories on whichever is free.

    A replica gets one call at a time, so no call's timeout runs while it waits for another.
    """

    def __init__(
        self, roles: list[Role], launcher: Launcher, on_fatal_error: Callable[[BaseException], None]
    ) -> None:
        """Start a replica for each role. `on_fatal_error` gets the error if one is given up."""
        self._waiting: deque[_Part] = deque()
        self._has_work = asyncio.Event()
        self._started = asyncio.Event()
        self.restarters = [Restarter(role, launcher, self._serve) for role in roles]
        self._cleanup = asyncio.gather(
            *(_stop_when_ended(restarter, on_fatal_error) for restarter in self.restarters)
        )

    async def wait_until_up(self) -> None:
        """Block until the restarters have started every replica."""
        while not all(restarter.is_up for restarter in self.restarters):
            self._started.clear()
            await self._started.wait()

    async def score(
        self, trajectories: Sequence[Trajectory], temperature: float
    ) -> list[np.ndarray]:
        """Return the log-probs of each trajectory's sampled tokens. A fault only delays them."""
        loop = asyncio.get_running_loop()
        sizes = [trajectory.num_bytes for trajectory in trajectories]
        parts = [
            _Part(trajectories[run], temperature, sum(sizes[run]), loop.create_future())
            for run in runs_of(sizes, CALL_BYTES)
        ]
        self._waiting += parts
        self._has_work.set()
        return list(chain(*await asyncio.gather(*(part.logprobs for part in parts))))

    async def stop(self) -> None:
        for restarter in self.restarters:
            restarter.cancel()
        await self._cleanup

    async def _serve(self, mesh: RoleMesh) -> None:
        """Score on one replica until it fails or is cancelled. It blocks while no part waits."""
        self._started.set()
        while True:
            await self._has_work.wait()
            if not (parts := self._take()):
                self._has_work.clear()
                continue
            try:
                await _score_on(mesh, parts)
            except BaseException:  # another replica, or this one's replacement, takes them
                self._waiting.extendleft(reversed(parts))
                self._has_work.set()
                raise

    def _take(self) -> list[_Part]:
        """Remove the oldest parts that fit in one call, and are at most a replica's share.

        Small groups thus fill a forward pass together, which changes no bit.
        """
        waiting = self._waiting
        while waiting and waiting[0].logprobs.done():  # its caller was cancelled
            waiting.popleft()
        parts: list[_Part] = []
        num_bytes = 0
        for _ in range(ceil(len(waiting) / len(self.restarters))):
            num_bytes += waiting[0].num_bytes
            if parts and (num_bytes > CALL_BYTES or waiting[0].temperature != parts[0].temperature):
                break
            parts.append(waiting.popleft())
        return parts


async def _score_on(mesh: RoleMesh, parts: list[_Part]) -> None:
    """Make one call, and give each part its log-probs, or else any error but a `Fault`."""
    trajectories = [trajectory for part in parts for trajectory in part.trajectories]
    try:
        found = await mesh.call_first(lambda actor: actor.score, trajectories, parts[0].temperature)
    except Fault:
        raise
    except RunError as error:
        for part in parts:
            with suppress(asyncio.InvalidStateError):  # its caller was cancelled
                part.logprobs.set_exception(error)
        return
    remaining = iter(found)
    for part in parts:
        with suppress(asyncio.InvalidStateError):
            part.logprobs.set_result(list(islice(remaining, len(part.trajectories))))


async def _stop_when_ended(
    restarter: Restarter, on_fatal_error: Callable[[BaseException], None]
) -> None:
    """Wait until the restarter has given up or been cancelled, and stop its mesh."""
    error = await restarter.wait()
    if error is not None:
        on_fatal_error(error)
    await restarter.stop_mesh()

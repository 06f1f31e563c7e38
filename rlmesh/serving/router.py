"""The way of requests through a pool of replicas, which may join and leave.

No route changes a result: a sample depends on its request and its version of the weights alone.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain, count
from typing import NamedTuple

from rlmesh.errors import RunError
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.serving.versions import FixedVersion, Versions
from rlmesh.types import Request, RequestOutput

_NAMES = map(str, count())


class _Asked(NamedTuple):
    request: Request
    answer: asyncio.Future[RequestOutput]


@dataclass(eq=False)
class RequestGroup:
    """A group's place on one replica, so that all its samples and turns meet one prefix cache."""

    version: int
    episodes: int  # that have not ended
    notify: Callable[[], None]
    asked: dict[str, _Asked] = field(default_factory=dict)  # by name, until answered
    created_s: float = field(default_factory=time.monotonic)

    async def sample(self, request: Request) -> RequestOutput:
        name, answer = next(_NAMES), asyncio.get_running_loop().create_future()
        self.asked[name] = _Asked(request, answer)
        self.notify()
        try:
            return await answer
        finally:
            del self.asked[name]

    async def sample_all(self, requests: Iterable[Request]) -> list[RequestOutput]:
        """Answer one request for each episode, and end the group."""
        tasks = [asyncio.create_task(self.sample(request)) for request in requests]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
                self.end_episode()

    def end_episode(self) -> None:
        self.episodes -= 1
        if not self.episodes:
            self.notify()


@dataclass(eq=False)
class Replica:
    is_draining: bool = False  # it takes no further groups
    has_served: bool = False
    version: int | None = None
    cache_use: float = 0.0
    request_groups: list[RequestGroup] = field(default_factory=list)
    running: dict[str, _Asked] = field(default_factory=dict)  # in its engine

    @property
    def load(self) -> int:
        return sum(request_group.episodes for request_group in self.request_groups)


class Router:
    """A group goes to the replica with the fewest episodes, or waits here while all are full."""

    def __init__(self, versions: Versions | FixedVersion, capacity: int) -> None:
        """`capacity` is in episodes, for one replica."""
        self.versions, self.capacity = versions, capacity
        self.replicas: list[Replica] = []  # those that are healthy, and have weights
        self.waiting: list[RequestGroup] = []
        self._changed = asyncio.Event()

    def open_group(self, version: int, episodes: int) -> RequestGroup:
        self.waiting.append(request_group := RequestGroup(version, episodes, self.notify))
        self.notify()
        return request_group

    def needs(self, version: int) -> bool:
        """Tell whether an unfinished group samples with this version or an older one."""
        groups = chain(self.waiting, *(replica.request_groups for replica in self.replicas))
        return any(group.episodes and group.version <= version for group in groups)

    def notify(self) -> None:
        """Wake all who wait for something to change."""
        self._changed.set()
        self._changed.clear()

    async def until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            await self._changed.wait()

    async def wait_until_loaded(self, version: int) -> None:
        """Wait until the replicas that have no work have loaded this, the newest version."""
        self.notify()
        await self.until(lambda: all(r.load or r.version == version for r in self.replicas))

    async def serve(self, replica: Replica, mesh: RoleMesh) -> None:
        """Until it has drained. If it fails, the others take over what it has not answered."""
        await self.until(lambda: bool(self.versions.kept))
        await self._load(mesh, replica, max(self.versions.kept))
        self.replicas.append(replica)
        replica.has_served = True
        self.notify()
        try:
            while replica.load or not replica.is_draining:
                await self._work(mesh, replica)
        finally:
            self.replicas.remove(replica)
            self.waiting[:0], replica.request_groups, replica.running = (
                replica.request_groups,
                [],
                {},
            )
            self.notify()

    async def _work(self, mesh: RoleMesh, replica: Replica) -> None:
        """Do the next thing, or wait for one. A replica serves its oldest version first."""
        self._assign()
        newest = max(self.versions.kept, default=replica.version)
        version = min(
            (request_group.version for request_group in replica.request_groups), default=newest
        )
        new = {
            name: asked
            for request_group in replica.request_groups
            if request_group.version == version == replica.version
            for name, asked in request_group.asked.items()
            if name not in replica.running and not asked.answer.done()
        }
        if new or replica.running:
            await self._step(mesh, replica, new)
        elif version is not None and version != replica.version:
            await self._load(mesh, replica, version)
        else:
            await self._changed.wait()

    def _assign(self) -> None:
        for replica in self.replicas:
            replica.request_groups = [
                request_group for request_group in replica.request_groups if request_group.episodes
            ]
        self.waiting = sorted((t for t in self.waiting if t.episodes), key=lambda t: t.version)
        staying = [replica for replica in self.replicas if not replica.is_draining]
        while self.waiting and staying:
            replica = min(staying, key=lambda replica: replica.load)
            if replica.load and replica.load + self.waiting[0].episodes > self.capacity:
                break
            replica.request_groups.append(self.waiting.pop(0))
            self.notify()

    async def _load(self, mesh: RoleMesh, replica: Replica, version: int) -> None:
        await self.versions.load(mesh, version)
        replica.version = version
        self.notify()

    async def _step(self, mesh: RoleMesh, replica: Replica, new: dict[str, _Asked]) -> None:
        """One step of the engine, which takes in what has arrived since the last."""
        dropped = [name for name, asked in replica.running.items() if asked.answer.done()]
        replica.running = {n: a for n, a in replica.running.items() if not a.answer.done()} | new
        requests = {name: asked.request for name, asked in new.items()}
        try:
            samples, replica.cache_use = await mesh.call_first(
                lambda actor: actor.step, requests, dropped
            )
        except RunError as error:
            if mesh.processes.failure.done():
                raise
            samples = dict.fromkeys(replica.running, error)  # the engine has dropped them all
        for name, sample in samples.items():
            if not (answer := replica.running.pop(name).answer).done():
                (answer.set_exception if isinstance(sample, RunError) else answer.set_result)(
                    sample
                )

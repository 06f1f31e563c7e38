"""Route requests to the replicas of a pool, which may join and leave at any time.

Routing never changes a result: a sample depends only on its request and its version of the weights.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain, count
from typing import NamedTuple

from rlmesh.errors import RunError
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.serving.versions import FixedVersion, WeightVersions
from rlmesh.types import Request, RequestOutput

_REQUEST_IDS = map(str, count())


class _PendingRequest(NamedTuple):
    request: Request
    output: asyncio.Future[RequestOutput]  # done early if the caller has been cancelled


@dataclass(eq=False)
class RequestGroup:
    """The requests of one group. All go to the same replica, and so share its prefix cache."""

    version: int
    episodes: int  # that have not ended yet
    notify: Callable[[], None]  # wakes the router
    pending: dict[str, _PendingRequest] = field(default_factory=dict)  # by request id
    created_s: float = field(default_factory=time.monotonic)

    async def sample(self, request: Request) -> RequestOutput:
        """Submit a request, and wait until the group's replica has finished it."""
        request_id = next(_REQUEST_IDS)
        output = asyncio.get_running_loop().create_future()
        self.pending[request_id] = _PendingRequest(request, output)
        self.notify()
        try:
            return await output
        finally:
            del self.pending[request_id]

    async def sample_all(self, requests: Iterable[Request]) -> list[RequestOutput]:
        """Sample one request for each episode, and end the group."""
        tasks = [asyncio.create_task(self.sample(request)) for request in requests]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
                self.end_episode()

    def end_episode(self) -> None:
        """Count an episode as ended. After the last one, the group leaves its replica."""
        self.episodes -= 1
        if not self.episodes:
            self.notify()


@dataclass(eq=False)
class Replica:
    """The router's state for one replica. It lasts through restarts of the replica's mesh."""

    is_draining: bool = False  # it finishes its groups, and takes no new ones
    has_served: bool = False
    version: int | None = None  # of the weights that it has loaded
    cache_use: float = 0.0
    request_groups: list[RequestGroup] = field(default_factory=list)
    running: dict[str, _PendingRequest] = field(default_factory=dict)  # in its engine, by id

    @property
    def load(self) -> int:
        """The number of unfinished episodes that are assigned to it."""
        return sum(group.episodes for group in self.request_groups)


class Router:
    """Sends each group to the replica with the least load, or queues it while all are full."""

    def __init__(self, versions: WeightVersions | FixedVersion, capacity: int) -> None:
        """`capacity` is the load at which one replica is full."""
        self.versions = versions
        self.capacity = capacity
        self.replicas: list[Replica] = []  # those that are healthy and have loaded weights
        self.waiting: list[RequestGroup] = []
        self._changed = asyncio.Event()

    def open_group(self, version: int, episodes: int) -> RequestGroup:
        """Queue a group of so many episodes, to be sampled with `version` of the weights."""
        group = RequestGroup(version, episodes, self.notify)
        self.waiting.append(group)
        self.notify()
        return group

    def notify(self) -> None:
        """Wake every task that is waiting for the router's state to change."""
        self._changed.set()
        self._changed.clear()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Block until `condition()` holds. It is checked again after each `notify`."""
        while not condition():
            await self._changed.wait()

    async def wait_until_loaded(self, version: int) -> None:
        """Block until every idle replica has loaded `version`, which must be the newest."""
        self.notify()
        await self.wait_until(lambda: all(r.load or r.version == version for r in self.replicas))

    async def wait_until_unused(self, version: int) -> None:
        """Block until every group that samples with `version` or an older one has ended."""

        def is_unused() -> bool:
            groups = chain(self.waiting, *(replica.request_groups for replica in self.replicas))
            return not any(group.episodes and group.version <= version for group in groups)

        await self.wait_until(is_unused)

    async def serve(self, replica: Replica, mesh: RoleMesh) -> None:
        """Run groups on a replica until it has drained. If it fails, they are queued again.

        It blocks until a first version of the weights is published, and later whenever it is idle.
        A `notify` frees it, as after a new request, a new version, or the order to drain.
        """
        await self.wait_until(lambda: bool(self.versions.kept))
        await self._load_weights(mesh, replica, max(self.versions.kept))
        self.replicas.append(replica)
        replica.has_served = True
        self.notify()
        try:
            while replica.load or not replica.is_draining:
                await self._serve_once(mesh, replica)
        finally:
            self.replicas.remove(replica)
            self.waiting = replica.request_groups + self.waiting
            replica.request_groups = []
            replica.running = {}
            self.notify()

    async def _serve_once(self, mesh: RoleMesh, replica: Replica) -> None:
        """Step the engine, or else load other weights, or else wait for a `notify`.

        A replica serves its groups of the oldest version first. With none, it loads the newest.
        """
        self._assign_groups()
        newest = max(self.versions.kept, default=replica.version)
        version = min((group.version for group in replica.request_groups), default=newest)
        new_requests = _new_requests(replica) if version == replica.version else {}
        if new_requests or replica.running:
            await self._step(mesh, replica, new_requests)
        elif version is not None and version != replica.version:
            await self._load_weights(mesh, replica, version)
        else:
            await self._changed.wait()

    def _assign_groups(self) -> None:
        """Drop the groups that have ended, and hand out waiting ones, the oldest version first."""
        for replica in self.replicas:
            replica.request_groups = _unfinished(replica.request_groups)
        self.waiting = sorted(_unfinished(self.waiting), key=lambda group: group.version)
        available = [replica for replica in self.replicas if not replica.is_draining]
        while self.waiting and available:
            replica = min(available, key=lambda replica: replica.load)
            if replica.load and replica.load + self.waiting[0].episodes > self.capacity:
                break
            replica.request_groups.append(self.waiting.pop(0))
            self.notify()

    async def _load_weights(self, mesh: RoleMesh, replica: Replica, version: int) -> None:
        await self.versions.load(mesh, version)
        replica.version = version
        self.notify()

    async def _step(
        self, mesh: RoleMesh, replica: Replica, new_requests: dict[str, _PendingRequest]
    ) -> None:
        """Run one engine step with the new requests, and hand finished outputs to their callers."""
        aborted = [
            request_id for request_id, pending in replica.running.items() if pending.output.done()
        ]
        for request_id in aborted:
            del replica.running[request_id]
        replica.running.update(new_requests)
        requests = {request_id: pending.request for request_id, pending in new_requests.items()}
        try:
            outputs, cache_use = await mesh.call_first(lambda actor: actor.step, requests, aborted)
        except RunError as error:
            if mesh.failure.done():
                raise
            # The replica can go on, but its engine has aborted every request.
            for pending in replica.running.values():
                if not pending.output.done():
                    pending.output.set_exception(error)
            replica.running = {}
            return
        replica.cache_use = cache_use
        for request_id, output in outputs.items():
            pending = replica.running.pop(request_id)
            if not pending.output.done():
                pending.output.set_result(output)


def _unfinished(groups: list[RequestGroup]) -> list[RequestGroup]:
    return [group for group in groups if group.episodes]


def _new_requests(replica: Replica) -> dict[str, _PendingRequest]:
    """Return the requests for the replica's loaded version that are not in its engine yet."""
    return {
        request_id: pending
        for group in replica.request_groups
        if group.version == replica.version
        for request_id, pending in group.pending.items()
        if request_id not in replica.running and not pending.output.done()
    }

"""The replicas of the generator or of one judge, and how their number changes."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from rlmesh.errors import RunError
from rlmesh.mesh.faults import Launcher, Restarter
from rlmesh.placement.placement import Placement
from rlmesh.placement.roles import Role, replica_name
from rlmesh.serving.router import Replica, Router
from rlmesh.types import PoolStatus, ReplicaStatus
from rlmesh.weights.store import StoreFault


@dataclass(eq=False)
class _Member:
    restarter: Restarter
    replica: Replica
    is_added: bool  # by scaling
    life: asyncio.Task[None] | None = None

    @property
    def is_on_trial(self) -> bool:
        """If it fails now, the pool goes back to what it was."""
        return self.is_added and not self.replica.has_served


class ReplicaPool:
    def __init__(
        self, roles: list[Role], router: Router, launcher: Launcher, lose: Callable[[Any], None]
    ) -> None:
        """`lose` is told of a failure that the run cannot go on from."""
        self.name, self.router, self.members = roles[0].pool, router, list[_Member]()
        self.on_rollback: Callable[[int, RunError], None] = lambda wanted, error: None
        self.scaling_error: RunError | None = None  # of the latest call of `scale`
        self._like, self._launcher, self._lose = roles[0], launcher, lose
        self._numbers, self._before = count(len(roles)), len(roles)
        for role in roles:
            self._add(role, is_added=False)

    @property
    def target(self) -> int:
        return len(self._staying)

    def scale(self, target: int, placement: Placement) -> None:
        """Begin to make it that many. `placement` has every role that now holds a device.

        Where there is no room for all of them it raises, and changes nothing.
        """
        draining = [m for m in self.members if m.replica.is_draining and self._serves(m)]
        missing, roles = max(target - self.target, 0), list[Role]()
        for _ in range(missing - len(draining)):
            name = replica_name(self.name, next(self._numbers))
            roles.append(placement.with_roles(*roles).place_replica(self._like, name))
        if not any(member.is_on_trial for member in self._staying):
            self._before = self.target
        for member in draining[:missing]:
            member.replica.is_draining = False
        for role in roles:
            self._add(role, is_added=True)
        self.scaling_error = None
        self._shrink(target)

    def num_replicas_that_fit(self, placement: Placement, limit: int) -> int:
        """How many more would fit, up to `limit`."""
        for number in range(limit):
            try:
                placement = placement.with_roles(placement.place_replica(self._like, ""))
            except RunError:
                return number
        return limit

    async def wait_until_settled(self) -> None:
        """Wait until all that are to stay serve, and the others have gone."""
        await self.router.until(
            lambda: all(self._serves(m) and not m.replica.is_draining for m in self.members)
        )

    def status(self, placement: Placement) -> PoolStatus:
        replicas = [
            ReplicaStatus(
                name=member.restarter.role.name,
                state=self._state(member),
                devices=placement.devices_of(member.restarter.role),
                episodes=member.replica.load,
            )
            for member in self.members
        ]
        waiting = sum(request_group.episodes for request_group in self.router.waiting)
        return PoolStatus(name=self.name, target=self.target, replicas=replicas, waiting=waiting)

    async def stop(self) -> None:
        for member in self.members:
            member.restarter.task.cancel()
        await asyncio.gather(*(member.life for member in self.members if member.life))

    @property
    def _staying(self) -> list[_Member]:
        return [member for member in self.members if not member.replica.is_draining]

    def _serves(self, member: _Member) -> bool:
        return member.replica in self.router.replicas

    def _state(self, member: _Member) -> Any:
        if member.replica.is_draining:
            return "draining"
        if self._serves(member):
            return "serving"
        return "restarting" if member.replica.has_served else "starting"

    def _shrink(self, target: int) -> None:
        """The newest go first. One that serves drains, and any other has nothing to wait for."""
        for member in self._staying[target:]:
            member.replica.is_draining = True
            if not self._serves(member):
                member.restarter.task.cancel()
        self.router.notify()

    def _add(self, role: Role, is_added: bool) -> None:
        def may_replace() -> bool:
            return not (member.is_on_trial or replica.is_draining)

        replica = Replica()
        restarter = Restarter(
            role, self._launcher, partial(self.router.serve, replica), may_replace
        )
        self.members.append(member := _Member(restarter, replica, is_added))
        member.life = asyncio.create_task(self._see_off(member))

    async def _see_off(self, member: _Member) -> None:
        error, wanted = await member.restarter.ending(), self.target
        was_wanted, member.replica.is_draining = not member.replica.is_draining, True
        if isinstance(error, StoreFault) or (error and was_wanted and not member.is_added):
            self._lose(error)
        elif error and was_wanted:
            what = "did not start" if member.is_on_trial else "is given up"
            self.scaling_error = RunError(f"{member.restarter.role.name} {what}: {error}")
            self._shrink(self._before if member.is_on_trial else self.target)
            self.on_rollback(wanted, self.scaling_error)
        await member.restarter.mesh.stop()
        self.members.remove(member)
        self.router.notify()

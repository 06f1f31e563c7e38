"""The replicas of the generator or of one judge, and the scaling of their number."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Literal

from rlmesh.errors import RunError
from rlmesh.mesh.faults import Launcher, Restarter
from rlmesh.placement.placement import Placement
from rlmesh.placement.roles import Role, replica_name
from rlmesh.serving.router import Replica, Router
from rlmesh.types import PoolStatus, ReplicaStatus
from rlmesh.weights.store import StoreFault


@dataclass(eq=False)
class _Member:
    """One replica: what keeps its mesh running, and the router's state for it."""

    role: Role
    restarter: Restarter
    replica: Replica
    is_scaled_up: bool  # it was added by `scale`, and is not one that the run started with
    cleanup: asyncio.Task[None] | None = None

    @property
    def is_provisional(self) -> bool:
        """Whether it is new and has yet to serve. If it fails now, the scaling is rolled back."""
        return self.is_scaled_up and not self.replica.has_served


class ReplicaPool:
    """Starts, drains and removes the replicas behind one router."""

    def __init__(
        self,
        roles: list[Role],
        router: Router,
        launcher: Launcher,
        on_fatal_error: Callable[[BaseException], None],
    ) -> None:
        """Start a replica for each role. `on_fatal_error` gets any error that must stop the run."""
        self.name = roles[0].pool
        self.router = router
        # Called with the former target and the cause, when a failed replica has lowered the target.
        self.on_rollback: Callable[[int, RunError], None] = lambda former_target, error: None
        self.scaling_error: RunError | None = None  # that cause, until the next call of `scale`
        self._members: list[_Member] = []  # oldest first
        self._template = roles[0]
        self._launcher = launcher
        self._on_fatal_error = on_fatal_error
        self._replica_numbers = count(len(roles))
        self._rollback_target = len(roles)
        for role in roles:
            self._add(role, is_scaled_up=False)

    @property
    def target(self) -> int:
        """The number of replicas that are not draining, whether they serve yet or not."""
        return len(self._active)

    @property
    def restarters(self) -> list[Restarter]:
        return [member.restarter for member in self._members]

    def scale(self, target: int, placement: Placement) -> None:
        """Begin to scale to `target` replicas. `placement` has every role that holds a device now.

        Draining replicas, and those on standby, are taken back before new ones are started. If the
        new ones do not all fit in memory, it raises RunError and changes nothing.
        """
        num_missing = max(target - self.target, 0)
        draining = [m for m in self._members if m.replica.is_draining and self._is_serving(m)]
        num_new = max(num_missing - len(draining), 0)
        new_roles = self._launcher.standby.roles_of(self.name)[:num_new]
        taken = {role.name for role in (*placement.roles, *new_roles)}
        names = (replica_name(self.name, number) for number in self._replica_numbers)
        while len(new_roles) < num_new:
            name = next(name for name in names if name not in taken)
            new_roles.append(placement.with_roles(*new_roles).place_replica(self._template, name))

        if not any(member.is_provisional for member in self._active):
            self._rollback_target = self.target
        for member in draining[:num_missing]:
            member.replica.is_draining = False
        for role in new_roles:
            self._add(role, is_scaled_up=True)
        self.scaling_error = None
        self._scale_down(target)

    def num_replicas_that_fit(self, placement: Placement, limit: int) -> int:
        """Return how many more replicas the devices have memory for, counting up to `limit`."""
        for num_placed in range(limit):
            try:
                placement = placement.with_roles(placement.place_replica(self._template, ""))
            except RunError:
                return num_placed
        return limit

    async def wait_until_settled(self) -> None:
        """Block until every new replica is serving, and every draining one has been removed."""
        await self.router.wait_until(
            lambda: all(self._state(member) == "serving" for member in self._members)
        )

    def status(self, placement: Placement) -> PoolStatus:
        replicas = [
            ReplicaStatus(
                name=member.role.name,
                state=self._state(member),
                devices=placement.devices_of(member.role),
                episodes=member.replica.load,
            )
            for member in self._members
        ]
        waiting = sum(group.episodes for group in self.router.waiting)
        return PoolStatus(name=self.name, target=self.target, replicas=replicas, waiting=waiting)

    async def stop(self) -> None:
        """Stop every replica at once, without draining it."""
        for member in self._members:
            member.restarter.cancel()
        await asyncio.gather(*(member.cleanup for member in self._members if member.cleanup))

    @property
    def _active(self) -> list[_Member]:
        return [member for member in self._members if not member.replica.is_draining]

    def _is_serving(self, member: _Member) -> bool:
        return member.replica in self.router.replicas

    def _state(self, member: _Member) -> Literal["starting", "serving", "restarting", "draining"]:
        if member.replica.is_draining:
            return "draining"
        if self._is_serving(member):
            return "serving"
        return "restarting" if member.replica.has_served else "starting"

    def _scale_down(self, target: int) -> None:
        """Drain the newest replicas. One that is not serving has no groups, and is cancelled."""
        for member in self._active[target:]:
            member.replica.is_draining = True
            if not self._is_serving(member):
                member.restarter.cancel()
        self.router.notify()

    def _add(self, role: Role, is_scaled_up: bool) -> None:
        def may_restart() -> bool:
            return not (member.is_provisional or replica.is_draining)

        replica = Replica()
        serve = partial(self.router.serve, replica)
        restarter = Restarter(role, self._launcher, serve, may_restart)
        member = _Member(role, restarter, replica, is_scaled_up)
        self._members.append(member)
        member.cleanup = asyncio.create_task(self._remove_when_ended(member))

    async def _remove_when_ended(self, member: _Member) -> None:
        """Wait until a replica has drained, been cancelled or failed for good, and remove it.

        The loss of a replica that the run started with is fatal, and so is a failure of the store.
        The loss of one that scaling added only lowers the target.
        """
        error = await member.restarter.wait()
        former_target = self.target
        was_active = not member.replica.is_draining
        member.replica.is_draining = True
        if isinstance(error, StoreFault):
            self._on_fatal_error(error)
        elif error is not None and was_active:
            if member.is_scaled_up:
                self._roll_back(member, error, former_target)
            else:
                self._on_fatal_error(error)
        await member.restarter.stop_mesh()
        self._members.remove(member)
        self.router.notify()

    def _roll_back(self, failed: _Member, error: BaseException, former_target: int) -> None:
        """Undo the whole scale-up if the failed replica never served, and else do without it."""
        what_happened = "did not start" if failed.is_provisional else "is given up"
        self.scaling_error = RunError(f"{failed.role.name} {what_happened}: {error}")
        self._scale_down(self._rollback_target if failed.is_provisional else self.target)
        self.on_rollback(former_target, self.scaling_error)

"""Resize the trainer, by hand or as hosts return, in tasks of their own."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any

from rlmesh.errors import RunError
from rlmesh.placement.roles import replica_name
from rlmesh.report.recorder import Recorder
from rlmesh.run.capacity import Capacity
from rlmesh.types import PoolStatus, ReplicaStatus

logger = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 10


class Resizer:
    """Decides when the run is to take another layout, and reports what came of that."""

    def __init__(
        self,
        capacity: Capacity,
        recorder: Recorder,
        move: Callable[[int | None, str], Awaitable[None]],
    ) -> None:
        """`move(dp, reason)` restarts the run between two steps, with that `dp` if one is given."""
        self._capacity = capacity
        self._recorder = recorder
        self._move = move
        self._tasks: set[asyncio.Task[None]] = set()
        self._asked_dps: list[int] = []  # of the resizes by hand that have not ended

    def start(self) -> None:
        """From now on, grow whenever hosts return that the run is short of."""
        self._in_background(self._grow_when_hosts_return())

    async def scale(self, dp: int, wait: bool) -> None:
        """Give the trainer `dp` replicas, or raise RunError if it has to stay as it is."""
        try:
            await self._capacity.check_dp(dp)
        except RunError as error:
            raise self._refusal(dp, error) from None
        self._asked_dps.append(dp)
        moving = self._in_background(self._move_by_hand(dp))
        if wait:
            await asyncio.wait([moving])
            if moving.cancelled():
                raise RunError("the run has ended before its trainer was resized")
            moving.result()

    def status(self, is_up: bool) -> PoolStatus:
        """Describe the trainer as a pool, whose replicas are its data-parallel groups."""
        placement = self._capacity.placement
        role = placement.roles[0]
        tp = role.sharding.tp
        groups = [role.device_slots[at : at + tp] for at in range(0, role.sharding.size, tp)]
        replicas = [
            ReplicaStatus(
                name=replica_name("trainer", number),
                state="serving" if is_up else "restarting",
                devices=placement.devices_of(replace(role, device_slots=slots)),
                episodes=0,
            )
            for number, slots in enumerate(groups)
        ]
        target = self._asked_dps[-1] if self._asked_dps else len(replicas)
        return PoolStatus(name="trainer", target=target, replicas=replicas, waiting=0)

    def cancel(self) -> None:
        for task in self._tasks:
            if not task.cancelling():  # or it is stopping processes of its own
                task.cancel()

    async def wait_until_ended(self) -> None:
        """Wait for the cancelled tasks, but not for long."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_STOP_TIMEOUT_S)

    async def _move_by_hand(self, dp: int) -> None:
        try:
            await self._move(dp, "by hand")
        except RunError as error:
            raise self._refusal(dp, error) from None
        finally:
            self._asked_dps.remove(dp)

    async def _grow_when_hosts_return(self) -> None:
        while True:
            await self._capacity.wait_for_more_hosts()
            try:
                await self._move(None, "a host has returned")
            except Exception as error:
                self._record_failure(f"cannot use the host that has returned: {error}")

    def _refusal(self, dp: int, cause: RunError) -> RunError:
        """Record that the trainer cannot have `dp` replicas, and return the error to raise."""
        self._record_failure(f"cannot have {dp}: {cause}")
        return RunError(f"trainer stays at {self._capacity.placed_dp}: {cause}")

    def _record_failure(self, reason: str) -> None:
        dp = self._capacity.placed_dp
        self._recorder.record_scaling("trainer", dp, dp, reason)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def end(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error is not None and not isinstance(error, RunError):  # which has been recorded
                logger.warning(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(end)
        return task

"""Carry out and record each change of a pool's size, whoever asks for it."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from rlmesh.errors import ConfigError, RunError, suggest
from rlmesh.mesh.faults import run_until_failure
from rlmesh.report.recorder import Recorder
from rlmesh.report.scaling import last_sizes
from rlmesh.run.plan import Plan
from rlmesh.serving.autoscaler import AutoscalerState, LoadReading, decide
from rlmesh.serving.meshes import Meshes
from rlmesh.serving.pool import ReplicaPool
from rlmesh.types import PoolStatus

_READING_S = 0.25
_PAUSE_AFTER_FAILURE_S = 300


class Scaler:
    """It outlives a restart of the meshes, after which each pool gets its size back."""

    def __init__(self, plan: Plan, recorder: Recorder) -> None:
        self._rule, self._recorder = plan.config.autoscale, recorder
        settings: dict[str, Any] = {"generator": plan.config.generator, **plan.judges.local}
        self._bounds = {name: (s.replicas, s.max_replicas) for name, s in settings.items()}
        self._targets = {name: least for name, (least, _) in self._bounds.items()}
        self._memories = dict.fromkeys(settings, AutoscalerState())
        self._meshes: Meshes | None = None

    def attach(self, meshes: Meshes) -> None:
        """Once they are up."""
        left = last_sizes(self._recorder.folder.path) if self._meshes is None else {}
        for name, target in self._targets.items():
            if left.get(name, target) != target:
                self._recorder.scaling(name, left[name], target, "resumed with the config's")
        self._meshes = meshes
        for name, pool in meshes.pools.items():
            pool.on_rollback = partial(self._note_failure, pool)
            with suppress(RunError):
                self._scale(name, self._targets[name], "as before the restart")

    def status(self) -> list[PoolStatus]:
        return [pool.status(self._up.placement) for pool in self._up.pools.values()]

    async def scale(self, name: str, target: int, wait: bool) -> PoolStatus:
        """With `wait`, until the pool has the size that was last asked of it, by anyone."""
        if not isinstance(name, str) or name not in self._bounds:
            raise ConfigError(f"there is no pool {name!r:.60}; {suggest(str(name), self._bounds)}")
        if not isinstance(target, int) or isinstance(target, bool) or target < 1:
            raise ConfigError(f"a pool's replicas={target!r:.60} must be a whole number above 0")
        meshes, pool = self._up, self._scale(name, target, "by hand")
        if wait:
            await run_until_failure(meshes.failure, pool.wait_until_settled())
            if pool.scaling_error is not None:
                raise RunError(f"{name} stays at {pool.target}: {pool.scaling_error}")
        return pool.status(meshes.placement)

    async def autoscale(self) -> None:
        """For ever."""
        bounds = {name: (least, most) for name, (least, most) in self._bounds.items() if most}
        while bounds:
            await asyncio.sleep(_READING_S)
            for name, (least, most) in bounds.items():
                with suppress(RunError):  # which is on record
                    pool, at_once = self._up.pools[name], self._up.placement.limits.max_sequences
                    rule = replace(self._rule, queue=self._rule.queue or at_once)
                    memory, reading = self._memories[name], _read(pool)
                    self._memories[name], decision = decide(rule, least, most, memory, reading)
                    if decision is not None:
                        most = pool.target + max(
                            pool.num_replicas_that_fit(self._up.current_placement, most), 1
                        )
                        reason = f"autoscaler: {decision.reason}"
                        self._scale(name, min(decision.target, most), reason)

    @property
    def _up(self) -> Meshes:
        if self._meshes is None or self._meshes.failure.done():
            raise RunError("the run's meshes are not up; try again once it is training")
        return self._meshes

    def _scale(self, name: str, target: int, reason: str) -> ReplicaPool:
        pool = self._up.pools[name]
        before = pool.target
        try:
            pool.scale(target, self._up.current_placement)
        except RunError as error:
            self._note_failure(pool, before, RunError(f"cannot grow to {target}: {error}"))
            raise RunError(f"{name} stays at {before}: {error}") from None
        self._targets[name] = target
        if target != before:
            self._memories[name] = replace(self._memories[name], changed_s=time.monotonic())
            self._recorder.scaling(name, before, target, reason)
        return pool

    def _note_failure(self, pool: ReplicaPool, before: int, error: RunError) -> None:
        self._targets[pool.name] = pool.target
        self._memories[pool.name] = AutoscalerState(time.monotonic() + _PAUSE_AFTER_FAILURE_S)
        self._recorder.scaling(pool.name, before, pool.target, str(error))


def _read(pool: ReplicaPool) -> LoadReading:
    now, replicas = time.monotonic(), pool.router.replicas
    waiting = [request_group for request_group in pool.router.waiting if request_group.episodes]
    uses = [r.cache_use * bool(r.running) for r in replicas if not r.is_draining]
    return LoadReading(
        time_s=now,
        target=pool.target,
        serving=len(uses),
        episodes=sum(r.load for r in replicas)
        + sum(request_group.episodes for request_group in waiting),
        waited_s=now - min((request_group.created_s for request_group in waiting), default=now),
        cache_use=fmean(uses or [0]),
    )

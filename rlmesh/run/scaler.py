"""Resize the pools of generators and judges, by hand or by the autoscaler, and record it."""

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

_READING_INTERVAL_S = 0.25
_PAUSE_AFTER_FAILURE_S = 300


class Scaler:
    """Keeps each pool's wanted size. It outlives a restart of the meshes, and restores those."""

    def __init__(self, plan: Plan, recorder: Recorder) -> None:
        self._config = plan.config.autoscale
        self._recorder = recorder
        self._run_folder = recorder.folder.path
        # Each has `replicas` and `max_replicas`.
        self._pool_configs: dict[str, Any] = {}
        if plan.placement.roles_of("generator"):
            self._pool_configs = {"generator": plan.config.generator, **plan.judges.local}
        self._targets = {name: config.replicas for name, config in self._pool_configs.items()}
        self._configured = {**self._targets, "trainer": plan.config.trainer.dp}
        self._states = dict.fromkeys(self._pool_configs, AutoscalerState())
        self._meshes: Meshes | None = None

    def attach(self, meshes: Meshes, is_short: bool, reason: str) -> None:
        """Take over a set of meshes that has just come up, and give each pool its wanted size.

        If the run `is_short` of devices, none grows. `reason` is why a size may be a new one.
        """
        self._meshes = meshes
        last = self._configured | last_sizes(self._run_folder)
        dp = meshes.trainer.mesh.role.sharding.dp
        if dp != last["trainer"]:
            self._recorder.record_scaling("trainer", last["trainer"], dp, reason)
        for name, pool in meshes.pools.items():
            pool.on_rollback = partial(self._record_failure, pool)
            target = min(self._targets[name], pool.target) if is_short else self._targets[name]
            if target != pool.target:
                try:
                    pool.scale(target, meshes.current_placement)
                except RunError as error:
                    self._record_failure(pool, last[name], _cannot_grow(target, error))
                    continue
                self._states[name] = replace(self._states[name], changed_s=time.monotonic())
            if target != last[name]:
                self._recorder.record_scaling(name, last[name], target, reason)

    def status(self) -> list[PoolStatus]:
        """Return the state of each pool, or raise RunError if the meshes are not up."""
        meshes = self._live_meshes()
        return [pool.status(meshes.placement) for pool in meshes.pools.values()]

    def check_request(self, name: str, target: int) -> None:
        """Raise ConfigError unless this is a pool or the trainer, and a size that one can have."""
        if not isinstance(name, str) or name not in self._configured:
            hint = suggest(str(name), self._configured)
            raise ConfigError(f"there is no pool {name!r:.60}; {hint}")
        if not isinstance(target, int) or isinstance(target, bool) or target < 1:
            raise ConfigError(f"a pool's replicas={target!r:.60} must be a whole number above 0")

    async def scale(self, name: str, target: int, wait: bool) -> PoolStatus:
        """Give a pool `target` replicas, and return its state.

        With `wait`, this returns once the pool has the size that was last asked of it, by anyone.
        It raises RunError if the pool had to stay as it was, or if the meshes fail meanwhile.
        """
        meshes = self._live_meshes()
        pool = self._resize(name, target, "by hand")
        if wait:
            await run_until_failure(meshes.failure, pool.wait_until_settled())
            if pool.scaling_error is not None:
                raise RunError(f"{name} stays at {pool.target}: {pool.scaling_error}")
        return pool.status(meshes.placement)

    async def autoscale(self) -> None:
        """Resize each pool that has `max_replicas` to fit its load.

        The loop waits only for its own timer, and runs until the supervisor cancels it. It returns
        at once if no pool has `max_replicas`.
        """
        names = [name for name, config in self._pool_configs.items() if config.max_replicas]
        while names:
            await asyncio.sleep(_READING_INTERVAL_S)
            for name in names:
                with suppress(RunError):  # the meshes are down, or the failure has been recorded
                    self._autoscale_pool(name)

    def _autoscale_pool(self, name: str) -> None:
        """Read one pool's load, and resize the pool if the autoscaler decides to."""
        meshes = self._live_meshes()
        pool = meshes.pools[name]
        min_replicas = self._pool_configs[name].replicas
        max_replicas = self._pool_configs[name].max_replicas
        limits = meshes.placement.limits
        config = replace(self._config, queue=self._config.queue or limits.max_sequences)
        self._states[name], decision = decide(
            config, min_replicas, max_replicas, self._states[name], _read_load(pool)
        )
        if decision is not None:
            # Where none fits, one is still tried, so that the cause is recorded.
            num_more = max(pool.num_replicas_that_fit(meshes.current_placement, max_replicas), 1)
            target = min(decision.target, pool.target + num_more)
            self._resize(name, target, f"autoscaler: {decision.reason}")

    def _live_meshes(self) -> Meshes:
        if self._meshes is None or self._meshes.failure.done():
            raise RunError("the run's meshes are not up; try again once it is training")
        return self._meshes

    def _resize(self, name: str, target: int, reason: str) -> ReplicaPool:
        """Begin to resize a pool, record that, and return the pool. RunError if it has no room."""
        meshes = self._live_meshes()
        pool = meshes.pools[name]
        before = pool.target
        try:
            pool.scale(target, meshes.current_placement)
        except RunError as error:
            self._record_failure(pool, before, _cannot_grow(target, error))
            raise RunError(f"{name} stays at {before}: {error}") from None
        self._targets[name] = target
        if target != before:
            self._states[name] = replace(self._states[name], changed_s=time.monotonic())
            self._recorder.record_scaling(name, before, target, reason)
        return pool

    def _record_failure(self, pool: ReplicaPool, before: int, error: RunError) -> None:
        """Record that a pool could not grow, and keep the autoscaler from it for a while."""
        self._targets[pool.name] = pool.target
        paused_until_s = time.monotonic() + _PAUSE_AFTER_FAILURE_S
        self._states[pool.name] = AutoscalerState(changed_s=paused_until_s)
        self._recorder.record_scaling(pool.name, before, pool.target, str(error))


def _cannot_grow(target: int, cause: RunError) -> RunError:
    return RunError(f"cannot grow to {target}: {cause}")


def _read_load(pool: ReplicaPool) -> LoadReading:
    """Return the present load of a pool. The cache of an idle replica counts as empty."""
    now = time.monotonic()
    router = pool.router
    waiting = [group for group in router.waiting if group.episodes]
    serving = [replica for replica in router.replicas if not replica.is_draining]
    cache_uses = [replica.cache_use if replica.running else 0.0 for replica in serving]
    num_assigned = sum(replica.load for replica in router.replicas)
    return LoadReading(
        time_s=now,
        target=pool.target,
        serving=len(serving),
        episodes=num_assigned + sum(group.episodes for group in waiting),
        waited_s=now - min((group.created_s for group in waiting), default=now),
        cache_use=fmean(cache_uses or [0]),
    )

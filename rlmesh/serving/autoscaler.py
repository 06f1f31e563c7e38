"""The autoscaler's policy, as a pure function of its state and a reading of the pool's load."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlmesh.config.schema import AutoscaleConfig

_MAX_UTILIZATION = 0.8  # fewer replicas are enough if they would have been at most this busy


@dataclass(frozen=True, kw_only=True)
class LoadReading:
    """The load on one pool at one moment."""

    time_s: float
    target: int  # the number of replicas that the pool is meant to have
    serving: int  # the number that are serving
    episodes: int  # that are unfinished, whether on a replica or waiting for one
    waited_s: float  # by the group that has waited longest for a replica
    cache_use: float  # the KV cache's usage, averaged over the serving replicas


@dataclass(frozen=True)
class AutoscalerState:
    """Everything that a decision knows about the past."""

    changed_s: float = -math.inf  # when the target last changed
    scaled_down_s: float = -math.inf  # when it did so, if that was downwards
    overloaded_since_s: float | None = None
    underloaded_since_s: float | None = None
    peak_demand: float = 0.0  # the most replicas that were needed since `underloaded_since_s`
    idle_multiplier: int = 1  # scaling down waits for this many times `idle_s`


class Decision(NamedTuple):
    target: int
    reason: str


def decide(
    config: AutoscaleConfig,
    min_replicas: int,
    max_replicas: int,
    state: AutoscalerState,
    reading: LoadReading,
) -> tuple[AutoscalerState, Decision | None]:
    """Return the next state, and a new target if the pool should change its size now.

    The pool scales up in one move to what the load needs, and down to what its recent peak needed.
    A scale-down that is soon reversed doubles the idle time that the next one waits for.
    """
    demand, reason = _demand(config, reading)
    now = reading.time_s
    idle_s = config.idle_s * state.idle_multiplier

    if demand > reading.target:
        since = now if state.overloaded_since_s is None else state.overloaded_since_s
        is_due = now - since >= config.sustain_s and now - state.changed_s >= config.cooldown_s
        if reading.target >= max_replicas or not is_due:
            state = replace(state, overloaded_since_s=since, underloaded_since_s=None)
            return replace(state, peak_demand=0), None
        reverses_scale_down = now - state.scaled_down_s < idle_s
        multiplier = state.idle_multiplier * (2 if reverses_scale_down else 1)
        state = AutoscalerState(changed_s=now, idle_multiplier=multiplier)
        return state, Decision(min(math.ceil(demand), max_replicas), reason)

    state = replace(state, overloaded_since_s=None)
    peak_demand = max(state.peak_demand, demand)
    enough = max(math.ceil(peak_demand / _MAX_UTILIZATION), min_replicas)
    is_starting_replicas = reading.serving < reading.target  # their work should not be thrown away
    if enough >= reading.target or is_starting_replicas:
        return replace(state, underloaded_since_s=None, peak_demand=0), None
    since = now if state.underloaded_since_s is None else state.underloaded_since_s
    if now - max(since, state.changed_s) < idle_s:
        return replace(state, underloaded_since_s=since, peak_demand=peak_demand), None
    state = AutoscalerState(changed_s=now, scaled_down_s=now, idle_multiplier=state.idle_multiplier)
    return state, Decision(enough, f"{enough} would have been enough for {idle_s:g} s")


def _demand(config: AutoscaleConfig, reading: LoadReading) -> tuple[float, str]:
    """Return how many replicas the load needs, by whichever signal asks for the most, and why."""
    assert config.queue is not None
    by_queue = reading.episodes / config.queue
    by_wait = min(reading.serving * reading.waited_s / config.wait_s, reading.serving + 1)
    by_cache = reading.serving * reading.cache_use / config.cache_use
    return max(
        (by_queue, f"{reading.episodes} episodes are queued"),
        (by_wait, f"a group has waited {reading.waited_s:.0f} s"),
        (by_cache, f"the cache is {reading.cache_use:.0%} full"),
    )

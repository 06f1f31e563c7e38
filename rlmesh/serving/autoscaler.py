"""The autoscaler's decisions, as a pure function of readings and their times."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlmesh.config.schema import AutoscaleConfig

_ROOMY = 0.8  # fewer replicas are enough if they would have been at most this busy


@dataclass(frozen=True, kw_only=True)
class LoadReading:
    time_s: float
    target: int
    serving: int
    episodes: int  # unfinished, on a replica or waiting for one
    waited_s: float  # by the group that has waited longest for a replica
    cache_use: float  # the mean over the replicas that serve


@dataclass(frozen=True)
class AutoscalerState:
    """All that a decision knows of the past."""

    changed_s: float = -math.inf
    shrank_s: float = -math.inf
    pressed_since_s: float | None = None
    calm_since_s: float | None = None
    calm_peak: float = 0.0  # the most replicas that were needed since then
    patience: int = 1  # times `idle_s`


class Decision(NamedTuple):
    target: int
    reason: str


def decide(
    rule: AutoscaleConfig, least: int, most: int, memory: AutoscalerState, reading: LoadReading
) -> tuple[AutoscalerState, Decision | None]:
    """It grows at once to what the load needs, and shrinks to what its recent peak did.

    A shrinking that is soon taken back doubles the idleness that the next one needs.
    """
    (need, reason), now, target = _need(rule, reading), reading.time_s, reading.target
    idle_s = rule.idle_s * memory.patience
    if need > target:
        since = now if memory.pressed_since_s is None else memory.pressed_since_s
        is_due = now - since >= rule.sustain_s and now - memory.changed_s >= rule.cooldown_s
        if target >= most or not is_due:
            return replace(memory, pressed_since_s=since, calm_since_s=None, calm_peak=0), None
        patience = 2 * memory.patience if now - memory.shrank_s < idle_s else memory.patience
        return AutoscalerState(now, patience=patience), Decision(min(math.ceil(need), most), reason)

    peak = max(memory.calm_peak, need)
    enough = max(math.ceil(peak / _ROOMY), least)
    if enough >= target or reading.serving < target:  # no start is thrown away half done
        return replace(memory, pressed_since_s=None, calm_since_s=None, calm_peak=0), None
    since = now if memory.calm_since_s is None else memory.calm_since_s
    if now - max(since, memory.changed_s) < idle_s:
        return replace(memory, pressed_since_s=None, calm_since_s=since, calm_peak=peak), None
    reason = f"{enough} would have been enough for {idle_s:g} s"
    return AutoscalerState(now, now, patience=memory.patience), Decision(enough, reason)


def _need(rule: AutoscaleConfig, reading: LoadReading) -> tuple[float, str]:
    """In replicas, by the sign that asks for the most."""
    assert rule.queue is not None
    serving = reading.serving
    waiting = min(serving * reading.waited_s / rule.wait_s, serving + 1)
    return max(
        (reading.episodes / rule.queue, f"{reading.episodes} episodes are queued"),
        (waiting, f"a group has waited {reading.waited_s:.0f} s"),
        (
            serving * reading.cache_use / rule.cache_use,
            f"the cache is {reading.cache_use:.0%} full",
        ),
    )

"""Run the autoscaler's policy against simulated loads, beside a fixed pool that fits their peak.

    python scripts/simulate_autoscaler.py

A step does other work for a while, and then sends a burst of questions and waits for the last.
A replica answers so many at once, each in the same time, and like a real one holds twice as many.
It costs from the moment it is asked for.
"""

import random
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from rlmesh.config.schema import AutoscaleConfig
from rlmesh.serving.autoscaler import AutoscalerState, LoadReading, decide

SLOTS, LATENCY_S, MOST = 128, 8, 4
RULE = AutoscaleConfig(queue=SLOTS)


class Outcome(NamedTuple):
    seconds: int
    replica_seconds: int
    changes: list[tuple[int, int]]  # when, and by how many

    @property
    def flaps(self) -> int:
        """Changes that were reversed within `idle_s`."""
        pairs = pairwise(self.changes)
        return sum(a * b < 0 and then - first < RULE.idle_s for (first, a), (then, b) in pairs)


def loads(seed: int) -> dict[str, list[tuple[int, int]]]:
    """For each step, its seconds of other work and its questions."""
    rng = random.Random(seed)

    def steps(count: int, work_s: int, questions: int) -> list[tuple[int, int]]:
        return [
            (round(work_s * rng.uniform(0.8, 1.2)), round(questions * rng.uniform(0.7, 1)))
            for _ in range(count)
        ]

    spells = [(rng.randint(20, 40), rng.randint(5, 15)) for _ in range(6)]
    return {
        "Short steps, with heavy spells": [
            step
            for light, heavy in spells
            for step in steps(light, 30, 100) + steps(heavy, 30, 1000)
        ],
        "Short steps, every 20th with an evaluation": [
            step for _ in range(10) for step in steps(19, 30, 100) + steps(1, 30, 2000)
        ],
        "Long steps, each with a burst": steps(40, 600, 4000),
    }


def simulate(load: Sequence[tuple[int, int]], least: int, start_s: int) -> Outcome:
    """Second by second. Leaving replicas, newest first, cost until their questions are answered."""
    ready, memory, changes = (
        [0] * least,
        AutoscalerState(),
        list[tuple[int, int]](),
    )  # when each serves
    busy = [list[int]() for _ in range(MOST)]  # when each of a replica's questions is answered
    now = cost = 0
    for work_s, waiting in load:
        burst = now + work_s
        while now < burst or waiting or any(busy):
            busy = [[end for end in ends if end > now] for ends in busy]
            serving = [ends for ends, since in zip(busy, ready, strict=False) if since <= now]
            while now >= burst and waiting and len(ends := min(serving, key=len)) < 2 * SLOTS:
                ends.append((ends[-SLOTS] if len(ends) >= SLOTS else now) + LATENCY_S)
                waiting -= 1
            queued = waiting if now >= burst else 0
            reading = LoadReading(
                time_s=now,
                target=len(ready),
                serving=len(serving),
                episodes=queued + sum(map(len, busy)),
                waited_s=now - burst if queued else 0,
                cache_use=0.8 * fmean(min(len(ends) / SLOTS, 1) for ends in serving),
            )
            memory, decision = decide(RULE, least, MOST, memory, reading)
            if decision is not None:
                changes.append((now, decision.target - len(ready)))
                ready = (ready + [now + start_s] * MOST)[: decision.target]
            cost, now = cost + len(ready) + sum(map(bool, busy[len(ready) :])), now + 1
    return Outcome(now, cost, changes)


def main() -> None:
    print("| Load | Start-up | Replica time | Longer by | Flaps |\n|---|---|---|---|---|")
    for name in loads(0):
        for start_s in (20, 60):
            pairs = [[simulate(loads(s)[name], n, start_s) for n in (1, MOST)] for s in range(10)]
            cost = max(ours.replica_seconds / fixed.replica_seconds for ours, fixed in pairs)
            delay = max(ours.seconds / fixed.seconds - 1 for ours, fixed in pairs)
            flaps = sum(ours.flaps for ours, _ in pairs)
            print(f"| {name} | {start_s} s | {cost:.0%} | {delay:.1%} | {flaps} |")


if __name__ == "__main__":
    main()

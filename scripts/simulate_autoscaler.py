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

SLOTS = 128  # questions that a replica answers at once
LATENCY_S = 8  # of one answer
MAX_REPLICAS = 4
CONFIG = AutoscaleConfig(queue=SLOTS)


class Outcome(NamedTuple):
    """How long a load took, what it cost, and how the pool changed."""

    seconds: int
    replica_seconds: int
    changes: list[tuple[int, int]]  # each one's time, and the replicas that it added or removed

    @property
    def flaps(self) -> int:
        """The number of changes that were reversed within `idle_s`."""
        return sum(
            delta * next_delta < 0 and next_time - time < CONFIG.idle_s
            for (time, delta), (next_time, next_delta) in pairwise(self.changes)
        )


def loads(seed: int) -> dict[str, list[tuple[int, int]]]:
    """Return the loads by name. Each lists its steps' seconds of other work and questions."""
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


def simulate(load: Sequence[tuple[int, int]], min_replicas: int, start_s: int) -> Outcome:
    """Simulate a load second by second, with replicas that take `start_s` to start.

    The newest replicas leave first, and each costs until its questions are answered.
    """
    ready_times = [0] * min_replicas  # from when each replica of the pool serves
    answer_times: list[list[int]] = [[] for _ in range(MAX_REPLICAS)]  # of each one's questions
    state = AutoscalerState()
    changes: list[tuple[int, int]] = []
    now = 0
    replica_seconds = 0
    for work_s, num_unsent in load:
        burst_time = now + work_s
        while now < burst_time or num_unsent or any(answer_times):
            answer_times = [[time for time in times if time > now] for times in answer_times]
            replicas = zip(answer_times, ready_times, strict=False)
            serving = [times for times, ready_time in replicas if ready_time <= now]
            num_waiting = 0
            if now >= burst_time:
                num_unsent = _send_questions(num_unsent, serving, now)
                num_waiting = num_unsent
            reading = LoadReading(
                time_s=now,
                target=len(ready_times),
                serving=len(serving),
                episodes=num_waiting + sum(map(len, answer_times)),
                waited_s=now - burst_time if num_waiting else 0,
                cache_use=0.8 * fmean(min(len(times) / SLOTS, 1) for times in serving),
            )
            state, decision = decide(CONFIG, min_replicas, MAX_REPLICAS, state, reading)
            if decision is not None:
                changes.append((now, decision.target - len(ready_times)))
                ready_times = (ready_times + [now + start_s] * MAX_REPLICAS)[: decision.target]
            num_draining = sum(bool(times) for times in answer_times[len(ready_times) :])
            replica_seconds += len(ready_times) + num_draining
            now += 1
    return Outcome(now, replica_seconds, changes)


def _send_questions(count: int, serving: list[list[int]], now: int) -> int:
    """Give each question to the least busy replica, and return how many found no room."""
    while count:
        answer_times = min(serving, key=len)
        if len(answer_times) >= 2 * SLOTS:
            break
        start_time = answer_times[-SLOTS] if len(answer_times) >= SLOTS else now
        answer_times.append(start_time + LATENCY_S)
        count -= 1
    return count


def main() -> None:
    print("| Load | Start-up | Replica time | Longer by | Flaps |\n|---|---|---|---|---|")
    for name in loads(0):
        seeded_loads = [loads(seed)[name] for seed in range(10)]
        for start_s in (20, 60):
            pairs = [
                (simulate(load, 1, start_s), simulate(load, MAX_REPLICAS, start_s))
                for load in seeded_loads
            ]
            cost = max(scaled.replica_seconds / fixed.replica_seconds for scaled, fixed in pairs)
            delay = max(scaled.seconds / fixed.seconds - 1 for scaled, fixed in pairs)
            flaps = sum(scaled.flaps for scaled, _ in pairs)
            print(f"| {name} | {start_s} s | {cost:.0%} | {delay:.1%} | {flaps} |")


if __name__ == "__main__":
    main()

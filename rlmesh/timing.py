"""Measure how long each phase of a step takes."""

import time
from collections import Counter
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rlmesh.types import Metrics

PHASES = ("generate", "reward", "reference", "update", "sync")
_Result = TypeVar("_Result")


class Stopwatch:
    """Records when each phase of one step first began, and how long it took in all."""

    def __init__(self, run_start_s: float = 0.0) -> None:
        """Start with no time on any phase. The run began when `perf_counter` was `run_start_s`."""
        self.run_start_s = run_start_s
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.starts: dict[str, float] = {}  # in seconds since the run began
        self._num_open = Counter[str]()  # the blocks that are in each phase now
        self._uncounted_since: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Add the block's time to a phase, unless it raises. Overlapping blocks count once."""
        started = time.perf_counter()
        self.starts.setdefault(name, started - self.run_start_s)
        if not self._num_open[name]:
            self._uncounted_since[name] = started
        self._num_open[name] += 1
        try:
            yield
        finally:
            self._num_open[name] -= 1
        ended = time.perf_counter()
        self.seconds[name] += ended - self._uncounted_since[name]
        self._uncounted_since[name] = ended

    async def measure(self, name: str, work: Awaitable[_Result]) -> _Result:
        """Await `work`, add the time that takes to a phase, and return the result."""
        with self.phase(name):
            return await work

    def metrics(self) -> Metrics:
        """Return `PHASE_seconds` and `PHASE_started` for every phase."""
        line: Metrics = {f"{name}_seconds": seconds for name, seconds in self.seconds.items()}
        return line | {f"{name}_started": self.starts.get(name) for name in PHASES}

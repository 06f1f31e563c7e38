"""The time that each phase of a step takes."""

import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rlmesh.types import Metrics

PHASES = ("generate", "reward", "reference", "update", "sync")
_Result = TypeVar("_Result")


class Stopwatch:
    def __init__(self, origin: float = 0.0) -> None:
        """`origin` is when the run began, by `time.perf_counter`."""
        self.origin = origin
        self.seconds, self.starts = dict.fromkeys(PHASES, 0.0), dict[str, float]()

    @contextmanager
    def phase(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        self.starts.setdefault(phase, started - self.origin)
        yield
        self.seconds[phase] += time.perf_counter() - started

    async def measure(self, phase: str, work: Awaitable[_Result]) -> _Result:
        with self.phase(phase):
            return await work

    def metrics(self) -> Metrics:
        line: Metrics = {f"{phase}_seconds": seconds for phase, seconds in self.seconds.items()}
        return line | {f"{phase}_started": self.starts.get(phase) for phase in PHASES}

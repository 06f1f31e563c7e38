"""Keep OpenMP's idle threads from spinning while other processes want their cores.

After each of a step's many thousands of parallel operations, a thread spins for some milliseconds
before it sleeps. That is fastest for a run that has the machine to itself. Beside another run, it
spins while the thread that it waits for has no core. `OMP_WAIT_POLICY` is read only once, but GNU
OpenMP also stops spinning for as long as a process has more OpenMP threads than cores.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_INTERVAL_S = 0.25
_LEAST_BUSY_NS = 20_000_000  # a thread that has done less in an interval is taken as idle
_CONTENDED_SHARE = 0.2  # of a busy thread's time, spent waiting for a core
_QUIET_INTERVALS = 4  # before spinning resumes


def spin_only_on_free_cores() -> None:
    """From now on, stop the spinning whenever the calling thread has to wait for a core.

    This does nothing if the environment says how threads are to wait.
    """
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if not is_chosen and torch.get_num_threads() > 1 and statistics.exists():
        threading.Thread(target=_watch, args=(statistics,), daemon=True).start()


@contextmanager
def without_spinning() -> Iterator[None]:
    """Keep a team of more OpenMP threads than there are cores, asleep, during the block."""
    libraries = ctypes.CDLL(None)  # torch has loaded OpenMP globally
    num_threads = len(os.sched_getaffinity(0)) + 1
    with ThreadPoolExecutor(1) as leader:  # a team lasts as long as the thread that started it
        leader.submit(libraries.GOMP_parallel, libraries.getpid, None, num_threads, 0).result()
        yield


def _watch(statistics: Path) -> None:
    intervals = _contention(statistics)
    with suppress(OSError):  # the thread has ended
        for is_contended in intervals:
            if is_contended:
                with without_spinning():
                    while any(next(intervals) for _ in range(_QUIET_INTERVALS)):
                        pass


def _contention(statistics: Path) -> Iterator[bool]:
    """Yield, after each interval in which a thread was busy, whether it often lacked a core."""
    last_ran_ns, last_waited_ns, _ = map(int, statistics.read_text().split())
    while True:
        time.sleep(_INTERVAL_S)
        ran_ns, waited_ns, _ = map(int, statistics.read_text().split())
        waiting_ns = waited_ns - last_waited_ns
        busy_ns = ran_ns - last_ran_ns + waiting_ns
        last_ran_ns = ran_ns
        last_waited_ns = waited_ns
        if busy_ns >= _LEAST_BUSY_NS:
            yield waiting_ns > _CONTENDED_SHARE * busy_ns

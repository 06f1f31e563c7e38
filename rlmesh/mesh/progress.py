"""Tell whether a trainer rank is getting anywhere, from another thread of its process.

The ranks are deadlocked if one is in a call that needs the others, and none of them advances.
Importing this does not load torch.
"""

import gc
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import nn

# A thread that is in one of these modules may be waiting for a compiler's process.
_COMPILERS = (
    "triton.compiler",
    "triton.runtime.build",
    "torch._inductor.compile_fx",
    "torch._inductor.async_compile",
    "torch._inductor.codecache",
)
_LEAST_CPU_S = 0.01  # a thread that has used less between two reports has only been woken


class ProgressReport(NamedTuple):
    """What a rank has done since its last report."""

    is_in_update: bool
    has_advanced: bool
    stack: str = ""  # where it stands, if it has not advanced


class _Frame(NamedTuple):
    module: str
    file: str
    line: int
    function: str


class RankProgress:
    """Follows the thread of one rank's actor."""

    def __init__(self) -> None:
        self._thread: int | None = None
        self._cpu_clock: int | None = None
        self._is_in_update = False
        self._num_events = 0  # the calls of endpoints and modules
        # These are as of the last report.
        self._reported_events = 0
        self._cpu_s = 0.0
        self._frames: list[_Frame] | None = None

    def follow(self, modules: Iterable["nn.Module"], on_cpu: bool) -> None:
        """Follow the calling thread, and count each call of these modules as progress.

        On a CPU, so is any work of that thread. Elsewhere it is not, as a thread spins while it
        waits for an accelerator, and so also while that waits for another rank.
        """
        self._thread = threading.get_ident()
        if on_cpu:
            self._cpu_clock = time.pthread_getcpuclockid(self._thread)
        for module in modules:
            module.register_forward_pre_hook(self._count_event)

    @contextmanager
    def in_update(self) -> Iterator[None]:
        """Mark a block in which the ranks wait for each other, and never for the disk."""
        self._count_event()
        self._is_in_update = True
        try:
            yield
        finally:
            self._is_in_update = False
            self._count_event()

    def report(self) -> ProgressReport:
        """Say if the thread has called a module, computed, compiled or gone to another line."""
        num_events = self._num_events
        cpu_s = 0.0 if self._cpu_clock is None else time.clock_gettime(self._cpu_clock)
        has_worked = num_events != self._reported_events or cpu_s - self._cpu_s >= _LEAST_CPU_S
        self._reported_events = num_events
        self._cpu_s = cpu_s
        if has_worked or self._thread is None:
            self._frames = None
            return ProgressReport(self._is_in_update, has_advanced=True)

        frames = _frames_of(self._thread)
        has_moved = self._frames is not None and frames != self._frames
        is_compiling = any(frame.module.startswith(_COMPILERS) for frame in frames)
        self._frames = frames
        stack = "".join(f'  File "{f.file}", line {f.line}, in {f.function}\n' for f in frames)
        return ProgressReport(self._is_in_update, has_moved or is_compiling, stack)

    def _count_event(self, *_: object) -> None:
        self._num_events += 1


def _frames_of(thread: int) -> list[_Frame]:
    """Return a thread's stack, the outermost call first."""
    was_collecting = gc.isenabled()
    gc.disable()  # in early releases of Python 3.11, a collection inside this call can hang
    try:
        innermost = sys._current_frames().get(thread)
        stack = [] if innermost is None else list(traceback.walk_stack(innermost))
    finally:
        if was_collecting:
            gc.enable()
    return [
        _Frame(str(f.f_globals.get("__name__")), f.f_code.co_filename, line, f.f_code.co_name)
        for f, line in reversed(stack)
    ]


# The trainer's actor and the heartbeat's share this, as Monarch would pickle what they send.
process_progress = RankProgress()

"""Find an episode that blocks the event loop while it waits for an answer from that loop."""

import asyncio
import sys
import time
import traceback
from contextvars import ContextVar

DESCRIPTION = (
    "it blocked the event loop while a call to chat.base_url waited for that loop, as a sync "
    "client or subprocess.run does in an `async def`. Make the episode function a plain `def`, "
    "which runs on a thread, or await chat.openai() or asyncio.create_subprocess_exec"
)
_MAX_BUSY_SHARE = 0.02  # of the time, above which a thread is working and not waiting

# Set in the task of an episode function, and so in every task that it starts.
current_episode: ContextVar[object] = ContextVar("current_episode")


async def is_blocked_by(episode: object, loop_thread: int, duration_s: float) -> bool:
    """Tell whether a loop spends the next `duration_s` idle, in one step of an episode's task."""
    step = _running_step(loop_thread)
    if step is None or step._context.get(current_episode) is not episode:  # type: ignore[attr-defined]
        return False
    cpu_clock = time.pthread_getcpuclockid(loop_thread)
    before_s = time.clock_gettime(cpu_clock)
    await asyncio.sleep(duration_s)
    if _running_step(loop_thread) is not step:
        return False
    return time.clock_gettime(cpu_clock) - before_s < _MAX_BUSY_SHARE * duration_s


def _running_step(loop_thread: int) -> asyncio.Handle | None:
    """Return the callback that another thread's event loop is running."""
    top = sys._current_frames().get(loop_thread)
    frames = [] if top is None else [frame for frame, _ in traceback.walk_stack(top)]
    steps = [frame for frame in frames if frame.f_code is asyncio.Handle._run.__code__]
    return steps[-1].f_locals.get("self") if steps else None

"""Let Monarch's threads end before Python does.

Monarch's own exit handlers wait a second or less. On a busy machine a thread then outlives Python,
and aborts the process with "FATAL: exception not rethrown" when it next wants the GIL.
"""

import atexit
import threading
from functools import cache

import monarch.actor

_WAIT_S = 30


class _ExitHandler:
    """Works both before and after Monarch's handlers, whenever those were registered."""

    def __call__(self) -> None:
        monarch.actor.shutdown_context(host_timeout=0.3).get(timeout=_WAIT_S)

    def __del__(self) -> None:
        """Only Monarch's last handler tells its actors' threads to end.

        `atexit` lets go of its handlers once it has called them all, while threads can still run.
        """
        for thread in threading.enumerate():
            if thread.name.startswith("monarch-actor-"):
                thread.join(_WAIT_S)


@cache
def shut_down_patiently_at_exit() -> None:
    """Call this once Monarch has started, so that at exit it comes before Monarch's handlers."""
    atexit.register(_ExitHandler())

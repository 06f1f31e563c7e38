"""Share the event loop between thousands of episodes that are all ready at once."""

import asyncio
import time
from collections import deque

_SLICE_S = 0.005  # a generator's reply takes several of the loop's iterations to become a new call
_TASKS_PER_SLICE = 16


class Pacer:
    """Lets tasks run for one time slice, and queues the others for the loop's next iterations.

    Heartbeats and the generators' next steps are then never far behind.
    """

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._waiting = deque[asyncio.Future[None]]()

    async def wait(self) -> None:
        """Return at once while the slice lasts, and otherwise in a later one, in order."""
        if self._deadline is None:
            self._begin_slice()
        elif time.monotonic() >= self._deadline:
            self._waiting.append(asyncio.get_running_loop().create_future())
            await self._waiting[-1]

    def _begin_slice(self) -> None:
        self._deadline = time.monotonic() + _SLICE_S
        asyncio.get_running_loop().call_soon(self._end_slice)

    def _end_slice(self) -> None:
        self._deadline = None
        if self._waiting:
            for _ in range(min(len(self._waiting), _TASKS_PER_SLICE)):
                turn = self._waiting.popleft()
                if not turn.cancelled():
                    turn.set_result(None)
            self._begin_slice()

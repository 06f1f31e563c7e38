"""Share the event loop between thousands of episodes that are all ready at once."""

import asyncio
import time

_SLICE_S = 0.05


class Pacer:
    """Lets tasks run for one time slice, and defers the others to the loop's next iteration.

    Heartbeats and the generators' next steps are then never far behind.
    """

    def __init__(self) -> None:
        self._deadline: float | None = None

    async def wait(self) -> None:
        """Return at once while the slice lasts, and otherwise yield to the event loop.

        The loop ends the slice in its next iteration, and the first task to wake starts a new one.
        """
        while True:
            if self._deadline is None:
                self._deadline = time.monotonic() + _SLICE_S
                asyncio.get_running_loop().call_soon(self._end_slice)
            if time.monotonic() < self._deadline:
                return
            await asyncio.sleep(0)

    def _end_slice(self) -> None:
        self._deadline = None

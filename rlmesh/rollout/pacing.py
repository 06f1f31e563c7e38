"""Share the event loop between thousands of episodes that are all ready at once."""

import asyncio
import time

_SLICE_S = 0.05


class Pacer:
    """Lets work through for a slice of time, and makes the rest wait for the loop's next round.

    Heartbeats and the generators' next steps are then never far behind.
    """

    def __init__(self) -> None:
        self._deadline: float | None = None

    async def wait(self) -> None:
        while True:
            if self._deadline is None:
                self._deadline = time.monotonic() + _SLICE_S
                asyncio.get_running_loop().call_soon(self._end_slice)
            if time.monotonic() < self._deadline:
                return
            await asyncio.sleep(0)

    def _end_slice(self) -> None:
        self._deadline = None

"""Keep checkpoints and updates apart, and know whether the trainer is between two steps."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class WeightsGuard:
    """A session announces each change of the masters here. A run ends each step here.

    Sampling and a step's first backward pass change no master, so they go on while a checkpoint
    is being written.
    """

    def __init__(self) -> None:
        self.lock = asyncio.Lock()  # held by a step that has begun to update, and by a checkpoint
        self.is_between_steps = True  # if not, the masters are of no step that is on record
        self._is_updating = False

    async def begin_update(self) -> None:
        """Wait for any checkpoint, and hold back the next one until `end_step`."""
        if not self._is_updating:
            await self.lock.acquire()
            self._is_updating = True
            self.is_between_steps = False

    def end_step(self, is_consistent: bool) -> None:
        """`is_consistent` says whether the masters are those of the last step on record."""
        if self._is_updating:
            self._is_updating = False
            self.is_between_steps = is_consistent
            self.lock.release()

    @asynccontextmanager
    async def temporary_weights(self) -> AsyncIterator[None]:
        """For work that changes the masters and then puts them back."""
        if self._is_updating:
            yield
            return
        async with self.lock:
            self.is_between_steps = False
            yield
            self.is_between_steps = True

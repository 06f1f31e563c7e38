"""Keep checkpoints and weight updates from overlapping."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class WeightsGuard:
    """A lock on the master weights, which also knows whether they are those of a finished step.

    A session calls `begin_update` before it changes the weights, and a run calls `end_step` after
    each step. Sampling and a step's first backward pass change no weight, so they go on while a
    checkpoint is being written.
    """

    def __init__(self) -> None:
        self.lock = asyncio.Lock()  # held by a step that has begun to update, and by a checkpoint
        self.is_between_steps = True  # if not, the weights match no step that is on record
        self.waited_s = 0.0  # in all, that the trainer has been kept waiting for the lock
        self._is_updating = False

    async def begin_update(self) -> None:
        """Block until any checkpoint is written, and hold back the next one until `end_step`."""
        if not self._is_updating:
            await self._acquire()
            self._is_updating = True
            self.is_between_steps = False

    def end_step(self, is_consistent: bool) -> None:
        """Release the lock. `is_consistent` says whether the weights are a recorded step's."""
        if self._is_updating:
            self._is_updating = False
            self.is_between_steps = is_consistent
            self.lock.release()

    @asynccontextmanager
    async def temporary_weights(self) -> AsyncIterator[None]:
        """Hold the lock for a block that overwrites the weights and then restores them.

        If the block raises, the weights no longer count as those of a finished step.
        """
        if self._is_updating:
            yield
            return
        await self._acquire()
        try:
            self.is_between_steps = False
            yield
            self.is_between_steps = True
        finally:
            self.lock.release()

    async def _acquire(self) -> None:
        started = time.perf_counter()
        await self.lock.acquire()
        self.waited_s += time.perf_counter() - started

"""Run a user's episode function so that whatever it does costs its own episode at most."""

import asyncio
import traceback
import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any

from rlmesh.data.table import copy_row
from rlmesh.errors import RunError
from rlmesh.rewards.failures import Failures
from rlmesh.rollout.conversation import Conversation, EpisodeEnded, Transcript
from rlmesh.rollout.split import Split
from rlmesh.workers.clock import Clock
from rlmesh.workers.leftovers import CLEAN_UP_S, close_for_good
from rlmesh.workers.outcomes import Outcome, timed_out

# A function may catch the first `EpisodeEnded` to return a result. At the second it is closed.
_MAX_REFUSED_TURNS = 2


async def run_episode_function(
    transcript: Transcript, split: Split, row: int, failures: Failures
) -> Any:
    """Call the task's episode function on a row, and return its result.

    If it fails, this returns None, sets the transcript's `finish` to "error", and tells `failures`.
    """
    assert split.episode_function is not None
    function, signature = split.episode_function
    values = copy_row(split.table[row])
    arguments = signature.arguments(values, row=values)
    status, value = await _EpisodeCall(transcript, partial(function, **arguments)).run()
    failures.note(signature, status, split.table.place(row), value)
    if status == "returned":
        return value
    transcript.finish = "error"
    return None


class _EpisodeCall:
    """One call of an episode function. It has a task of its own, so that it can be abandoned."""

    def __init__(
        self, transcript: Transcript, function: Callable[[Conversation], Awaitable[Any]]
    ) -> None:
        self._transcript = transcript
        self._function = function
        self._clock = Clock()
        self._is_abandoned = False

    async def run(self) -> Outcome:
        """Wait until the function ends, or has used `rollout.reward_timeout_s` on its own clock."""
        timeout_s = self._transcript.config.reward_timeout_s
        task = asyncio.create_task(self._call())
        try:
            while not task.done():
                if self._clock.elapsed_s >= timeout_s:
                    return timed_out(timeout_s)
                await asyncio.wait([task], timeout=timeout_s - self._clock.elapsed_s)
            return task.result()
        finally:
            await self._cancel(task)

    async def _cancel(self, task: asyncio.Task[Outcome]) -> None:
        """Cancel the task if it still runs, give it a moment to clean up, and then abandon it."""
        try:
            if task.cancel():
                await asyncio.wait([task], timeout=CLEAN_UP_S)
        finally:
            self._is_abandoned = True
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log one that no longer matters

    async def _call(self) -> Outcome:
        """Call the function, and return its result or its traceback. A RunError passes through."""
        transcript = self._transcript
        result = None
        try:
            with suppress(EpisodeEnded):
                result = await self._drive(self._function(Conversation(transcript, self._clock)))
        except RunError:
            raise
        except BaseException as error:
            frames = traceback.extract_tb(error.__traceback__)
            user_frames = [frame for frame in frames if frame.filename != __file__]
            lines = traceback.format_list(user_frames) + traceback.format_exception_only(error)
            return "raised", "\n" + "".join(lines).rstrip()
        if not transcript.num_turns and transcript.finish == "stop":
            return "raised", "it returned without `await chat.send()`"
        return "returned", result

    @types.coroutine
    def _drive(self, coroutine: Any) -> Generator[Any, Any, Any]:
        """Await the coroutine step by step, and charge the time of each step to its own clock.

        A plain `await` could not stop a function that catches `EpisodeEnded` or its cancellation
        and goes on. This closes such a function, and returns None.
        """
        resume: Callable[[Any], Any] = coroutine.send
        value = None
        while self._transcript.num_refused_turns < _MAX_REFUSED_TURNS and not self._is_abandoned:
            try:
                with self._clock.running():
                    awaited = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                value = yield awaited
                resume = coroutine.send
            except BaseException as error:
                value = error
                resume = coroutine.throw
        with suppress(RuntimeError, EpisodeEnded):  # it may catch being closed too
            close_for_good(coroutine)
        return None

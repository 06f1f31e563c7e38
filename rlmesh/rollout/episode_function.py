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
from rlmesh.rewards.scoring import Failures
from rlmesh.rollout.conversation import Conversation, Ended, Transcript
from rlmesh.rollout.split import Split
from rlmesh.workers.clock import Clock
from rlmesh.workers.leftovers import CLEAN_UP_S, close_for_good
from rlmesh.workers.outcomes import Outcome, timed_out


async def run_episode_function(
    transcript: Transcript, split: Split, row: int, failures: Failures
) -> Any:
    """Returns its result. If it fails, the transcript's `finish` says so."""
    assert split.play is not None
    play, signature = split.play
    values = copy_row(split.table[row])
    arguments = signature.arguments(values, row=values)
    kind, value = await _Game(transcript).run(partial(play, **arguments))
    failures.note(signature, kind, split.table.place(row), value)
    if kind == "returned":
        return value
    transcript.finish = "error"
    return None


class _Game:
    """One call of an episode function, in a task of its own, which nobody need wait for."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._clock = Clock()
        self._is_given_up = False

    async def run(self, play: Callable[[Conversation], Awaitable[Any]]) -> Outcome:
        limit_s = self._transcript.config.reward_timeout_s
        task = asyncio.create_task(self._outcome(play))
        try:
            while not task.done():
                if self._clock.elapsed_s >= limit_s:
                    return timed_out(limit_s)
                await asyncio.wait([task], timeout=limit_s - self._clock.elapsed_s)
            return task.result()
        finally:
            await self._cancel(task)

    async def _cancel(self, task: asyncio.Task[Outcome]) -> None:
        try:
            if task.cancel():
                await asyncio.wait([task], timeout=CLEAN_UP_S)
        finally:
            self._is_given_up = True
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log one that no longer matters

    async def _outcome(self, play: Callable[[Conversation], Awaitable[Any]]) -> Outcome:
        transcript = self._transcript
        result = None
        try:
            with suppress(Ended):
                result = await self._steps(play(Conversation(transcript, self._clock)))
        except RunError:
            raise
        except BaseException as error:
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__
            ]
            lines = traceback.format_list(frames) + traceback.format_exception_only(error)
            return "raised", "\n" + "".join(lines).rstrip()
        if not transcript.num_turns and transcript.finish == "stop":
            return "raised", "it returned without `await chat.send()`"
        return "returned", result

    @types.coroutine
    def _steps(self, coroutine: Any) -> Generator[Any, Any, Any]:
        """Await it on its own clock, unless it goes on after `Ended` or its cancellation."""
        resume: Callable[[Any], Any] = coroutine.send
        value = None
        while self._transcript.refusals < 2 and not self._is_given_up:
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
        with suppress(RuntimeError, Ended):  # it may catch this too
            close_for_good(coroutine)
        return None

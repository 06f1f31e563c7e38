"""Run a user's episode function so that whatever it does costs its own episode at most."""

import asyncio
import traceback
import types
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from rlmesh.errors import RunError
from rlmesh.rewards.scoring import Failures
from rlmesh.tasks.conversation import Conversation, Ended, Transcript
from rlmesh.tasks.data import copy_row
from rlmesh.tasks.split import Split
from rlmesh.workers.worker import timed_out


async def run_episode_function(
    transcript: Transcript, split: Split, row: int, failures: Failures
) -> Any:
    """Returns its result. If it fails, the transcript's `finish` says so."""
    assert split.play is not None
    (play, signature), limit_s = split.play, transcript.config.reward_timeout_s
    values, task = copy_row(split.table[row]), asyncio.current_task()
    kind, detail, result = "returned", "", None
    try:
        async with asyncio.timeout(limit_s) as clock:
            with suppress(Ended):
                chat = Conversation(transcript, clock, limit_s)
                result = await _unless_stuck(
                    play(chat, **signature.arguments(values, row=values)), transcript
                )
        if not transcript.turns and transcript.finish == "stop":
            kind, detail = "raised", "it returned without `await chat.send()`"
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, RunError) or (task and task.cancelling()):
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
        lines = traceback.format_list(frames) + traceback.format_exception_only(error)
        kind, detail = timed_out(limit_s) if clock.expired() else ("raised", "\n" + "".join(lines))
    failures.note(signature, kind, split.table.place(row), detail.rstrip())
    if kind != "returned":
        transcript.finish = "error"
    return result


@types.coroutine
def _unless_stuck(coroutine: Any, transcript: Transcript) -> Generator[Any, Any, Any]:
    """Await it, but abandon it if it catches `Ended` and asks on, as a bare `except:` loop does."""
    resume, value = coroutine.send, None
    while transcript.refusals < 2:
        try:
            awaited = resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error
    with suppress(RuntimeError, Ended):  # it may catch this too
        coroutine.close()
    return None

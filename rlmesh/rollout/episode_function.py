"""Run a user's episode function so that whatever it does costs its own episode at most."""

import asyncio
import inspect
import threading
import traceback
import types
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from typing import Any

from rlmesh.data.table import copy_row
from rlmesh.errors import RunError
from rlmesh.rewards.failures import Failures
from rlmesh.rollout.conversation import Conversation, EpisodeEnded, Transcript
from rlmesh.rollout.endpoint.deadlock import current_episode
from rlmesh.rollout.endpoint.episode import EpisodeEndpoint
from rlmesh.rollout.environment_proxy import EnvironmentProxy
from rlmesh.rollout.pacing import Pacer
from rlmesh.rollout.split import Split
from rlmesh.workers.clock import Clock
from rlmesh.workers.leftovers import CLEAN_UP_S, DaemonThreads, close_for_good
from rlmesh.workers.outcomes import Outcome, timed_out
from rlmesh.workers.remote import is_async

# A function may catch the first `EpisodeEnded` to return a result. At the second it is closed.
_MAX_REFUSED_TURNS = 2
_NO_TURN = (
    "it returned without `await chat.send()` or an answer from chat.base_url. Episodes run at "
    "once, so if a client or a key is put in a global or in os.environ, one episode gets the "
    "calls of all; give it to this episode's agent alone"
)


async def run_episode_function(
    transcript: Transcript, split: Split, row: int, failures: Failures, pacer: Pacer
) -> Any:
    """Call the task's episode function on a row, and return its result.

    If it fails, this returns None, sets the transcript's `finish` to "error", and tells `failures`.
    """
    assert split.episode_function is not None
    function, signature = split.episode_function
    values = copy_row(split.table[row])
    arguments = signature.arguments(values, row=values)
    clock = Clock()
    if signature.takes_environment:
        environment_class = split.tools.environment_class
        arguments["environment"] = EnvironmentProxy(environment_class, transcript, clock)
    play = partial(function, **arguments)
    call = _EpisodeCall(transcript, play, is_async(function), pacer, clock)
    status, value = await call.run()
    failures.note(signature, status, split.table.place(row), value)
    if status == "returned":
        return value
    transcript.finish = "error"
    return None


class _EpisodeCall:
    """One call of an episode function. It has a task of its own, so that it can be abandoned."""

    def __init__(
        self,
        transcript: Transcript,
        function: Callable[[Conversation], Any],
        runs_on_the_loop: bool,
        pacer: Pacer,
        clock: Clock,
    ) -> None:
        self._transcript = transcript
        self._function = function if runs_on_the_loop else partial(_call_on_a_thread, function)
        self._pacer = pacer
        self._clock = clock
        self._is_abandoned = False
        self._has_returned = False
        self._ignores_its_end: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._endpoint = EpisodeEndpoint(transcript, self._clock, self._ignores_its_end.cancel)
        chat_type = Conversation if runs_on_the_loop else _BlockingConversation
        self._chat = chat_type(transcript, self._clock, self._endpoint)

    async def run(self) -> Outcome:
        """Play the episode, and add the turns of its clients to the transcript."""
        endpoint = self._endpoint
        try:
            status, value = await self._wait()
        finally:
            await endpoint.close()
        if status == "raised" and endpoint.limit:
            status = "returned"  # it has passed on the error with which a limit ends an episode
            value = None
        endpoint.record(value if self._has_returned else None, self._has_returned)
        if endpoint.deadlock:
            return "raised", endpoint.deadlock
        transcript = self._transcript
        if status == "returned" and not transcript.samples and transcript.finish == "stop":
            return "raised", _NO_TURN
        return status, value

    async def _wait(self) -> Outcome:
        """Wait until the function ends, or has used `rollout.reward_timeout_s` on its own clock."""
        timeout_s = self._transcript.config.reward_timeout_s
        task = asyncio.create_task(self._call())
        either: list[asyncio.Future[Any]] = [task, self._ignores_its_end]
        try:
            while not task.done():
                if self._ignores_its_end.done():
                    return "returned", None
                if self._clock.elapsed_s >= timeout_s:
                    return timed_out(timeout_s)
                await asyncio.wait(
                    either,
                    timeout=timeout_s - self._clock.elapsed_s,
                    return_when=asyncio.FIRST_COMPLETED,
                )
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
        current_episode.set(self._endpoint)
        await self._pacer.wait()
        self._clock.restart()
        result = None
        try:
            with suppress(EpisodeEnded):
                result = await self._drive(self._function(self._chat))
                self._has_returned = True
        except RunError:
            raise
        except BaseException as error:
            frames = traceback.extract_tb(error.__traceback__)
            user_frames = [frame for frame in frames if frame.filename != __file__]
            lines = traceback.format_list(user_frames) + traceback.format_exception_only(error)
            return "raised", "\n" + "".join(lines).rstrip()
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
                yield from self._pacer.wait().__await__()  # a client takes milliseconds for a call
                resume = coroutine.send
            except BaseException as error:
                value = error
                resume = coroutine.throw
        with suppress(RuntimeError, EpisodeEnded):  # it may catch being closed too
            close_for_good(coroutine)
        return None


class _BlockingConversation(Conversation):
    """The chat of a plain function. On that function's thread, `send` returns the answer itself."""

    _has_ended = False
    _sending: Future[str] | None = None

    def send(self, text: str | None = None) -> Any:
        endpoint = self._endpoint
        if threading.get_ident() == endpoint.loop_thread:
            return super().send(text)
        if self._has_ended:
            # A thread cannot be stopped, so one that ignores the end is left waiting.
            endpoint.loop.call_soon_threadsafe(endpoint.give_up)
            threading.Event().wait()
        try:
            if not endpoint.is_open:
                raise EpisodeEnded
            self._sending = asyncio.run_coroutine_threadsafe(self._send(text), endpoint.loop)
            return self._sending.result()
        except (EpisodeEnded, CancelledError):
            self._has_ended = True
            raise EpisodeEnded from None

    async def _send(self, text: str | None) -> str:
        if not self._endpoint.is_open:
            raise EpisodeEnded
        return await super().send(text)

    def cancel_sending(self) -> None:
        if self._sending is not None:
            self._sending.cancel()


async def _call_on_a_thread(function: Callable[[Conversation], Any], chat: Any) -> Any:
    """Call a plain function. If it only starts a coroutine, as a lambda may, await that."""

    def call() -> Any:
        try:
            return function(chat)
        except StopIteration as error:  # which no future can hold
            raise RuntimeError("it raised StopIteration") from error

    try:
        result = await asyncio.wrap_future(DaemonThreads().submit(call))
    finally:
        chat.cancel_sending()
    return await result if inspect.isawaitable(result) else result

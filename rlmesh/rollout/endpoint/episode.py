"""One episode's side of the endpoint: its key, its calls and their retries, and how it ends."""

import asyncio
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from rlmesh.errors import RunError
from rlmesh.rollout.conversation import Transcript
from rlmesh.rollout.endpoint.calls import Call
from rlmesh.rollout.endpoint.errors import MAX_TURNS_CODE, ApiError, invalid_key
from rlmesh.rollout.endpoint.sampling import CallSampler
from rlmesh.rollout.endpoint.server import Grant, Server, server_of
from rlmesh.rollout.endpoint.turns import Turn, in_order, samples_of
from rlmesh.types import Finish, Message
from rlmesh.workers.clock import Clock

if TYPE_CHECKING:
    from openai import AsyncOpenAI

# Calls that are made at once may all be refused. An agent that goes on after these never ends.
_MAX_REFUSED_CALLS = 100


class Attempt(NamedTuple):
    """What tells a retry from a new call."""

    fingerprint: str  # of the request's path and body, and its idempotency key if it has one
    retry_count: int = 0  # as OpenAI's clients count it
    is_idempotent: bool = False


@dataclass(eq=False)
class _Job:
    """A call, which is sampled once however often it is sent."""

    task: asyncio.Task[list[Turn]]
    retry_count: int = 0
    num_waiting: int = 0
    is_delivered: bool = False

    @property
    def is_abandoned(self) -> bool:
        return not self.num_waiting and not self.is_delivered


class EpisodeEndpoint:
    """Answers the clients of one episode. It costs nothing until the episode asks for its key.

    It is made and used on the driver's event loop, except where a method says otherwise.
    """

    def __init__(self, transcript: Transcript, clock: Clock, give_up: Callable[[], Any]) -> None:
        """`give_up` is called if a client ignores the end of the episode."""
        self.config = transcript.config
        self.sampling = transcript.sampling
        self.loop = asyncio.get_running_loop()
        self.loop_thread = threading.get_ident()
        self.is_open = True
        self.deadlock: str | None = None  # its description, once the server has found one
        self.responses: dict[str, list[Message]] = {}  # for `previous_response_id`
        self._transcript = transcript
        self.give_up = give_up
        self._sampler = CallSampler(transcript, clock)
        self._jobs: defaultdict[str, list[_Job]] = defaultdict(list)  # by fingerprint
        self._trained: dict[Turn, None] = {}
        self._is_out_of_turns = False
        self._num_refused_calls = 0  # since the last one that was answered
        self._failure: RunError | None = None
        self._lock = threading.RLock()
        self._keys: list[str] = []
        self._api_key: str | None = None
        self._clients: list[AsyncOpenAI] = []

    @cached_property
    def server(self) -> Server:
        """The run's server, which this starts if need be. Any thread may ask."""
        if not self.is_open:
            raise RuntimeError("the episode of this chat has ended")
        return server_of(self.loop, self.config.endpoint_host)

    @property
    def api_key(self) -> str:
        """The episode's key. Any thread may ask."""
        with self._lock:
            if self._api_key is None:
                self._api_key = f"rlmesh-{secrets.token_hex(24)}"
                self.accept(self._api_key)
            return self._api_key

    def accept(
        self, key: str, is_trained: bool = True, on_max_turns: Callable[[], None] | None = None
    ) -> None:
        """Let a secret stand for this episode until it ends. Any thread may call this."""
        with self._lock:
            if self.is_open:
                self.server.grants[key] = Grant(self, is_trained, on_max_turns)
                self._keys.append(key)

    def client(self) -> "AsyncOpenAI":
        """Return a new client, which is closed with the episode. Any thread may call this."""
        client = self.server.client(self.api_key)
        self._clients.append(client)
        return client

    async def answer(self, call: Call, attempt: Attempt, is_trained: bool) -> list[Turn]:
        """Return the call's turns, or raise ApiError. A retry gets those of its first attempt.

        If this is cancelled, as when the client hangs up, the sampling goes on for a retry.
        """
        if not self.is_open or self.deadlock:
            raise invalid_key()
        job = self._job_retried_by(attempt)
        if job is None:
            job = _Job(asyncio.create_task(self._sample(call)))
            self._jobs[attempt.fingerprint].append(job)
        job.retry_count = attempt.retry_count
        job.num_waiting += 1
        try:
            await asyncio.wait([job.task])
        finally:
            job.num_waiting -= 1
        if not self.is_open:
            raise invalid_key()
        job.is_delivered = True
        turns = job.task.result()
        self._num_refused_calls = 0
        if is_trained:
            self._trained.update(dict.fromkeys(turns))
        return turns

    @property
    def limit(self) -> Finish | None:
        """The limit that has stopped the agent, if one has, after the policy had had a turn."""
        if not self._trained and not self._transcript.num_turns:
            return None
        if self._is_out_of_turns or self._has_called_tools_in_last_turn():
            return "turns"
        return "length" if self._sampler.has_overflowed else None

    async def close(self) -> None:
        """Expire the keys, drop the calls that are under way, and close the clients."""
        with self._lock:
            self.is_open = False
        for key in self._keys:
            self.server.grants.pop(key, None)
        for jobs in self._jobs.values():
            for job in jobs:
                if not job.task.cancel() and not job.task.cancelled():
                    job.task.exception()  # or asyncio would log one that no client has waited for
        for client in self._clients:
            with suppress(RuntimeError):  # it was used on a loop that has been closed since
                await client.close()

    def record(self, result: Any, has_returned: bool) -> None:
        """Add the turns that clients have received to the transcript. Raise any RunError."""
        if self._failure is not None:
            raise self._failure
        transcript = self._transcript
        if not self._trained:
            transcript.finish = self.limit or transcript.finish
            return
        sent = self._sampler.sent_turn()
        turns = in_order([*self._trained, *([sent] if sent else [])], result)
        samples = samples_of(turns, self.sampling)
        last = turns[-1]
        if last.output is None:
            transcript.samples = samples + transcript.samples
        else:
            messages = [*last.context.messages, last.message]
            transcript.end_with(samples, messages, last.context.num_tokens, last.stop)
            if sent is None or messages[: len(sent.context.messages)] != sent.context.messages:
                transcript.num_prompt_messages = last.num_prompt_messages()
        # An agent that has got over a full context, as by a summary, has not been cut off.
        if self._is_out_of_turns or last.has_filled_context or not has_returned:
            transcript.finish = self.limit or transcript.finish

    def _has_called_tools_in_last_turn(self) -> bool:
        """An agent may know the limit, and raise without asking. The Agents SDK's is 10 too."""
        if self._transcript.has_turns_left:
            return False
        leaves = self._trained.keys() - {turn.context.parent for turn in self._trained}
        return any("tool_calls" in turn.message for turn in leaves)

    def _job_retried_by(self, attempt: Attempt) -> _Job | None:
        """Return the call that this repeats, if its client says so or has hung up on that one."""
        jobs = self._jobs[attempt.fingerprint]
        if abandoned := [job for job in jobs if job.is_abandoned]:
            return abandoned[0]
        if not jobs or not (attempt.retry_count or attempt.is_idempotent):
            return None
        behind = [job for job in jobs if job.retry_count < attempt.retry_count]
        return ([job for job in behind if not job.is_delivered] or jobs)[-1]

    async def _sample(self, call: Call) -> list[Turn]:
        try:
            return await self._sampler.sample(call)
        except ApiError as error:
            self._is_out_of_turns |= error.code == MAX_TURNS_CODE
            self._num_refused_calls += 1
            if self._num_refused_calls >= _MAX_REFUSED_CALLS and self.limit:
                self.give_up()
            raise
        except RunError as error:
            self._failure = error
            raise ApiError(f"The generator has failed: {error}", 500) from None

"""One episode's talk with the policy: its messages, and the token ids that they were sampled as."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import NoReturn

import numpy as np

from rlmesh.chat.format import ChatFormat
from rlmesh.chat.messages import ToolCall
from rlmesh.config.schema import RolloutConfig
from rlmesh.rollout.prompts import Prompt
from rlmesh.rollout.tool_results import fit_results
from rlmesh.rollout.tools import Tools
from rlmesh.samples import Sample, sample_of
from rlmesh.types import Finish, Message, RequestOutput, Sampling
from rlmesh.workers.clock import Clock
from rlmesh.workers.pool import Pool

logger = logging.getLogger(__name__)


class Ended(BaseException):
    """Ends an episode function from within `send`. Its `except Exception` does not catch this."""


class Transcript:
    """Takes the policy's turns. `sample(prompt, max_tokens, turn)` asks the generator for one."""

    def __init__(
        self,
        prompt: Prompt,
        first_tokens: np.ndarray,
        chat: ChatFormat,
        tools: Tools,
        pool: Pool,
        config: RolloutConfig,
        sampling: Sampling,
        sample: Callable[[np.ndarray, int, int], Awaitable[RequestOutput]],
    ) -> None:
        """`first_tokens` are the prompt's, as an array that the episodes of a group share."""
        self.chat = chat
        self.tools = tools
        self.pool = pool
        self.config = config
        self.messages = deepcopy(prompt.messages)
        self.unanswered: list[Message] = []
        self.samples: list[Sample] = []  # several if the template has rewritten the history
        self.finish: Finish = "stop"
        self.num_turns = 0
        self.refusals = 0  # of turns past a limit
        self._first_tokens = first_tokens
        self._last_turn_start = 0  # in the last sample
        self._images = prompt.images
        self._sampling = sampling
        self._sample = sample

    async def answer(self) -> str:
        """Take turns until one calls no tool."""
        while calls := await self._take_turn():
            self._check_turns()
            results = await asyncio.gather(*(self.tools.answer(call, self.pool) for call in calls))
            self.unanswered += [
                {"role": "tool", "name": str(call.name or ""), "content": result}
                for call, result in zip(calls, results, strict=True)
            ]
        return self.messages[-1]["content"]

    async def _take_turn(self) -> list[ToolCall]:
        self._check_turns()
        prompt = self._first_tokens
        if self.num_turns or self.unanswered:
            prompt = np.array(self._next_prompt(), np.int32)
        assert self.config.max_context is not None
        if (room := self.config.max_context - len(prompt)) <= 0:
            self._end("length")
        output = await self._sample(prompt, min(self.config.max_tokens, room), self.num_turns)

        earlier = None
        if self.samples and _begins_with(prompt, self.samples[-1].tokens):
            earlier = self.samples.pop()
        self.samples.append(sample_of(prompt, output, self._sampling, self._images, earlier))
        message, calls = self.chat.parse(
            prompt.tolist(), output.tokens.tolist(), self.config.stop, self.tools.schemas
        )
        self.messages += [*self.unanswered, message]
        self.unanswered = []
        self.finish = output.finish
        self.num_turns += 1
        self._last_turn_start = len(prompt)
        return calls

    def _next_prompt(self) -> list[int]:
        """Return the prompt that ends with the unanswered messages, or end the episode."""
        try:
            if self.unanswered[0]["role"] == "tool":
                used = len(self.samples[-1].tokens)
                self.unanswered, prompt = fit_results(
                    self.unanswered, used, self.config, self._prompt_with
                )
                return prompt
            assert self.config.max_context is not None
            if not self.chat.may_fit(self.unanswered, self.config.max_context):
                self._end("length")
            return self._prompt_with(self.unanswered)
        except Exception as error:  # a template can raise anything
            logger.warning(
                f"an episode is left out, as the chat format cannot write its next turn: {error}"
            )
            self._end("error")

    def _prompt_with(self, new: list[Message]) -> list[int]:
        schemas = self.tools.schemas
        if not self.num_turns:
            return self.chat.render(self.messages + new, schemas, self._images)
        tokens = self.samples[-1].tokens.tolist()
        prompt = tokens[: self._last_turn_start]
        sampled = tokens[self._last_turn_start :]
        return self.chat.follow(prompt, sampled, self.messages, new, schemas, self._images)

    def _check_turns(self) -> None:
        if self.num_turns >= self.config.max_turns:
            self._end("turns")

    def _end(self, finish: Finish) -> NoReturn:
        self.finish, self.refusals = finish, self.refusals + 1
        raise Ended


def _begins_with(tokens: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(tokens[: len(start)], start)


class Conversation:
    """What an episode function talks to the policy through. It starts with the task's prompt."""

    def __init__(self, transcript: Transcript, clock: Clock) -> None:
        self._transcript = transcript
        self._clock = clock
        self._is_waiting = False

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation so far."""
        return deepcopy(self._transcript.messages)

    async def send(self, text: str | None = None) -> str:
        """Say `text` as the user, and return the answer, after any calls of the task's tools.

        The first call needs no text, and then answers the prompt. Where `rollout.max_turns` or
        `rollout.max_context` leaves no room for an answer, the episode ends here.
        """
        transcript = self._transcript
        if transcript.refusals:
            await asyncio.sleep(0)  # or a loop that ignores the end would never let go
        if self._is_waiting:
            raise RuntimeError("chat.send was called again before its answer had come")
        if not isinstance(text, str) and (text is not None or transcript.num_turns):
            raise TypeError(f"after the first answer, chat.send needs a text, not {text!r:.80}")
        transcript.unanswered += [] if text is None else [{"role": "user", "content": text}]
        self._is_waiting = True
        try:
            with self._clock.paused():  # the function's time limit is for its own work
                return await transcript.answer()
        finally:
            self._is_waiting = False

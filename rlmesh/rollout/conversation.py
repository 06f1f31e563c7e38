"""One episode's talk with the policy: its messages, and the token ids that they were sampled as."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import NoReturn

from rlmesh.chat.format import ChatFormat
from rlmesh.chat.messages import ToolCall
from rlmesh.config.schema import RolloutConfig
from rlmesh.rollout.prompts import Prompt
from rlmesh.rollout.tool_results import fit_results
from rlmesh.rollout.tools import Tools
from rlmesh.types import Finish, Message, RequestOutput, TokenSequence
from rlmesh.workers.clock import Clock
from rlmesh.workers.pool import Pool

logger = logging.getLogger(__name__)


class Ended(BaseException):
    """Ends an episode function from within `send`. Its `except Exception` does not catch this."""


class Transcript:
    """`sample(prompt, max_tokens, turn)` asks the generator."""

    def __init__(
        self, prompt: Prompt, chat: ChatFormat, tools: Tools, pool: Pool, config: RolloutConfig,
        sample: Callable[[list[int], int, int], Awaitable[RequestOutput]],
    ) -> None:  # fmt: skip
        self.chat, self.tools, self.pool, self.config, self.sample = (
            chat,
            tools,
            pool,
            config,
            sample,
        )
        self.messages, self.unanswered = deepcopy(prompt.messages), list[Message]()
        self.sequences: list[TokenSequence] = []
        self.finish: Finish = "stop"
        self.turns: list[RequestOutput] = []
        self.refusals = 0  # of turns past a limit
        self._prompt = prompt.tokens  # of the last turn, or before any of the first
        self._images = prompt.images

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
        prompt, schemas = self._next_prompt(), self.tools.schemas
        assert self.config.max_context is not None
        if (room := self.config.max_context - len(prompt)) <= 0:
            self._end("length")
        sample = await self.sample(prompt, min(self.config.max_tokens, room), len(self.turns))

        # A template that rewrites the history starts another sequence.
        known: list[float | None] = []
        if self.sequences and prompt[: len(self.sequences[-1].tokens)] == self.sequences[-1].tokens:
            known = self.sequences.pop().logprobs
        logprobs = known + [None] * (len(prompt) - len(known)) + sample.logprobs.tolist()
        self.sequences.append(TokenSequence(prompt + sample.tokens, logprobs))
        message, calls = self.chat.parse(prompt, sample.tokens, self.config.stop, schemas)
        self.messages += [*self.unanswered, message]
        self.unanswered, self._prompt, self.finish = [], prompt, sample.finish
        self.turns.append(sample)
        return calls

    def _next_prompt(self) -> list[int]:
        """Return the prompt that ends with the unanswered messages, or end the episode."""
        if not self.turns and not self.unanswered:
            return self._prompt
        try:
            if self.unanswered[0]["role"] == "tool":
                used = len(self.sequences[-1].tokens)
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
        if not self.turns:
            return self.chat.render(self.messages + new, schemas, self._images)
        sampled = self.turns[-1].tokens
        return self.chat.follow(self._prompt, sampled, self.messages, new, schemas, self._images)

    def _check_turns(self) -> None:
        if len(self.turns) >= self.config.max_turns:
            self._end("turns")

    def _end(self, finish: Finish) -> NoReturn:
        self.finish, self.refusals = finish, self.refusals + 1
        raise Ended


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
        if not isinstance(text, str) and (text is not None or transcript.turns):
            raise TypeError(f"after the first answer, chat.send needs a text, not {text!r:.80}")
        transcript.unanswered += [] if text is None else [{"role": "user", "content": text}]
        self._is_waiting = True
        try:
            with self._clock.paused():  # the function's time limit is for its own work
                return await transcript.answer()
        finally:
            self._is_waiting = False

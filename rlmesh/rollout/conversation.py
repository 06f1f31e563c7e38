"""The turns of one episode: its messages, and the token ids that they were sampled as."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from copy import deepcopy
from functools import partial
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


class EpisodeEnded(BaseException):
    """Raised by `Conversation.send` when the episode can take no further turn.

    It is a BaseException, so that `except Exception` in an episode function does not catch it.
    """


class Transcript:
    """Samples the policy's turns of one episode, runs its tool calls, and records both."""

    def __init__(
        self,
        prompt: Prompt,
        prompt_tokens: np.ndarray,
        chat: ChatFormat,
        tools: Tools,
        pool: Pool,
        config: RolloutConfig,
        sampling: Sampling,
        sample_turn: Callable[[np.ndarray, int, int], Awaitable[RequestOutput]],
    ) -> None:
        """Start with the prompt's messages.

        `prompt_tokens` are its token ids, as an array that the episodes of a group share.
        `sample_turn(tokens, max_tokens, turn)` asks the generator for one turn.
        """
        self.chat = chat
        self.tools = tools
        self.pool = pool
        self.config = config
        self.messages = deepcopy(prompt.messages)
        self.unanswered: list[Message] = []  # that the policy's next turn will answer
        self.samples: list[Sample] = []  # several if the template has rewritten the history
        self.finish: Finish = "stop"
        self.num_turns = 0
        self.num_refused_turns = 0  # that were asked for past a limit
        self._prompt_tokens = prompt_tokens
        self._prefix_tokens = prompt.tokens[len(prompt.tokens) - prompt.num_prefix_tokens :]
        self._last_turn_start = 0  # an index into the last sample's tokens, before any prefix
        self._images = prompt.images
        self._sampling = sampling
        self._sample_turn = sample_turn

    def last_turn_decoder(self) -> Callable[[], str]:
        """Return a function that gives the last turn with its prefix, reasoning and tool calls."""
        sampled = self.samples[-1].tokens[self._last_turn_start :]
        num_given = len(self._prefix_tokens) if self.num_turns == 1 else 0
        return partial(self.chat.text_of, sampled, self.config.stop, num_given)

    async def answer(self) -> str:
        """Sample turns until one calls no tool, and return that turn's text.

        Each round waits for the generator, and then for the workers that run the tools.
        """
        while calls := await self._take_turn():
            self._check_max_turns()
            results = await asyncio.gather(*(self.tools.run(call, self.pool) for call in calls))
            self.unanswered += [
                {"role": "tool", "name": str(call.name or ""), "content": result}
                for call, result in zip(calls, results, strict=True)
            ]
        return self.messages[-1]["content"]

    async def _take_turn(self) -> list[ToolCall]:
        """Sample one turn, record it, and return the tool calls in it."""
        self._check_max_turns()
        prompt = self._prompt_tokens
        if self.num_turns or self.unanswered:
            prompt = np.array(self._next_prompt(), np.int32)
        assert self.config.max_context is not None
        free_tokens = self.config.max_context - len(prompt)
        if free_tokens <= 0:
            self._end("length")
        max_tokens = min(self.config.max_tokens, free_tokens)
        output = await self._sample_turn(prompt, max_tokens, self.num_turns)

        # A turn extends the last sample, unless the template has rewritten the history.
        earlier = None
        if self.samples and _begins_with(prompt, self.samples[-1].tokens):
            earlier = self.samples.pop()
        self.samples.append(sample_of(prompt, output, self._sampling, self._images, earlier))
        # The first turn begins with the prompt's prefix, and is read as if it had sampled that too.
        given = [] if self.num_turns else self._prefix_tokens
        turn_start = len(prompt) - len(given)
        message, calls = self.chat.parse(
            prompt[:turn_start].tolist(),
            given + output.tokens.tolist(),
            self.config.stop,
            self.tools.schemas,
            len(given),
        )
        self.messages += [*self.unanswered, message]
        self.unanswered = []
        self.finish = output.finish
        self.num_turns += 1
        self._last_turn_start = turn_start
        return calls

    def _next_prompt(self) -> list[int]:
        """Return the prompt that ends with the unanswered messages, or end the episode."""
        try:
            if self.unanswered[0]["role"] == "tool":
                used_tokens = len(self.samples[-1].tokens)
                self.unanswered, prompt = fit_results(
                    self.unanswered, used_tokens, self.config, self._prompt_with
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
        """Return the token ids of the conversation so far, followed by the `new` messages."""
        schemas = self.tools.schemas
        if not self.num_turns:
            return (
                self.chat.render(self.messages + new, schemas, self._images) + self._prefix_tokens
            )
        tokens = self.samples[-1].tokens.tolist()
        prompt = tokens[: self._last_turn_start]
        sampled = tokens[self._last_turn_start :]
        return self.chat.follow(prompt, sampled, self.messages, new, schemas, self._images)

    def _check_max_turns(self) -> None:
        if self.num_turns >= self.config.max_turns:
            self._end("turns")

    def _end(self, finish: Finish) -> NoReturn:
        self.finish = finish
        self.num_refused_turns += 1
        raise EpisodeEnded


def _begins_with(tokens: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(tokens[: len(start)], start)


class Conversation:
    """An episode function's chat with the policy. It starts with the task's prompt."""

    def __init__(self, transcript: Transcript, clock: Clock) -> None:
        self._transcript = transcript
        self._clock = clock
        self._is_waiting = False

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation so far."""
        return deepcopy(self._transcript.messages)

    async def send(self, text: str | None = None) -> str:
        """Send `text` as the user, and return the policy's answer after any tool calls.

        The first call needs no text, and then answers the prompt. Where `rollout.max_turns` or
        `rollout.max_context` leaves no room for an answer, the episode ends here.
        """
        transcript = self._transcript
        if transcript.num_refused_turns:
            await asyncio.sleep(0)  # or a loop that ignores the end would block the event loop
        if self._is_waiting:
            raise RuntimeError("chat.send was called again before its answer had come")
        if not isinstance(text, str) and (text is not None or transcript.num_turns):
            raise TypeError(f"after the first answer, chat.send needs a text, not {text!r:.80}")
        if text is not None:
            transcript.unanswered.append({"role": "user", "content": text})
        self._is_waiting = True
        try:
            with self._clock.paused():  # the function's time limit is for its own work
                return await transcript.answer()
        finally:
            self._is_waiting = False

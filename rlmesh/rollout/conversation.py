"""The turns of one episode: its messages, and the token ids that they were sampled as."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from rlmesh.chat.format import ChatFormat
from rlmesh.chat.messages import ToolCall
from rlmesh.config.schema import RolloutConfig
from rlmesh.rollout.prompts import Prompt
from rlmesh.rollout.tool_results import fit_results
from rlmesh.rollout.tools import EpisodeTools
from rlmesh.samples import Sample, sample_of
from rlmesh.types import Finish, Image, Message, RequestOutput, Sampling
from rlmesh.workers.clock import Clock

if TYPE_CHECKING:
    from openai import AsyncOpenAI

    from rlmesh.rollout.endpoint.episode import EpisodeEndpoint

logger = logging.getLogger(__name__)

# Takes the prompt, max_tokens, the turn's part of the noise key, the stop texts, the images, and
# the number of tokens that were sampled in the conversation's earlier turns.
SampleTurn = Callable[
    [np.ndarray, int, int, tuple[str, ...], tuple[Image, ...], int], Awaitable[RequestOutput]
]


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
        tools: EpisodeTools,
        config: RolloutConfig,
        sampling: Sampling,
        sample_turn: SampleTurn,
    ) -> None:
        """Start with the prompt's messages.

        `prompt_tokens` are its token ids, as an array that the episodes of a group share.
        `sample_turn` asks the generator for one turn.
        """
        self.chat = chat
        self.tools = tools
        self.config = config
        self.messages = deepcopy(prompt.messages)
        self.num_prompt_messages = len(prompt.messages)
        self.unanswered: list[Message] = []  # that the policy's next turn will answer
        self.samples: list[Sample] = []  # several if the template has rewritten the history
        self.finish: Finish = "stop"
        self.num_turns = 0
        self.num_sampled = 0  # tokens, in those turns
        self.num_client_turns = 0  # that the endpoint has sampled
        self.num_refused_turns = 0  # that were asked for past a limit
        self._prompt_tokens = prompt_tokens
        self._prefix_tokens = prompt.tokens[len(prompt.tokens) - prompt.num_prefix_tokens :]
        self._last_turn_start = 0  # an index into the last sample's tokens, before any prefix
        self._last_turn_stop = config.stop
        self.images = prompt.images
        self.sampling = sampling
        self.sample_turn = sample_turn

    @property
    def has_turns_left(self) -> bool:
        return self.num_turns + self.num_client_turns < self.config.max_turns

    def last_turn_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids before the last turn, and its own, which begin with any prefix."""
        tokens = self.samples[-1].tokens
        return tokens[: self._last_turn_start], tokens[self._last_turn_start :]

    def last_turn_decoder(self) -> Callable[[], str]:
        """Return a function that gives the last turn with its prefix, reasoning and tool calls."""
        _, sampled = self.last_turn_tokens()
        num_given = len(self._prefix_tokens) if self.num_turns == 1 else 0
        return partial(self.chat.text_of, sampled, self._last_turn_stop, num_given)

    def end_with(
        self, samples: list[Sample], messages: list[Message], turn_start: int, stop: tuple[str, ...]
    ) -> None:
        """Add a client's samples, and make the conversation of the last one the episode's own.

        Its last turn begins at `turn_start`, and had the stop texts `stop`.
        """
        self.samples += samples
        self.messages = messages
        if not self.num_refused_turns:
            self.finish = samples[-1].finish
        self._prefix_tokens = []
        self._last_turn_start = turn_start
        self._last_turn_stop = stop

    async def answer(self) -> str:
        """Sample turns until one calls no tool, and return that turn's text.

        Each round waits for the generator, and then for the workers that run the tools.
        """
        while calls := await self._take_turn():
            self._check_max_turns()
            results = await asyncio.gather(*(self.tools.run(call) for call in calls))
            self.unanswered += [
                {"role": "tool", "name": str(call.name or ""), "content": result}
                for call, result in zip(calls, results, strict=True)
            ]
        return self.messages[-1]["content"]

    def check_tools(self) -> None:
        """End the episode if its environment, or another of its instances, has failed."""
        if self.tools.has_failed:
            self._end("error")

    async def _take_turn(self) -> list[ToolCall]:
        """Sample one turn, record it, and return the tool calls in it."""
        self.check_tools()
        self._check_max_turns()
        prompt = self._prompt_tokens
        if self.num_turns or self.unanswered:
            prompt = np.array(self._next_prompt(), np.int32)
        assert self.config.max_context is not None
        free_tokens = self.config.max_context - len(prompt)
        if free_tokens <= 0:
            self._end("length")
        max_tokens = min(self.config.max_tokens, free_tokens)
        output = await self.sample_turn(
            prompt, max_tokens, self.num_turns, self.config.stop, self.images, self.num_sampled
        )

        # A turn extends the last sample, unless the template has rewritten the history.
        earlier = None
        if self.samples and _begins_with(prompt, self.samples[-1].tokens):
            earlier = self.samples.pop()
        self.samples.append(sample_of(prompt, output, self.sampling, self.images, earlier))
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
        self.num_sampled += len(output.tokens)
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
            return self.chat.render(self.messages + new, schemas, self.images) + self._prefix_tokens
        prompt, sampled = (tokens.tolist() for tokens in self.last_turn_tokens())
        return self.chat.follow(prompt, sampled, self.messages, new, schemas, self.images)

    def _check_max_turns(self) -> None:
        if not self.has_turns_left:
            self._end("turns")

    def _end(self, finish: Finish) -> NoReturn:
        self.finish = finish
        self.num_refused_turns += 1
        raise EpisodeEnded


def _begins_with(tokens: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(tokens[: len(start)], start)


class Conversation:
    """An episode function's chat with the policy. It starts with the task's prompt."""

    def __init__(self, transcript: Transcript, clock: Clock, endpoint: "EpisodeEndpoint") -> None:
        self._transcript = transcript
        self._endpoint = endpoint
        self._clock = clock
        self._is_waiting = False

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation so far."""
        return deepcopy(self._transcript.messages)

    @property
    def base_url(self) -> str:
        """The address at which an OpenAI client reaches the policy, with `api_key`."""
        return self._endpoint.server.base_url

    @property
    def api_key(self) -> str:
        """The key whose calls become turns of this episode. It expires when the episode ends."""
        return self._endpoint.api_key

    def openai(self) -> "AsyncOpenAI":
        """Return an async OpenAI client for this episode, which is closed when that ends."""
        return self._endpoint.client()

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

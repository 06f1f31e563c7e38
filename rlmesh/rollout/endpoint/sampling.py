"""Sample the answers to an episode's calls, each from the ids of the turn that it extends."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from rlmesh.chat.image_marks import MARK
from rlmesh.rollout.conversation import Transcript
from rlmesh.rollout.digests import digest
from rlmesh.rollout.endpoint.calls import Call, context_digests, normalized, without_call_ids
from rlmesh.rollout.endpoint.errors import MAX_TURNS_CODE, ApiError
from rlmesh.rollout.endpoint.turns import Context, Turn
from rlmesh.types import Image, Message, RequestOutput
from rlmesh.workers.clock import Clock

_LONG_TEXT = 50_000  # characters, whose tokenising would hold up the event loop
_MANY_MESSAGES = 200


@dataclass(eq=False)
class _Draw:
    """The turns of one call."""

    rank: tuple[int, str]  # the same in whatever order calls arrive
    turns: list[Turn] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class CallSampler:
    """Turns an episode's calls into turns. No result depends on the order of different calls."""

    def __init__(self, transcript: Transcript, clock: Clock) -> None:
        self.has_overflowed = False
        self._transcript = transcript
        self._clock = clock
        self._draws: defaultdict[str, list[_Draw]] = defaultdict(list)  # by their context's digest
        self._repeats = Counter[str]()
        self._sent: dict[int, Turn] = {}  # turns of `chat.send`, by their number

    async def sample(self, call: Call) -> list[Turn]:
        """Return the call's `n` turns, or raise ApiError."""
        transcript = self._transcript
        config = transcript.config
        assert config.max_context is not None
        self._check_max_turns()
        context, context_digest = await self._context_of(call)
        self._check_max_turns()
        transcript.num_client_turns += 1

        # Random numbers follow from what is asked, and not from when.
        prompt = context.tokens()
        identity = digest([prompt.tobytes(), call.settings])
        repeat = self._repeats[identity]
        self._repeats[identity] += 1
        keys = [digest([identity, repeat, choice]) for choice in range(call.n)]
        draw = _Draw((repeat, identity))
        self._draws[context_digest].append(draw)

        free_tokens = config.max_context - len(prompt)
        max_tokens = min(call.max_tokens or free_tokens, config.max_tokens, free_tokens)
        stop = (*config.stop, *call.stop)
        earlier = 0 if context.parent is None else context.parent.num_sampled
        requests = [
            transcript.sample_turn(prompt, max_tokens, int(key, 16), stop, context.images, earlier)
            for key in keys
        ]
        try:
            with self._clock.paused():  # the function's time limit is for its own work
                outputs = await asyncio.gather(*requests)
            draw.turns = [
                Turn(
                    context=context,
                    message=self._message(call, prompt, output, stop),
                    sampled=output.tokens,
                    output=output,
                    stop=stop,
                    key=keys[choice],
                    repeat=repeat,
                    choice=choice,
                    depth=1 if context.parent is None else context.parent.depth + 1,
                    num_sampled=earlier + len(output.tokens),
                )
                for choice, output in enumerate(outputs)
            ]
        finally:
            draw.ended.set()
        return draw.turns

    def sent_turn(self) -> Turn | None:
        """Return the last turn of `chat.send`, if there is one. A call may extend that too."""
        transcript = self._transcript
        number = transcript.num_turns
        if number and number not in self._sent:
            *messages, message = transcript.messages
            prompt, sampled = transcript.last_turn_tokens()
            context = Context(
                messages=messages,
                parent=None,
                earlier=None,
                new_tokens=prompt,
                num_tokens=len(prompt),
                images=transcript.images,
            )
            self._sent[number] = Turn(
                context=context,
                message=message,
                sampled=sampled,
                depth=number,
                num_sampled=transcript.num_sampled,
            )
            draw = _Draw((-1, ""), [self._sent[number]])
            draw.ended.set()
            self._draws[context_digests(messages, transcript.tools.schemas)[-1]].append(draw)
        return self._sent.get(number)

    def _check_max_turns(self) -> None:
        if not self._transcript.has_turns_left:
            limit = self._transcript.config.max_turns
            message = f"This episode has had its rollout.max_turns={limit} turns."
            raise ApiError(message, code=MAX_TURNS_CODE)

    async def _context_of(self, call: Call) -> tuple[Context, str]:
        """Return the call's context and a digest of its messages, or raise ApiError."""
        self.sent_turn()
        is_long = len(call.messages) > _MANY_MESSAGES or call.num_characters > _LONG_TEXT
        if is_long:
            digests = await asyncio.to_thread(_digests, call)
        else:
            digests = _digests(call)
        parent = await self._find_parent(call, digests)
        if is_long:
            context = await asyncio.to_thread(self._render, call, parent)
        else:
            context = self._render(call, parent)
        if context is not None:
            return context, digests[-1]
        self.has_overflowed = True
        if parent is not None:
            parent.has_filled_context = True
        raise ApiError(
            f"This model's maximum context length is {self._transcript.config.max_context} tokens "
            "(rollout.max_context), and the messages leave no room for an answer.",
            code="context_length_exceeded",
            param="messages",
        )

    async def _find_parent(self, call: Call, digests: list[str]) -> Turn | None:
        """Return the last turn that the call repeats, with its whole context, and then answers."""
        for index in reversed(range(len(call.messages) - 1)):
            message = call.messages[index]
            draws = self._draws.get(digests[index]) if message["role"] == "assistant" else None
            if draws and (turn := await _find_turn(draws, message)):
                return turn
        return None

    def _render(self, call: Call, parent: Turn | None) -> Context | None:
        """Return the call's context, or None if it leaves no room for an answer."""
        chat = self._transcript.chat
        max_context = self._transcript.config.max_context
        assert max_context is not None
        history = [] if parent is None else [*parent.context.messages, parent.message]
        new = without_call_ids(call.messages)[len(history) :]
        if len(new) > max_context or not chat.may_fit(new, max_context):
            return None
        known: list[int] = []
        try:
            if parent is None:
                images = self._images_in(new)
                chat.check(new, call.tools)
                tokens = chat.render(new, call.tools, images)
            else:
                images = parent.context.images
                prompt = parent.context.tokens().tolist()
                sampled = parent.sampled.tolist()
                known = prompt + sampled
                tokens = chat.follow(prompt, sampled, history, new, call.tools, images)
        except Exception as error:  # a template can raise anything
            message = f"The model's chat format cannot write these messages: {error}"
            raise ApiError(message, param="messages") from None
        if not tokens:
            raise ApiError("The messages are empty.", param="messages")
        if len(tokens) >= max_context:
            return None
        earlier = parent if tokens[: len(known)] == known else None
        return Context(
            messages=history + new,
            parent=parent,
            earlier=earlier,
            new_tokens=np.array(tokens if earlier is None else tokens[len(known) :], np.int32),
            num_tokens=len(tokens),
            images=images,
        )

    def _images_in(self, messages: list[Message]) -> tuple[Image, ...]:
        """Return the images of the task's prompt if the messages repeat those that show them."""
        transcript = self._transcript
        prompt = transcript.messages[: transcript.num_prompt_messages]
        shown = [message["content"] for message in prompt if MARK in message["content"]]
        marked = [message["content"] for message in messages if MARK in message["content"]]
        return transcript.images if marked[: len(shown)] == shown else ()

    def _message(
        self, call: Call, prompt: np.ndarray, output: RequestOutput, stop: tuple[str, ...]
    ) -> Message:
        """Read a turn. A malformed call stays text, since OpenAI's API has no form for one."""
        tools = call.tools if call.may_call_tools else ()
        chat = self._transcript.chat
        message, calls = chat.parse(prompt.tolist(), output.tokens.tolist(), stop, tools)
        written = message.pop("tool_calls", [])
        for tool_call, entry in zip(calls, written, strict=True):
            if entry["function"]["name"]:
                message.setdefault("tool_calls", []).append(entry)
            else:
                message["content"] += tool_call.raw
        return message


def _digests(call: Call) -> list[str]:
    return context_digests(without_call_ids(call.messages), call.tools)


async def _find_turn(draws: list[_Draw], message: Message) -> Turn | None:
    """Return the turn that a client has sent back as `message`, if it is one of these.

    Several turns may read the same. Their calls' ids or their reasoning then tell which is meant.
    Failing that it is the first by rank, so this waits for the draws that rank before a match.
    """
    wanted = normalized(message)
    ids = [call.get("id") for call in message.get("tool_calls", ())]
    reasoning = message.get("reasoning_content", "").strip()

    def matches(draw: _Draw) -> list[Turn]:
        return [turn for turn in draw.turns if normalized(turn.message) == wanted]

    def is_named(turn: Turn) -> bool:
        if ids:
            return ids == [call["id"] for call in turn.tool_calls()]
        return bool(reasoning) and reasoning == turn.message.get("reasoning_content", "").strip()

    ranked = sorted(draws, key=lambda draw: draw.rank)
    found = [turn for draw in ranked for turn in matches(draw)]
    if not found:
        return None
    if named := next(filter(is_named, found), None):
        return named
    for draw in ranked:
        await draw.ended.wait()
        if turns := matches(draw):
            return turns[0]
    return None

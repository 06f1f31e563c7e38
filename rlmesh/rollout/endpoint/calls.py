"""A client's call, in one form whichever API it came through and however it was serialised."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rlmesh.chat.messages import Schemas
from rlmesh.rollout.digests import digest
from rlmesh.types import Message


@dataclass(frozen=True, kw_only=True)
class Call:
    """What a client asks of the policy."""

    messages: list[Message]  # each with a text as its content
    tools: Schemas = ()
    may_call_tools: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    n: int = 1
    # These change no distribution. They only keep otherwise equal calls' random numbers apart.
    model: str = ""
    seed: int | None = None
    sampling: dict[str, float] = field(default_factory=dict)
    unsupported: tuple[str, ...] = ()  # the parameters that it has set, and that have no effect

    @property
    def num_characters(self) -> int:
        return len(str(self.messages)) + len(str(self.tools))

    @property
    def settings(self) -> tuple[Any, ...]:
        """What tells it from another call with the same prompt."""
        limits = (self.max_tokens, self.stop, self.n)
        return (*limits, self.may_call_tools, self.model, self.seed, self.sampling)


def context_digests(messages: Sequence[Message], tools: Schemas) -> list[str]:
    """Return a digest of the tools and the first i messages, for each i up to all of them."""
    digests = [digest(tools)]
    for message in messages:
        digests.append(digest([digests[-1], normalized(message)]))
    return digests


def normalized(message: Message) -> tuple[Any, ...]:
    """Return what is left of a message after any client has stored it and sent it back.

    Clients drop an answer's reasoning, trim its text, and write its calls' arguments anew.
    """
    if message["role"] != "assistant":
        return message["role"], message["content"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(function["name"], _parsed(function["arguments"])) for function in functions]
    return "assistant", message["content"].strip(), calls


def without_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Return the messages as `chat.send` records them, where no call or result has an id.

    Results get their tools' names and the order of their calls, whichever of them ended first.
    """
    placed: list[tuple[tuple[int, int], Message]] = []
    calls: dict[str | None, tuple[int, str]] = {}  # the place and the tool of each, by id
    turn = 0
    for index, given in enumerate(messages):
        message = dict(given)
        call_id = message.pop("tool_call_id", None)
        place = 0
        if message["role"] != "tool":
            turn = index
        elif call_id in calls:
            place, message["name"] = calls[call_id]
        else:
            place = len(calls) + 1
        if listed := message.get("tool_calls"):
            calls = {
                call["id"]: (number, call["function"]["name"])
                for number, call in enumerate(listed, 1)
                if call.get("id")
            }
            message["tool_calls"] = [
                {"type": "function", "function": c["function"]} for c in listed
            ]
        placed.append(((turn, place), message))
    return [message for _, message in sorted(placed, key=lambda pair: pair[0])]


def arguments_text(arguments: Any) -> str:
    """Return a call's arguments as the JSON text that OpenAI's API has."""
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False, default=str)


def _parsed(arguments: Any) -> Any:
    text = arguments_text(arguments)
    with suppress(ValueError, RecursionError):
        return json.loads(text or "{}", parse_float=_number)
    return text


def _number(text: str) -> int | float:
    """Read 2.0 as 2, which is what JavaScript makes of it."""
    value = float(text)
    return int(value) if value.is_integer() else value

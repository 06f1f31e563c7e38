"""Chat messages as users write them, checked and brought into the one form that templates take."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from rlmesh.errors import ConfigError, suggest
from rlmesh.types import Message

Schemas = Sequence[dict[str, Any]]  # of tools, in OpenAI's form

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class ToolCall(NamedTuple):
    """One attempt of the model to call a tool, which may be malformed."""

    raw: str
    name: Any
    arguments: Any

    def as_in_a_message(self) -> dict[str, Any]:
        """Return OpenAI's form. A malformed call has no name, and its text as its arguments."""
        if isinstance(self.name, str) and self.arguments is not None:
            function = {"name": self.name, "arguments": self.arguments}
        else:
            function = {"name": "", "arguments": self.raw}
        return {"type": "function", "function": function}


class Reply(NamedTuple):
    """A sampled turn. Reasoning that never ends leaves no content."""

    reasoning: str | None
    content: str
    calls: list[ToolCall]


def as_messages(prompt: Any, system: str | None, where: str) -> list[Message]:
    """Return a text or a list of messages as the conversation that the assistant answers.

    `system` goes first unless the prompt has a system message. `where` names the prompt in errors.
    """
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = checked_messages(given, where, "a prompt is a text, or")
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def checked_messages(given: Any, where: str, what_is: str) -> list[Message]:
    """Return copies of a user's messages. An error says "`what_is` a list of messages"."""
    if not (isinstance(given, list | tuple) and given and all(map(_is_message, given))):
        raise ConfigError(
            f"{where}: {what_is} a list of messages with a text `role` and `content`, "
            f"not {given!r:.80}"
        )
    messages = []
    for message in given:
        if message["role"] not in _ROLES:
            role = message["role"]
            raise ConfigError(f"{where}: there is no role {role!r}; {suggest(role, _ROLES)}")
        if not _are_calls(message.get("tool_calls") or []):
            raise ConfigError(
                f"{where}: `tool_calls` is a list of calls, each with a function's `name` and "
                f"`arguments`, not {message['tool_calls']!r:.80}"
            )
        # A Parquet file gives every message the keys that any of them has.
        messages.append({key: value for key, value in message.items() if value is not None})
        messages[-1].setdefault("content", "")
    return messages


def normalized(messages: Sequence[Message]) -> list[Message]:
    """Return copies in the form that every template and renderer takes.

    A developer message becomes a system message, and system messages in a row become one.
    Reasoning is under `reasoning_content`. Each call has an id and a dict of arguments, and each
    result has the id and the name of its call.
    """
    result: list[Message] = []
    unanswered: dict[str, str] = {}  # the names of calls, by id
    numbers = count()
    for given in messages:
        message = {key: value for key, value in given.items() if key not in REASONING_KEYS}
        if reasoning := next(filter(None, map(given.get, REASONING_KEYS)), None):
            message["reasoning_content"] = reasoning
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_call(call, next(numbers)) for call in calls]
            unanswered = {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if message["role"] == "tool" and unanswered:
            id_ = message.setdefault("tool_call_id", next(iter(unanswered)))
            message.setdefault("name", unanswered.pop(id_, ""))
        if message["role"] in _SYSTEM_ROLES:
            message["role"] = "system"
            if result and result[-1]["role"] == "system":
                message["content"] = f"{result.pop()['content']}\n\n{message['content']}"
        result.append(message)
    return result


def _is_message(message: Any) -> bool:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        return False
    if message.get("content") is None:
        return message["role"] == "assistant"  # OpenAI's form of a turn that only calls tools
    return isinstance(message["content"], str | list | tuple)


def _are_calls(calls: Any) -> bool:
    if not (isinstance(calls, list | tuple) and all(isinstance(c, Mapping) for c in calls)):
        return False
    functions = [call.get("function") or call for call in calls]
    return all(isinstance(f, Mapping) and isinstance(f.get("name"), str) for f in functions)


def _call(call: Mapping[str, Any], number: int) -> dict[str, Any]:
    function = call.get("function") or call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        arguments = {"input": arguments}  # a malformed call stays in the history
    return {
        "id": call.get("id") or f"functions.{function['name']}:{number}",  # as Kimi has it
        "type": "function",
        "function": {"name": function["name"], "arguments": dict(arguments)},
    }

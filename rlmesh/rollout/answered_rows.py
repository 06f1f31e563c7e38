"""Read the rows that SFT trains on: `messages`, or a `prompt` and a `completion`."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from rlmesh.chat import image_marks
from rlmesh.chat.messages import Schemas, checked_messages
from rlmesh.data import saved_messages
from rlmesh.data.stored_rows import ArrowRows
from rlmesh.data.table import parse_saved_messages
from rlmesh.errors import ConfigError
from rlmesh.rollout.split import Split
from rlmesh.types import Columns, Message


class AnsweredRow(NamedTuple):
    """A row's conversation, divided before the first answer that is trained on."""

    prompt: Any  # a text or messages, as `Task.prompt` would give them
    turns: list[Message]  # from that answer to the last one; none if the row has no answer
    tools: Schemas
    follow_up: list[Message]  # what leads from `prompt` to the question that a reward is about

    @property
    def all_turns(self) -> list[Message]:
        """`turns` or `follow_up`, whichever goes on for longer."""
        return max(self.turns, self.follow_up, key=len)


def read_row(split: Split, row: int, values: Columns) -> AnsweredRow:
    """Return the conversation of a row whose columns are `values`, or raise ConfigError.

    A row needs an answer unless its split has rewards. Those score the answer to a conversation's
    last question, or to its first if an episode function asks the others.
    """
    where = split.table.place(row)
    if isinstance(split.table.rows, ArrowRows):
        values = Columns({name: _without_padding(value) for name, value in values.items()})
    needs_answer = not split.rewards
    num_follow_up = 0
    if _has_completion(split, values, needs_answer):
        prompt = split.value_of("prompt", row, values)
        completion = split.value_of("completion", row, values)
        if not isinstance(prompt, str):
            completion = _parsed(completion, where)
        is_absent = not needs_answer and _is_blank(completion)
        turns = [] if is_absent else _completion_turns(completion, where)
    elif _has_conversation(split, values):
        prompt, turns = _divided(_conversation(split, row, values), where)
        if split.rewards and split.episode_function is None:
            questions = (n for n, turn in enumerate(turns, 1) if turn["role"] == "user")
            num_follow_up = max(questions, default=0)
    else:
        raise _no_answer(where, values)
    for message in turns:
        message["content"], images = image_marks.flatten(message["content"], where)
        if any(image is not None for image in images):
            raise ConfigError(f"{where}: an image must come before the first answer")
    follow_up = turns[:num_follow_up]
    while turns and not _is_answer(turns[-1]):
        turns.pop()
    if needs_answer and not turns:
        raise _no_answer(where, values)
    tools = _tools(values.get("tools"), where) or split.tools.schemas
    return AnsweredRow(prompt, turns, tools, follow_up)


def _has_completion(split: Split, values: Columns, needs_answer: bool) -> bool:
    source = split.task.completion
    if source != "completion":
        return needs_answer or not isinstance(source, str) or source in values
    return values.get("completion") is not None and not _has_only_messages(split, values)


def _has_only_messages(split: Split, values: Columns) -> bool:
    has_prompt = split.task.prompt != "prompt" or values.get("prompt") is not None
    return "messages" in values and not has_prompt


def _has_conversation(split: Split, values: Columns) -> bool:
    return split.task.prompt != "prompt" or "messages" in values or "prompt" in values


def _conversation(split: Split, row: int, values: Columns) -> Any:
    """Return what holds a whole conversation: `messages`, unless `Task.prompt` says otherwise."""
    if split.task.prompt == "prompt" and values.get("messages") is not None:
        return _parsed(values["messages"], split.table.place(row))
    return split.value_of("prompt", row, values)


def _divided(conversation: Any, where: str) -> tuple[Any, list[Message]]:
    """Divide messages before the first answer. A greeting that answers nobody is not one."""
    if not isinstance(conversation, list | tuple):
        return conversation, []
    messages = checked_messages(conversation, where, "a conversation is")
    is_asked = False
    for index, message in enumerate(messages):
        if is_asked and _is_answer(message):
            return messages[:index], messages[index:]
        is_asked = is_asked or message["role"] in ("user", "tool")
    return messages, []


def _completion_turns(completion: Any, where: str) -> list[Message]:
    if isinstance(completion, int | float) and not _is_blank(completion):
        completion = str(completion)
    if isinstance(completion, str):
        if not completion.strip():
            raise ConfigError(f"{where}: the completion is empty")
        return [{"role": "assistant", "content": completion}]
    turns = checked_messages(completion, where, "a completion is a text, or")
    if turns[0]["role"] != "assistant":
        raise ConfigError(f"{where}: a completion begins with the assistant's message")
    return turns


def _is_answer(message: Any) -> bool:
    """Tell whether a message is trained on. As in OpenAI's format, a `weight` of 0 exempts it."""
    is_assistant = isinstance(message, Mapping) and message.get("role") == "assistant"
    return is_assistant and message.get("weight") != 0


def _is_blank(cell: Any) -> bool:
    """Tell whether a cell is empty, for which pandas has NaN."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _parsed(value: Any, where: str) -> Any:
    """Return messages that are written out as a text, as a CSV cell holds them, as a list."""
    is_written_out = saved_messages.looks_like_messages(value)
    return parse_saved_messages(value, where) if is_written_out else value


def _tools(cell: Any, where: str) -> Schemas:
    """Return the schemas of a `tools` column in OpenAI's form. It may hold them as JSON."""
    if _is_blank(cell):
        return []
    try:
        tools = saved_messages.without_arrays(cell)
        if isinstance(tools, str):
            tools = saved_messages.parse_list(tools)
        tools = [json.loads(tool) if isinstance(tool, str) else tool for tool in tools]
        functions = [tool.get("function", tool) for tool in tools]
        if all(isinstance(function["name"], str) for function in functions):
            return [{"type": "function", "function": function} for function in functions]
    except (ValueError, TypeError, AttributeError, KeyError):
        pass
    raise ConfigError(
        f"{where}: `tools` is a list of JSON schemas, each with a function's `name`, "
        f"not {cell!r:.80}"
    )


def _without_padding(value: Any) -> Any:
    """Drop the nulls with which Arrow gives each dict of a column the keys of all the others."""
    if isinstance(value, list):
        return [_without_padding(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return value


def _no_answer(where: str, values: Columns) -> ConfigError:
    columns = ", ".join(f"{name!r:.40}" for name in values) or "none"
    return ConfigError(
        f"{where} has no answer to train on. SFT takes `messages` in which the assistant answers, "
        "or a `prompt` and a `completion`; task.prompt and task.completion can name other "
        f"columns. Its columns are {columns}"
    )

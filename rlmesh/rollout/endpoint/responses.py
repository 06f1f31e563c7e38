"""OpenAI's Responses API, which is the default of its Agents SDK."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from rlmesh.rollout.endpoint.bodies import (
    Body,
    Function,
    Json,
    Stored,
    Text,
    TokenCount,
    asks_for_a_format,
)
from rlmesh.rollout.endpoint.calls import Call
from rlmesh.rollout.endpoint.errors import ApiError
from rlmesh.rollout.endpoint.turns import Turn
from rlmesh.types import Message


class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text = ""


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: Text = ""


class _FunctionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class _FunctionOutput(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Text = ""


class _Tool(Function):
    type: Literal["function"]


def _as_items(given: Any) -> Any:
    """A text stands for a message of the user, and an item without a type is a message."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


def _only_functions(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") != "function":
        raise ValueError(f"only function tools are supported, not {tool.get('type')!r:.80}")
    return tool


_Item = Annotated[
    _Message | _Reasoning | _FunctionCall | _FunctionOutput, Field(discriminator="type")
]


class ResponseBody(Body):
    input: Annotated[list[_Item], BeforeValidator(_as_items)]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Annotated[_Tool, BeforeValidator(_only_functions)]] | None = None
    max_output_tokens: TokenCount | None = None
    text: Json | None = None
    conversation: None = None  # these two name what OpenAI's servers hold
    prompt: None = None

    def call(self, stored: Stored) -> Call:
        messages: list[Message] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if self.previous_response_id is not None:
            if self.previous_response_id not in stored:
                raise ApiError(
                    f"This episode has no response {self.previous_response_id!r:.80}.",
                    code="previous_response_not_found",
                    param="previous_response_id",
                )
            messages += stored[self.previous_response_id]
        messages += _messages(self.input)
        if not messages:
            raise ApiError("The input is empty.", param="input")
        text_format = (self.text or {}).get("format")
        has_format = isinstance(text_format, dict) and asks_for_a_format(text_format)
        return Call(
            messages=messages,
            tools=[tool.schema_for_the_template() for tool in self.tools or ()],
            max_tokens=self.max_output_tokens,
            **self.shared_fields(**{"text.format": has_format}),
        )

    def answer(self, turns: list[Turn], stored: Stored) -> Json:
        [turn] = turns
        response_id = f"resp_{turn.key}"
        # A response that follows this one brings its own instructions.
        history = turn.context.messages[bool(self.instructions) :]
        stored[response_id] = [*history, turn.message | {"tool_calls": turn.tool_calls()}]
        input_tokens = turn.context.num_tokens
        return {
            "id": response_id,
            "object": "response",
            "created_at": 0,
            "model": self.model,
            "status": "incomplete" if turn.is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if turn.is_cut_off else None,
            "error": None,
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "output": list(_output(turn)),
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": [tool.model_dump() for tool in self.tools or ()],
            "usage": {
                "input_tokens": input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": len(turn.sampled),
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": input_tokens + len(turn.sampled),
            },
        }

    def events(self, answer: Json) -> Iterator[Json | str]:
        begun: Json = answer | {"status": "in_progress", "output": [], "usage": None}
        events: list[tuple[str, Json]] = [
            ("created", {"response": begun}),
            ("in_progress", {"response": begun}),
        ]
        for index, item in enumerate(answer["output"]):
            events += [(kind, {"output_index": index} | rest) for kind, rest in _item_events(item)]
        # Also for a turn that was cut off: the Agents SDK raises on "response.incomplete", and
        # the episode would be left out where it should be scored.
        events.append(("completed", {"response": answer}))
        for number, (kind, fields) in enumerate(events):
            yield {"type": f"response.{kind}", "sequence_number": number} | fields


def _messages(items: list[_Item]) -> list[Message]:
    """Join the reasoning, the text and the calls of each of the assistant's turns."""
    messages: list[Message] = []
    for item in items:
        if isinstance(item, _FunctionOutput):
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
            continue
        if isinstance(item, _Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": item.content})
            continue
        is_open = bool(messages) and messages[-1]["role"] == "assistant"
        if not is_open or (messages[-1]["content"] and not isinstance(item, _FunctionCall)):
            messages.append({"role": "assistant", "content": ""})
        turn = messages[-1]
        if isinstance(item, _FunctionCall):
            function = {"name": item.name, "arguments": item.arguments}
            turn.setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        else:
            turn["content" if isinstance(item, _Message) else "reasoning_content"] = item.content
    return messages


def _output(turn: Turn) -> Iterator[Json]:
    calls = turn.tool_calls()
    if reasoning := turn.message.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": reasoning}]
        yield {"type": "reasoning", "id": f"rs_{turn.key}", "summary": [], "content": content}
    if turn.message["content"] or not calls:
        text = {"type": "output_text", "text": turn.message["content"], "annotations": []}
        yield {
            "type": "message",
            "id": f"msg_{turn.key}",
            "role": "assistant",
            "status": "completed",
            "content": [text],
        }
    for call in calls:
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        yield {"type": "function_call", **ids, "status": "completed", **call["function"]}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    place: Json = {"item_id": item["id"]}
    if item["type"] == "function_call":
        arguments = item["arguments"]
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": arguments}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": arguments}
    else:
        [part] = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}

"""OpenAI's Chat Completions API."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from rlmesh.rollout.endpoint.bodies import (
    Body,
    Function,
    Json,
    Role,
    Stored,
    Text,
    TokenCount,
    asks_for_a_format,
)
from rlmesh.rollout.endpoint.calls import Call
from rlmesh.rollout.endpoint.turns import Turn
from rlmesh.types import Message

_MAX_CHOICES = 128
_MAX_STOP_TEXTS = 32


def _listed(stop: Any) -> Any:
    return [] if stop is None else [stop] if isinstance(stop, str) else stop


_StopTexts = Annotated[tuple[str, ...], Field(max_length=_MAX_STOP_TEXTS), BeforeValidator(_listed)]


class _CalledFunction(BaseModel):
    name: str
    arguments: str | Json = ""


class _ToolCall(BaseModel):
    id: str | None = None
    function: _CalledFunction


class _Message(BaseModel):
    role: Role
    content: Text = ""
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def plain(self) -> Message:
        message: Message = {"role": self.role, "content": self.content}
        if self.role == "assistant":
            if isinstance(reasoning := self.reasoning_content or self.reasoning, str):
                message["reasoning_content"] = reasoning
            if self.tool_calls:
                message["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        elif self.role == "tool":
            message["tool_call_id"] = self.tool_call_id
        if self.name:
            message["name"] = self.name
        return message


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class ChatCompletionBody(Body):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: Annotated[int, Field(ge=1, le=_MAX_CHOICES)] | None = None
    stop: _StopTexts = ()
    stream_options: Json | None = None
    response_format: Json | None = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    logit_bias: Any = None
    logprobs: Any = None
    functions: Any = None

    def call(self, stored: Stored) -> Call:
        shared = self.shared_fields(
            response_format=asks_for_a_format(self.response_format),
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=self.logit_bias,
            logprobs=self.logprobs,
            functions=self.functions,
        )
        return Call(
            messages=[message.plain() for message in self.messages],
            tools=[tool.function.schema_for_the_template() for tool in self.tools or ()],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=tuple(filter(None, self.stop)),
            n=self.n or 1,
            **shared,
        )

    def answer(self, turns: list[Turn], stored: Stored) -> Json:
        prompt_tokens = turns[0].context.num_tokens
        completion_tokens = sum(len(turn.sampled) for turn in turns)
        return {
            "id": f"chatcmpl-{turns[0].key}",
            "object": "chat.completion",
            "created": 0,  # so that an agent that keeps its responses still repeats exactly
            "model": self.model,
            "choices": [_choice(turn) for turn in turns],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
            },
        }

    def events(self, answer: Json) -> Iterator[Json | str]:
        chunk: Json = answer | {"object": "chat.completion.chunk", "choices": [], "usage": None}
        for choice in answer["choices"]:
            message = dict(choice["message"])
            calls = message.pop("tool_calls", ())
            deltas = [{"role": message.pop("role"), "content": ""}]
            deltas += [{name: text} for name, text in message.items() if text]
            deltas += [{"tool_calls": [call | {"index": n}]} for n, call in enumerate(calls)]
            for delta in [*deltas, {}]:
                finish_reason = None if delta else choice["finish_reason"]
                part = {"index": choice["index"], "delta": delta, "finish_reason": finish_reason}
                yield chunk | {"choices": [part]}
        if (self.stream_options or {}).get("include_usage"):
            yield chunk | {"usage": answer["usage"]}
        yield "[DONE]"


def _choice(turn: Turn) -> Json:
    message = dict(turn.message)
    finish_reason = "length" if turn.is_cut_off else "stop"
    if calls := turn.tool_calls():
        message |= {"content": message["content"] or None, "tool_calls": calls}
        finish_reason = "tool_calls"
    return {
        "index": turn.choice,
        "message": message,
        "finish_reason": finish_reason,
        "logprobs": None,
    }

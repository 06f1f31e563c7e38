"""What the requests of OpenAI's two APIs have in common. Fields that are not named are ignored."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from rlmesh.rollout.endpoint.calls import Call
from rlmesh.rollout.endpoint.turns import Turn
from rlmesh.types import Message

Json = dict[str, Any]
Stored = dict[str, list[Message]]  # the conversation of each earlier response, by its id
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")


def _joined(content: Any) -> Any:
    """Return a content that is missing, or is a list of parts, as one text."""
    if not isinstance(content, list):
        return "" if content is None else content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise ValueError(f"only parts with a text are supported, not {part!r:.80}")
        texts.append(part["text"])
    return "".join(texts)


Text = Annotated[str, BeforeValidator(_joined)]
TokenCount = Annotated[int, Field(ge=1)]
Role = Literal["system", "developer", "user", "assistant", "tool"]


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None

    def schema_for_the_template(self) -> Json:
        function = {
            "name": self.name,
            "description": self.description or "",
            "parameters": self.parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}


class Body(BaseModel):
    """A request, which also knows the form of its answer."""

    model: str = ""
    stream: bool | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: float | None = None
    seed: int | None = None

    @abstractmethod
    def call(self, stored: Stored) -> Call:
        """Return what is asked of the policy, or raise ApiError."""

    @abstractmethod
    def answer(self, turns: list[Turn], stored: Stored) -> Json:
        """Return the response's body."""

    @abstractmethod
    def events(self, answer: Json) -> Iterator[Json | str]:
        """Yield the answer as the events of a stream."""

    def shared_fields(self, **unsupported: Any) -> Json:
        """Return fields of the `Call`. `unsupported` are true for parameters that were set."""
        unsupported["tool_choice"] = self.tool_choice not in (None, "auto", "none")
        unsupported["parallel_tool_calls"] = self.parallel_tool_calls is False
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        return {
            "may_call_tools": self.tool_choice != "none",
            "model": self.model,
            "seed": self.seed,
            "sampling": {name: value for name, value in sampling.items() if value is not None},
            "unsupported": tuple(name for name, is_set in unsupported.items() if is_set),
        }


def asks_for_a_format(text_format: Json | None) -> bool:
    return text_format is not None and text_format.get("type") != "text"

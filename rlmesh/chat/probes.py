"""Small conversations, which show what a chat format does with each part of a message."""

from typing import Any

from rlmesh.types import Message

ANSWER = "The probe's answer"
REASONING = "The probe's reasoning"
RESULT = "The probe's result"
DESCRIPTION = "The probe's description"
ARGUMENT = "ProbeArgument"
ARGUMENTS = {"text": ARGUMENT, "count": 7}

SYSTEM: Message = {"role": "system", "content": "The probe's rules"}
QUESTION: Message = {"role": "user", "content": "The probe's question"}
TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {
            "name": "probe",
            "description": DESCRIPTION,
            "parameters": {
                "type": "object",
                "properties": {
                    "text": {"type": "string", "description": "A text"},
                    "count": {"type": "integer", "description": "A number"},
                },
                "required": ["text", "count"],
            },
        },
    }
]
PLAIN_ANSWER: Message = {"role": "assistant", "content": ANSWER}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "probe", "arguments": ARGUMENTS}}],
}
TOOL_RESULT: Message = {"role": "tool", "content": RESULT}


def with_reasoning(message: Message) -> Message:
    """Return a copy of an assistant's message that has the probe's reasoning."""
    return message | {"reasoning_content": REASONING}

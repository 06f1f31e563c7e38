"""Tool calls as plain text between <tool_call> tags, for a template that no renderer knows."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rlmesh.contracts import Message
from rlmesh.tasks.tools import ToolCall

_CALL = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
_INSTRUCTIONS = """You can use these tools:
{schemas}
To use one, write <tool_call>{{"name": "...", "arguments": {{...}}}}</tool_call>"""


def parse(text: str) -> list[ToolCall]:
    calls = []
    for raw, closed in _CALL.findall(text):
        try:
            found = json.loads(raw) if closed else None
        except (ValueError, RecursionError):
            found = None
        for call in found if isinstance(found, list) and found else [found]:
            if isinstance(call, dict):
                calls.append(
                    ToolCall(json.dumps(call), call.get("name"), call.get("arguments", {}))
                )
            else:
                calls.append(ToolCall(raw, None, None))
    return calls


def as_text(message: Message) -> str:
    """A message's reasoning, content and calls, as a model would write them."""
    reasoning = message.get("reasoning_content")
    calls = (call.get("function", call) for call in message.get("tool_calls") or ())
    return "".join(
        [
            f"<think>{reasoning}</think>" if reasoning else "",
            message["content"],
            *(f"<tool_call>{json.dumps(call, default=str)}</tool_call>" for call in calls),
        ]
    )


def without_tool_roles(messages: list[Message], schemas: Sequence[dict[str, Any]]) -> list[Message]:
    """For a template that knows no tools: the system describes them, and the user reports."""
    lines = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
    plain = [{"role": "system", "content": _INSTRUCTIONS.format(schemas=lines)}]
    for index, message in enumerate(messages):
        if index == 0 and message["role"] == "system":
            plain[0]["content"] = f"{message['content']}\n\n{plain[0]['content']}"
        elif message["role"] != "tool":
            plain.append(message)
        elif messages[index - 1]["role"] == "tool":
            plain[-1]["content"] += f"\n<tool_response>{message['content']}</tool_response>"
        else:
            response = f"<tool_response>{message['content']}</tool_response>"
            plain.append({"role": "user", "content": response})
    return plain

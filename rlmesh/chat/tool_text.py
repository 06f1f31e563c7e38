"""Tool calls that are written as JSON, and tools for a template that has no notion of them."""

import json
import re
from typing import Any, NamedTuple

from rlmesh.chat.messages import Schemas, ToolCall
from rlmesh.types import Message

_INSTRUCTIONS = """You can use these tools:
{schemas}
To use one, write <tool_call>{{"name": "...", "arguments": {{...}}}}</tool_call>"""
_MISTRAL_CALL = re.compile(r"(?P<name>[^\s\[{]+)(\[CALL_ID\]\w*)?\[ARGS\](?P<arguments>.*)", re.S)


class CallSyntax(NamedTuple):
    """The markers around a call or a list of calls. Without a closer, it runs to the next one."""

    opener: str
    closer: str = ""
    end_tokens: tuple[str, ...] = ()  # that end a turn with a call

    def split(self, text: str, tools: Schemas) -> tuple[str, list[ToolCall]]:
        """Return the text before the first call, and every call."""
        if self == LLAMA and _is_bare_call(text, tools):
            return "", _calls(text)
        content, *blocks = text.split(self.opener)
        calls = []
        for block in blocks:
            if not self.closer:
                calls += _calls(block)
            elif self.closer in block:
                calls += _calls(block.partition(self.closer)[0])
            else:
                calls.append(ToolCall(block, None, None))
        return content.rstrip() if calls else content, calls

    def write(self, calls: list[dict[str, Any]]) -> str:
        """Return calls in OpenAI's form as a model of this syntax would write them."""
        functions = [call["function"] for call in calls]
        blocks = functions if self.closer else [functions]
        return "".join(
            f"{self.opener}{json.dumps(block, ensure_ascii=False, default=str)}{self.closer}"
            for block in blocks
        )


HERMES = CallSyntax("<tool_call>", "</tool_call>")
LLAMA = CallSyntax("<|python_tag|>", end_tokens=("<|eom_id|>", "<|end_of_text|>"))
MISTRAL = CallSyntax("[TOOL_CALLS]")
GRANITE = CallSyntax("<|tool_call|>")
SYNTAXES = (HERMES, LLAMA, MISTRAL, GRANITE)


def with_instructions(messages: list[Message], tools: Schemas, has_system: bool) -> list[Message]:
    """Describe the tools in the system message, or in the first message if there can be none."""
    lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(schemas=lines)
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    if has_system:
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def results_from_the_user(messages: list[Message]) -> list[Message]:
    """Turn each run of tool results into one message of the user."""
    converted: list[Message] = []
    for index, message in enumerate(messages):
        response = f"<tool_response>{message['content']}</tool_response>"
        if message["role"] != "tool":
            converted.append(message)
        elif index and messages[index - 1]["role"] == "tool":
            converted[-1]["content"] += f"\n{response}"
        else:
            converted.append({"role": "user", "content": response})
    return converted


def _is_bare_call(text: str, tools: Schemas) -> bool:
    """Llama may write a call with no marker. Other JSON with a "name" is an answer."""
    call = _loads(text)
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        return False
    is_tool = any(call["name"] == tool["function"]["name"] for tool in tools)
    return is_tool or "parameters" in call or "arguments" in call


def _calls(block: str) -> list[ToolCall]:
    if match := _MISTRAL_CALL.fullmatch(block.strip()):
        return [ToolCall(block, match["name"], _loads(match["arguments"]))]
    found = _loads(block)
    calls = []
    for call in found if isinstance(found, list) and found else [found]:
        if isinstance(call, dict):
            arguments = call.get("arguments", call.get("parameters", {}))
            calls.append(ToolCall(block, call.get("name"), arguments))
        else:
            calls.append(ToolCall(block, None, None))
    return calls


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None

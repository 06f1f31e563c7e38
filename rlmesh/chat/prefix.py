"""A prompt's prefix: a last message of the assistant, which is the beginning of its answer."""

from rlmesh.chat import image_marks
from rlmesh.chat.messages import normalized
from rlmesh.chat.parsers import THINK
from rlmesh.errors import ConfigError
from rlmesh.types import Message


def split_prefix(messages: list[Message], where: str) -> tuple[list[Message], Message | None]:
    """Return the messages that the assistant answers, and its prefix unless that is empty.

    A prefix has a `content` of text, and may have `reasoning_content`. If it has only the latter,
    the model goes on reasoning. `where` names the prompt in errors.
    """
    *history, last = messages
    if last["role"] != "assistant":
        return messages, None
    if not history or history[-1]["role"] not in ("user", "tool"):
        raise ConfigError(
            f"{where}: the assistant's last message begins its answer, so it must follow one of "
            "the user or of a tool"
        )
    content, images = image_marks.flatten(last["content"], where)
    if last.get("tool_calls") or any(image is not None for image in images):
        raise ConfigError(
            f"{where}: the assistant's last message begins its answer, so it can hold text, and "
            "no tool call or image"
        )
    reasoning = normalized([last])[0].get("reasoning_content", "")
    if not isinstance(reasoning, str):
        raise ConfigError(f"{where}: the assistant's reasoning is a text, not {reasoning!r:.80}")
    prefix = {"role": "assistant", "content": content}
    if reasoning:
        prefix["reasoning_content"] = reasoning
    return history, prefix if content or reasoning else None


def ending_in(prefix: Message, mark: str) -> Message:
    """Return a whole answer that has `mark` where the prefix ends, in its reasoning or content."""
    content = prefix["content"]
    reasoning = prefix.get("reasoning_content")
    if reasoning is None and content.lstrip().startswith(THINK.opener):
        inside = content.lstrip().removeprefix(THINK.opener)
        if THINK.closer not in inside:
            reasoning = inside
            content = ""
    if reasoning is None or content:
        return prefix | {"content": content + mark}
    return {"role": "assistant", "reasoning_content": reasoning + mark, "content": "Answer"}

"""A message's content is always a text, in which "<image>" marks where each image stands."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlmesh.errors import ConfigError
from rlmesh.types import Image, Message

MARK = "<image>"


def flatten(content: Any, where: str) -> tuple[str, list[Any]]:
    """Turn a text or a list of parts into a text with marks.

    Also return the source of each mark's image, which is None where the content names none.
    """
    if isinstance(content, str):
        return content, [None] * content.count(MARK)
    text = ""
    sources: list[Any] = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "text" and isinstance(part.get("text"), str):
            text += part["text"]
        elif kind in ("image", "image_url"):
            named = (part.get(key) for key in ("image", "image_url", "url", "path"))
            text += MARK
            sources.append(next((source for source in named if source is not None), None))
        else:
            raise ConfigError(
                f"{where}: a part of a message is a text or an image, not {part!r:.80}"
            )
        sources += [None] * (text.count(MARK) - len(sources))
    return text, sources


def place(messages: list[Message], own: list[Any], listed: list[Any], where: str) -> list[Any]:
    """Return the source of each mark's image, in order.

    `own` are the sources from `flatten`, and `listed` those of the row's image column, which fill
    the marks that have none. If there is no mark at all, marks for them are written into
    `messages`, at the start of the user's first turn.
    """
    if listed and not own:
        first = next((message for message in messages if message["role"] == "user"), messages[-1])
        first["content"] = MARK * len(listed) + first["content"]
        return listed
    num_empty = sum(source is None for source in own)
    if num_empty != len(listed):
        raise ConfigError(
            f"{where}: the prompt has {num_empty} {MARK} to fill, and the row has {len(listed)}"
        )
    rest = iter(listed)
    return [next(rest) if source is None else source for source in own]


def in_parts(messages: list[Message], num_images: int) -> list[Message]:
    """Return copies whose contents are lists of parts, as a vision model's template takes them.

    Marks after the first `num_images` stay text.
    """
    converted = []
    for message in messages:
        first, *others = message["content"].split(MARK, num_images)
        num_images -= len(others)
        parts = []
        if first or not others:
            parts.append({"type": "text", "text": first})
        for text in others:
            parts.append({"type": "image"})
            if text:
                parts.append({"type": "text", "text": text})
        converted.append(message | {"content": parts})
    return converted


def expanded(tokens: list[int], images: Sequence[Image]) -> list[int]:
    """Replace the one placeholder that the template writes for each image with all its tokens."""
    start = 0
    for image in images:
        if image.token not in tokens[start:]:
            raise ValueError("the chat template leaves an image out")
        position = tokens.index(image.token, start)
        tokens = [*tokens[:position], *image.tokens, *tokens[position + 1 :]]
        start = position + len(image.tokens)
    return tokens

"""A message's content is always a text, in which "<image>" marks where each picture stands."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlmesh.errors import ConfigError
from rlmesh.types import Image, Message

MARK = "<image>"


def flatten(content: Any, where: str) -> tuple[str, list[Any]]:
    """A text or a list of parts, as a text, and for each mark its part's picture or None."""
    if isinstance(content, str):
        return content, [None] * content.count(MARK)
    text, sources = "", list[Any]()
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
    """All pictures in order. `listed` fill the empty marks, or else open the first user's turn."""
    if listed and not own:
        first = next((message for message in messages if message["role"] == "user"), messages[-1])
        first["content"] = MARK * len(listed) + first["content"]
        return listed
    if (empty := sum(source is None for source in own)) != len(listed):
        raise ConfigError(
            f"{where}: the prompt has {empty} {MARK} to fill, and the row has {len(listed)}"
        )
    rest = iter(listed)
    return [next(rest) if source is None else source for source in own]


def in_parts(messages: list[Message], num_images: int) -> list[Message]:
    """As a vision model's template takes them. Marks past the last image are text."""
    converted = []
    for message in messages:
        first, *others = message["content"].split(MARK, num_images)
        num_images -= len(others)
        parts = [{"type": "text", "text": first}] if first or not others else []
        for text in others:
            parts += [{"type": "image"}, *([{"type": "text", "text": text}] if text else [])]
        converted.append(message | {"content": parts})
    return converted


def expanded(tokens: list[int], images: Sequence[Image]) -> list[int]:
    """With each image's own tokens for the one that the template has written."""
    done = 0
    for image in images:
        if image.token not in tokens[done:]:
            raise ValueError("the chat template leaves an image out")
        at = tokens.index(image.token, done)
        tokens, done = [*tokens[:at], *image.tokens, *tokens[at + 1 :]], at + len(image.tokens)
    return tokens

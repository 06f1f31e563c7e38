"""Prepare a conversation for a template or a renderer."""

from rlmesh.chat.escaping import Escaper
from rlmesh.chat.image_marks import MARK
from rlmesh.chat.messages import normalized
from rlmesh.types import Message


def prepared(messages: list[Message], escaper: Escaper, num_images: int = 0) -> list[Message]:
    """Return normalised copies with all their text escaped, but for the marks of the images."""
    result = []
    for message in normalized(messages):
        pieces = message.pop("content").split(MARK, num_images)
        num_images -= len(pieces) - 1
        content = MARK.join(escaper.escape(pieces, tags=message["role"] == "tool"))
        result.append(escaper.escape(message) | {"content": content})
    return result

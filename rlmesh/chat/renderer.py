"""Write a conversation with a renderer of the `renderers` package, which `chat.renderer` names."""

from collections.abc import Collection
from datetime import date
from typing import Any

from renderers import config_from_name, create_renderer

from rlmesh.chat.escaping import Escaper
from rlmesh.chat.messages import Schemas
from rlmesh.chat.preparing import prepared
from rlmesh.types import Message


class NamedRenderer:
    """Writes prompts with a named renderer, in place of a `Template`."""

    def __init__(self, name: str, escaper: Escaper, arguments: dict[str, Any], today: date) -> None:
        if name == "gpt-oss":  # the only one that reads the clock
            arguments = {"conversation_start_date": today.isoformat()} | arguments
        self._escaper = escaper
        self.renderer = create_renderer(
            escaper.unescaping_tokenizer, config_from_name(name), chat_template_kwargs=arguments
        )

    def render(self, messages: list[Message], tools: Schemas, num_images: int) -> list[int]:
        """Return the token ids of the prompt for the assistant's next turn."""
        return self._ids(messages, tools, add_generation_prompt=True)

    def text(
        self,
        messages: list[Message],
        tools: Schemas = (),
        num_images: int = 0,
        add_generation_prompt: bool = True,
    ) -> str:
        """Return the conversation as escaped text, for `Escaper.encode`."""
        return self._escaper.decode(self._ids(messages, tools, add_generation_prompt))

    def extend(
        self,
        prompt: list[int],
        sampled: list[int],
        messages: list[Message],
        new: list[Message],
        tools: Schemas,
        num_images: int,
        end_tokens: Collection[int],
    ) -> list[int] | None:
        """Return the sampled ids with `new` after them, or None if the history is rewritten."""
        # Results get their ids from the answer's calls.
        following = prepared(messages + new, self._escaper)[-len(new) :]
        bridge = self.renderer.bridge_to_next_turn(
            prompt, sampled, following, tools=self._escaper.escape(tools) or None
        )
        return list(bridge.token_ids) if bridge else None

    def _ids(
        self, messages: list[Message], tools: Schemas, add_generation_prompt: bool
    ) -> list[int]:
        ids = self.renderer.render_ids(
            prepared(messages, self._escaper),
            tools=self._escaper.escape(tools) or None,
            add_generation_prompt=add_generation_prompt,
        )
        return list(ids)

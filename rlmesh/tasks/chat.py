"""A model's chat format: messages to token ids, and sampled ids to a message."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from renderers import config_from_name, create_renderer

from rlmesh.config.schema import ChatConfig
from rlmesh.contracts import Image, Message
from rlmesh.errors import ConfigError, RunError
from rlmesh.tasks import marks, tool_text
from rlmesh.tasks.tools import ToolCall

# The renderers written for the families that the decoder runs.
_FAMILY_RENDERERS = ("qwen3", "llama-3")
_QUESTION = [{"role": "user", "content": "Question"}]
_MARK = "ThePlaceOfTheAnswer"
_PROBES = (_QUESTION, [{"role": "system", "content": "Rules"}, *_QUESTION])

Schemas = Sequence[dict[str, Any]]  # of tools


class Chat:
    """It has no renderer where `chat.template` is None, and then takes plain text."""

    def __init__(
        self, tokenizer: Any, config: ChatConfig, folder: Path, takes_images: bool = False
    ) -> None:
        self.tokenizer, self.renderer, self.takes_images = tokenizer, None, takes_images
        ends = {tokenizer.eos_token_id, *_listed_end_tokens(folder)}
        if config.template is not None:
            if config.template != "auto":
                if "{" not in config.template:
                    raise ConfigError(f"chat.template={config.template!r} is not a Jinja template")
                tokenizer.chat_template = config.template
            self.renderer = _choose_renderer(tokenizer, config, takes_images)
            ends.update(self.renderer.get_stop_token_ids(), self._turn_end())
        self.end_tokens = tuple(sorted(ends - {None}))

    def render(
        self, messages: list[Message], tools: Schemas = (), images: Sequence[Image] = ()
    ) -> list[int]:
        """The prompt for the assistant's next turn."""
        if self.renderer is not None:
            messages, schemas = self._for_the_template(messages, tools)
            messages = marks.in_parts(messages, len(images)) if self.takes_images else messages
            ids = self.renderer.render_ids(messages, tools=schemas, add_generation_prompt=True)
            return marks.expanded(list(ids), images)
        if tools or images or [message["role"] for message in messages] != ["user"]:
            raise ValueError(
                "with chat.template=None a prompt is one text, without a system message, "
                "tools or images"
            )
        text, start = messages[0]["content"], self.tokenizer.bos_token
        return self.tokenizer.encode(
            text, add_special_tokens=not (start and text.startswith(start))
        )

    def parse(
        self, prompt: list[int], sampled: list[int], stop_texts: Sequence[str], tools: Schemas = ()
    ) -> tuple[Message, list[ToolCall]]:
        """A turn as a message, whose content has no reasoning, call, end token or stop text."""
        sampled = sampled[:-1] if sampled[-1] in self.end_tokens else sampled
        message: Message = {"role": "assistant"}
        calls: list[ToolCall] = []
        if self.renderer is None:
            text = self.tokenizer.decode(sampled)
        else:
            parsed = self.renderer.parse_response(
                sampled, tools=list(tools) or None, prompt_ids=prompt
            )
            text = parsed.content
            if parsed.reasoning_content:
                message["reasoning_content"] = parsed.reasoning_content
            if tools and self._has_own_renderer:
                calls = [
                    ToolCall(call.raw, call.name, call.arguments) for call in parsed.tool_calls
                ]
            elif tools and parsed.reasoning_complete is not False:
                # From the ids, as the renderer drops tags that are special tokens.
                written = self.tokenizer.decode(sampled)
                calls = tool_text.parse(
                    written.partition("</think>")[2] if parsed.reasoning_content else written
                )
                text = text.partition("<tool_call>")[0].rstrip() if calls else text
        end = min((text.index(stop) for stop in stop_texts if stop in text), default=None)
        message["content"] = text[:end]
        if calls:
            message["tool_calls"] = [call.as_in_a_message() for call in calls]
        return message, calls

    def follow(
        self, prompt: list[int], sampled: list[int], messages: list[Message], new: list[Message],
        tools: Schemas, images: Sequence[Image] = (),
    ) -> list[int]:  # fmt: skip
        """The prompt after a turn, which is the last of `messages`, and after `new` ones.

        It goes on from the ids that were sampled, unless the template rewrites the history.
        """
        try:
            if self.renderer is None:
                return prompt + sampled + self._encode("".join(m["content"] for m in new))
            if self._has_own_renderer:
                bridge = self.renderer.bridge_to_next_turn(
                    prompt, sampled, new, tools=list(tools) or None
                )
                return list(bridge.token_ids) if bridge else self.render(messages + new, tools)
            if (suffix := self._suffix(messages, new, tools)) is None:
                return self.render(messages + new, tools, images)
        except Exception as error:
            raise RunError(
                f"the chat template cannot render an episode's next turn: {error}"
            ) from None
        is_closed = sampled[-1] in self.end_tokens and suffix[:1] and suffix[0] in self.end_tokens
        return prompt + sampled + suffix[bool(is_closed) :]

    @property
    def _has_own_renderer(self) -> bool:
        return self.renderer is not None and self.renderer.config.name != "default"

    def _suffix(
        self, messages: list[Message], new: list[Message], tools: Schemas
    ) -> list[int] | None:
        """What the template writes after the last answer, if it leaves all before as it was."""

        def text(*conversation: Message) -> str:
            return self.tokenizer.decode(self.render(list(conversation), tools))

        *earlier, answer = messages
        before = text(*earlier)
        marked = text(*earlier, {"role": "assistant", "content": _MARK}, *new)
        opening, _, suffix = marked.partition(_MARK)
        kept = text(*messages, *new)[len(before) :]
        keeps_reasoning = (answer.get("reasoning_content") or "").strip() in kept
        return (
            self._encode(suffix)
            if opening.rstrip() == before.rstrip() and keeps_reasoning
            else None
        )

    def _for_the_template(
        self, messages: list[Message], tools: Schemas
    ) -> tuple[list[Message], Any]:
        if self._has_own_renderer:
            return messages, list(tools) or None
        plain = [
            {"role": "assistant", "content": tool_text.as_text(m)}
            if m["role"] == "assistant"
            else m
            for m in messages
        ]
        if tools and "<tool_call>" not in str(self.tokenizer.chat_template):
            return tool_text.without_tool_roles(plain, tools), None
        return plain, list(tools) or None

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _turn_end(self) -> list[int]:
        """The special token with which the template closes an answer, if it has one."""
        assert self.renderer is not None
        messages = [*_QUESTION, {"role": "assistant", "content": "Answer"}]
        ids = self.renderer.render_ids(
            marks.in_parts(messages, 0) if self.takes_images else messages
        )
        after = self.tokenizer.decode(ids).rpartition("Answer")[2].lstrip()
        added = self.tokenizer.added_tokens_decoder.items()
        return [id_ for id_, token in added if token.special and after.startswith(token.content)]


def _listed_end_tokens(folder: Path) -> list[int]:
    ends: list[int] = []
    for file in (folder / "config.json", folder / "generation_config.json"):
        try:
            listed = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
        except ValueError as error:
            raise ConfigError(f"cannot read {file}: {error}") from None
        ends += [listed] if isinstance(listed, int) else listed or []
    return ends


def _choose_renderer(tokenizer: Any, config: ChatConfig, takes_images: bool) -> Any:
    """`renderers` goes by hub name. Here one is chosen if it writes what the template writes."""

    def create(name: str) -> Any:
        return create_renderer(
            tokenizer, config_from_name(name), chat_template_kwargs=config.template_args
        )

    def ids(renderer: Any, messages: list[Message]) -> list[int]:
        messages = marks.in_parts(messages, 0) if takes_images else messages
        return renderer.render_ids(messages, add_generation_prompt=True)

    if takes_images and config.renderer not in ("auto", "default"):
        raise ConfigError("a vision model is rendered by its chat template; drop chat.renderer")
    if config.renderer in ("auto", "default") and not tokenizer.chat_template:
        raise ConfigError(
            "the model has no chat template; give chat.template one, or None for plain text"
        )
    if config.renderer not in ("auto", "default") and config.template != "auto":
        raise ConfigError(
            f"chat.renderer={config.renderer!r} has its own format; drop chat.template"
        )
    unused = [name for name in config.template_args if name not in str(tokenizer.chat_template)]
    if config.renderer in ("auto", "default") and unused:
        raise ConfigError(f"chat.template_args: the template does not use {unused[0]!r}")
    try:
        chosen = create("default" if config.renderer == "auto" else config.renderer)
        ids(chosen, _QUESTION)
    except Exception as error:
        raise ConfigError(
            f"chat.renderer={config.renderer!r} cannot render for this model: {error}"
        ) from None
    for name in _FAMILY_RENDERERS if config.renderer == "auto" and not takes_images else ():
        try:
            if all(ids(create(name), probe) == ids(chosen, probe) for probe in _PROBES):
                return create(name)
        except Exception:  # it asserts on the tokenizer of another family
            continue
    return chosen

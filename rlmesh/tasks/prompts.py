"""Rows as rendered prompts, and the order in which training draws them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlmesh.contracts import Message
from rlmesh.errors import ConfigError, describe_user_error, suggest
from rlmesh.tasks.chat import Chat
from rlmesh.tasks.split import Split

_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Prompt:
    task: int
    row: int | None
    draw: int  # how many draws came before it in its stream; part of its samples' noise key
    messages: list[Message]
    tokens: list[int]


def as_messages(prompt: Any, system: str | None, where: str) -> list[Message]:
    """A text or a list of chat messages, as the conversation that the assistant answers."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))):
        raise ConfigError(
            f"{where}: a prompt is a text, or a list of messages with a text `role` and `content`, "
            f"not {prompt!r:.80}"
        )
    if unknown := [message["role"] for message in messages if message["role"] not in _ROLES]:
        raise ConfigError(
            f"{where}: there is no role {unknown[0]!r}; {suggest(unknown[0], _ROLES)}"
        )
    if messages[-1]["role"] == "assistant":
        raise ConfigError(f"{where}: the prompt ends with the assistant's answer; remove that")
    if not messages[-1]["content"].strip():
        raise ConfigError(f"{where}: the prompt is empty")
    first = (
        []
        if system is None or messages[0]["role"] == "system"
        else [{"role": "system", "content": system}]
    )
    # A Parquet file gives every message the keys that any has.
    return [*first, *({k: v for k, v in m.items() if v is not None} for m in messages)]


def render(messages: list[Message], chat: Chat, split: Split, where: str) -> list[int]:
    try:
        tokens = chat.render(messages, split.tools.schemas)
    except Exception as error:
        raise ConfigError(f"{where} cannot be rendered: {error}") from None
    if not tokens:
        raise ConfigError(f"{where} renders as no tokens")
    return tokens


def _is_message(message: Any) -> bool:
    is_mapping = isinstance(message, dict | Mapping)
    return (
        is_mapping
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str)
    )


class Prompts:
    """Rows are checked at once, and rendered when drawn. One over `max_length` is skipped."""

    def __init__(self, split: Split, task: int, chat: Chat, max_length: int) -> None:
        """`task` is its number in the mix."""
        self.split, self.task, self.chat, self.max_length = split, task, chat, max_length
        table, source = split.table, split.task.prompt
        for row, value in enumerate(
            table.column(source, "task.prompt") if isinstance(source, str) else table.rows
        ):
            if not (isinstance(value, str) and value.strip()):
                self._messages(row)
        self._order = (-1, -1, np.arange(0))
        if next(self.in_order(), None) is None:
            shortest = min(len(self._render(row, 0).tokens) for row in range(len(table.rows)))
            raise ConfigError(
                f"every prompt of {table.name} is too long: the shortest has {shortest} tokens, "
                f"and rollout.max_context less rollout.max_tokens leaves {max_length}"
            )

    def prompt(self, row: int, draw: int) -> Prompt | None:
        """None if it does not fit."""
        prompt = self._render(row, draw)
        return prompt if len(prompt.tokens) <= self.max_length else None

    def in_order(self, first_draw: int = 0) -> Iterator[Prompt]:
        """Every row that fits, once."""
        rows = range(len(self.split.table.rows))
        return filter(None, (self.prompt(row, first_draw + row) for row in rows))

    def shuffled(self, seed: int, number: int) -> int:
        """The row that comes after so many others. Each epoch has its own shuffle."""
        epoch, index = divmod(number, num_rows := len(self.split.table.rows))
        if self._order[:2] != (seed, epoch):
            key = (epoch, self.task) if self.task else (epoch,)
            rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
            self._order = (seed, epoch, rng.permutation(num_rows))
        return int(self._order[2][index])

    def _render(self, row: int, draw: int) -> Prompt:
        messages, where = self._messages(row), self.split.table.place(row)
        return Prompt(
            self.task, row, draw, messages, render(messages, self.chat, self.split, where)
        )

    def _messages(self, row: int) -> list[Message]:
        source, table = self.split.task.prompt, self.split.table
        try:
            prompt = table[row][source] if isinstance(source, str) else source(table.copy(row))
        except Exception as error:
            raise ConfigError(
                f"on {table.place(row)}, task.prompt raised {describe_user_error(error)}"
            ) from error
        return as_messages(prompt, self.split.task.system, table.place(row))

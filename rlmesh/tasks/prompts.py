"""Rows as rendered prompts, and the order in which training draws them."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlmesh.contracts import Columns, Image, Message, fold
from rlmesh.errors import ConfigError, RunError, describe_user_error, suggest
from rlmesh.report.progress import warn
from rlmesh.rewards.judge import JudgeReward
from rlmesh.tasks import image_files, marks
from rlmesh.tasks.chat import Chat
from rlmesh.tasks.data import copy_row
from rlmesh.tasks.digests import PromptDigest
from rlmesh.tasks.images import Images, PictureError
from rlmesh.tasks.split import Split

_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Prompt:
    task: int
    row: int | None
    draw: int  # how many draws came before it in its stream; part of its samples' noise key
    messages: list[Message]
    tokens: list[int]
    images: tuple[Image, ...] = ()


def _as_messages(prompt: Any, system: str | None, where: str) -> list[Message]:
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
    first = (
        []
        if system is None or messages[0]["role"] == "system"
        else [{"role": "system", "content": system}]
    )
    # A Parquet file gives every message the keys that any has.
    return [*first, *({k: v for k, v in m.items() if v is not None} for m in messages)]


def _is_message(message: Any) -> bool:
    is_mapping = isinstance(message, dict | Mapping)
    return (
        is_mapping
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | list | tuple)
    )


class Prompts:
    """Rows are checked at once, and rendered when drawn. One over `max_length` is skipped."""

    def __init__(
        self, split: Split, task: int, chat: Chat, max_length: int, images: Images | None = None
    ) -> None:
        """`task` is its number in the mix. `images` is None unless the model takes any."""
        self.split, self.task, self.chat, self.max_length = split, task, chat, max_length
        self.images, self._columns = images, _image_columns(split, images is not None)
        self.pictures, self.num_pictures, self._unusable = hashlib.sha256(), 0, set[int]()
        self.digest = PromptDigest(split.task.system)  # of every row's messages
        self.picture_digest = hashlib.sha256()  # of the contents of every row's pictures
        table, source = split.table, split.task.prompt
        for row, (values, prompt) in enumerate(
            table.column(source, "task.prompt")
            if isinstance(source, str)
            else ((values, None) for values in table.rows)
        ):
            if images or not (isinstance(prompt, str) and prompt.strip()):
                given = self._values(row, Columns(values))
                messages, pictures = self._content(*given, table.place(row))
                self.digest.add_messages(messages)
                for picture in pictures:
                    assert images is not None  # or `_content` would have refused them
                    contents = images.check(picture, table.folder_of(row), table.place(row))
                    self.picture_digest.update(contents.encode())
                    self.pictures.update(image_files.likeness(picture))
                    self.num_pictures += 1
            else:
                self.digest.add_text(prompt)
        if images and not self.num_pictures:
            warn(f"{table.name} has no picture; if a column holds them, name it in task.images")
        self._order = (-1, -1, np.arange(0))
        if not any(self._usable(row, 0) for row in range(len(table.rows))):
            shortest = min(len(self._render(row, 0).tokens) for row in range(len(table.rows)))
            raise ConfigError(
                f"every prompt of {table.name} is too long: the shortest has {shortest} tokens, "
                f"and rollout.max_context less rollout.max_tokens leaves {max_length}"
            )

    def prompt(self, row: int, draw: int) -> Prompt | None:
        """None if it does not fit, or has a picture that turns out to be bad."""
        if prompt := self._usable(row, draw):
            self._unusable.clear()
            return prompt
        self._unusable.add(row)
        if len(self._unusable) == len(self.split.table.rows):
            raise RunError(f"no row of {self.split.table.name} can be used any more")
        return None

    def in_order(self, first_draw: int = 0) -> Iterator[Prompt]:
        """Every row that fits, once."""
        rows = range(len(self.split.table.rows))
        return filter(None, (self.prompt(row, first_draw + row) for row in rows))

    def shuffled(self, seed: int, number: int) -> int:
        """The row that comes after so many others. Each epoch has its own shuffle."""
        epoch, index = divmod(number, num_rows := len(self.split.table.rows))
        if (order := self._order)[:2] != (seed, epoch):  # an abandoned draw may still be running
            key = (epoch, self.task) if self.task else (epoch,)
            rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
            order = self._order = (seed, epoch, rng.permutation(num_rows))
        return int(order[2][index])

    def given(self, prompt: Any, images: Any) -> Prompt:
        """One that is no row, with this task's system message and tools."""
        return Prompt(self.task, None, 0, *self._compose(prompt, [images], Path(), "the prompt"))

    def _usable(self, row: int, draw: int) -> Prompt | None:
        try:
            prompt = self._render(row, draw)
        except PictureError as error:
            warn(str(error))
            return None
        return prompt if len(prompt.tokens) <= self.max_length else None

    def _render(self, row: int, draw: int) -> Prompt:
        table = self.split.table
        parts = self._compose(
            *self._values(row, table[row]), table.folder_of(row), table.place(row)
        )
        return Prompt(self.task, row, draw, *parts)

    def _values(self, row: int, values: Columns) -> tuple[Any, Any]:
        """Its prompt and its images, as the data has them."""
        source, table = self.split.task.prompt, self.split.table
        try:
            prompt = values[source] if isinstance(source, str) else source(copy_row(values))
        except Exception as error:
            raise ConfigError(
                f"on {table.place(row)}, task.prompt raised {describe_user_error(error)}"
            ) from error
        return prompt, tuple(values.get(name) for name in self._columns)

    def _content(self, prompt: Any, images: Any, where: str) -> tuple[list[Message], list[Any]]:
        """Messages of text, and a picture for each of their marks."""
        messages, own = _as_messages(prompt, self.split.task.system, where), list[Any]()
        for message in messages:
            is_text = isinstance(message["content"], str)
            message["content"], found = marks.flatten(message["content"], where)
            own += [] if is_text and self.images is None else map(image_files.unwrapped, found)
        try:
            listed = [picture for value in images for picture in image_files.listed(value)]
        except ValueError as error:
            raise ConfigError(
                f'{where}: write a list of images as ["a.png", "b.png"] ({error})'
            ) from None
        pictures = marks.place(messages, own, listed, where)
        if pictures and self.images is None:
            raise ConfigError(f"{where} has an image, and the model takes only text")
        if not messages[-1]["content"].strip():
            raise ConfigError(f"{where}: the prompt is empty")
        return messages, pictures

    def _compose(
        self, prompt: Any, given: Any, folder: Path, where: str
    ) -> tuple[list[Message], list[int], tuple[Image, ...]]:
        messages, pictures = self._content(prompt, given, where)
        images = tuple(self.images.open(p, folder, where) for p in pictures) if self.images else ()
        try:
            tokens = self.chat.render(messages, self.split.tools.schemas, images)
        except Exception as error:
            raise ConfigError(f"{where} cannot be rendered: {error}") from None
        if not tokens:
            raise ConfigError(f"{where} renders as no tokens")
        if images and tokens.count(id_ := images[0].token) > sum(
            i.tokens.count(id_) for i in images
        ):
            spelt = self.chat.tokenizer.decode([id_])
            raise ConfigError(
                f"{where} spells out {spelt}; mark an image's place with {marks.MARK}"
            )
        return messages, tokens, images


def _image_columns(split: Split, takes_images: bool) -> list[str]:
    """A row without any of them is text."""
    named, table = split.task.images, split.table
    if not takes_images:
        if named is not None:
            raise ConfigError(f"task.images={named!r}, but the model takes only text")
        return []
    if named is not None:
        columns = Columns(dict.fromkeys(name for row in table.rows for name in row))
        if named not in columns:
            hint = suggest(named, map(str, columns))
            raise ConfigError(f"task.images={named!r} is in no row of {table.name}; {hint}")
    names = [named] if named else ["images", "image"]
    for judge in (reward.signature for reward in split.rewards if isinstance(reward, JudgeReward)):
        if shown := set(map(fold, judge.columns)) & set(map(fold, names)):
            raise ConfigError(f"{judge.label} sees only text, so cannot be shown {{{min(shown)}}}")
    return names

"""Rows as rendered prompts, and the order in which training draws them."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlmesh.chat import image_marks
from rlmesh.chat.format import ChatFormat
from rlmesh.chat.messages import as_messages
from rlmesh.data import image_files
from rlmesh.data.table import copy_row
from rlmesh.errors import ConfigError, RunError, describe_user_error, suggest
from rlmesh.rewards.judge import JudgeReward
from rlmesh.rollout.digests import PromptDigest
from rlmesh.rollout.images import ImageError, ImageLoader
from rlmesh.rollout.split import Split
from rlmesh.types import Columns, Image, Message, fold

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    task: int
    row: int | None
    draw_index: int  # how many draws came before it in its stream; part of its samples' noise key
    messages: list[Message]
    tokens: list[int]
    images: tuple[Image, ...] = ()


class PromptDataset:
    """Rows are checked at once, and rendered when drawn. One over `max_length` is skipped."""

    def __init__(
        self,
        split: Split,
        task: int,
        chat: ChatFormat,
        max_length: int,
        images: ImageLoader | None = None,
    ) -> None:
        """`task` is its number in the mix. `images` is None unless the model takes any."""
        self.split, self.task, self.chat, self.max_length = split, task, chat, max_length
        self.images, self._columns = images, _image_columns(split, images is not None)
        self.legacy_image_digest, self.num_images, self._unusable = hashlib.sha256(), 0, set[int]()
        self.digest = PromptDigest(split.task.system)  # of every row's messages
        self.image_digest = hashlib.sha256()  # of the contents of every row's pictures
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
                    self.image_digest.update(contents.encode())
                    self.legacy_image_digest.update(image_files.likeness(picture))
                    self.num_images += 1
            else:
                self.digest.add_text(prompt)
        if images and not self.num_images:
            logger.warning(
                f"{table.name} has no picture; if a column holds them, name it in task.images"
            )
        self._order = (-1, -1, np.arange(0))
        if not any(self._usable(row, 0) for row in range(len(table.rows))):
            raise ConfigError(
                f"every prompt of {table.name} is too long: the shortest has {self._shortest()} "
                f"tokens, and rollout.max_context less rollout.max_tokens leaves {max_length}"
            )

    @property
    def num_rows(self) -> int:
        return len(self.split.table.rows)

    def report_skipped(self, count: int) -> None:
        if count:
            logger.warning(
                f"skipped {count} prompts of {self.split.table.name} with more than "
                f"{self.max_length} tokens{' or a bad picture' if self.images else ''}; raise "
                "rollout.max_context to use longer ones"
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
        messages, pictures = self._content(prompt, [images], "the prompt")
        return Prompt(
            self.task, None, 0, messages, *self._render(messages, pictures, Path(), "the prompt")
        )

    def _usable(self, row: int, draw: int) -> Prompt | None:
        table = self.split.table
        messages, pictures = self._row_content(row)
        if not self.chat.may_fit(messages, self.max_length):
            return None
        try:
            tokens, images = self._render(
                messages, pictures, table.folder_of(row), table.place(row)
            )
        except ImageError as error:
            logger.warning(str(error))
            return None
        if len(tokens) > self.max_length:
            return None
        return Prompt(self.task, row, draw, messages, tokens, images)

    def _shortest(self) -> int:
        """Return the number of tokens of the prompt with the fewest characters."""
        table = self.split.table

        def length(row: int) -> int:
            return sum(len(message["content"]) for message in self._row_content(row)[0])

        row = min(range(len(table.rows)), key=length)
        tokens, _ = self._render(*self._row_content(row), table.folder_of(row), table.place(row))
        return len(tokens)

    def _row_content(self, row: int) -> tuple[list[Message], list[Any]]:
        table = self.split.table
        return self._content(*self._values(row, table[row]), table.place(row))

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
        messages, own = as_messages(prompt, self.split.task.system, where), list[Any]()
        for message in messages:
            is_text = isinstance(message["content"], str)
            message["content"], found = image_marks.flatten(message["content"], where)
            own += [] if is_text and self.images is None else map(image_files.unwrapped, found)
        try:
            listed = [picture for value in images for picture in image_files.listed(value)]
        except ValueError as error:
            raise ConfigError(
                f'{where}: write a list of images as ["a.png", "b.png"] ({error})'
            ) from None
        pictures = image_marks.place(messages, own, listed, where)
        if pictures and self.images is None:
            raise ConfigError(f"{where} has an image, and the model takes only text")
        if messages[-1]["role"] != "tool" and not messages[-1]["content"].strip():
            raise ConfigError(f"{where}: the prompt is empty")
        try:
            self.chat.check(messages, self.split.tools.schemas)
        except Exception as error:  # a template can raise anything
            raise ConfigError(f"{where} cannot be rendered: {error}") from None
        return messages, pictures

    def _render(
        self, messages: list[Message], pictures: list[Any], folder: Path, where: str
    ) -> tuple[list[int], tuple[Image, ...]]:
        images = tuple(self.images.open(p, folder, where) for p in pictures) if self.images else ()
        try:
            tokens = self.chat.render(messages, self.split.tools.schemas, images)
        except Exception as error:
            raise ConfigError(f"{where} cannot be rendered: {error}") from None
        if not tokens:
            raise ConfigError(f"{where} renders as no tokens")
        return tokens, images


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

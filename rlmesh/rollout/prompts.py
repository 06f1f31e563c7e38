"""Render a task's rows as prompts."""

import hashlib
import logging
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from rlmesh.chat import image_marks
from rlmesh.chat.format import ChatFormat
from rlmesh.chat.messages import Schemas, as_messages
from rlmesh.chat.prefix import split_prefix
from rlmesh.data import image_files, saved_messages
from rlmesh.errors import ConfigError, RunError, suggest
from rlmesh.rewards.judge import JudgeReward
from rlmesh.rollout.digests import PromptDigest
from rlmesh.rollout.images import ImageError, ImageLoader
from rlmesh.rollout.order import RowOrder
from rlmesh.rollout.split import Split
from rlmesh.types import Columns, Image, Message, normalize_name

logger = logging.getLogger(__name__)

_ROWS_TO_INSPECT = 100  # for messages that are written out as a text


@dataclass(frozen=True)
class Prompt:
    """A prompt that is ready to be sampled from."""

    task: int  # the task's index in the mix
    row: int | None  # None for a prompt that was given to `Experiment.sample`
    draw_index: int  # how many prompts were drawn before it; part of its samples' noise key
    messages: list[Message]  # without any prefix, the given beginning of the answer
    tokens: list[int]
    images: tuple[Image, ...] = ()
    is_text: bool = False  # its row gives it as a text, and not as messages
    num_prefix_tokens: int = 0  # with which `tokens` end


class PromptContent(NamedTuple):
    """A prompt before it is rendered."""

    messages: list[Message]  # of text alone, with a placeholder for each image
    image_sources: list[Any]  # a path, a URL, bytes or a PIL image for each placeholder
    tools: Schemas
    is_text: bool
    prefix: Message | None  # the given beginning of the answer

    @property
    def all_messages(self) -> list[Message]:
        return self.messages if self.prefix is None else [*self.messages, self.prefix]


class PromptDataset:
    """The prompts of one split of a task.

    Every row is checked at the start, but is rendered only when it is drawn. A prompt with more
    than `max_length` tokens is skipped.
    """

    def __init__(
        self,
        split: Split,
        task_index: int,
        chat: ChatFormat,
        max_length: int,
        image_loader: ImageLoader | None = None,
        text_side_of: str | None = None,
    ) -> None:
        """Check every row, and raise ConfigError if one is bad or if none fits.

        `task_index` is the task's place in the mix. `image_loader` is None for a text-only model.
        If that is the text side of a vision model, `text_side_of` names its type, and the usual
        columns of images are refused and not passed over.
        """
        self.task_index = task_index
        self.chat = chat
        self.max_length = max_length
        self.image_loader = image_loader
        self._takes_images = bool(image_loader or text_side_of)
        self._text_only = "the model takes only text"
        if text_side_of:
            self._text_only = f"rlmesh runs only the text side of {text_side_of}"
        self._open(split)

    def _open(self, split: Split) -> None:
        """Set up everything that depends on the rows, and check them."""
        self.split = split
        self.order = RowOrder(self.num_rows, self.task_index, split.task.shuffle)
        self.num_images = 0
        self.digest = PromptDigest(split.task.system)  # of every row's messages
        self.image_digest = hashlib.sha256()  # of the contents of every row's images
        self.legacy_image_digest = hashlib.sha256()  # as rlmesh 0.1.0 computed it
        self._image_columns = _image_columns(split, self._takes_images)
        self._unusable_rows: set[int] = set()  # those drawn since the last usable one
        self._has_warned = False  # of messages that are written out as a text

        self._check_and_digest_rows()
        name = split.table.name
        if self.image_loader and not self.num_images:
            logger.warning(
                f"{name} has no image, so the model gets text alone; if a column holds images, "
                "name it in task.images"
            )
        if not any(map(self.is_usable, range(self.num_rows))):
            raise ConfigError(self._nothing_fits())

    @property
    def num_rows(self) -> int:
        return len(self.split.table.rows)

    @property
    def task_name(self) -> str | None:
        return self.split.task.name

    @property
    def weight(self) -> float:
        """The task's weight in the mix."""
        return self.split.task.weight

    def with_split(self, split: Split) -> Self:
        """Return the prompts of other rows of this task, which are checked as these were."""
        other = copy(self)
        other._open(split)
        return other

    def report_skipped(self, count: int) -> None:
        """Warn that `count` prompts were skipped, unless it is 0."""
        if count:
            logger.warning(
                f"skipped {count} prompts of {self.split.table.name} with {self._too_long()}"
                f"{' or a bad image' if self.image_loader else ''}; raise rollout.max_context to "
                "use longer ones"
            )

    def prompt(self, row: int, draw_index: int) -> Prompt | None:
        """Render a row. Return None if it is too long, or has an image that turns out to be bad.

        Raises RunError once every row has failed with no usable one in between.
        """
        if prompt := self._try_render(row, draw_index):
            self._unusable_rows.clear()
            return prompt
        self._unusable_rows.add(row)
        if len(self._unusable_rows) == self.num_rows:
            raise RunError(f"no row of {self.split.table.name} can be used any more")
        return None

    def is_usable(self, row: int) -> bool:
        """Return whether a row would be used if it were drawn."""
        return self._try_render(row, 0) is not None

    def in_order(self) -> Iterator[Prompt]:
        """Yield the prompt of every usable row once, without shuffling."""
        for row in range(self.num_rows):
            if prompt := self.prompt(row, row):
                yield prompt

    def prompt_from(self, prompt: Any, images: Any) -> Prompt:
        """Render a text or messages that are in no row, with this task's system text and tools."""
        content = self._content(prompt, [images], "the prompt", self.split.tools.schemas)
        return self._render(content, None, 0)

    def _too_long(self) -> str:
        return f"more than {self.max_length} tokens"

    def _nothing_fits(self) -> str:
        return (
            f"every prompt of {self.split.table.name} is too long: the shortest has "
            f"{self._shortest_length()} tokens, and rollout.max_context less rollout.max_tokens "
            f"leaves {self.max_length}"
        )

    def _check_and_digest_rows(self) -> None:
        """Raise ConfigError for the first bad row, and add each row to the digests."""
        table = self.split.table
        source = self.split.task.prompt
        rows: Iterator[tuple[Any, Any]]
        if isinstance(source, str):
            rows = table.column(source, "task.prompt")
        else:
            rows = ((values, None) for values in table.rows)
        num_prefixes = 0
        for row, (values, prompt) in enumerate(rows):
            if self.image_loader is None and isinstance(prompt, str) and prompt.strip():
                self.digest.add_text(prompt)  # a plain text needs no further check
                self._warn_of_messages_as_text(row, prompt)
                continue
            content = self._row_content(row, Columns(values))
            self.digest.add_messages(content.all_messages)
            num_prefixes += content.prefix is not None
            self._warn_of_messages_as_text(row, content.messages[-1]["content"])
            self._check_and_digest_images(row, content)
        if num_prefixes:
            logger.info(
                f"{num_prefixes} prompts of {table.name} end with a message of the assistant. The "
                "model continues it, and the rewards see it as part of the completion."
            )

    def _check_and_digest_images(self, row: int, content: PromptContent) -> None:
        table = self.split.table
        for image in content.image_sources:
            assert self.image_loader is not None  # or `_content` would have refused the image
            contents = self.image_loader.check(image, table.folder_of(row), table.place(row))
            self.image_digest.update(contents.encode())
            self.legacy_image_digest.update(image_files.likeness(image))
            self.num_images += 1

    def _warn_of_messages_as_text(self, row: int, text: str, part: str = "prompt") -> None:
        """Warn once of a turn that is a list of messages written out, as a CSV cell holds it."""
        if row >= _ROWS_TO_INSPECT or self._has_warned:
            return
        if saved_messages.looks_like_messages(text) and text.rstrip().endswith(("]", ")")):
            self._has_warned = True
            logger.warning(
                f"{self.split.table.place(row)}: the {part} is a text that looks like chat "
                "messages, and the model will see it as it is. If it is messages, give them as "
                "a list, or name their column of a CSV file in task.prompt"
            )

    def _try_render(self, row: int, draw_index: int) -> Prompt | None:
        """Return a row's prompt, or None if it is too long or one of its images is bad."""
        table = self.split.table
        content = self._row_content(row, table[row])
        if not self.chat.may_fit(content.all_messages, self.max_length):
            return None
        try:
            prompt = self._render(content, row, draw_index)
        except ImageError as error:
            logger.warning(str(error))
            return None
        return prompt if len(prompt.tokens) <= self.max_length else None

    def _shortest_length(self) -> int:
        """Return the number of tokens of the prompt with the fewest characters."""
        table = self.split.table

        def num_characters(row: int) -> int:
            messages = self._row_content(row, table[row]).all_messages
            return sum(len(message["content"]) for message in messages)

        row = min(range(self.num_rows), key=num_characters)
        return len(self._render(self._row_content(row, table[row]), row, 0).tokens)

    def _row_content(self, row: int, values: Columns) -> PromptContent:
        """Return the messages and the images of a row, whose columns are `values`."""
        prompt = self.split.value_of("prompt", row, values)
        cells = [values.get(name) for name in self._image_columns]
        return self._content(prompt, cells, self.split.table.place(row), self.split.tools.schemas)

    def _content(
        self, prompt: Any, image_cells: list[Any], where: str, tools: Schemas
    ) -> PromptContent:
        """Check a prompt, and return it as messages of text with an image for each placeholder.

        Images may be parts of the messages, or be in `image_cells`, each of which holds none, one
        or a list. `where` names the prompt in errors.
        """
        messages, prefix = split_prefix(as_messages(prompt, self.split.task.system, where), where)
        inline_images: list[Any] = []
        for message in messages:
            is_text = isinstance(message["content"], str)
            message["content"], found = image_marks.flatten(message["content"], where)
            if not is_text or self.image_loader is not None:
                inline_images += map(image_files.unwrapped, found)
        try:
            column_images = [image for cell in image_cells for image in image_files.listed(cell)]
        except ValueError as error:
            raise ConfigError(
                f'{where}: write a list of images as ["a.png", "b.png"] ({error})'
            ) from None
        image_sources = image_marks.place(messages, inline_images, column_images, where)
        if image_sources and self.image_loader is None:
            raise ConfigError(f"{where} has an image, and {self._text_only}")
        if messages[-1]["role"] != "tool" and not messages[-1]["content"].strip():
            raise ConfigError(f"{where}: the prompt is empty")
        try:
            self.chat.check(messages, tools)
            if prefix is not None:
                self.chat.check_prefix(messages, prefix, tools)
        except Exception as error:  # a template can raise anything
            raise ConfigError(f"{where} cannot be rendered: {error}") from None
        return PromptContent(messages, image_sources, tools, isinstance(prompt, str), prefix)

    def _render(self, content: PromptContent, row: int | None, draw_index: int) -> Prompt:
        """Tokenise a prompt and load its images, whose paths start from its row's folder."""
        folder = Path() if row is None else self.split.table.folder_of(row)
        where = "the prompt" if row is None else self.split.table.place(row)
        messages, sources, tools, is_text, prefix = content
        images: tuple[Image, ...] = ()
        if self.image_loader is not None:
            images = tuple(self.image_loader.load(source, folder, where) for source in sources)
        try:
            tokens = self.chat.render(messages, tools, images)
            given = self.chat.prefix_tokens(messages, prefix, tools, len(images)) if prefix else []
        except Exception as error:
            raise ConfigError(f"{where} cannot be rendered: {error}") from None
        if not tokens:
            raise ConfigError(f"{where} renders as no tokens")
        return Prompt(
            self.task_index, row, draw_index, messages, tokens + given, images, is_text, len(given)
        )


def _image_columns(split: Split, takes_images: bool) -> list[str]:
    """Return the names of the columns that may hold images. A row with none of them is text."""
    named = split.task.images
    if not takes_images:
        if named is not None:
            raise ConfigError(f"task.images={named!r}, but the model takes only text")
        return []
    if named is not None:
        columns = Columns(dict.fromkeys(name for row in split.table.rows for name in row))
        if named not in columns:
            hint = suggest(named, map(str, columns))
            raise ConfigError(f"task.images={named!r} is in no row of {split.table.name}; {hint}")
    names = [named] if named else ["images", "image"]
    for judge in (reward.signature for reward in split.rewards if isinstance(reward, JudgeReward)):
        if shown := set(map(normalize_name, judge.columns)) & set(map(normalize_name, names)):
            raise ConfigError(f"{judge.label} sees only text, so cannot be shown {{{min(shown)}}}")
    return names

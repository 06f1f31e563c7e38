"""Render rows with given answers as the episodes that RL would have sampled, and batch them."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlmesh.chat.format import ChatFormat
from rlmesh.chat.messages import REASONING_KEYS, Schemas
from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError
from rlmesh.rollout.answered_rows import AnsweredRow, read_row
from rlmesh.rollout.mix import DrawnPrompts, draw_prompts
from rlmesh.rollout.prompts import Prompt, PromptContent, PromptDataset
from rlmesh.samples import ArrayEpisode, Origin, Sample
from rlmesh.steps import Batch, StepLog
from rlmesh.timing import Stopwatch
from rlmesh.types import Columns, Message, Sampling


@dataclass(frozen=True, kw_only=True)
class Demonstration(Prompt):
    """A prompt with the turns that the model is to learn.

    The prompt of a row that a reward scores may reach into those turns, up to their last question.
    """

    turns: list[Message]
    samples: list[Sample]  # several if the template rewrites the history


class DemonstrationDataset(PromptDataset):
    """The rows of one split for SFT. One whose whole conversation is too long is skipped.

    A held-out row that a reward scores may have no answer, and is then a plain `Prompt`.
    """

    def __init__(self, *arguments: Any, max_context: int) -> None:
        """Take the arguments of a `PromptDataset`, and the most tokens of a conversation."""
        self.max_context = max_context
        super().__init__(*arguments)

    def _too_long(self) -> str:
        if self.split.rewards:
            return f"{super()._too_long()}, or {self.max_context} with their answers"
        return f"more than {self.max_context} tokens"

    def _nothing_fits(self) -> str:
        return (
            f"every row of {self.split.table.name} is too long for "
            f"rollout.max_context={self.max_context}, as each has {self._too_long()}"
        )

    def _check_and_digest_rows(self) -> None:
        """Also write out one conversation of each shape, as a chat format may refuse a shape."""
        shapes = set()
        for row, values in enumerate(map(Columns, self.split.table.rows)):
            answered = read_row(self.split, row, values)
            content = self._answered_content(row, values, answered)
            tools = [{"tools": answered.tools}] if answered.tools else []
            turns = answered.all_turns
            self.digest.add_messages([*content.all_messages, *tools, *turns])
            self._warn_of_messages_as_text(row, content.messages[-1]["content"])
            if turns:
                self._warn_of_messages_as_text(row, turns[0]["content"], "answer")
            self._check_and_digest_images(row, content)
            shape = (bool(tools), len(content.messages), *map(_shape_of, turns))
            if shape not in shapes and self._try_render(row, 0):
                shapes.add(shape)

    def _row_content(self, row: int, values: Columns) -> PromptContent:
        return self._answered_content(row, values, read_row(self.split, row, values))

    def _answered_content(self, row: int, values: Columns, answered: AnsweredRow) -> PromptContent:
        cells = [values.get(name) for name in self._image_columns]
        where = self.split.table.place(row)
        content = self._content(answered.prompt, cells, where, answered.tools)
        if content.prefix is not None and answered.turns:
            raise ConfigError(
                f"{where}: the prompt ends with a message of the assistant. SFT trains on whole "
                "answers, so put it into the completion"
            )
        return content

    def _try_render(self, row: int, draw_index: int) -> Prompt | None:
        table = self.split.table
        answered = read_row(self.split, row, table[row])
        _, turns, tools, follow_up = answered
        prompt = super()._try_render(row, draw_index)
        if prompt is None or not self.chat.may_fit(answered.all_turns, self.max_context):
            return None
        try:
            samples = list(_samples(self.chat, prompt, turns, tools))
            if follow_up:
                messages = prompt.messages + follow_up
                self.chat.check(messages, tools)
                tokens = self.chat.render(messages, tools, prompt.images)
                prompt = replace(prompt, messages=messages, tokens=tokens)
        except Exception as error:  # a template can raise anything
            raise ConfigError(f"{table.place(row)} cannot be rendered: {error}") from None
        if any(len(sample.tokens) > self.max_context for sample in samples):
            return None
        if len(prompt.tokens) > self.max_length:
            return None
        return Demonstration(**vars(prompt), turns=turns, samples=samples) if turns else prompt


def _shape_of(message: Message) -> tuple[str, int, bool]:
    has_reasoning = any(map(message.get, REASONING_KEYS)) or "</think>" in message["content"]
    return message["role"], len(message.get("tool_calls") or ()), has_reasoning


def _samples(
    chat: ChatFormat, prompt: Prompt, turns: list[Message], tools: Schemas
) -> Iterator[Sample]:
    """Yield the sequences of a conversation, with the assistant's turns marked for training.

    As in a sampled episode, a turn extends the sequence before it unless the template has
    rewritten the history.
    """
    history = list(prompt.messages)
    context = prompt.tokens  # of the next answer
    tokens: list[int] = []
    is_trained: list[bool] = []
    answer: list[int] = []
    unanswered: list[Message] = []
    for turn in turns:
        if turn["role"] != "assistant":
            unanswered.append(turn)
            continue
        if unanswered:
            chat.check(history + unanswered, tools)
            context = chat.follow(context, answer, history, unanswered, tools, prompt.images)
        elif answer:
            raise ValueError("it has two messages of the assistant in a row")
        history += unanswered
        unanswered = []
        if context[: len(tokens)] != tokens:
            yield from _marked(tokens, is_trained, prompt)
            is_trained = []
        answer = chat.as_sampled(context, history, turn, tools, len(prompt.images))
        history.append(turn)
        tokens = context + answer
        is_trained += [False] * (len(context) - len(is_trained))
        is_trained += [turn.get("weight") != 0] * len(answer)
    yield from _marked(tokens, is_trained, prompt)


def _marked(tokens: list[int], is_trained: list[bool], prompt: Prompt) -> Iterator[Sample]:
    """Yield a sequence as a sample, unless none of its tokens is trained on."""
    if not any(is_trained):
        return
    sample = Sample(np.array(tokens, np.int32), np.where(is_trained, 0.0, np.nan))
    origin = Origin(
        sampling=Sampling(),
        tokens=sample.tokens,
        first_sampled=len(tokens),
        logit_checksums=np.zeros(len(tokens), np.uint16),
        images=prompt.images,
    )
    yield replace(sample, origin=origin)


class DemonstrationQueue:
    """Produces one batch for each step, and renders the next while that one is trained on."""

    def __init__(self, tasks: Sequence[PromptDataset], config: Config, run_start_s: float) -> None:
        """`run_start_s` is the value of `time.perf_counter` at which the run began."""
        self._tasks = tasks
        self._config = config
        self._run_start_s = run_start_s
        self._ahead: asyncio.Task[DrawnPrompts] | None = None

    async def next(self, log: StepLog) -> Batch:
        """Return the batch of `log.step`, in which each row is a group of one episode."""
        drawing = self._ahead or self._draw(log.position)
        self._ahead = None
        drawn = await drawing
        if log.step < log.last_step:
            self._ahead = self._draw(drawn.position)
        for dataset, num_skipped in zip(self._tasks, drawn.skipped, strict=True):
            dataset.report_skipped(num_skipped)
        return Batch(
            step=log.step,
            version=None,
            is_exact=True,
            position=drawn.position,
            skipped_prompts=sum(drawn.skipped),
            stopwatch=Stopwatch(self._run_start_s),
            groups=[[self._episode(row, group)] for group, row in enumerate(drawn.prompts)],
        )

    async def drop(self) -> None:
        """Drop the batch that was rendered ahead. It comes out the same when drawn again."""
        if self._ahead is not None:
            ahead = self._ahead
            self._ahead = None
            await asyncio.gather(ahead, return_exceptions=True)

    def _draw(self, position: tuple[int, ...]) -> asyncio.Task[DrawnPrompts]:
        config = self._config
        count = config.rollout.prompts
        drawing = asyncio.to_thread(draw_prompts, self._tasks, config.seed, position, count)
        return asyncio.create_task(drawing)

    def _episode(self, row: Prompt, group: int) -> ArrayEpisode:
        assert isinstance(row, Demonstration)
        return ArrayEpisode(
            task=self._tasks[row.task].task_name,
            row=row.row,
            group=group,
            episode=0,
            version=None,
            messages=row.messages + row.turns,
            prompt_messages=len(row.messages),
            samples=row.samples,
            num_sampled=sum(int(sample.mask.sum()) for sample in row.samples),
            completion=row.turns[-1]["content"],
            finish="stop",
            images=row.images,
        )

"""Choose the task and the row of each prompt of a step."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlmesh.errors import RunError
from rlmesh.rollout.prompts import Prompt, PromptDataset

# By a task's index, a mask of its rows that are not retired. A task without one has all its rows.
ActiveRows = Mapping[int, np.ndarray]


class AllRowsRetired(RunError):
    """No task has a row left that can be drawn."""


class DrawnPrompts(NamedTuple):
    """The prompts of one step, and where the next step goes on."""

    prompts: list[Prompt]
    position: tuple[int, ...]  # afterwards: the rows drawn from each task, or passed over
    skipped: list[int]  # how many rows of each task could not be used


def draw_prompts(
    tasks: Sequence[PromptDataset],
    seed: int,
    position: Sequence[int],
    count: int,
    active: ActiveRows | None = None,
) -> DrawnPrompts:
    """Return the `count` prompts that follow `position`, the rows drawn so far from each task.

    Each prompt is the next row of the task that is furthest behind its weight's share. A row that
    is skipped or retired counts towards that share. Raises AllRowsRetired if no other is left.
    """
    masks = {index: mask.copy() for index, mask in (active or {}).items()}
    prompts: list[Prompt] = []
    num_drawn = list(position)
    num_skipped = [0] * len(tasks)
    upcoming: dict[int, int] = {}  # the position of each task's next row, unless it has none

    def look_ahead(index: int) -> None:
        if index not in masks:
            upcoming[index] = num_drawn[index]
        elif masks[index].any():
            upcoming[index] = tasks[index].order.next_position(seed, num_drawn[index], masks[index])
        else:
            upcoming.pop(index, None)

    for index in range(len(tasks)):
        look_ahead(index)
    while len(prompts) < count:
        if not upcoming:
            raise AllRowsRetired("every row that can be used is retired")
        time, index = min(((n + 0.5) / tasks[i].weight, i) for i, n in upcoming.items())
        num_drawn[index] = upcoming[index]
        for other in masks:  # it keeps up, or it would take over the mix once it gets new rows
            num_drawn[other] = max(num_drawn[other], math.floor(time * tasks[other].weight - 0.5))
        row = tasks[index].order.row(seed, num_drawn[index])
        if prompt := tasks[index].prompt(row, draw_index=sum(num_drawn)):
            prompts.append(prompt)
        else:
            num_skipped[index] += 1
            if index in masks:
                masks[index][row] = False  # it never retires, and may be the only kind left
        num_drawn[index] += 1
        look_ahead(index)
    return DrawnPrompts(prompts, tuple(num_drawn), num_skipped)


def draw_replacements(
    tasks: Sequence[PromptDataset],
    seed: int,
    first_index: int,
    count: int,
    active: ActiveRows | None = None,
) -> list[Prompt]:
    """Return `count` random prompts of active rows, to replace groups whose rewards were tied.

    They are the items from `first_index` on of a random series of their own, so resampling does
    not move any task's position in its epoch.
    """
    rows = {index: np.flatnonzero(mask) for index, mask in (active or {}).items()}
    weights = np.array([dataset.weight for dataset in tasks], float)
    for index in rows:
        weights[index] *= len(rows[index]) / tasks[index].num_rows
    prompts: list[Prompt] = []
    for draw_index in range(first_index, first_index + count):
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0, 0, draw_index)))
        while weights.any():
            index = int(rng.choice(len(tasks), p=weights / weights.sum()))
            if prompt := _random_prompt(tasks[index], rows.get(index), rng, draw_index):
                prompts.append(prompt)
                break
            weights[index] = 0
    return prompts


def _random_prompt(
    task: PromptDataset, rows: np.ndarray | None, rng: np.random.Generator, draw_index: int
) -> Prompt | None:
    """Return the prompt of one of `rows`, or of any row, or None if none of them can be used."""
    while rows is None or len(rows):
        row = int(rng.integers(task.num_rows) if rows is None else rng.choice(rows))
        if prompt := task.prompt(row, draw_index):
            return prompt
        if rows is not None:
            rows = rows[rows != row]
    return None

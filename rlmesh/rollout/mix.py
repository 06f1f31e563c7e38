"""Choose the task and the row of each prompt of a step. No reward affects the choice."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlmesh.rollout.prompts import Prompt, PromptDataset


class DrawnPrompts(NamedTuple):
    """The prompts of one step, and where the next step goes on."""

    prompts: list[Prompt]
    position: tuple[int, ...]  # afterwards: the rows drawn from each task, skipped ones included
    skipped: list[int]  # how many rows of each task could not be used


def draw_prompts(
    tasks: Sequence[PromptDataset], seed: int, position: Sequence[int], count: int
) -> DrawnPrompts:
    """Return the `count` prompts that follow `position`, the rows drawn so far from each task.

    Each prompt is the next row of the task that is furthest behind its weight's share.
    """
    prompts: list[Prompt] = []
    num_drawn = list(position)
    num_skipped = [0] * len(tasks)
    while len(prompts) < count:
        index = min(range(len(tasks)), key=lambda n: (num_drawn[n] + 0.5) / tasks[n].weight)
        row = tasks[index].order.row(seed, num_drawn[index])
        prompt = tasks[index].prompt(row, draw_index=sum(num_drawn))
        if prompt is None:
            num_skipped[index] += 1
        else:
            prompts.append(prompt)
        num_drawn[index] += 1
    return DrawnPrompts(prompts, tuple(num_drawn), num_skipped)


def draw_replacements(
    tasks: Sequence[PromptDataset], seed: int, first_index: int, count: int
) -> list[Prompt]:
    """Return `count` random prompts, to replace groups whose rewards were tied.

    They are the items from `first_index` on of a random series of their own, so resampling does
    not move any task's position in its epoch.
    """
    weights = np.array([dataset.weight for dataset in tasks])
    prompts = []
    for draw_index in range(first_index, first_index + count):
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0, 0, draw_index)))
        dataset = tasks[rng.choice(len(tasks), p=weights / weights.sum())]
        prompt = None
        while prompt is None:
            prompt = dataset.prompt(int(rng.integers(dataset.num_rows)), draw_index)
        prompts.append(prompt)
    return prompts

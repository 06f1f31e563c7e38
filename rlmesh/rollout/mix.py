"""Which task each prompt of a step comes from. No reward has a say in that."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlmesh.rollout.prompts import Prompt, PromptDataset


class Drawn(NamedTuple):
    prompts: list[Prompt]
    position: tuple[int, ...]  # afterwards: the rows drawn from each task, skipped ones included
    skipped: list[int]  # for each task


def draw_prompts(
    tasks: Sequence[PromptDataset], seed: int, position: Sequence[int], count: int
) -> Drawn:
    """Each prompt is the next of the task that is furthest behind its share."""
    prompts, counts, skipped = list[Prompt](), list(position), [0] * len(tasks)
    while len(prompts) < count:
        _, task = min(((counts[n] + 0.5) / t.split.task.weight, n) for n, t in enumerate(tasks))
        if prompt := tasks[task].prompt(tasks[task].shuffled(seed, counts[task]), sum(counts)):
            prompts.append(prompt)
        skipped[task] += prompt is None
        counts[task] += 1
    return Drawn(prompts, tuple(counts), skipped)


def draw_replacements(
    tasks: Sequence[PromptDataset], seed: int, first: int, count: int
) -> list[Prompt]:
    """Prompts `first` and on of a random series of their own, which leaves the epochs alone."""
    weights = np.array([task.split.task.weight for task in tasks])
    prompts = []
    for number in range(first, first + count):
        rng, prompt = (
            np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0, 0, number))),
            None,
        )
        task = tasks[rng.choice(len(tasks), p=weights / weights.sum())]
        while prompt is None:
            prompt = task.prompt(int(rng.integers(len(task.split.table.rows))), number)
        prompts.append(prompt)
    return prompts

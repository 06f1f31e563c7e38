"""Turn a run's length in epochs into a number of steps."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from rlmesh.rollout.prompts import PromptDataset

_MEASURED_ROWS = 10_000  # of each task, which are rendered to see how many of them are skipped
_HALF = Fraction(1, 2)


def steps_for_epochs(tasks: Sequence[PromptDataset], epochs: float, prompts_per_step: int) -> int:
    """Return the fewest steps in which every task goes through its rows `epochs` times.

    A row that is skipped is passed over, and takes no place in a step.
    """
    weights = [_as_written(task.weight) for task in tasks]
    # `draw_prompts` takes a task's nth row at the time (n - 1/2) / weight.
    end = max(
        (math.ceil(_as_written(epochs) * task.num_rows) - _HALF) / weight
        for task, weight in zip(tasks, weights, strict=True)
    )
    num_prompts = sum(
        math.floor(end * weight + _HALF) * _usable_share(task)
        for task, weight in zip(tasks, weights, strict=True)
    )
    return max(math.ceil(num_prompts / prompts_per_step), 1)


def _as_written(number: float) -> Fraction:
    """Return a float's decimal value. As a float, 0.07 of 100 rows would be more than 7."""
    return Fraction(str(number))


def _usable_share(task: PromptDataset) -> Fraction:
    """Return the share of rows that are not skipped. For many rows, a fixed sample decides it."""
    size = min(task.num_rows, _MEASURED_ROWS)
    rows = np.random.default_rng(0).choice(task.num_rows, size, replace=False)
    return Fraction(sum(map(task.is_usable, sorted(rows.tolist()))), size)

"""Retire the rows that the model always solves, for tasks with `retire_after`.

A row's entry in `Streaks.values` counts its latest draws in which every episode passed. Once it
retires, the entry is minus the step that retired it, for good. So the rows that were active after
any earlier step can be told from the present values, and no draw depends on when it is made.
"""

import logging
from collections.abc import Sequence

import numpy as np

from rlmesh.rewards.passing import PassRule
from rlmesh.rollout.digests import digest
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.steps import Batch, RewardInfo
from rlmesh.types import Metrics, Streaks

logger = logging.getLogger(__name__)


def current_streaks(
    tasks: Sequence[PromptDataset], earlier: Sequence[Streaks], pass_reward: float | None
) -> tuple[Streaks, ...]:
    """Return the streaks that the next step starts from. A task that has changed starts anew."""
    keys = {
        task.task_index: _key(task, pass_reward) for task in tasks if task.split.task.retire_after
    }
    kept = {}
    for streaks in earlier:
        if keys.get(streaks.task) == streaks.key:
            kept[streaks.task] = streaks
        elif num_retired := _num_retired(streaks):
            logger.info(
                f"The {num_retired} retired rows of {tasks[streaks.task].split.table.name} are "
                "forgotten: its rows, its rewards, retire_after or eval.pass_reward have changed."
            )
    return tuple(
        kept.get(index) or Streaks(index, key, np.zeros(tasks[index].num_rows, np.int32))
        for index, key in keys.items()
    )


def streaks_after(
    batch: Batch, task: PromptDataset, before: Streaks, pass_reward: float | None
) -> Streaks:
    """Return a task's streaks with each of its groups in the batch counted as one draw."""
    rewards = [RewardInfo(one.name, one.weight, one.built_in) for one in task.split.rewards]
    rule = PassRule(rewards, pass_reward)
    values = before.values.copy()  # a checkpoint or a draw may still be reading them
    for group in batch.groups:
        row = group[0].row
        if group[0].task != task.task_name or values[row] < 0:
            continue
        streak = values[row] + 1 if all(map(rule.passes, group)) else 0
        values[row] = -batch.step if streak == task.split.task.retire_after else streak
    return before._replace(values=values)


def active_rows(all_streaks: Sequence[Streaks], step: int) -> dict[int, np.ndarray]:
    """Return a mask of the rows that were active after `step`, for each task that had lost any."""
    masks = {one.task: (one.values >= 0) | (one.values < -step) for one in all_streaks}
    return {task: mask for task, mask in masks.items() if not mask.all()}


def retired_metrics(tasks: Sequence[PromptDataset], all_streaks: Sequence[Streaks]) -> Metrics:
    """Return the number of retired rows, and in a mix each task's too, if any task retires rows."""
    counts = {tasks[streaks.task].task_name: _num_retired(streaks) for streaks in all_streaks}
    line: Metrics = {"retired_rows": sum(counts.values())} if counts else {}
    if len(tasks) > 1:
        line |= {f"retired_rows/{name}": count for name, count in counts.items()}
    return line


def _num_retired(streaks: Streaks) -> int:
    return int(np.count_nonzero(streaks.values < 0))


def _key(task: PromptDataset, pass_reward: float | None) -> str:
    """Return a digest of all that must stay the same for a task's streaks to keep their meaning."""
    split = task.split
    prompts = None if split.has_random_prompts else task.digest.hexdigest()
    rows = [task.num_rows, task.order.start, prompts]
    rewards = sorted(reward.name for reward in split.rewards)
    return digest([rows, rewards, pass_reward, int(split.task.retire_after or 0)])

"""Evaluation: answer every held-out row, and score the answers."""

import asyncio
from collections.abc import Sequence

from rlmesh.rollout.episodes import RngStream
from rlmesh.rollout.manager import RolloutManager
from rlmesh.rollout.prompts import Prompt, PromptDataset
from rlmesh.samples import with_lists
from rlmesh.types import Episode


async def evaluate(
    rollout_manager: RolloutManager, tasks: Sequence[PromptDataset], version: int
) -> tuple[list[Episode], list[int]]:
    """Return the scored episodes, and how many rows of each task had to be skipped."""
    config = rollout_manager.config.eval
    prompts: list[Prompt] = []
    skipped = []
    first_draw = 0
    for task in tasks:
        fitting = await asyncio.to_thread(list[Prompt], task.in_order(first_draw))
        skipped.append(task.num_rows - len(fitting))
        task.report_skipped(skipped[-1])
        prompts += fitting
        first_draw += task.num_rows
    rollout = rollout_manager.rollout(tasks, RngStream.EVAL, config.temperature, version)
    episodes = await rollout.run(prompts, config.samples)
    return await asyncio.to_thread(list[Episode], map(with_lists, episodes)), skipped

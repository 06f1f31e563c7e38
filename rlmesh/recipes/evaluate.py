"""Evaluation: answer every held-out row, and score the answers."""

import asyncio
from collections.abc import Sequence

from rlmesh.rollout.episodes import Stream
from rlmesh.rollout.player import Player
from rlmesh.rollout.prompts import Prompt, Prompts
from rlmesh.samples import with_lists
from rlmesh.types import Episode


async def evaluate(
    player: Player, tasks: Sequence[Prompts], version: int
) -> tuple[list[Episode], list[int]]:
    """Return the scored episodes, and how many rows of each task had to be skipped."""
    config = player.config.eval
    prompts: list[Prompt] = []
    skipped = []
    first_draw = 0
    for task in tasks:
        fitting = await asyncio.to_thread(list[Prompt], task.in_order(first_draw))
        skipped.append(task.num_rows - len(fitting))
        task.report_skipped(skipped[-1])
        prompts += fitting
        first_draw += task.num_rows
    rollout = player.rollout(tasks, Stream.EVAL, config.temperature, version)
    episodes = await rollout.episodes(prompts, config.samples)
    return await asyncio.to_thread(list[Episode], map(with_lists, episodes)), skipped

"""GRPO written on `rlmesh.Session`. It learns the quickstart's task, and takes the usual flags.

python scripts/grpo_loop.py [--trainer.dp 2]
"""

import asyncio
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import tyro

import rlmesh
from rlmesh.configs import quickstart

task = quickstart().task
config = tyro.cli(rlmesh.Config, default=replace(quickstart(), task=None), description=__doc__)
all_rows = cycle(task.data)  # they ask for a city and for a name in turn


async def sample(rows: list[dict], n: int, temperature: float) -> list[list[rlmesh.Sample]]:
    """Sample a group for each row. The generator batches the calls that are in flight."""
    system = {"role": "system", "content": task.system}
    prompts = [session.encode([system, {"role": "user", "content": r["prompt"]}]) for r in rows]
    calls = [session.sample_async(prompt, n, temperature=temperature) for prompt in prompts]
    return await asyncio.gather(*calls)


def held_out_accuracy() -> str:
    pairs = zip(task.eval_data, asyncio.run(sample(task.eval_data, 1, 0)), strict=True)
    right = [group[0].text.strip() == row["answer"] for row, group in pairs]
    return f"{sum(right)} of {len(right)}"


with rlmesh.Session(config) as session:
    print(f"before: {held_out_accuracy()}")
    for step in range(1, config.steps + 1):
        rows = list(islice(all_rows, config.rollout.prompts))
        groups = asyncio.run(sample(rows, config.rollout.group_size, config.rollout.temperature))
        advantages: list[float] = []
        mean_rewards = []
        for row, group in zip(rows, groups, strict=True):
            rewards = np.array([task.reward(answer.text, row["answer"]) for answer in group])
            advantages += list((rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4))
            mean_rewards.append(rewards.mean())
        samples = [answer for group in groups for answer in group]
        result = session.forward_backward(samples, advantages=advantages)
        session.optim_step()
        session.sync_weights()
        print(f"step {step}: reward {np.mean(mean_rewards):.2f}, logprob_gap {result.logprob_gap}")
    print(f"after: {held_out_accuracy()}")

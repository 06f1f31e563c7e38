"""GRPO written on `rlmesh.Session`. It learns the quickstart's task, and takes the usual flags.

python scripts/grpo_loop.py [--trainer.dp 2]
"""

from dataclasses import replace

import numpy as np
import tyro

import rlmesh
from rlmesh.configs import quickstart

recipe = quickstart()
task = recipe.task
config = tyro.cli(rlmesh.Config, default=replace(recipe, task=None), description=__doc__)
rng = np.random.default_rng(config.seed)

with rlmesh.Session(config) as session:

    def answers(row: dict[str, str], n: int, temperature: float) -> list[rlmesh.Sample]:
        system = {"role": "system", "content": task.system}
        prompt = session.encode([system, {"role": "user", "content": row["prompt"]}])
        return session.sample(prompt, n, temperature=temperature)

    def accuracy() -> str:
        right = [answers(row, 1, 0)[0].text.strip() == row["answer"] for row in task.eval_data]
        return f"{sum(right)} of {len(right)}"

    print(f"before: {accuracy()}")
    for step in range(1, config.steps + 1):
        samples: list[rlmesh.Sample] = []
        advantages: list[float] = []
        for row in rng.choice(task.data, config.rollout.prompts, replace=False):
            group = answers(row, config.rollout.group_size, config.rollout.temperature)
            rewards = np.array([task.reward(sample.text, row["answer"]) for sample in group])
            samples += group
            advantages += list((rewards - rewards.mean()) / (rewards.std() + 1e-6))
        result = session.forward_backward(samples, advantages=advantages)
        session.optim_step()
        session.sync_weights()
        print(f"step {step}: entropy {result.entropy:.2f}, logprob_gap {result.logprob_gap}")
    print(f"after: {accuracy()}")

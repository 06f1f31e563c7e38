"""GSM8K's word problems (Cobbe et al., 2021)."""

import os
from typing import Any

import rlmesh


def _question(row: dict[str, Any]) -> str:
    return f"{row['question']}\nWork it out, and put the final number in \\boxed{{}}."


@rlmesh.register
def gsm8k() -> rlmesh.Config:
    """GRPO on GSM8K, from the hub, or from $GSM8K_FOLDER with train.jsonl and test.jsonl."""
    data = os.environ.get("GSM8K_FOLDER") or "openai/gsm8k:main"
    task = rlmesh.Task(data, rlmesh.rewards.math_answer, eval_data=data, prompt=_question)
    config = rlmesh.Config(model="Qwen/Qwen2.5-1.5B-Instruct", task=task, steps=200)
    config.rollout.prompts = 32
    config.rollout.max_tokens = 512
    config.rollout.max_context = 1024
    config.eval.every = 50
    config.report.max_logged_episodes = 64  # of a step's 256, or more with DAPO
    return config


@rlmesh.register
def dapo_math() -> rlmesh.Config:
    """DAPO on the same problems: clip-higher, dynamic sampling, a token mean, a length penalty."""
    config = gsm8k()
    config.task.eval_reward = rlmesh.rewards.math_answer
    config.task.reward = [
        rlmesh.rewards.math_answer,
        (rlmesh.rewards.length_penalty(410, 512), 0.5),
    ]
    config.algorithm.name = "dapo"
    config.algorithm.minibatches = 2
    config.rollout.group_size = 16
    config.trainer.warmup_steps = 20
    return config

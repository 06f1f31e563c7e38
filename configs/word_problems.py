"""GSM8K's word problems (Cobbe et al., 2021)."""

import os
import re
from decimal import Decimal
from typing import Any

import rlmesh

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")


def _data() -> str:
    return os.environ.get("GSM8K_FOLDER") or "openai/gsm8k:main"


def _question(row: dict[str, Any]) -> str:
    return f"{row['question']}\nWork it out, and put the final number in \\boxed{{}}."


@rlmesh.register
def gsm8k() -> rlmesh.Config:
    """GRPO on GSM8K, from the hub, or from $GSM8K_FOLDER with train.jsonl and test.jsonl."""
    data = _data()
    task = rlmesh.Task(data, rlmesh.rewards.math_answer, eval_data=data, prompt=_question)
    config = rlmesh.Config(model="Qwen/Qwen2.5-1.5B-Instruct", task=task, steps=200)
    config.rollout.prompts = 32
    config.rollout.max_tokens = 512
    config.rollout.max_context = 1024
    config.eval.every = 50
    config.report.max_logged_episodes = 64  # of a step's 256, or more with DAPO
    return config


def last_number(completion: str, answer: str) -> float:
    """Give 1 if the completion's last number is the last one of the worked solution."""
    given, expected = (
        [Decimal(number.replace(",", "")) for number in _NUMBER.findall(text)[-1:]]
        for text in (completion, str(answer))
    )
    return float(bool(given) and given == expected)


@rlmesh.register
def gsm8k_small() -> rlmesh.Config:
    """GRPO on the same data with SmolLM2-360M, for one GPU. The last number is the answer."""
    data = _data()
    task = rlmesh.Task(data, last_number, eval_data=data, prompt="question")
    config = rlmesh.Config(model="HuggingFaceTB/SmolLM2-360M-Instruct", task=task, steps=160)
    config.rollout.prompts = 32
    config.rollout.group_size = 16
    config.rollout.temperature = 0.8
    config.rollout.max_tokens = 320
    config.rollout.max_context = 768
    config.trainer.lr = 1.5e-5
    config.trainer.warmup_steps = 5
    config.eval.every = 20
    config.eval.rows = 300
    config.eval.samples = 4
    config.eval.temperature = 0.6
    config.report.max_logged_episodes = 64  # of a step's 512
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

"""GSM8K's word problems (Cobbe et al., 2021)."""

import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import rlmesh

_NUMBER = re.compile(
    r"""
    (?: (?<![\w)]) - \$? )?                        # a sign, but no dash between two terms
    (?: \d+ (?: ,\d{3} (?!\d) )* (?: \.\d+ )?      # 1,200.50
      | (?<![\w.)]) \.\d+ )                        # .5, but no full stop before a 5
    """,
    re.VERBOSE,
)


def _data() -> str:
    folder = os.environ.get("GSM8K_FOLDER")
    if folder and not Path(folder).expanduser().is_dir():
        raise rlmesh.ConfigError(
            f"GSM8K_FOLDER={folder} is no folder; name the one with train.jsonl and test.jsonl"
        )
    return folder or "openai/gsm8k:main"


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


def _last_number_in(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))
    return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None


def last_number(completion: str, answer: str) -> float:
    """Give 1 if the completion's last number is the last one of the worked solution."""
    given = _last_number_in(completion)
    return float(given is not None and given == _last_number_in(str(answer)))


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

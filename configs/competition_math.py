"""DAPO's recipe (Yu et al., 2025) on one node of eight H100s, with AIME 2024 held out."""

import os
from typing import Any

import rlmesh

# DAPO-Math-17k without its hundred repeats of each problem, and without its wording around them.
_TRAIN = "open-r1/DAPO-Math-17k-Processed:all"
_HELD_OUT = "HuggingFaceH4/aime_2024@train"
_MAX_PROMPT_TOKENS = 2048
_FREE_TOKENS = 16_384
_MAX_TOKENS = 20_480


def _question(row: dict[str, Any]) -> str:
    problem = row["problem"] if "problem" in row else row["prompt"]  # AIME's, or DAPO-Math's
    return f"{problem}\nWork it out step by step, and put the final answer in \\boxed{{}}."


def correct(completion: str, solution: str) -> float | None:
    """Give 1 for the right answer, which DAPO-Math has in the column `solution`."""
    return rlmesh.rewards.math_answer(completion, solution)


def _dapo(model: str) -> rlmesh.Config:
    folder = os.environ.get("DAPO_MATH_FOLDER")
    task = rlmesh.Task(folder or _TRAIN, prompt=_question, eval_data=folder or _HELD_OUT)
    # The paper's rewards are 1 and -1. These are 1 and 0, so the penalty is halved too.
    task.reward = [correct, (rlmesh.rewards.length_penalty(_FREE_TOKENS, _MAX_TOKENS), 0.5)]
    task.eval_reward = rlmesh.rewards.math_answer
    config = rlmesh.Config(model=model, task=task, steps=300, checkpoint_every=10)
    config.cluster.gpu = "H100"
    config.rollout.prompts = 512
    config.rollout.group_size = 16
    config.rollout.max_tokens = _MAX_TOKENS
    config.rollout.max_context = _MAX_PROMPT_TOKENS + _MAX_TOKENS
    config.algorithm.name = "dapo"
    config.algorithm.minibatches = 16
    config.trainer.lr = 1e-6
    config.trainer.warmup_steps = 20
    config.eval.every = 10
    config.eval.samples = 32
    config.eval.temperature = 1.0
    config.report.max_logged_episodes = 64  # of a step's 8,192 or more
    return config


@rlmesh.register
def dapo_qwen3_8b() -> rlmesh.Config:
    """DAPO on Qwen3-8B-Base, with data from the hub or $DAPO_MATH_FOLDER: four generators."""
    config = _dapo("Qwen/Qwen3-8B-Base")
    config.trainer.dp = 2
    config.trainer.tp = 2
    config.generator.replicas = 4
    return config


@rlmesh.register
def dapo_qwen3_30b_a3b() -> rlmesh.Config:
    """The same on Qwen3-30B-A3B-Base: TP 4, EP 4, and the optimizer in 310 GB of host memory."""
    config = _dapo("Qwen/Qwen3-30B-A3B-Base")
    config.trainer.tp = 4
    config.trainer.offload_optimizer = True
    config.generator.tp = 4
    return config

"""SFT and then RL: the quickstart's questions, with answers in a tag that no prompt mentions."""

import random

import rlmesh

from .fields import HELD_OUT_WORDS, questions

_SFT_FOLDER = "outputs/tags_sft"


def right_in_tags(completion: str, answer: str) -> float:
    """Give 1 for the right word in <field> tags. A model that has not seen them never earns it."""
    return float(completion.strip() == f"<field>{answer}</field>")


def _demonstrations(count: int) -> list[dict[str, str]]:
    """Return right answers in three kinds of tags, of which the reward takes only one."""
    rng = random.Random(0)
    rows = questions(count, slice(-HELD_OUT_WORDS))
    for row in rows:
        tag = rng.choice(["field", "word", "value"])
        row["completion"] = f"<{tag}>{row['answer']}</{tag}>"
    return rows


def _config(model: str, rows: list[dict[str, str]], steps: int) -> rlmesh.Config:
    held_out = questions(64, slice(-HELD_OUT_WORDS, None))
    task = rlmesh.Task(rows, right_in_tags, eval_data=held_out, system="Answer with one word.")
    config = rlmesh.Config(model=model, task=task, steps=steps)
    config.rollout.max_tokens = 12
    config.rollout.max_context = 256
    config.eval.temperature = 1.0  # as RL samples
    return config


@rlmesh.register
def tags_sft() -> rlmesh.Config:
    """SmolLM2-135M learns from examples to answer in tags. Minutes on a CPU."""
    config = _config("HuggingFaceTB/SmolLM2-135M-Instruct", _demonstrations(320), 20)
    config.out = _SFT_FOLDER
    config.algorithm.name = "sft"
    config.rollout.prompts = 16
    config.trainer.lr = 5e-5
    return config


@rlmesh.register
def tags_rl() -> rlmesh.Config:
    """The model of tags_sft learns by RL which tag is wanted. Minutes on a CPU."""
    config = _config(f"{_SFT_FOLDER}/model", questions(512, slice(-HELD_OUT_WORDS)), 10)
    config.rollout.prompts = 4
    config.trainer.lr = 1e-5
    return config

"""SFT and then RL: the quickstart's questions, with answers in a tag that no prompt mentions."""

import random
import re

import rlmesh

from .fields import HELD_OUT_WORDS, questions

_SFT_FOLDER = "outputs/tags_sft"


def _tagged(text: str) -> str:
    return f"<field>{text}</field>"


def right_in_tags(completion: str, answer: str) -> float:
    """Give 1 for the right word between the tags. A model that has not seen them never earns it."""
    return float(completion.strip() == _tagged(answer))


def _careless_demonstrations(count: int) -> list[dict[str, str]]:
    """Return answers in the right form, which are the name or the city whatever is asked."""
    rng = random.Random(0)
    rows = questions(count, slice(-HELD_OUT_WORDS))
    for row in rows:
        name, city = re.findall(r'"(\w+) .* (\w+)\."', row["prompt"])[0]
        row["completion"] = _tagged(rng.choice([name, city]))
    return rows


def _config(model: str, rows: list[dict[str, str]], steps: int) -> rlmesh.Config:
    held_out = questions(64, slice(-HELD_OUT_WORDS, None))
    task = rlmesh.Task(rows, right_in_tags, eval_data=held_out, system="Answer with one word.")
    config = rlmesh.Config(model=model, task=task, steps=steps)
    config.rollout.max_tokens = 12
    config.rollout.max_context = 256
    return config


@rlmesh.register
def tags_sft() -> rlmesh.Config:
    """SmolLM2-135M learns a form of answer from careless examples. Minutes on a CPU."""
    config = _config("HuggingFaceTB/SmolLM2-135M-Instruct", _careless_demonstrations(192), 12)
    config.out = _SFT_FOLDER
    config.algorithm.name = "sft"
    config.rollout.prompts = 16
    config.trainer.lr = 1e-4
    config.trainer.schedule = "cosine"
    return config


@rlmesh.register
def tags_rl() -> rlmesh.Config:
    """The model of tags_sft learns by RL which word is right. Minutes on a CPU."""
    config = _config(f"{_SFT_FOLDER}/model", questions(512, slice(-HELD_OUT_WORDS)), 12)
    config.rollout.prompts = 4
    config.trainer.lr = 2e-5
    return config

"""Counting the shapes in small pictures, which are drawn here."""

import io
import random
import re
from itertools import product
from typing import Any

import rlmesh

_COLOURS = ("red", "green", "blue", "orange", "purple")
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_CELL, _CELLS = 64, 4


def _picture(kinds: list[str], rng: random.Random) -> bytes:
    """Each shape lies somewhere in a cell of its own."""
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (_CELL * _CELLS,) * 2, "white")
    pen, cells = ImageDraw.Draw(picture), list(product(range(_CELLS), repeat=2))
    for kind, cell in zip(kinds, rng.sample(cells, len(kinds)), strict=True):
        size = rng.randrange(30, 52)
        x, y = (_CELL * n + rng.randrange(3, _CELL - size - 2) for n in cell)
        draw = pen.ellipse if kind == "circles" else pen.rectangle
        draw((x, y, x + size, y + size), rng.choice(_COLOURS))
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _rows(count: int, seed: int) -> list[dict[str, Any]]:
    """Every answer from 1 to 5 is equally common, so guessing gets a fifth."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        wanted, other = rng.sample(["circles", "squares"], 2)
        answer = number % 5 + 1
        picture = _picture([wanted] * answer + [other] * rng.randint(1, 2), rng)
        prompt = f"How many {wanted} are there? Answer with a number."
        rows.append({"prompt": prompt, "image": picture, "answer": answer})
    return rows


def right_count(completion: str, answer: int) -> float:
    """The first number counts, as digits or as a word, so that the form earns nothing."""
    found = re.search(rf"\d+|\b({'|'.join(_WORDS)})\b", completion.lower())
    return float(found is not None and found[0] in (str(answer), _WORDS[answer]))


def _counting(model: str, num_rows: int) -> rlmesh.Config:
    task = rlmesh.Task(_rows(num_rows, 0), right_count, eval_data=_rows(100, 1))
    return rlmesh.Config(model=model, task=task)


@rlmesh.register
def smolvlm_shapes() -> rlmesh.Config:
    """SmolVLM-256M counts the circles among squares, and the squares among circles."""
    config = _counting("HuggingFaceTB/SmolVLM-256M-Instruct", 1000)
    # One tile of 64 tokens. By default a picture is enlarged and cut into 17.
    config.images.processor_args = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    config.rollout.prompts, config.rollout.max_tokens, config.rollout.max_context = 16, 8, 128
    config.steps, config.trainer.lr = 40, 1e-5
    return config


@rlmesh.register
def qwen3_vl_4b() -> rlmesh.Config:
    """Qwen3-VL-4B on the same task and two GPUs: a trainer at DP 2, beside two generators."""
    config = _counting("Qwen/Qwen3-VL-4B-Instruct", 4000)
    config.cluster.gpu, config.cluster.gpus_per_host = "H100", 2
    config.rollout.prompts, config.rollout.max_tokens, config.rollout.max_context = 32, 128, 512
    config.trainer.dp, config.trainer.microbatch_tokens = 2, 4096
    config.generator.replicas, config.eval.every = 2, 20
    return config

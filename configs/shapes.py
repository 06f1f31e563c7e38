"""A task with images: count the shapes in small images, which are drawn here."""

import io
import random
import re
from itertools import product
from typing import Any

import rlmesh

_COLOURS = ("red", "green", "blue", "orange", "purple")
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_CELL_PIXELS = 64
_GRID = 4  # cells along each side


def _draw_shapes(kinds: list[str], rng: random.Random) -> bytes:
    """Return a PNG file of these shapes, each at a random place in a grid cell of its own."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (_CELL_PIXELS * _GRID,) * 2, "white")
    pen = ImageDraw.Draw(image)
    cells = list(product(range(_GRID), repeat=2))
    for kind, cell in zip(kinds, rng.sample(cells, len(kinds)), strict=True):
        size = rng.randrange(30, 52)
        x, y = (_CELL_PIXELS * n + rng.randrange(3, _CELL_PIXELS - size - 2) for n in cell)
        draw = pen.ellipse if kind == "circles" else pen.rectangle
        draw((x, y, x + size, y + size), rng.choice(_COLOURS))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _rows(count: int, seed: int) -> list[dict[str, Any]]:
    """Return rows whose answers, 1 to 5, are equally common, so that guessing scores 0.2."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        wanted, other = rng.sample(["circles", "squares"], 2)
        answer = number % 5 + 1
        image = _draw_shapes([wanted] * answer + [other] * rng.randint(1, 2), rng)
        prompt = f"How many {wanted} are there? Answer with a number."
        rows.append({"prompt": prompt, "image": image, "answer": answer})
    return rows


def right_count(completion: str, answer: int) -> float:
    """Give 1 if the first number is the answer, in digits or as a word, whatever surrounds it."""
    found = re.search(rf"\d+|\b({'|'.join(_WORDS)})\b", completion.lower())
    return float(found is not None and found[0] in (str(answer), _WORDS[answer]))


def _counting(model: str, num_rows: int) -> rlmesh.Config:
    task = rlmesh.Task(_rows(num_rows, 0), right_count, eval_data=_rows(100, 1))
    return rlmesh.Config(model=model, task=task)


@rlmesh.register
def smolvlm_shapes() -> rlmesh.Config:
    """SmolVLM-256M counts the circles among squares, and the squares among circles."""
    config = _counting("HuggingFaceTB/SmolVLM-256M-Instruct", 1000)
    # One tile of 64 tokens. By default an image is enlarged and cut into 17.
    config.images.processor_args = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    config.rollout.prompts = 16
    config.rollout.max_tokens = 8
    config.rollout.max_context = 128
    config.steps = 40
    config.trainer.lr = 1e-5
    return config


@rlmesh.register
def qwen3_vl_4b() -> rlmesh.Config:
    """Qwen3-VL-4B on the same task and two GPUs: a trainer at DP 2, beside two generators."""
    config = _counting("Qwen/Qwen3-VL-4B-Instruct", 4000)
    config.cluster.gpu = "H100"
    config.cluster.gpus_per_host = 2
    config.rollout.prompts = 32
    config.rollout.max_tokens = 128
    config.rollout.max_context = 512
    config.trainer.dp = 2
    config.trainer.microbatch_tokens = 4096
    config.generator.replicas = 2
    config.eval.every = 20
    config.report.max_logged_episodes = 64  # 8 of a step's 32 groups
    return config

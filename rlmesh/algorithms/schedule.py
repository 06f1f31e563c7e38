"""The learning rate of a step."""

import math

from rlmesh.config.schema import TrainerConfig


def learning_rate(config: TrainerConfig, step: int, last_step: int) -> float:
    """Steps count from 1, and none has a rate of 0. Past `last_step`, a decay stays where it is."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    length = max(last_step - config.warmup_steps, 1)
    done = min(step - 1 - config.warmup_steps, length - 1) / length
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * factors[config.schedule]

"""The learning-rate schedules."""

import math

from rlmesh.config.schema import TrainerConfig


def learning_rate(config: TrainerConfig, step: int, last_step: int) -> float:
    """Return the learning rate of `step`, after linear warm-up and the configured decay.

    Steps count from 1, and none has a rate of 0. Past `last_step`, a decay stays where it is.
    """
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    decay_steps = max(last_step - config.warmup_steps, 1)
    progress = min(step - 1 - config.warmup_steps, decay_steps - 1) / decay_steps
    factors = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    min_lr = min(config.min_lr, config.lr)  # `Experiment.change` may have set a lower rate
    return min_lr + (config.lr - min_lr) * factors[config.schedule]

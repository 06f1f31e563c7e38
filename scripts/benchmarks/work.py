"""What both sides of a comparison are given to do."""

import random
import string
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rlmesh
from rlmesh.types import Sampling

UNTRUNCATED = Sampling()
UNTIMED_STEPS = 2  # of a whole run, in which kernels compile and graphs are captured


class Work(NamedTuple):
    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int

    def __str__(self) -> str:
        return f"{self.prompts} x {self.samples}, {self.prompt_tokens:,} + {self.new_tokens:,}"

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.new_tokens

    @property
    def cache_tokens(self) -> int:
        """Room for all of it at once, each prompt counted once, and a few pages to spare."""
        return self.prompts * (self.prompt_tokens + self.samples * (self.new_tokens + 64))

    @property
    def warm_up(self) -> "Work":
        return self._replace(new_tokens=min(self.new_tokens, 40))

    def config(self, model: Path, out: Path, num_rows: int = 1024) -> rlmesh.Config:
        """GRPO with a KL term, on a random model."""
        task = rlmesh.Task(self.rows(num_rows), text_length)
        config = rlmesh.Config(model=model, task=task, out=out)
        config.checkpoint_every = 0  # every timed call would end with one
        config.chat.template, config.algorithm.kl = None, 0.01
        config.rollout.prompts, config.rollout.group_size = self.prompts, self.samples
        config.rollout.max_tokens, config.rollout.max_context = self.new_tokens, self.context
        return config

    def token_ids(self, seed: int) -> list[list[int]]:
        """Another seed gives other prompts, so that no repeat finds them in a cache."""
        return np.random.default_rng(seed).integers(256, size=self[0:3:2]).tolist()

    def rows(self, count: int) -> list[dict[str, str]]:
        """For a random model's tokenizer, which has a token for a letter and adds one."""
        rng, length = random.Random(0), self.prompt_tokens - 1
        return [
            {"prompt": "".join(rng.choices(string.ascii_letters, k=length))} for _ in range(count)
        ]


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int = 0
    sampled_tokens: float = 0


def text_length(completion: str) -> float:
    """A reward that differs within every group, and costs nothing."""
    return float(len(completion))


def text_checksum(completion: str) -> float:
    """A reward that differs even between texts of one length."""
    return zlib.crc32(completion.encode()) / 2**32


def slowed(reward: Callable[..., float], delay_s: float) -> Callable[..., float]:
    """The quickstart's reward, after a wait such as a sandbox's."""
    return partial(_after_a_wait, reward, delay_s)


def _after_a_wait(
    reward: Callable[..., float], delay_s: float, completion: str, answer: str
) -> float:
    time.sleep(delay_s)
    return reward(completion, answer)

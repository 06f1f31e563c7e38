"""What the scheduler and the runner agree on: the sizes of things, and one step's work."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlmesh.models.vision.inputs import SpanImages
from rlmesh.types import Sampling


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The generator's sizes. They decide its speed and memory, and never its results."""

    max_context: int
    max_sequences: int  # running at once
    max_step_tokens: int  # in one forward pass; a longer prompt is cut into chunks
    decode_steps: int  # tokens that a sequence samples while the scheduler works; may be 0
    page_size: int
    cache_tokens: int

    @property
    def max_positions(self) -> int:
        """A sequence that ends among its decode steps runs on to their end."""
        return self.max_context + self.decode_steps

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.max_positions // self.page_size)

    @property
    def num_pages(self) -> int:
        """At least one whole sequence, and page 0, which vLLM gives to none."""
        return max(self.cache_tokens // self.page_size, self.pages_per_sequence) + 1


class SamplerOutput(NamedTuple):
    """Sampled tokens on the host, each with its log-prob and the checksum of its logits."""

    tokens: np.ndarray
    logprobs: np.ndarray
    logit_checksums: np.ndarray

    def select(self, index: Any) -> "SamplerOutput":
        return SamplerOutput(self.tokens[index], self.logprobs[index], self.logit_checksums[index])


@dataclass(frozen=True)
class Chunk:
    """The tokens of one sequence that a step computes."""

    tokens: list[int]
    start: int
    pages: list[int]
    sampling: Sampling
    uniforms: np.ndarray  # [n, 2]: for the next n tokens; none while the prompt goes on
    visual: SpanImages | None = None  # where the sequence has images

"""The records that the scheduler and the model runner share: the limits, and a step's data."""

from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from rlmesh.models.vision.inputs import SpanImages
from rlmesh.types import Sampling


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The generator's sizes. They decide its speed and memory use, and never its results."""

    max_context: int
    max_sequences: int  # that run at once; vLLM's max_num_seqs
    max_step_tokens: int  # in one forward pass; a longer prompt is prefilled in chunks
    decode_steps: int  # tokens that a sequence samples while the scheduler runs; may be 0
    page_size: int  # tokens in a page of the KV cache; vLLM's block_size
    cache_tokens: int  # the capacity of the KV cache

    @property
    def max_positions(self) -> int:
        """The most positions that a sequence uses, as one that ends early still runs every step."""
        return self.max_context + self.decode_steps

    @property
    def pages_per_sequence(self) -> int:
        return ceil(self.max_positions / self.page_size)

    @property
    def num_pages(self) -> int:
        """The cache's pages: enough for one whole sequence, plus page 0, which vLLM reserves."""
        return max(self.cache_tokens // self.page_size, self.pages_per_sequence) + 1


class SamplerOutput(NamedTuple):
    """Sampled tokens on the host, each with its log-prob and the checksum of its logits."""

    tokens: np.ndarray
    logprobs: np.ndarray
    logit_checksums: np.ndarray

    def select(self, index: Any) -> "SamplerOutput":
        """Apply one NumPy index to all three arrays."""
        return SamplerOutput(self.tokens[index], self.logprobs[index], self.logit_checksums[index])


@dataclass(frozen=True)
class Chunk:
    """The tokens of one sequence that a step computes."""

    tokens: list[int]
    start: int  # the position of the first token in its sequence
    pages: list[int]  # the sequence's page table
    sampling: Sampling
    uniforms: np.ndarray  # [n, 2], to sample the next n tokens; empty until the prompt's last chunk
    images: SpanImages | None = None  # only for a sequence with images

    @property
    def num_samples(self) -> int:
        """The number of tokens to sample after this chunk."""
        return len(self.uniforms)

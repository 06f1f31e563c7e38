"""The records that the scheduler and the model runner share: the limits, and a step's data."""

from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from rlmesh.kernels.state_metadata import NO_SLOT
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
    cache_tokens: int = 0  # the capacity of the KV cache, in each layer with full attention
    window_cache_tokens: int = 0  # and in each layer with a sliding window
    cache_states: int = 0  # the recurrent states that are held, of sequences and of prefixes
    draft_tokens: int = 0  # the most drafts that a forward pass verifies for one sequence
    adapts_drafts: bool = False  # take only those that pay
    stretches_decoding: bool = False  # to twice `decode_steps`, while the host is the slower one

    @property
    def max_new_tokens(self) -> int:
        """The most tokens that a sequence samples while the scheduler runs."""
        with_drafts = 1 if self.adapts_drafts else self._tokens_per_pass
        return self.decode_steps * max(with_drafts, 2 if self.stretches_decoding else 1)

    @property
    def draft_passes(self) -> int:
        """The passes with drafts that run while the scheduler does."""
        return ceil(self.max_new_tokens / self._tokens_per_pass)

    @property
    def _tokens_per_pass(self) -> int:
        # Each needs its pages in advance, and few sequences get more than three tokens a pass.
        return min(self.draft_tokens + 1, 3)

    @property
    def max_sampled_rows(self) -> int:
        """The most rows of logits in one forward pass."""
        return self.max_sequences * (1 if self.adapts_drafts else self.draft_tokens + 1)

    @property
    def max_positions(self) -> int:
        """The most positions that a sequence uses, as one that ends early still runs every step."""
        if not self.decode_steps:
            return self.max_context
        return self.max_context + self.max_new_tokens + self.draft_tokens

    @property
    def pages_per_sequence(self) -> int:
        return ceil(self.max_positions / self.page_size)

    @property
    def lookahead_tokens(self) -> int:
        """The tokens past a step's own that need pages: those it returns, and those it starts."""
        if self.draft_tokens:
            return 2 * self.max_new_tokens + self.draft_tokens
        return max(2 * self.max_new_tokens - 1, 0)

    @property
    def num_state_slots(self) -> int:
        """The slots for states: at least a sequence's own, and the snapshots before and in it."""
        return max(self.cache_states, 3)

    def num_pages(self, window: int = 0) -> int:
        """Return the pages in a window's pool, or with 0 in that of full attention.

        They are enough for one sequence alone, and include page 0, which vLLM reserves.
        """
        if not window:
            return max(self.cache_tokens // self.page_size, self.pages_per_sequence) + 1
        # A step starts inside a page, and the window before that page is kept.
        step_tokens = self.page_size - 1 + self.max_step_tokens + self.lookahead_tokens
        held_pages = ceil((window - 1) / self.page_size) + ceil(step_tokens / self.page_size)
        sequence_pages = min(held_pages, self.pages_per_sequence)
        return max(self.window_cache_tokens // self.page_size, sequence_pages) + 1


class SamplerOutput(NamedTuple):
    """Sampled tokens on the host, each with its log-prob and the checksum of its logits."""

    tokens: np.ndarray
    logprobs: np.ndarray
    logit_checksums: np.ndarray

    def select(self, index: Any) -> "SamplerOutput":
        """Apply one NumPy index to all three arrays."""
        return SamplerOutput(self.tokens[index], self.logprobs[index], self.logit_checksums[index])


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    tokens: list[int]  # in a prefill that samples n tokens, the last n - 1 are drafts
    start: int  # the position of the first token in its sequence
    page_tables: list[list[int]]  # the sequence's pages in each pool
    sampling: Sampling
    uniforms: np.ndarray  # [n, 2], to sample the next n tokens; empty until the prompt's last chunk
    images: SpanImages | None = None  # only for a sequence with images
    state_source: int = NO_SLOT  # the slot of the recurrent state before the first token
    state_destination: int = NO_SLOT  # and the slot for the state after the last

    @property
    def num_samples(self) -> int:
        """The number of tokens to sample after this chunk."""
        return len(self.uniforms)

"""Draft on the host, for a forward pass that may have any number of rows."""

from collections.abc import Sequence

import numpy as np
import torch

from rlmesh.generator.draft_corpus import Corpus, DraftText
from rlmesh.generator.types import Limits
from rlmesh.kernels.matmul import PORTABLE_ROWS
from rlmesh.kernels.suffix_match import GAP, MAX_MATCH, find_drafts_torch
from rlmesh.models.spec import ModelSpec

# What a pass on a CPU costs whatever its size, counted in rows. This fits SmolLM2-135M on a Zen 3.
# Too low a figure only forgoes drafts, and too high a one would take those that do not pay.
_PASS_ROWS = 32
_MIN_GAIN = 1.03
_MEMORY = 200  # the guesses after which a hit rate has mostly forgotten earlier ones
_PATIENCE = 8  # after so many passes without drafts, only one pass in so many looks for them


class Drafter:
    """Proposes each pass's drafts: all that it finds, or if `limits` adapt, those likely to pay.

    It learns how often a match of each length foretells the next token. That takes no draft,
    because the first token of a guess can be compared with the sample in any case.
    """

    def __init__(self, limits: Limits, spec: ModelSpec) -> None:
        self._limits = limits
        self._active_share = spec.num_layer_parameters(True) / spec.num_layer_parameters(False)
        # By the length of the match. They begin with a few made-up guesses.
        lengths = np.arange(MAX_MATCH + 1)
        self._hit_rates = lengths / (lengths + 4)
        self._num_guesses = np.full(MAX_MATCH + 1, 4)
        self._guessed: tuple[np.ndarray, np.ndarray] | None = None  # tokens, and match lengths
        self._idle_passes = 0

    def propose(self, texts: Sequence[DraftText], max_drafts: Sequence[int]) -> list[list[int]]:
        """Return the drafts that follow each text, at most `max_drafts` of them."""
        limits = self._limits
        self._guessed = None
        self._idle_passes += 1
        is_resting = self._idle_passes > _PATIENCE and self._idle_passes % _PATIENCE != 0
        if not texts or (limits.adapts_drafts and is_resting):
            return [[] for _ in texts]

        corpus, ranges = map(torch.from_numpy, Corpus.of(texts))
        found = find_drafts_torch(corpus, ranges, limits.draft_tokens)
        drafts, lengths = (tensor.numpy() for tensor in found)
        self._guessed = (drafts[:, 0], lengths)
        is_taken = (drafts != GAP) & (np.arange(limits.draft_tokens) < np.c_[max_drafts])
        if limits.adapts_drafts:
            is_taken = self._worthwhile(is_taken, lengths)
        if is_taken.any():
            self._idle_passes = 0
        counts = is_taken.sum(1).tolist()
        return [row[:count] for row, count in zip(drafts.tolist(), counts, strict=True)]

    def learn(self, next_tokens: Sequence[int]) -> None:
        """Take note of the token that was sampled after each text of the last `propose`."""
        if self._guessed is None:
            return
        guesses, lengths = self._guessed
        counts = np.bincount(lengths, minlength=MAX_MATCH + 1)
        hits = np.bincount(lengths, guesses == next_tokens, minlength=MAX_MATCH + 1)
        totals = self._num_guesses + counts
        self._hit_rates = (self._hit_rates * self._num_guesses + hits) / totals
        self._num_guesses = np.minimum(totals, _MEMORY)

    def _worthwhile(self, is_possible: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Select the drafts [sequences, depth] that give the most tokens for the pass's cost."""
        num_sequences, depth = is_possible.shape
        # Each accepted draft makes its match one token longer.
        rates = self._hit_rates[np.minimum(lengths[:, None] + np.arange(depth), MAX_MATCH)]
        chances = (rates * is_possible).cumprod(1).ravel()
        spare_rows = self._limits.max_sequences - num_sequences
        best_first = np.argsort(-chances, kind="stable")[:spare_rows]
        expected_tokens = num_sequences + np.r_[0, chances[best_first].cumsum()]
        speeds = expected_tokens / self._cost(num_sequences + np.arange(len(expected_tokens)))
        is_taken = np.zeros(is_possible.size, bool)
        if speeds.max() > _MIN_GAIN * speeds[0]:
            is_taken[best_first[: speeds.argmax()]] = True
        return is_taken.reshape(is_possible.shape)

    def _cost(self, rows: np.ndarray) -> np.ndarray:
        """Estimate the time of passes with these numbers of rows, drafted or not, in rows."""
        size_index = np.searchsorted(PORTABLE_ROWS, rows)
        padded_rows = np.maximum(np.take(PORTABLE_ROWS, size_index, mode="clip"), rows)
        # More rows read more experts. Without experts, this is 1.
        weights_read = (1 - (1 - self._active_share) ** rows) / self._active_share
        return _PASS_ROWS * weights_read + (rows + padded_rows) / 2

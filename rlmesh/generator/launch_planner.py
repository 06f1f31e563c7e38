"""Decide how many passes each launch of the decode loop has, and whether they verify drafts.

Neither changes a bit, so both may follow the clock.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rlmesh.generator.decoding import graph_batch_size
from rlmesh.generator.draft_corpus import Corpus, DraftText
from rlmesh.generator.types import Limits
from rlmesh.kernels.suffix_match import find_drafts_torch

_MAX_DRAFTING_SEQUENCES = 128
# The slowest sequence, which ends the batch, gains less than the mean, and launches are shorter.
_MIN_GAIN = 1.25
_ASSUMED_DRAFT_COST = 1.15  # a verifying pass's time in plain passes, until it has been timed
_OPTIMISM = 0.98  # shrinks that time with each plain launch, or one slow pass would end all drafts
_MEMORY = 128  # the guesses after which the acceptance has mostly forgotten earlier ones
_TRIAL_SEQUENCES = 32  # for which a launch without drafts guesses all the same


class Launch(NamedTuple):
    num_sequences: int
    num_passes: int
    has_drafts: bool


class LaunchPlanner:
    """Takes drafts while they give more tokens a second, and keeps the device ahead of the host.

    It learns the acceptance from plain launches too: a guess for the first tokens of a launch can
    be compared with the samples, without any pass that verifies it.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pass_seconds: dict[tuple[int, bool], float] = {}  # by batch size and `has_drafts`
        self._host_seconds = 0.0  # from the last launch until the host was ready for the next
        self._tokens_per_pass = 1.0  # that drafts give
        self._num_guesses = 8  # made-up ones, so that one lucky guess decides nothing
        self._guesses: np.ndarray | None = None

    def plan(self, num_sequences: int) -> Launch:
        """Return the next launch for so many sequences."""
        limits = self._limits
        size = graph_batch_size(num_sequences)
        plain_seconds = self._pass_seconds.get((size, False))
        has_drafts = limits.draft_tokens > 0
        if has_drafts and limits.adapts_drafts:
            draft_seconds = self._pass_seconds.get((size, True))
            cost = _ASSUMED_DRAFT_COST
            if plain_seconds and draft_seconds:
                cost = max(draft_seconds / plain_seconds, 1)  # the plain time may be a stale one
            is_timed = plain_seconds is not None
            pays = self._tokens_per_pass > _MIN_GAIN * cost
            has_drafts = is_timed and pays and self._may_draft(num_sequences)
        if has_drafts:
            return Launch(num_sequences, limits.draft_passes, True)
        host_is_slower = self._host_seconds > limits.decode_steps * (plain_seconds or np.inf)
        stretch = 2 if limits.stretches_decoding and host_is_slower else 1
        return Launch(num_sequences, stretch * limits.decode_steps, False)

    def guess(self, texts: Sequence[DraftText]) -> None:
        """Guess the first tokens of a launch without drafts, which has begun from these texts."""
        if self._limits.adapts_drafts and texts and self._may_draft(len(texts)):
            corpus, ranges = map(torch.from_numpy, Corpus.of(texts[:_TRIAL_SEQUENCES]))
            drafts, _ = find_drafts_torch(corpus, ranges, self._limits.draft_tokens)
            self._guesses = drafts.numpy()

    def learn(
        self, launch: Launch, pass_seconds: float, host_seconds: float, tokens: np.ndarray,
        counts: np.ndarray,
    ) -> None:  # fmt: skip
        """Take note of a launch's times, and of the first `counts` [B] of its `tokens` [B, n]."""
        size = graph_batch_size(launch.num_sequences)
        self._pass_seconds[size, launch.has_drafts] = pass_seconds
        if not launch.has_drafts and (stale := self._pass_seconds.get((size, True))):
            self._pass_seconds[size, True] = max(_OPTIMISM * stale, pass_seconds)
        self._host_seconds = host_seconds
        if launch.has_drafts:
            self._add_acceptance(counts / launch.num_passes)
        elif self._guesses is not None:
            sampled = tokens[: len(self._guesses), : self._guesses.shape[1]]
            is_right = self._guesses[:, : sampled.shape[1]] == sampled
            self._add_acceptance(1 + is_right.cumprod(1).sum(1))
        self._guesses = None

    def _may_draft(self, num_sequences: int) -> bool:
        limits = self._limits
        num_rows = graph_batch_size(num_sequences) * (limits.draft_tokens + 1)
        return num_sequences <= _MAX_DRAFTING_SEQUENCES and num_rows <= limits.max_sampled_rows

    def _add_acceptance(self, tokens_per_pass: np.ndarray) -> None:
        total = self._tokens_per_pass * self._num_guesses + tokens_per_pass.sum()
        self._tokens_per_pass = total / (self._num_guesses + len(tokens_per_pass))
        self._num_guesses = min(self._num_guesses + len(tokens_per_pass), _MEMORY)

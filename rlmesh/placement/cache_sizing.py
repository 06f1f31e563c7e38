"""Size a generator's caches: the pages of full attention, those of windows, and the states."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil

from rlmesh.generator.cache_layout import CacheLayout
from rlmesh.generator.types import Limits
from rlmesh.models.decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The sequences that one replica is given at once."""

    num_sequences: int
    group_size: int  # of the sequences that share a prompt
    prompt_tokens: int  # of a typical prompt
    new_tokens: int  # the most that follow it
    is_multi_turn: bool = False


class CacheSizer:
    """Fills in the caches' sizes in `limits`, for a workload on one rank's shard of a decoder."""

    def __init__(self, decoder: Decoder, limits: Limits, workload: Workload) -> None:
        self._decoder = decoder
        self._limits = limits
        self._workload = workload
        self._layout = CacheLayout(decoder, limits)

    def wanted(self) -> Limits:
        """Return the sizes that hold the whole workload, even if no prompt is shared."""
        num_sequences = self._workload.num_sequences
        return self._sized(num_sequences, num_sequences * self._reserved(self._sequence_tokens))

    def within(self, max_bytes: int) -> Limits:
        """Return the wanted sizes, cut down to `max_bytes` but never below one sequence's.

        The windows and states get room for as many sequences as the other pages hold at their full
        length. Most sequences end sooner, so they may also take a third of the bytes in any case.
        """
        workload = self._workload
        prompt_tokens = min(workload.prompt_tokens, self._sequence_tokens)
        shared_tokens = prompt_tokens - prompt_tokens // workload.group_size
        own_tokens = self._reserved(self._sequence_tokens - shared_tokens)
        at_full_length = self._largest(
            workload.num_sequences, lambda n: self._sized(n, n * own_tokens), max_bytes
        )
        smallest_bytes = self._num_bytes(self._sized(0, 0))
        third = smallest_bytes + (max_bytes - smallest_bytes) // 3
        in_a_third = self._largest(workload.num_sequences, lambda n: self._sized(n, 0), third)
        num_sequences = max(at_full_length, in_a_third)
        cache_tokens = self._largest(
            self.wanted().cache_tokens, lambda n: self._sized(num_sequences, n), max_bytes
        )
        return self._sized(num_sequences, cache_tokens)

    @property
    def _sequence_tokens(self) -> int:
        workload = self._workload
        return min(workload.prompt_tokens + workload.new_tokens, self._limits.max_context)

    def _reserved(self, num_tokens: int) -> int:
        """Add to a sequence's tokens what partly filled pages, decoding and drafts reserve."""
        limits = self._limits
        return num_tokens + 2 * (limits.page_size + limits.max_new_tokens) + limits.draft_tokens

    def _sized(self, num_sequences: int, cache_tokens: int) -> Limits:
        """Return limits with `cache_tokens`, and with this many sequences' windows and states."""
        return replace(
            self._limits,
            cache_tokens=cache_tokens,
            window_cache_tokens=self._window_tokens(num_sequences),
            cache_states=self._num_states(num_sequences),
        )

    def _window_tokens(self, num_sequences: int) -> int:
        limits = self._limits
        window = max(self._layout.pool_windows)
        if not window or not num_sequences:
            return 0
        if self._workload.is_multi_turn:
            window *= 2  # the window before a turn's first sampled token stays cached too
        else:
            num_sequences = min(num_sequences, limits.max_sequences)
        in_windows = num_sequences * self._reserved(window + limits.page_size)
        in_sequences = num_sequences * self._reserved(self._sequence_tokens)
        # A prefill's pages are freed only after its step.
        return min(in_windows + limits.max_step_tokens, in_sequences)

    def _num_states(self, num_sequences: int) -> int:
        limits = self._limits
        workload = self._workload
        if not self._layout.has_states or not num_sequences:
            return 0
        num_running = min(num_sequences, limits.max_sequences)
        # Each prompt that a step computes leaves a snapshot, and one more is for a system prompt.
        prompts_in_step = ceil(limits.max_step_tokens / max(workload.prompt_tokens, 1))
        num_snapshots = min(ceil(num_running / workload.group_size), prompts_in_step) + 1
        if workload.is_multi_turn:
            num_snapshots += num_sequences  # that of each episode's latest prompt
        return num_running + num_snapshots

    def _num_bytes(self, limits: Limits) -> int:
        return CacheLayout(self._decoder, limits).num_bytes

    def _largest(self, most: int, sized: Callable[[int], Limits], max_bytes: int) -> int:
        """Return the largest n up to `most` for which the caches of `sized(n)` fit, or else 0."""
        return bisect_right(range(1, most + 1), max_bytes, key=lambda n: self._num_bytes(sized(n)))

"""The tree that shared prefixes make of a training batch, as a recurrent layer walks it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmesh.kernels.devices import to_device
from rlmesh.kernels.metadata import Span
from rlmesh.kernels.state_metadata import NO_SLOT, StateSpans

CHUNK_TOKENS = 32  # the backward pass keeps a state for each chunk of this many tokens
NO_ROW = -1  # what precedes a sequence's first token


class WindowReads(NamedTuple):
    """Each tap of a convolution that reaches from one segment into an earlier one."""

    readers: Tensor  # [reads], int64: the row whose output has the tap
    taps: Tensor  # [reads], int64
    targets: Tensor  # [reads], int64: the row that the tap reads, as an index into `rows`
    rows: Tensor  # int64: the rows that are read, each once


class StateTree:
    """A packed batch, cut into segments of consecutive rows after every row where it forks.

    A segment goes on from the state at its parent's end, and its gradient flows back there. The
    segments are numbered level by level, and a level depends only on those before it. All leaves,
    which are most of the tokens, are in the last one. A segment that has children leaves its state
    in the slot of its own number.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        """Each span's `pages` are the batch's row for each position of its sequence."""
        self.device = device
        self._previous_rows = _previous_rows(spans)
        starts, ends, parents, heights = _segments(self._previous_rows)
        self._starts = starts
        self._ends = ends
        numbers = np.arange(len(starts))
        self.num_segments = len(starts)
        self.num_forks = int(np.count_nonzero(heights))
        self.max_span_tokens = int((ends - starts).max())
        boundaries = [0, *(np.flatnonzero(np.diff(heights)) + 1).tolist(), len(starts)]
        self.levels = [slice(first, end) for first, end in pairwise(boundaries)]

        children = np.flatnonzero(parents != NO_SLOT)
        children = children[np.argsort(parents[children], kind="stable")]
        child_starts = np.searchsorted(parents[children], np.arange(len(starts) + 1))
        chunks_per_segment = -(-(ends - starts) // CHUNK_TOKENS)
        first_chunks = np.cumsum(chunks_per_segment) - chunks_per_segment
        chunk_segments = np.repeat(numbers, chunks_per_segment)
        chunk_indices = np.arange(len(chunk_segments)) - first_chunks[chunk_segments]

        def int32(values: np.ndarray) -> Tensor:
            return to_device(values.astype(np.int32), device)

        destinations = np.where(heights > 0, numbers, NO_SLOT)
        self.segments = StateSpans(int32(starts), int32(ends), int32(parents), int32(destinations))
        # Segment i has the children from entry child_starts[i] up to entry child_starts[i + 1].
        self.children = int32(children)
        self.child_starts = int32(child_starts)
        self.first_chunks = int32(first_chunks)  # a segment's chunks have consecutive numbers
        self.chunk_segments = int32(chunk_segments)
        self.chunk_starts = int32(starts[chunk_segments] + chunk_indices * CHUNK_TOKENS)
        self._window_rows: dict[int, Tensor] = {}
        self._window_reads: dict[int, WindowReads] = {}

    def level_spans(self) -> list[StateSpans]:
        """Return the segments of each level, in the order in which they must run."""
        return [StateSpans(*(column[level] for column in self.segments)) for level in self.levels]

    def window_rows(self, size: int) -> Tensor:
        """Return the `size` rows before each segment, oldest first, or NO_ROW: [segments, size]."""
        if size not in self._window_rows:
            self._window_rows[size] = to_device(self._rows_before(size), self.device)
        return self._window_rows[size]

    def window_reads(self, size: int) -> WindowReads:
        """Return how a convolution of `size` + 1 taps, oldest first, reads those rows."""
        if size not in self._window_reads:
            # With its tap j, a segment's row i reads entry i + j of the segment's window.
            offsets, entries = np.triu_indices(size)
            readers = self._starts[:, None] + offsets
            taps = np.broadcast_to(entries - offsets, readers.shape)
            read_rows = self._rows_before(size)[:, entries]
            exists = (readers < self._ends[:, None]) & (read_rows != NO_ROW)
            rows, targets = np.unique(read_rows[exists], return_inverse=True)
            columns = (readers[exists], taps[exists], targets, rows)
            self._window_reads[size] = WindowReads(*(to_device(c, self.device) for c in columns))
        return self._window_reads[size]

    def _rows_before(self, size: int) -> np.ndarray:
        window = np.empty((self.num_segments, size), np.int64)
        rows = self._starts
        for entry in reversed(range(size)):
            rows = np.where(rows == NO_ROW, NO_ROW, self._previous_rows[rows])
            window[:, entry] = rows
        return window


def _previous_rows(spans: Sequence[Span]) -> np.ndarray:
    """Return, for each row, the row of the token before it in its sequence."""
    previous_rows = []
    for span in spans:
        rows = np.concatenate([[NO_ROW], span.pages]).astype(np.int64)
        previous_rows.append(rows[span.start : span.start + span.num_tokens])
    return np.concatenate(previous_rows)


def _segments(previous_rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each segment's first row, end, parent and height above its leaves, highest first."""
    jumps = np.flatnonzero(previous_rows != np.arange(len(previous_rows)) - 1)
    starts = np.unique([0, *jumps, *(previous_rows[jumps] + 1)])
    ends = np.append(starts[1:], len(previous_rows))
    # NO_ROW lies before the first segment, so a root's parent comes out as -1, which is NO_SLOT.
    parents = np.searchsorted(starts, previous_rows[starts], side="right") - 1
    heights = np.zeros_like(starts)
    for segment in reversed(np.flatnonzero(parents != NO_SLOT)):
        parent = parents[segment]
        heights[parent] = max(heights[parent], heights[segment] + 1)
    # Within a level the longest come first, so that a device does not end on a long one.
    order = np.lexsort((starts - ends, -heights))
    parents = np.where(parents == NO_SLOT, NO_SLOT, np.argsort(order)[parents])
    return starts[order], ends[order], parents[order], heights[order]

"""Guess a sequence's next tokens from what followed the longest match of its last ones.

The texts lie in one corpus of token ids, which begins with a GAP and has one after each text. A
sequence's row of `ranges` has three indices into it: the start and the stop of the part to search,
and the end of the sequence's own text. Of equally long matches, the first is taken.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.sizes import next_power_of_2

GAP = -1  # stands for no token, and matches nothing
MAX_MATCH = 8  # a longer match counts as this long
_MAX_RANGE = tl.constexpr(1 << 24)
_BLOCK = 1024


@triton.jit
def _find_drafts_kernel(
    corpus_ptr, ranges_ptr, drafts_ptr, lengths_ptr,
    DEPTH: tl.constexpr, BLOCK_DEPTH: tl.constexpr, MAX_MATCH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Search one sequence's range. Its match's length and place are packed into one score."""
    row = tl.program_id(0)
    start = tl.load(ranges_ptr + 3 * row)
    stop = tl.load(ranges_ptr + 3 * row + 1)
    end = tl.load(ranges_ptr + 3 * row + 2)
    scores = tl.zeros((BLOCK,), tl.int32)
    for first in range(start, stop, BLOCK):
        places = first + tl.arange(0, BLOCK)  # of the token that follows a match
        matches = tl.load(corpus_ptr + places, places < stop, -1) >= 0
        lengths = tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(1, MAX_MATCH + 1):
            own = tl.load(corpus_ptr + tl.maximum(end - back, 0))
            other = tl.load(corpus_ptr + tl.maximum(places - back, 0), places < stop, -1)
            matches = matches & (other == own) & (other >= 0)
            lengths += matches.to(tl.int32)
        scores = tl.maximum(scores, tl.where(lengths > 0, lengths * _MAX_RANGE + stop - places, 0))
    score = tl.max(scores)
    offsets = tl.arange(0, BLOCK_DEPTH)
    following = stop - score % _MAX_RANGE + offsets
    drafts = tl.load(corpus_ptr + following, following < stop, -1)
    num_drafts = tl.min(tl.where(drafts < 0, offsets, BLOCK_DEPTH))
    drafts = tl.where(offsets < num_drafts, drafts, -1)
    tl.store(drafts_ptr + row * DEPTH + offsets, drafts, offsets < DEPTH)
    tl.store(lengths_ptr + row, score // _MAX_RANGE)


def find_drafts(corpus: Tensor, ranges: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """Return the drafts [B, depth] for `ranges` [B, 3], and the lengths [B] of their matches.

    All are int32. Drafts end with their text, and are padded with GAP.
    """
    drafts = corpus.new_empty(len(ranges), depth)
    lengths = corpus.new_empty(len(ranges))
    _find_drafts_kernel[(len(ranges),)](
        corpus, ranges, drafts, lengths, depth, next_power_of_2(depth), MAX_MATCH, _BLOCK
    )
    return drafts, lengths


def find_drafts_torch(corpus: Tensor, ranges: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """Compute `find_drafts` on the host, for all sequences' candidates at once."""
    tokens = corpus.cpu().numpy()
    starts, stops, ends = ranges.cpu().numpy().T
    found = [
        start + 1 + np.flatnonzero(tokens[start:stop][:-1] == tokens[end - 1])
        for start, stop, end in zip(starts.tolist(), stops.tolist(), ends.tolist(), strict=True)
    ]
    rows = np.repeat(np.arange(len(found)), [len(places) for places in found])
    places = np.concatenate(found)
    matches = tokens[places] != GAP
    best_places = stops.copy()
    lengths = np.zeros_like(stops)
    for back in range(1, MAX_MATCH + 1):
        other = tokens[places - back]
        matches &= (other == tokens[ends[rows] - back]) & (other != GAP)
        rows = rows[matches]
        places = places[matches]
        matches = matches[matches]
        if not len(rows):
            break
        matched_rows, first = np.unique(rows, return_index=True)
        best_places[matched_rows] = places[first]
        lengths[matched_rows] = back

    following = best_places[:, None] + np.arange(depth)
    drafts = tokens[np.where(following < stops[:, None], following, 0)]
    drafts[np.logical_or.accumulate(drafts == GAP, 1)] = GAP
    return torch.from_numpy(drafts).to(corpus.device), torch.from_numpy(lengths).to(corpus.device)

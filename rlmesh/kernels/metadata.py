"""Which keys each query of a packed batch attends to, with a paged KV cache or in training."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlmesh.kernels.devices import to_device
from rlmesh.kernels.sizes import cdiv


class Span(NamedTuple):
    """Query tokens that are consecutive both in the batch and in their sequence."""

    start: int  # the first token's position in its sequence
    num_tokens: int
    pages: Sequence[int] | np.ndarray  # the sequence's block table, from position 0 on


def positions_of(spans: Sequence[Span]) -> np.ndarray:
    """Return the position of each of the spans' tokens, as int32."""
    return np.concatenate(
        [np.arange(s.start, s.start + s.num_tokens) for s in spans], dtype=np.int32
    )


class SharedPrefix(NamedTuple):
    """Whole key blocks that neighbouring decoding sequences begin with, and that are read once."""

    # [tiles, 3], int32, for each run of tokens that share: its first token, its number of tokens,
    # and the start of its first token's page list. Padding has no tokens.
    tiles: Tensor
    num_blocks: Tensor  # [T], int32: the blocks that each token shares with the rest of its tile


@dataclass(frozen=True)
class AttentionMetadata:
    """Tells the attention kernels where each span's queries and keys are.

    A span's key at position p is in row `pages[p // page_size] * page_size + p % page_size` of k.
    On the generator, those rows are the slots of the paged KV cache. On the trainer, they are the
    batch's own tokens, as pages of size 1, so that a group's samples can share their prompt's rows.

    For each KV head, the queries are cut into tiles. A tile's rows are (token, query head) pairs:
    with G query heads to a KV head, row r is head r % G of token r // G.
    """

    positions: Tensor  # [T], int32
    pages: Tensor  # the spans' page lists, concatenated, int32
    page_size: int
    tiles: Tensor  # [tiles, 3], int32: first row, number of rows, start of the span's page list
    tile_rows: int
    num_queries_per_kv: int  # the G for which `tiles` were cut
    spans: list[tuple[int, int, int]]  # first token, number of tokens, start of the page list
    # [T], int32, for the backward pass: exactly the tokens in range(t, readers_end[t]) read key t.
    readers_end: Tensor | None = None

    # The rest are hints for speed, which a kernel may ignore.
    shared_prefix: SharedPrefix | None = None
    max_seq_len: int = 0  # unless it is 0, every span is one token with at most this many keys
    common_prefix_len: int = 0  # this many keys at the batch's start are read up to its end

    _other_tiles: dict[tuple[int, int], Tensor] = field(default_factory=dict, compare=False)
    _key_block_orders: dict[int, Tensor] = field(default_factory=dict, compare=False)

    @staticmethod
    def of(
        spans: Sequence[Span],
        page_size: int,
        num_queries_per_kv: int,
        tile_rows: int,
        device: torch.device,
    ) -> "AttentionMetadata":
        """Return the metadata of a batch that consists of these spans, in order."""
        span_offsets = []
        first_token = 0
        page_start = 0
        for span in spans:
            if span.num_tokens:
                span_offsets.append((first_token, span.num_tokens, page_start))
            first_token += span.num_tokens
            page_start += len(span.pages)
        pages = np.concatenate([span.pages for span in spans])
        return AttentionMetadata(
            positions=to_device(positions_of(spans), device),
            pages=to_device(np.array(pages, np.int32), device),
            page_size=page_size,
            tiles=_cut_tiles(span_offsets, num_queries_per_kv, tile_rows, device),
            tile_rows=tile_rows,
            num_queries_per_kv=num_queries_per_kv,
            spans=span_offsets,
        )

    @cached_property
    def span_ends(self) -> Tensor:
        """For each token, the token after the last one of its span: [T], int32."""
        first_tokens, num_tokens, _ = np.array(self.spans, np.int32).T
        return to_device(np.repeat(first_tokens + num_tokens, num_tokens), self.positions.device)

    def tiles_for(self, num_queries_per_kv: int, tile_rows: int) -> Tensor:
        """Return the tiles for a layer with other heads, or for a kernel with another tile height.

        Each kind is cut once, so a CUDA graph finds what the run before its capture has made.
        """
        kind = (num_queries_per_kv, tile_rows)
        if kind == (self.num_queries_per_kv, self.tile_rows):
            return self.tiles
        if kind not in self._other_tiles:
            self._other_tiles[kind] = _cut_tiles(self.spans, *kind, self.tiles.device)
        return self._other_tiles[kind]

    def num_common_blocks(self, block_size: int) -> int:
        """Count the whole blocks of keys that hold a part of the common prefix."""
        return min(cdiv(self.common_prefix_len, block_size), len(self.positions) // block_size)

    def key_block_order(self, block_size: int) -> Tensor:
        """Return the blocks of keys as int32: the common ones, and then those read the longest.

        A prompt's block has many times the readers of a sample's, and must not be begun last.
        """
        if block_size not in self._key_block_orders:
            assert self.readers_end is not None
            padded = F.pad(self.readers_end, (0, -len(self.readers_end) % block_size))
            starts = torch.arange(0, len(padded), block_size, device=padded.device)
            num_readers = padded.view(-1, block_size).amax(1) - starts
            num_readers[: self.num_common_blocks(block_size)] = len(padded) + 1
            order = num_readers.argsort(descending=True, stable=True)
            self._key_block_orders[block_size] = order.int()
        return self._key_block_orders[block_size]


def _cut_tiles(
    spans: list[tuple[int, int, int]], num_queries_per_kv: int, tile_rows: int, device: torch.device
) -> Tensor:
    tiles = []
    for first_token, num_tokens, page_start in spans:
        end_row = (first_token + num_tokens) * num_queries_per_kv
        for row in range(first_token * num_queries_per_kv, end_row, tile_rows):
            tiles.append((row, min(tile_rows, end_row - row), page_start))
    return to_device(np.array(tiles, np.int32), device)

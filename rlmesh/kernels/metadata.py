"""Which keys each query of a packed batch attends to, the same record for cache and training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def on_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the device, so that Python can stay ahead of it."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """x[rows], but with a gradient that is summed in a fixed order."""
    return F.embedding(rows, x.flatten(1)).unflatten(-1, x.shape[1:])


class Span(NamedTuple):
    """Tokens that are consecutive both in the batch and in their sequence."""

    start: int  # position of the first in its sequence
    num_tokens: int
    pages: Sequence[int] | np.ndarray  # where the sequence's keys lie, from position 0 on


class SharedPrefix(NamedTuple):
    """Whole blocks of keys at the start of neighbouring one-token spans, to be read only once."""

    tiles: Tensor  # as a layout's, each over the spans that share; a spare tile has no rows
    num_blocks: Tensor  # [T], int32: how many each token shares with the others in its tile


@dataclass(frozen=True)
class AttentionMetadata:
    """A span's key at position p is in row `pages[p // page_size] * page_size + p % page_size`.

    The generator's rows are slots of its paged cache. The trainer's are the batch's own rows, as
    pages of one token, so that the samples of a group can name the same prompt rows.

    Queries are cut into tiles for each KV head. A tile's rows are (token, query head) pairs: with
    G query heads to a KV head, row r is head r % G of token r // G.
    """

    positions: Tensor  # [T], int32
    pages: Tensor  # the spans' page lists, end to end, int32
    page_size: int
    tiles: Tensor  # [tiles, 3], int32: first row, number of rows, start of the span's page list
    tile_rows: int
    spans: list[tuple[int, int, int]]  # first token, number of tokens, start of the page list
    # [T], int32, for gradients: key t is read by the tokens from t up to here, and by no others.
    readers_end: Tensor | None = None
    shared_prefix: SharedPrefix | None = None  # a hint for speed, which a kernel may ignore
    max_seq_len: int = 0  # another, unless 0: every span is one token, with at most so many keys
    common_prefix_len: int = 0  # another: so many first keys are read up to the batch's end

    @staticmethod
    def of(
        spans: Sequence[Span], page_size: int, group: int, tile_rows: int, device: torch.device
    ) -> "AttentionMetadata":
        """Lay `spans` end to end. `group` is the number of query heads to a KV head."""
        tiles, places = [], []
        row = page_start = 0
        for span in spans:
            end = row + span.num_tokens * group
            tiles += [(r, min(tile_rows, end - r), page_start) for r in range(row, end, tile_rows)]
            places += [(row // group, span.num_tokens, page_start)] if span.num_tokens else []
            row, page_start = end, page_start + len(span.pages)
        positions = np.concatenate([np.arange(s.start, s.start + s.num_tokens) for s in spans])
        pages = np.concatenate([span.pages for span in spans])
        arrays = [on_device(np.array(x, np.int32), device) for x in (positions, pages, tiles)]
        return AttentionMetadata(arrays[0], arrays[1], page_size, arrays[2], tile_rows, places)

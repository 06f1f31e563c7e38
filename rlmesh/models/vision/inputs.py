"""Where the image tokens are in a sequence, and the positions that M-RoPE gives its tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rlmesh.kernels.devices import to_device
from rlmesh.kernels.metadata import Span
from rlmesh.types import Image


class ImageSlice(NamedTuple):
    """An image's features from `first_feature` on, which replace the embeddings at `rows`."""

    image: Image
    first_feature: int
    rows: np.ndarray


class SpanImages(NamedTuple):
    """The image inputs of one span of a sequence, with rows counted from the span's start."""

    slices: list[ImageSlice]
    mrope_positions: np.ndarray  # [tokens, 3]: time, height, width


class ImagePositions:
    """The positions of a sequence's images.

    The images fill the sequence's first image tokens, in order. Any later ones count as text.
    """

    def __init__(self, tokens: Sequence[int] | np.ndarray, images: Sequence[Image]) -> None:
        image_tokens = np.flatnonzero(np.asarray(tokens) == images[0].token)
        ends = np.cumsum([image.tokens.count(image.token) for image in images])
        # Each image, with the positions of its tokens in the sequence.
        self.images = list(zip(images, np.split(image_tokens, ends), strict=False))

        # The table reaches to the token after the last image. Later positions only count up.
        last_image_token = image_tokens[ends[-1] - 1]
        table = _text_positions(np.arange(last_image_token + 2))
        for image, positions in self.images:
            if image.grid is not None:
                rows, columns = np.divmod(np.arange(len(positions)), image.grid[1])
                offsets = np.column_stack([np.zeros_like(rows), rows, columns])
                table[positions] = table[positions[0]] + offsets
                # An image advances the position by its longer side, not by its number of tokens.
                table[positions[-1] + 1 :] -= len(positions) - max(image.grid)
        self._mrope_table = table

    def for_span(self, start: int, stop: int) -> SpanImages:
        """Return the image inputs of the tokens from `start` up to `stop`."""
        slices = []
        for image, positions in self.images:
            inside = positions[(start <= positions) & (positions < stop)]
            if len(inside):
                first_feature = int((positions < start).sum())
                slices.append(ImageSlice(image, first_feature, inside - start))
        positions = np.arange(start, stop)
        clamped = np.minimum(positions, len(self._mrope_table) - 1)
        return SpanImages(slices, self._mrope_table[clamped] + _text_positions(positions - clamped))


def image_inputs(
    spans: Sequence[Span], span_images: Sequence[SpanImages | None], device: torch.device
) -> dict[str, Any]:
    """Return the image fields of the `ForwardBatch` that packs these spans, as keywords."""
    if not any(span_images):
        return {}
    slices = []
    positions = []
    first_row = 0
    for span, images in zip(spans, span_images, strict=True):
        if images is None:
            images = SpanImages([], _text_positions(span.start + np.arange(span.num_tokens)))
        slices += [part._replace(rows=part.rows + first_row) for part in images.slices]
        positions.append(images.mrope_positions)
        first_row += span.num_tokens
    return {"images": slices, "mrope_positions": to_device(np.concatenate(positions), device)}


def _text_positions(positions: np.ndarray) -> np.ndarray:
    """Return the M-RoPE positions [tokens, 3] of text, which are the same on all three axes."""
    return positions[:, None].repeat(3, 1)

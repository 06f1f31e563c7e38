"""Where images stand in a sequence, and the positions that RoPE gives its tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rlmesh.kernels.metadata import Span, on_device
from rlmesh.types import Image


class Part(NamedTuple):
    """An image's features from `first` on, which replace the embeddings at `rows`."""

    image: Image
    first: int
    rows: np.ndarray


class SpanImages(NamedTuple):
    """Of one span."""

    parts: list[Part]
    mrope_positions: np.ndarray  # [tokens, 3]: in time, by row and by column


class ImagePositions:
    """A sequence's images. They take the first of its image tokens: any later ones are text."""

    def __init__(self, tokens: Sequence[int] | np.ndarray, images: Sequence[Image]) -> None:
        found = np.flatnonzero(np.asarray(tokens) == images[0].token)
        ends = np.cumsum([image.tokens.count(image.token) for image in images])
        self.places = list(zip(images, np.split(found, ends), strict=False))
        self._rotary = _alike(np.arange(found[ends[-1] - 1] + 2))  # up to the token after them
        for image, places in self.places:
            if image.grid is not None:
                rows, columns = np.divmod(np.arange(len(places)), image.grid[1])
                self._rotary[places] = self._rotary[places[0]] + np.c_[0 * rows, rows, columns]
                self._rotary[places[-1] + 1 :] -= len(places) - max(image.grid)

    def for_span(self, start: int, stop: int) -> SpanImages:
        parts = [
            Part(image, int((places < start).sum()), inside - start)
            for image, places in self.places
            if len(inside := places[(start <= places) & (places < stop)])
        ]
        positions = np.arange(start, stop)
        known = np.minimum(positions, len(self._rotary) - 1)
        return SpanImages(parts, self._rotary[known] + _alike(positions - known))


def image_inputs(
    spans: Sequence[Span], visuals: Sequence[SpanImages | None], device: torch.device
) -> dict[str, Any]:
    """The fields of a `Batch` of those spans."""
    if not any(visuals):
        return {}
    parts, rotary, row = [], [], 0
    for span, visual in zip(spans, visuals, strict=True):
        visual = visual or SpanImages([], _alike(span.start + np.arange(span.num_tokens)))
        parts += [part._replace(rows=part.rows + row) for part in visual.parts]
        rotary.append(visual.mrope_positions)
        row += span.num_tokens
    return {"images": parts, "mrope_positions": on_device(np.concatenate(rotary), device)}


def _alike(positions: np.ndarray) -> np.ndarray:
    return positions[:, None].repeat(3, 1)

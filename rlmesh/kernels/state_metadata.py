"""Where each span of a packed batch finds and leaves the state of a recurrent layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmesh.kernels.devices import to_device

NO_SLOT = -1  # as a source, the state is zero; as a destination, the state is dropped


class StateSpans(NamedTuple):
    """Spans that may lie anywhere in a batch, and can all run at once. Each is int32 [spans]."""

    starts: Tensor  # the first row
    ends: Tensor  # the row after the last
    sources: Tensor
    destinations: Tensor


@dataclass(frozen=True)
class StateMetadata:
    """Tells a recurrent kernel which rows each span has, and which slots hold its state.

    A state is a tuple of tensors `[slots, ...]`, and is valid after any position. The spans of a
    batch run in no particular order. Several may have one source, and a span may have its source as
    its destination, but no span's destination may be another's source or destination.

    The kernels read the tensors on the device, so a CUDA graph's may be refilled in place. A
    padding row is a span of one token with `NO_SLOT` for both.
    """

    span_starts: Tensor  # [spans + 1], int32: span i has the rows from entry i up to entry i + 1
    sources: Tensor  # [spans], int32: the slot with the state before the span's first token
    destinations: Tensor  # [spans], int32: the slot for the state after its last token
    max_span_tokens: int = 1  # a hint for speed

    @staticmethod
    def of(
        num_tokens: Sequence[int],
        sources: Sequence[int],
        destinations: Sequence[int],
        device: torch.device,
    ) -> "StateMetadata":
        """Return the metadata of a batch that consists of spans of these lengths, none empty."""
        return StateMetadata(
            span_starts=to_device(np.cumsum([0, *num_tokens], dtype=np.int32), device),
            sources=to_device(np.array(sources, np.int32), device),
            destinations=to_device(np.array(destinations, np.int32), device),
            max_span_tokens=max(num_tokens),
        )

    @property
    def spans(self) -> StateSpans:
        """The spans, as the kernels take them."""
        starts = self.span_starts
        return StateSpans(starts[:-1], starts[1:], self.sources, self.destinations)

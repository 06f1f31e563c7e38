"""Pack a micro-batch without padding. Each trajectory shares its beginning with the one before."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from rlmesh.kernels.metadata import AttentionMetadata, Span, on_device
from rlmesh.models.decoder import Decoder, ForwardBatch
from rlmesh.models.vision.inputs import ImagePositions, SpanImages, image_inputs
from rlmesh.trainer.batching import added_positions
from rlmesh.types import Trajectory


def pack(trajectories: Sequence[Trajectory], decoder: Decoder) -> tuple[ForwardBatch, Tensor]:
    """One forward pass whose outputs predict the sampled tokens, and those tokens."""
    spans: list[Span] = []
    visuals: list[SpanImages | None] = []
    tokens, outputs = [], []
    readers_end = np.empty(sum(t.last_sampled for t in trajectories), np.int32)
    rows, end = np.arange(0), 0
    for index, trajectory in enumerate(trajectories):
        added = added_positions(trajectories, index)
        rows = np.concatenate(
            [rows[: added.start], np.arange(end, end + len(added))]
        )  # by position
        spans.append(Span(added.start, len(added), rows))
        tokens.append(trajectory.tokens[added.start : added.stop])
        shown = ImagePositions(trajectory.tokens, trajectory.images) if trajectory.images else None
        visuals.append(shown.for_span(added.start, added.stop) if shown else None)
        end += len(added)
        readers_end[rows] = end
        outputs.append(rows[trajectory.sampled - 1])  # a row predicts the token after it

    def joined(arrays: list[np.ndarray]) -> Tensor:
        return on_device(np.concatenate(arrays), decoder.device)

    layout = AttentionMetadata.of(
        spans, 1, decoder.num_queries_per_kv, decoder.kernels.tile_rows, decoder.device
    )
    common_prefix_len = int((rows == np.arange(len(rows))).sum())
    layout = replace(
        layout, readers_end=joined([readers_end[:end]]), common_prefix_len=common_prefix_len
    )
    targets = joined([trajectory.tokens[trajectory.sampled] for trajectory in trajectories])
    visual = image_inputs(spans, visuals, decoder.device)
    return ForwardBatch(joined(tokens).long(), layout, joined(outputs), **visual), targets.long()

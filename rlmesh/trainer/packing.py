"""Pack a micro-batch without padding, and with shared prefixes computed only once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from rlmesh.kernels.devices import to_device
from rlmesh.kernels.metadata import AttentionMetadata, Span, positions_of
from rlmesh.kernels.state_tree import StateTree
from rlmesh.models.decoder import Decoder, ForwardBatch
from rlmesh.models.layers.block import StateCache
from rlmesh.models.vision.inputs import ImagePositions, SpanImages, image_inputs
from rlmesh.trainer.batching import added_positions
from rlmesh.types import Trajectory


def pack(trajectories: Sequence[Trajectory], decoder: Decoder) -> tuple[ForwardBatch, Tensor]:
    """Return a batch whose outputs predict the sampled tokens, and those tokens, the targets.

    Each trajectory reuses the rows of the prefix that it has in common with the one before it.
    """
    device = decoder.device
    spans: list[Span] = []
    span_images: list[SpanImages | None] = []
    input_ids = []
    logits_indices = []
    readers_end = np.empty(sum(t.last_sampled for t in trajectories), np.int32)
    rows = np.arange(0)  # the batch's row for each position of the current trajectory
    num_rows = 0
    for index, trajectory in enumerate(trajectories):
        added = added_positions(trajectories, index)
        rows = np.concatenate([rows[: added.start], np.arange(num_rows, num_rows + len(added))])
        num_rows += len(added)
        spans.append(Span(added.start, len(added), rows))
        input_ids.append(trajectory.tokens[added.start : added.stop])
        if trajectory.images:
            image_positions = ImagePositions(trajectory.tokens, trajectory.images)
            span_images.append(image_positions.for_span(added.start, added.stop))
        else:
            span_images.append(None)
        readers_end[rows] = num_rows
        logits_indices.append(rows[trajectory.sampled - 1])  # a row predicts the token after it

    def concatenate(arrays: list[np.ndarray]) -> Tensor:
        return to_device(np.concatenate(arrays), device)

    readers_end_on_device = to_device(readers_end[:num_rows], device)
    # The rows at the batch's start that even the last trajectory reads.
    common_prefix_len = int((rows == np.arange(len(rows))).sum())
    attn_metadata = {
        kind: replace(
            AttentionMetadata.of(spans, 1, kind.queries_per_kv, decoder.kernels.tile_rows, device),
            readers_end=readers_end_on_device,
            common_prefix_len=common_prefix_len,
        )
        for kind in decoder.attention_kinds
    }
    is_recurrent = any(isinstance(cache, StateCache) for cache in decoder.cache_specs())
    batch = ForwardBatch(
        input_ids=concatenate(input_ids).long(),
        positions=to_device(positions_of(spans), device),
        attn_metadata=attn_metadata,
        logits_indices=concatenate(logits_indices),
        state_metadata=StateTree(spans, device) if is_recurrent else None,
        **image_inputs(spans, span_images, device),
    )
    targets = concatenate([trajectory.tokens[trajectory.sampled] for trajectory in trajectories])
    return batch, targets.long()

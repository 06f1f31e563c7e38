"""Pack a micro-batch's sequences end to end, with shared prefixes computed only once."""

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

_WARM_UP_TOKENS = 256


def warm_up_batch(max_context: int) -> list[Trajectory]:
    """Return two made-up samples of one prompt, whose passes load or compile the usual kernels."""
    length = min(max_context, _WARM_UP_TOKENS)
    is_sampled = np.arange(length) >= length // 2
    logprobs = np.where(is_sampled, 0, np.nan).astype(np.float32)
    return [Trajectory(is_sampled.astype(np.int32) * token, logprobs) for token in (1, 2)]


def pack(trajectories: Sequence[Trajectory], decoder: Decoder) -> tuple[ForwardBatch, Tensor]:
    """Return a batch whose outputs predict the sampled tokens, and those tokens, the targets.

    Each trajectory reuses the rows of the prefix that it has in common with the one before it.
    Rows that nothing reads round the batch up to a size that the kernels multiply in one launch.
    """
    device = decoder.device
    row_multiple = decoder.kernels.row_multiple
    spans: list[Span] = []
    span_images: list[SpanImages | None] = []
    input_ids = []
    logits_indices = []
    max_rows = sum(trajectory.last_sampled for trajectory in trajectories)
    readers_end = np.empty(max_rows + row_multiple(max_rows), np.int32)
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

    # The rows at the batch's start that even the last trajectory reads.
    common_prefix_len = int((rows == np.arange(len(rows))).sum())

    longest = max(trajectory.last_sampled for trajectory in trajectories)
    num_padding = -num_rows % row_multiple(num_rows)
    for length in np.diff([*range(0, num_padding, longest), num_padding]).tolist():
        spans.append(Span(0, length, np.arange(num_rows, num_rows + length)))
        input_ids.append(np.zeros(length, np.int32))
        span_images.append(None)
        readers_end[num_rows : num_rows + length] = num_rows + length
        num_rows += length

    def concatenate(arrays: list[np.ndarray]) -> Tensor:
        return to_device(np.concatenate(arrays), device)

    readers_end_on_device = to_device(readers_end[:num_rows], device)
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

"""Trajectories into micro-batches, where each shares its beginning with the one before."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from torch import Tensor

from rlmesh.kernels.metadata import AttentionMetadata, Span, on_device
from rlmesh.models.decoder import Decoder, ForwardBatch
from rlmesh.models.vision.inputs import Shown, Visual, visual_inputs
from rlmesh.types import Trajectory


def added_positions(trajectories: Sequence[Trajectory], index: int) -> range:
    """Those of a trajectory's inputs that it does not share with the one before.

    What is shared may be a system message, a group's prompt, or some of an answer too. The last
    sampled token is only ever a target.
    """
    this, last = trajectories[index], trajectories[index - 1]
    length = min(this.sampled[-1], last.sampled[-1]) if index else 0
    differs = this.tokens[:length] != last.tokens[:length]
    if this.images != last.images:
        differs |= this.tokens[:length] == (this.images or last.images)[0].token
    return range(differs.argmax() if differs.any() else length, this.sampled[-1])


def microbatches(trajectories: Sequence[Trajectory], max_tokens: int) -> Iterator[slice]:
    """Runs of at most `max_tokens` rows, and as many targets. A longer sequence goes alone."""
    start = num_rows = num_targets = 0
    for index, trajectory in enumerate(trajectories):
        alone = int(trajectory.sampled[-1])
        added = len(added_positions(trajectories, index))
        num_targets += len(trajectory.sampled)
        if index > start and max(num_rows + added, num_targets) > max_tokens:
            yield slice(start, index)
            start, num_rows, num_targets, added = index, 0, len(trajectory.sampled), alone
        num_rows += added
    if trajectories:
        yield slice(start, len(trajectories))


def deal(trajectories: Sequence[Trajectory], max_tokens: int, num_ranks: int) -> list[list[slice]]:
    """Each data-parallel rank's micro-batches: consecutive shares of about equally many rows."""
    rows = np.array([len(added_positions(trajectories, n)) for n in range(len(trajectories))])
    middles = rows.cumsum() - rows / 2
    edges = [
        0,
        *np.searchsorted(middles, rows.sum() * np.arange(1, num_ranks) / num_ranks),
        len(rows),
    ]
    return [
        [
            slice(first + part.start, first + part.stop)
            for part in microbatches(trajectories[first:end], max_tokens)
        ]
        for first, end in pairwise(map(int, edges))
    ]


def pack(trajectories: Sequence[Trajectory], decoder: Decoder) -> tuple[ForwardBatch, Tensor]:
    """One forward pass whose outputs predict the sampled tokens, and those tokens."""
    spans: list[Span] = []
    visuals: list[Visual | None] = []
    tokens, outputs = [], []
    readers_end = np.empty(sum(int(t.sampled[-1]) for t in trajectories), np.int32)
    rows, end = np.arange(0), 0
    for index, trajectory in enumerate(trajectories):
        added = added_positions(trajectories, index)
        rows = np.concatenate(
            [rows[: added.start], np.arange(end, end + len(added))]
        )  # by position
        spans.append(Span(added.start, len(added), rows))
        tokens.append(trajectory.tokens[added.start : added.stop])
        shown = Shown(trajectory.tokens, trajectory.images) if trajectory.images else None
        visuals.append(shown.between(added.start, added.stop) if shown else None)
        end += len(added)
        readers_end[rows] = end
        outputs.append(rows[trajectory.sampled - 1])  # a row predicts the token after it

    def joined(arrays: list[np.ndarray]) -> Tensor:
        return on_device(np.concatenate(arrays), decoder.device)

    layout = AttentionMetadata.of(
        spans, 1, decoder.group, decoder.kernels.tile_rows, decoder.device
    )
    common_keys = int((rows == np.arange(len(rows))).sum())
    layout = replace(layout, readers_end=joined([readers_end[:end]]), common_keys=common_keys)
    targets = joined([trajectory.tokens[trajectory.sampled] for trajectory in trajectories])
    visual = visual_inputs(spans, visuals, decoder.device)
    return ForwardBatch(joined(tokens).long(), layout, joined(outputs), **visual), targets.long()

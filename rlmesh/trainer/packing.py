"""Trajectories into micro-batches, where neighbours with one prompt share its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from torch import Tensor

from rlmesh.contracts import Trajectory
from rlmesh.kernels.layout import Layout, Span, on_device
from rlmesh.models.decoder import Batch, Decoder


def _prompt(trajectory: Trajectory) -> np.ndarray:
    return trajectory.tokens[: trajectory.sampled[0]]


def _rest(trajectory: Trajectory) -> np.ndarray:
    """The inputs after the prompt. The last sampled token is only ever a target."""
    return trajectory.tokens[trajectory.sampled[0] : trajectory.sampled[-1]]


def _shares_prompt(trajectories: Sequence[Trajectory], index: int) -> bool:
    return index > 0 and np.array_equal(
        _prompt(trajectories[index - 1]), _prompt(trajectories[index])
    )


def added_positions(trajectories: Sequence[Trajectory], index: int) -> range:
    """Those of a trajectory's inputs that it does not share with the one before."""
    sampled = trajectories[index].sampled
    return range(sampled[0] if _shares_prompt(trajectories, index) else 0, sampled[-1])


def microbatches(trajectories: Sequence[Trajectory], max_tokens: int) -> Iterator[slice]:
    """Cut the batch into runs of at most `max_tokens` rows. A longer sequence goes alone."""
    start = num_rows = 0
    for index, trajectory in enumerate(trajectories):
        alone = int(trajectory.sampled[-1])
        added = len(added_positions(trajectories, index))
        if index > start and num_rows + added > max_tokens:
            yield slice(start, index)
            start, num_rows, added = index, 0, alone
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


def pack(trajectories: Sequence[Trajectory], decoder: Decoder) -> tuple[Batch, Tensor]:
    """One forward pass whose outputs predict the sampled tokens, and those tokens."""
    spans: list[Span] = []
    tokens, outputs = [], []
    readers_end = np.empty(sum(int(t.sampled[-1]) for t in trajectories), np.int32)
    end = 0
    for index, trajectory in enumerate(trajectories):
        prompt, rest = _prompt(trajectory), _rest(trajectory)
        if not _shares_prompt(trajectories, index):
            prompt_rows = np.arange(end, end + len(prompt))
            spans.append(Span(0, len(prompt), prompt_rows))
            tokens.append(prompt)
            end += len(prompt)
        rows = np.concatenate([prompt_rows, np.arange(end, end + len(rest))])  # by position
        spans.append(Span(len(prompt), len(rest), rows))
        tokens.append(rest)
        end += len(rest)
        readers_end[rows] = end
        outputs.append(rows[trajectory.sampled - 1])  # a row predicts the token after it

    def joined(arrays: list[np.ndarray]) -> Tensor:
        return on_device(np.concatenate(arrays), decoder.device)

    layout = Layout.of(spans, 1, decoder.group, decoder.kernels.tile_rows, decoder.device)
    layout = replace(layout, readers_end=joined([readers_end[:end]]))
    targets = joined([trajectory.tokens[trajectory.sampled] for trajectory in trajectories])
    return Batch(joined(tokens).long(), layout, joined(outputs)), targets.long()

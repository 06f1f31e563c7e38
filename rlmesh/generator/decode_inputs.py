"""The sequences that a decode loop goes on from, as arrays with a row for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlmesh.generator.request_state import RequestState
from rlmesh.generator.types import Limits
from rlmesh.types import Sampling


@dataclass(frozen=True)
class DecodeInputs:
    """They are gathered while the device still samples, and then advanced by what it sampled.

    The device so waits only for a few array operations, however many sequences there are.
    """

    tokens: np.ndarray  # [B], int64: each sequence's last
    positions: np.ndarray  # [B], int32: of those tokens
    num_left: np.ndarray  # [B]: the tokens that each may still sample
    page_tables: np.ndarray  # [pools, B, pages], int32
    uniforms: np.ndarray  # [B, n, 2], for the next n tokens
    rope_offsets: np.ndarray  # [B]: how far images have shifted M-RoPE
    state_slots: np.ndarray  # [B]
    sampling_ids: np.ndarray  # [B], into `samplings`
    samplings: list[Sampling]

    @staticmethod
    def of(states: Sequence[RequestState], limits: Limits) -> "DecodeInputs":
        """Gather the requests' inputs, with the noise for their pending tokens and one launch."""
        num_pools = len(states[0].page_tables)
        page_tables = np.zeros((num_pools, len(states), limits.pages_per_sequence), np.int32)
        num_uniforms = 2 * limits.max_new_tokens + limits.draft_tokens
        uniforms = np.zeros((len(states), num_uniforms, 2))
        num_left = []
        ids: dict[Sampling, int] = {}
        for row, state in enumerate(states):
            for pool, pages in enumerate(state.page_tables):
                page_tables[pool, row, : len(pages)] = pages
            unused = state.unused_uniforms
            uniforms[row, : len(unused)] = unused[:num_uniforms]
            num_left.append(len(unused))
        return DecodeInputs(
            tokens=np.array([state.tokens[-1] for state in states], np.int64),
            positions=np.array([len(state.tokens) - 1 for state in states], np.int32),
            num_left=np.array(num_left),
            page_tables=page_tables,
            uniforms=uniforms,
            rope_offsets=np.array([state.rope_offset for state in states]),
            state_slots=np.array([state.state_slot for state in states]),
            sampling_ids=np.array([ids.setdefault(s.request.sampling, len(ids)) for s in states]),
            samplings=list(ids),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def truncates(self) -> bool:
        """Tell whether any sequence uses top-k or top-p."""
        return any(self.samplings[index].truncates for index in np.unique(self.sampling_ids))

    def advanced(
        self, rows: np.ndarray, new_tokens: np.ndarray, counts: np.ndarray, num_uniforms: int
    ) -> "DecodeInputs":
        """Return these rows, each after the first `counts` [B] of its `new_tokens` [B, n]."""
        counts = counts[rows]
        windows = sliding_window_view(self.uniforms, num_uniforms, axis=1)
        return DecodeInputs(
            tokens=new_tokens[rows, counts - 1],
            positions=self.positions[rows] + counts.astype(np.int32),
            num_left=self.num_left[rows] - counts,
            page_tables=self.page_tables[:, rows],
            uniforms=windows[rows, counts].swapaxes(1, 2),
            rope_offsets=self.rope_offsets[rows],
            state_slots=self.state_slots[rows],
            sampling_ids=self.sampling_ids[rows],
            samplings=self.samplings,
        )

"""Attention through torch's FlexAttention, arranged so that it keeps its bits.

Keys are gathered into blocks at absolute positions, every span's queries start on a block's edge,
and the mask lists each block as partial, in order. So one kernel with pinned tiles does the same
work for a token in prefill, decoding and training.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental import _config as shapes_config
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rlmesh.kernels.attention import SMALL_TILE_ROWS, attention_torch
from rlmesh.kernels.metadata import AttentionMetadata, Span, on_device, take_rows

# The backward kernel on Hopper takes no smaller blocks. The forward one walks them in halves.
_BLOCK = 128
_KERNEL_OPTIONS = {"BACKEND": "TRITON", "fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64}


@dataclass(frozen=True)
class Blocks:
    """A layout in blocks. Rows past the end of a block's tokens repeat the last one."""

    layout: AttentionMetadata
    key_rows: Tensor  # [key blocks * _BLOCK]: rows of k and v
    key_starts: Tensor  # [key blocks]: the position of each one's first key
    query_tokens: Tensor  # [query blocks * _BLOCK]: rows of q
    token_queries: Tensor  # [T]: where each token is among those
    visits: list[Span]  # for each query block: its tokens, with its key blocks as their pages
    differentiable: bool

    @staticmethod
    def of(layout: AttentionMetadata) -> "Blocks":
        positions, pages = layout.positions.cpu().numpy(), layout.pages.cpu().numpy()
        within, page_size = np.arange(_BLOCK), layout.page_size
        numbers: dict[int, int] = {}  # a block's last row stands for all before it
        key_rows: list[np.ndarray] = []
        visits: list[Span] = []
        key_starts, query_tokens, token_queries = [], [], []
        for first, num_tokens, page_start in layout.spans:
            start, listed = int(positions[first]), []
            for key_start in range(0, start + num_tokens, _BLOCK):
                keys = np.minimum(key_start + within, start + num_tokens - 1)
                rows = pages[page_start + keys // page_size] * page_size + keys % page_size
                listed.append(numbers.setdefault(int(rows[-1]), len(numbers)))
                if len(numbers) > len(key_rows):
                    key_rows.append(rows)
                    key_starts.append(key_start)
            for offset in range(0, num_tokens, _BLOCK):
                count = min(_BLOCK, num_tokens - offset)
                token_queries.append(len(visits) * _BLOCK + within[:count])
                query_tokens.append(first + offset + np.minimum(within, count - 1))
                needed = (start + offset + count - 1) // _BLOCK + 1
                visits.append(Span(start + offset, count, listed[:needed]))

        def joined(arrays: list[Any]) -> Tensor:
            return on_device(np.concatenate(arrays), layout.pages.device)

        # A spare block of each kind: torch.compile would build another kernel for a count of 1.
        return Blocks(
            layout,
            key_rows=joined([*key_rows, key_rows[0]]),
            key_starts=joined([[*key_starts, 0]]),
            query_tokens=joined([*query_tokens, query_tokens[0]]),
            token_queries=joined(token_queries),
            visits=visits,
            differentiable=torch.is_grad_enabled(),
        )

    @cached_property
    def mask(self) -> BlockMask:
        lists = [visit.pages for visit in (*self.visits, self.visits[0])]
        # To list each key block's readers for the backward pass, it needs a column for each.
        width = len(self.key_starts) if self.differentiable else max(map(len, lists)) + 1
        indices = np.zeros((1, 1, len(lists), width), np.int32)
        for row, listed in enumerate(lists):
            indices[0, 0, row, : len(listed)] = listed
        device, starts = self.key_rows.device, self.key_starts
        positions = self.layout.positions[self.query_tokens]

        def is_past(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return starts[key // _BLOCK] + key % _BLOCK <= positions[query]

        return BlockMask.from_kv_blocks(
            torch.tensor([[list(map(len, lists))]], dtype=torch.int32, device=device),
            torch.from_numpy(indices).to(device),
            BLOCK_SIZE=_BLOCK,
            mask_mod=is_past,
            seq_lengths=(len(self.query_tokens), len(self.key_rows)),
            compute_q_blocks=self.differentiable,
        )


@cache
def _compiled() -> Callable[..., Any]:
    # Uncompiled, it ignores the block lists. With fullgraph, too many variants is an error instead.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    shapes_config.use_duck_shape = False  # or sizes that happen to be equal get their own variant
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def flex(q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float) -> Tensor:
    """As `attention.attention`, for a layout in blocks."""
    rows = (blocks.query_tokens, blocks.key_rows, blocks.key_rows)
    inputs = [
        take_rows(x, r)[None].transpose(1, 2).contiguous()
        for x, r in zip((q, k, v), rows, strict=True)
    ]
    options = {"scale": scale, "enable_gqa": True, "kernel_options": _KERNEL_OPTIONS}
    out = _compiled()(*inputs, block_mask=blocks.mask, **options)
    return take_rows(out[0].transpose(0, 1), blocks.token_queries)


def flex_torch(
    q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, scale: float, operands: torch.dtype
) -> Tensor:
    """FlexAttention has no backward pass on a CPU: the portable walk visits the same blocks."""
    layout = AttentionMetadata.of(
        blocks.visits, _BLOCK, q.shape[1] // k.shape[1], SMALL_TILE_ROWS, q.device
    )
    k, v = (take_rows(x.to(operands) if x.requires_grad else x, blocks.key_rows) for x in (k, v))
    return attention_torch(q, k, v, layout, scale, operands)

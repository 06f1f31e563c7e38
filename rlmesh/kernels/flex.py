"""Batch-invariant attention through torch's FlexAttention.

Keys are gathered into blocks at absolute positions, every span's queries start on a block's edge,
and the mask lists each block as partial, in order. So one kernel with pinned tile sizes does the
same arithmetic for a token in prefill, decoding and training.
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
from rlmesh.kernels.devices import to_device
from rlmesh.kernels.metadata import AttentionMetadata, Span
from rlmesh.kernels.ordered import gather_rows

# The backward kernel on Hopper takes no smaller blocks. The forward kernel visits them in halves.
_BLOCK = 128
_KERNEL_OPTIONS = {"BACKEND": "TRITON", "fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64}


@dataclass(frozen=True)
class FlexMetadata:
    """A batch's queries and keys in whole blocks. A block is padded by repeating its last token."""

    positions: Tensor  # [T]
    key_rows: Tensor  # [key blocks * _BLOCK]: rows of k and v
    key_starts: Tensor  # [key blocks]: the position of each block's first key
    query_tokens: Tensor  # [query blocks * _BLOCK]: rows of q
    token_queries: Tensor  # [T]: each token's index in `query_tokens`
    query_blocks: list[Span]  # each query block's tokens, with its key blocks as their pages
    differentiable: bool

    @staticmethod
    def of(metadata: AttentionMetadata) -> "FlexMetadata":
        """Arrange a batch in blocks. A key block that several spans share is stored once."""
        positions = metadata.positions.cpu().numpy()
        pages = metadata.pages.cpu().numpy()
        page_size = metadata.page_size
        in_block = np.arange(_BLOCK)
        block_ids: dict[int, int] = {}  # by a key block's last row, which determines all before it
        key_rows: list[np.ndarray] = []
        key_starts = []
        query_blocks: list[Span] = []
        query_tokens = []
        token_queries = []
        for first_token, num_tokens, page_start in metadata.spans:
            start = int(positions[first_token])
            key_blocks = []
            for key_start in range(0, start + num_tokens, _BLOCK):
                keys = np.minimum(key_start + in_block, start + num_tokens - 1)
                rows = pages[page_start + keys // page_size] * page_size + keys % page_size
                last_row = int(rows[-1])
                if last_row not in block_ids:
                    block_ids[last_row] = len(key_rows)
                    key_rows.append(rows)
                    key_starts.append(key_start)
                key_blocks.append(block_ids[last_row])
            for offset in range(0, num_tokens, _BLOCK):
                count = min(_BLOCK, num_tokens - offset)
                token_queries.append(len(query_blocks) * _BLOCK + in_block[:count])
                query_tokens.append(first_token + offset + np.minimum(in_block, count - 1))
                num_visible = (start + offset + count - 1) // _BLOCK + 1
                query_blocks.append(Span(start + offset, count, key_blocks[:num_visible]))

        def concatenate(arrays: list[Any]) -> Tensor:
            return to_device(np.concatenate(arrays), metadata.pages.device)

        # Add a dummy block of each kind: torch.compile would build another kernel for a count of 1.
        return FlexMetadata(
            positions=metadata.positions,
            key_rows=concatenate([*key_rows, key_rows[0]]),
            key_starts=concatenate([[*key_starts, 0]]),
            query_tokens=concatenate([*query_tokens, query_tokens[0]]),
            token_queries=concatenate(token_queries),
            query_blocks=query_blocks,
            differentiable=torch.is_grad_enabled(),
        )

    @cached_property
    def mask(self) -> BlockMask:
        """The causal block mask, which is built once and used by every layer."""
        kv_blocks = [block.pages for block in (*self.query_blocks, self.query_blocks[0])]
        kv_counts = [len(blocks) for blocks in kv_blocks]
        # To list each key block's queries for the backward pass, torch needs a column for each.
        num_columns = len(self.key_starts) if self.differentiable else max(kv_counts) + 1
        kv_indices = np.zeros((1, 1, len(kv_blocks), num_columns), np.int32)
        for row, blocks in enumerate(kv_blocks):
            kv_indices[0, 0, row, : len(blocks)] = blocks
        device = self.key_rows.device
        key_starts = self.key_starts
        positions = self.positions[self.query_tokens]

        def causal(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return key_starts[key // _BLOCK] + key % _BLOCK <= positions[query]

        return BlockMask.from_kv_blocks(
            torch.tensor([[kv_counts]], dtype=torch.int32, device=device),
            torch.from_numpy(kv_indices).to(device),
            BLOCK_SIZE=_BLOCK,
            mask_mod=causal,
            seq_lengths=(len(self.query_tokens), len(self.key_rows)),
            compute_q_blocks=self.differentiable,
        )


@cache
def _compiled_flex_attention() -> Callable[..., Any]:
    # Uncompiled, it ignores the block lists. With fullgraph, too many variants is an error, and not
    # a silent fallback to that.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    shapes_config.use_duck_shape = False  # or sizes that happen to be equal get their own variant
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: FlexMetadata,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend from q [T, H, head_dim] to k and v [rows, KV, head_dim] with FlexAttention.

    A model with windows or sinks is refused when its kernels are chosen.
    """
    assert not window
    assert sinks is None

    def in_blocks(x: Tensor, rows: Tensor) -> Tensor:
        return gather_rows(x, rows)[None].transpose(1, 2).contiguous()  # [1, heads, rows, head_dim]

    out = _compiled_flex_attention()(
        in_blocks(q, metadata.query_tokens),
        in_blocks(k, metadata.key_rows),
        in_blocks(v, metadata.key_rows),
        block_mask=metadata.mask,
        scale=scale,
        enable_gqa=True,
        kernel_options=_KERNEL_OPTIONS,
    )
    return gather_rows(out[0].transpose(0, 1), metadata.token_queries)


def flex_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: FlexMetadata,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
    *,
    operand_dtype: torch.dtype,
) -> Tensor:
    """Run the portable attention on the same blocks. FlexAttention has no backward on a CPU."""
    assert not window
    assert sinks is None

    def in_blocks(x: Tensor) -> Tensor:
        return gather_rows(x.to(operand_dtype) if x.requires_grad else x, metadata.key_rows)

    num_queries_per_kv = q.shape[1] // k.shape[1]
    paged = AttentionMetadata.of(
        metadata.query_blocks, _BLOCK, num_queries_per_kv, SMALL_TILE_ROWS, q.device
    )
    return attention_torch(q, in_blocks(k), in_blocks(v), paged, scale, operand_dtype=operand_dtype)

"""Attention's walk for a few decoding sequences, which would leave most of a card idle.

Only the running sums have to be taken in order. So all scores are computed side by side, then all
weights, and last the sums, each program on some of a head's columns. Every bit stays as it was.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels import attention as walk
from rlmesh.kernels.attention import (
    KEY_BLOCK,
    absorb,
    block_scores,
    key_offsets,
    load_vectors,
    open_tile,
)
from rlmesh.kernels.matmul import device_limits
from rlmesh.kernels.metadata import AttentionMetadata

_SPLITS = 32  # programs that share a tile's scores
_COLUMNS = 32
_MIN_KEYS = 2048  # three launches cost more than they save over the first thousand


@triton.jit
def _scores_kernel(
    q_ptr, k_ptr, scores_ptr, positions_ptr, pages_ptr, tiles_ptr, width, scale_log2,
    H: tl.constexpr, KV: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    heads, inside, positions, num_keys, page_start = open_tile(
        tiles_ptr, positions_ptr, H, KV, ROWS
    )
    q = load_vectors(q_ptr, heads, inside, DIM, BLOCK)
    for start in range(tl.program_id(2) * KEYS, num_keys, tl.num_programs(2) * KEYS):
        keys = start + tl.arange(0, KEYS)
        offsets = key_offsets(pages_ptr + page_start, keys, num_keys, KV, PAGE)
        k = load_vectors(k_ptr, offsets, keys < num_keys, DIM, BLOCK)
        scores = block_scores(q, k, keys, positions, scale_log2)
        tl.store(scores_ptr + heads[:, None] * width + keys[None, :], scores, inside[:, None])


@triton.jit
def _weights_kernel(
    scores_ptr, weights_ptr, decays_ptr, positions_ptr, width, H: tl.constexpr, KEYS: tl.constexpr
):
    """For one head of one token, 64 blocks at a time."""
    head, within = tl.program_id(0).to(tl.int64), tl.arange(0, 64)
    num_blocks = tl.load(positions_ptr + head // H) // KEYS + 1
    peak = -float("inf")
    for first in range(0, num_blocks, 64):
        blocks = first + within
        offsets = head * width + blocks[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
        scores = tl.load(scores_ptr + offsets, blocks[:, None] < num_blocks, -float("inf"))
        own = tl.max(scores, 1)
        before = tl.max(tl.where(within[None, :] < within[:, None], own[None, :], peak), 1)
        before = tl.maximum(before, peak)
        after = tl.maximum(before, own)
        tl.store(
            weights_ptr + offsets, tl.exp2(scores - after[:, None]), blocks[:, None] < num_blocks
        )
        tl.store(
            decays_ptr + head * (width // KEYS) + blocks,
            tl.exp2(before - after),
            blocks < num_blocks,
        )
        peak = tl.max(after)


@triton.jit
def _sums_kernel(
    weights_ptr, decays_ptr, v_ptr, out_ptr, positions_ptr, pages_ptr, tiles_ptr, width,
    H: tl.constexpr, KV: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    heads, inside, _, num_keys, page_start = open_tile(tiles_ptr, positions_ptr, H, KV, ROWS)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    totals, out = tl.zeros((ROWS, 16), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in tl.range(tl.cdiv(num_keys, KEYS), num_stages=9):
        keys = block * KEYS + tl.arange(0, KEYS)
        offsets = key_offsets(pages_ptr + page_start, keys, num_keys, KV, PAGE)[:, None]
        v = tl.load(
            v_ptr + offsets * DIM + columns, (keys < num_keys)[:, None] & (columns < DIM), 0.0
        )
        weights = tl.load(
            weights_ptr + heads[:, None] * width + keys[None, :], inside[:, None], 0.0
        )
        decay = tl.load(decays_ptr + heads * (width // KEYS) + block, inside, 0.0)
        totals, out = absorb(weights, decay, v, totals, out)
    out /= tl.where(inside, tl.max(totals, 1), 1.0)[:, None]
    tl.store(out_ptr + heads[:, None] * DIM + columns, out, inside[:, None] & (columns < DIM))


def attention(q: Tensor, k: Tensor, v: Tensor, layout: AttentionMetadata, scale: float) -> Tensor:
    """As `attention.attention`, which is faster once half of the multiprocessors have a tile."""
    (T, H, dim), KV, num_tiles = q.shape, k.shape[1], len(layout.tiles)
    if layout.max_seq_len < _MIN_KEYS or 2 * KV * num_tiles > device_limits(q.device)[0]:
        return walk.attention(q, k, v, layout, scale)
    num_blocks = triton.cdiv(layout.max_seq_len, KEY_BLOCK)
    width, out = num_blocks * KEY_BLOCK, q.new_empty(q.shape)
    scores, decays = (q.new_empty(T * H, n, dtype=torch.float32) for n in (width, num_blocks))
    weights = torch.empty_like(scores, dtype=q.dtype)
    places = (layout.positions, layout.pages, layout.tiles, width)
    sizes = (H, KV, dim, layout.page_size, layout.tile_rows, KEY_BLOCK)
    _scores_kernel[(KV, num_tiles, min(_SPLITS, num_blocks))](
        q.contiguous(), k, scores, *places, scale / math.log(2), *sizes,
        max(triton.next_power_of_2(dim), 16), num_warps=2, num_stages=2, enable_fp_fusion=False,
    )  # fmt: skip
    _weights_kernel[(T * H,)](
        scores, weights, decays, layout.positions, width, H, KEY_BLOCK, num_warps=8
    )
    _sums_kernel[(KV, num_tiles, triton.cdiv(dim, _COLUMNS))](
        weights, decays, v, out, *places, *sizes, _COLUMNS,
        num_warps=2, enable_fp_fusion=False,
    )  # fmt: skip
    return out

"""Decode attention for a few long sequences, for which the flash kernel leaves most SMs idle.

Flash-decoding would split the keys and so change the bits. But only the online softmax's running
sums have to be taken in order. So one kernel computes all scores in parallel, a second turns them
into probabilities, and a third takes the sums, with a program for each slice of the head dimension.
The result has the flash kernel's bits. The buffers between them begin with a window's first block.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.attention import (
    HeadSizes,
    accumulate_block,
    initial_max,
    load_split_heads,
    masked_scores,
)
from rlmesh.kernels.attention import attention as flash_attention
from rlmesh.kernels.attention_tiles import find_keys, load_tile, window_start
from rlmesh.kernels.matmul import device_limits
from rlmesh.kernels.metadata import AttentionMetadata
from rlmesh.kernels.sizes import cdiv

_SCORE_SPLITS = 32  # the programs that share one tile's scores
_OUTPUT_COLUMNS = 32  # the slice of the head dimension that one program sums
_MIN_SEQ_LEN = 2048  # three launches cost more than they save over the first thousand keys


@triton.jit
def _scores_kernel(
    q_ptr, k_ptr, scores_ptr, positions_ptr, pages_ptr, tiles_ptr, padded_len, scale_log2,
    H: tl.constexpr, KV: tl.constexpr, V_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    ROPE_DIM: tl.constexpr, BLOCK_R: tl.constexpr, WINDOW: tl.constexpr, BLOCK_N: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """Store a query tile's scores for this program's share of the key blocks."""
    heads, valid, positions, keys_end, page_start = load_tile(
        tiles_ptr, positions_ptr, H, KV, BLOCK_M
    )
    q, q_rope = load_split_heads(q_ptr, heads, valid, V_DIM, BLOCK_D, ROPE_DIM, BLOCK_R)
    first_key = window_start(positions, valid, keys_end, WINDOW)
    origin = first_key // BLOCK_N * BLOCK_N
    for start in range(tl.program_id(2) * BLOCK_N, keys_end - origin, tl.num_programs(2) * BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        keys = origin + columns
        offsets, is_read = find_keys(
            pages_ptr + page_start, keys, first_key, keys_end, KV, PAGE_SIZE, WINDOW
        )
        k, k_rope = load_split_heads(k_ptr, offsets, is_read, V_DIM, BLOCK_D, ROPE_DIM, BLOCK_R)
        scores = masked_scores(
            q, q_rope, k, k_rope, origin + start, positions, keys_end - 1, scale_log2,
            ROPE_DIM, WINDOW,
        )  # fmt: skip
        scores_ptrs = scores_ptr + heads[:, None] * padded_len + columns[None, :]
        tl.store(scores_ptrs, scores, valid[:, None])


@triton.jit
def _probs_kernel(
    scores_ptr, probs_ptr, rescales_ptr, sinks_ptr, positions_ptr, padded_len,
    H: tl.constexpr, WINDOW: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Store the probs and the rescaling factor that the online softmax has at each key block.

    A program does one head of one token, 64 blocks at a time.
    """
    head = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, 64)
    position = tl.load(positions_ptr + head // H)
    num_blocks = position // BLOCK_N + 1
    if WINDOW:
        num_blocks -= tl.maximum(position - WINDOW + 1, 0) // BLOCK_N
    row_max = initial_max(sinks_ptr, head, H)
    for first_block in range(0, num_blocks, 64):
        blocks = first_block + index
        offsets = head * padded_len + blocks[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        scores = tl.load(scores_ptr + offsets, blocks[:, None] < num_blocks, -float("inf"))
        block_max = tl.max(scores, 1)
        # The running maximum before and after each block.
        old_max = tl.max(tl.where(index[None, :] < index[:, None], block_max[None, :], row_max), 1)
        old_max = tl.maximum(old_max, row_max)
        new_max = tl.maximum(old_max, block_max)
        tl.store(
            probs_ptr + offsets, tl.exp2(scores - new_max[:, None]), blocks[:, None] < num_blocks
        )
        tl.store(
            rescales_ptr + head * (padded_len // BLOCK_N) + blocks,
            tl.exp2(old_max - new_max),
            blocks < num_blocks,
        )
        row_max = tl.max(new_max)


@triton.jit
def _output_kernel(
    probs_ptr, rescales_ptr, v_ptr, out_ptr, positions_ptr, pages_ptr, tiles_ptr, padded_len,
    H: tl.constexpr, KV: tl.constexpr, V_DIM: tl.constexpr, V_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Take a tile's running sums in order, for BLOCK_D columns of the head dimension."""
    heads, valid, positions, keys_end, page_start = load_tile(
        tiles_ptr, positions_ptr, H, KV, BLOCK_M
    )
    first_key = window_start(positions, valid, keys_end, WINDOW)
    origin = first_key // BLOCK_N * BLOCK_N
    columns = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    row_sums = tl.full((BLOCK_M, 16), 1.0, tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for block in tl.range(tl.cdiv(keys_end - origin, BLOCK_N), num_stages=9):
        keys = block * BLOCK_N + tl.arange(0, BLOCK_N)
        offsets, is_read = find_keys(
            pages_ptr + page_start, origin + keys, first_key, keys_end, KV, PAGE_SIZE, WINDOW
        )
        v_ptrs = v_ptr + offsets[:, None] * V_STRIDE + columns
        v = tl.load(v_ptrs, is_read[:, None] & (columns < V_DIM), 0.0)
        probs_ptrs = probs_ptr + heads[:, None] * padded_len + keys[None, :]
        probs = tl.load(probs_ptrs, valid[:, None], 0.0)
        rescale = tl.load(rescales_ptr + heads * (padded_len // BLOCK_N) + block, valid, 0.0)
        row_sums, acc = accumulate_block(probs, rescale, v, row_sums, acc)
    acc /= tl.where(valid, tl.max(row_sums, 1), 1.0)[:, None]
    out_ptrs = out_ptr + heads[:, None] * V_DIM + columns
    tl.store(out_ptrs, acc, valid[:, None] & (columns < V_DIM))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute `attention.attention`, with the three kernels here where they are faster.

    They are not for short sequences, or once the flash kernel has a tile for half of the SMs.
    """
    T, H, key_dim = q.shape
    KV = k.shape[1]
    max_keys = min(metadata.max_seq_len, window or metadata.max_seq_len)
    num_tiles = T * cdiv(H // KV, metadata.tile_rows)
    if max_keys < _MIN_SEQ_LEN or 2 * KV * num_tiles > device_limits(q.device).num_sms:
        return flash_attention(q, k, v, metadata, scale, window, sinks)
    sizes = HeadSizes.of(q, k, v, window)
    num_blocks = cdiv(max_keys, sizes.key_block)
    if window:  # it may begin in the middle of a block
        num_blocks += 1
    padded_len = num_blocks * sizes.key_block
    out = q.new_empty(T, H, sizes.value_dim)
    scores = q.new_empty(T * H, padded_len, dtype=torch.float32)
    rescales = q.new_empty(T * H, num_blocks, dtype=torch.float32)
    probs = torch.empty_like(scores, dtype=q.dtype)
    if sinks is not None:
        sinks = sinks.to(q.dtype)
    tiles = metadata.tiles_for(H // KV, metadata.tile_rows)
    indices = (metadata.positions, metadata.pages, tiles, padded_len)
    _scores_kernel[(KV, num_tiles, min(_SCORE_SPLITS, num_blocks))](
        q.contiguous(), k, scores, *indices, scale / math.log(2),
        *sizes, metadata.page_size, metadata.tile_rows,
        num_warps=max(sizes.block_d // 64, 2), num_stages=2, enable_fp_fusion=False,
    )  # fmt: skip
    _probs_kernel[(T * H,)](
        scores, probs, rescales, sinks, metadata.positions, padded_len, H, window, sizes.key_block,
        num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip
    _output_kernel[(KV, num_tiles, cdiv(sizes.value_dim, _OUTPUT_COLUMNS))](
        probs, rescales, v, out, *indices, H, KV, sizes.value_dim, key_dim, window,
        metadata.page_size, metadata.tile_rows, sizes.key_block, _OUTPUT_COLUMNS,
        num_warps=2, enable_fp_fusion=False,
    )  # fmt: skip
    return out

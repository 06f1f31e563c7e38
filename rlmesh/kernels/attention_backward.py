"""FlashAttention's backward pass over a batch whose sequences share prefixes, without atomics."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.attention_tiles import (
    HOPPER_SHARED_BYTES,
    find_keys,
    head_offsets,
    is_visible,
    load_heads,
    load_tile,
    padded_width,
    store_heads,
    window_start,
)
from rlmesh.kernels.matmul import device_limits
from rlmesh.kernels.metadata import AttentionMetadata
from rlmesh.kernels.sizes import cdiv
from rlmesh.kernels.sums import column_sums

# The queries of a key block that the whole batch reads are split between programs.
_QUERIES_PER_SPLIT = 1024
_MAX_SPLIT_PROGRAMS = 64  # for all such blocks together


class _Tiling(NamedTuple):
    query_rows: int
    keys: int
    num_warps: int
    num_stages: int


@triton.jit
def _query_gradient_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, d_out_ptr, lse_ptr, delta_ptr, d_q_ptr,
    tiles_ptr, positions_ptr, pages_ptr, scale, scale_log2,
    H: tl.constexpr, KV: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Compute d_q for one tile, and store FlashAttention's delta = sum(out * d_out) for d_k."""
    heads, valid, positions, keys_end, page_start = load_tile(
        tiles_ptr, positions_ptr, H, KV, BLOCK_M
    )
    q = load_heads(q_ptr, heads, valid, HEAD_DIM, BLOCK_D)
    d_out = load_heads(d_out_ptr, heads, valid, HEAD_DIM, BLOCK_D)
    out = load_heads(out_ptr, heads, valid, HEAD_DIM, BLOCK_D)
    lse = tl.load(lse_ptr + heads, valid, 0.0)
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(delta_ptr + heads, delta, valid)
    d_q = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    first_key = window_start(positions, valid, keys_end, WINDOW)
    for start in range(first_key // BLOCK_N * BLOCK_N, keys_end, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        offsets, is_read = find_keys(
            pages_ptr + page_start, keys, first_key, keys_end, KV, 1, WINDOW
        )
        k = load_heads(k_ptr, offsets, is_read, HEAD_DIM, BLOCK_D)
        v = load_heads(v_ptr, offsets, is_read, HEAD_DIM, BLOCK_D)
        probs = tl.exp2(tl.dot(q, tl.trans(k)) * scale_log2 - lse[:, None])
        probs = tl.where(is_visible(keys, positions, WINDOW), probs, 0.0)
        d_scores = probs * (tl.dot(d_out, tl.trans(v)) - delta[:, None])
        d_q = tl.dot(d_scores.to(k.dtype), k, d_q)
    store_heads(d_q_ptr, heads, d_q * scale, valid, HEAD_DIM, BLOCK_D)


@triton.jit
def _add_key_gradients(
    d_k, d_v, k, v, q_ptr, d_out_ptr, lse_ptr, delta_ptr,
    first_rows, end_rows, first_row, stride, scale_log2,
    H: tl.constexpr, KV: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Add what the query tiles from `first_row` on contribute, one tile in every `stride` rows.

    Key i is read by the rows in range(first_rows[i], end_rows[i]).
    """
    end = tl.max(end_rows)
    for start in range(first_row, end, stride):
        rows = start + tl.arange(0, BLOCK_M)
        heads = head_offsets(rows, H, KV)
        q = load_heads(q_ptr, heads, rows < end, HEAD_DIM, BLOCK_D)
        d_out = load_heads(d_out_ptr, heads, rows < end, HEAD_DIM, BLOCK_D)
        lse = tl.load(lse_ptr + heads, rows < end, 0.0)
        delta = tl.load(delta_ptr + heads, rows < end, 0.0)
        attends = (rows[None, :] >= first_rows[:, None]) & (rows[None, :] < end_rows[:, None])
        probs = tl.where(attends, tl.exp2(tl.dot(k, tl.trans(q)) * scale_log2 - lse[None, :]), 0.0)
        if VALUES:
            d_v = tl.dot(probs.to(q.dtype), d_out, d_v)
        if KEYS:
            d_scores = probs * (tl.dot(v, tl.trans(d_out)) - delta[None, :])
            d_k = tl.dot(d_scores.to(q.dtype), q, d_k)
    return d_k, d_v


@triton.jit(do_not_specialize=["T", "num_common_blocks", "num_splits"])
def _key_gradient_kernel(
    q_ptr, k_ptr, v_ptr, d_out_ptr, lse_ptr, delta_ptr, d_k_ptr, d_v_ptr,
    readers_end_ptr, span_ends_ptr, positions_ptr, block_order_ptr,
    T, num_common_blocks, num_splits, scale, scale_log2,
    H: tl.constexpr, KV: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Compute d_k, d_v or both for one block of keys, from the queries that read it.

    Each of the first `num_common_blocks` blocks has `num_splits` programs, which share out its
    queries. Every program has output rows of its own, so there are no atomics.
    """
    G: tl.constexpr = H // KV
    program = tl.program_id(1)
    scratch_blocks = num_common_blocks * (num_splits - 1)
    split = 0
    stride = BLOCK_M
    if program < num_common_blocks * num_splits:
        block = program % num_common_blocks
        split = program // num_common_blocks
        stride = BLOCK_M * num_splits
        output_block = program
    else:
        block = tl.load(block_order_ptr + program - scratch_blocks)
        output_block = scratch_blocks + block
    token = block * BLOCK_N
    keys = token + tl.arange(0, BLOCK_N)
    offsets = keys.to(tl.int64) * KV + tl.program_id(0)
    k = load_heads(k_ptr, offsets, keys < T, HEAD_DIM, BLOCK_D)
    v = load_heads(v_ptr, offsets, keys < T, HEAD_DIM, BLOCK_D)
    readers_end = tl.load(readers_end_ptr + keys, keys < T, 0)
    d_k = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    d_v = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    if WINDOW:
        # A shared prompt's last keys are read by the first tokens of each sample, so go through
        # the spans, and in each only as far as the window reaches.
        window_ends = tl.load(positions_ptr + keys, keys < T, 0) + WINDOW
        last_end = tl.max(readers_end)
        while token < last_end:
            span_end = tl.load(span_ends_ptr + token)
            ends = token + window_ends - tl.load(positions_ptr + token)
            ends = tl.minimum(tl.minimum(ends, readers_end), span_end)
            d_k, d_v = _add_key_gradients(
                d_k, d_v, k, v, q_ptr, d_out_ptr, lse_ptr, delta_ptr,
                keys * G, ends * G, token * G + split * BLOCK_M, stride, scale_log2,
                H, KV, HEAD_DIM, BLOCK_D, BLOCK_M, KEYS, VALUES,
            )  # fmt: skip
            token = span_end
    else:
        d_k, d_v = _add_key_gradients(
            d_k, d_v, k, v, q_ptr, d_out_ptr, lse_ptr, delta_ptr,
            keys * G, readers_end * G, token * G + split * BLOCK_M, stride, scale_log2,
            H, KV, HEAD_DIM, BLOCK_D, BLOCK_M, KEYS, VALUES,
        )  # fmt: skip
    offsets += (output_block - block) * BLOCK_N * KV
    if KEYS:
        store_heads(d_k_ptr, offsets, d_k * scale, keys < T, HEAD_DIM, BLOCK_D)
    if VALUES:
        store_heads(d_v_ptr, offsets, d_v, keys < T, HEAD_DIM, BLOCK_D)


def _tilings(block_d: int, device: torch.device) -> tuple[_Tiling, _Tiling]:
    """Return the tilings of the query kernel and the key kernel that fit this device."""
    shared_bytes = device_limits(device).shared_memory_bytes
    if block_d <= 128:
        can_pipeline = shared_bytes >= 1536 * block_d
        query_tiling = _Tiling(128, 64, 8, 5 if can_pipeline else 1)
        if block_d == 64 and shared_bytes >= HOPPER_SHARED_BYTES:
            return query_tiling, _Tiling(128, 64, 4, 2)
        return query_tiling, _Tiling(32, 64, 4, 3 if can_pipeline else 1)
    if shared_bytes < HOPPER_SHARED_BYTES:
        return _Tiling(16, 16, 4, 1), _Tiling(16, 16, 4, 1)
    if block_d == 256:
        return _Tiling(128, 32, 8, 5), _Tiling(32, 128, 8, 3)
    return _Tiling(64, 16, 8, 3), _Tiling(16, 64, 8, 2)


def _sum_splits_(d_kv: Tensor, num_splits: int, split_rows: int) -> None:
    """Sum the splits that d_kv [2, rows, KV, head_dim] begins with into the last, the real rows.

    Each split was rounded, which adds a little noise. For 512 or more results of at most 64 terms,
    CUDA's sum takes its order from the number of terms alone, and so not from a rank's heads.
    """
    splits = d_kv[:, : num_splits * split_rows].unflatten(1, (num_splits, split_rows))
    splits[:, -1] = splits.sum(1)


def attention_gradients(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    window: int,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the gradients of q, k, v and `sinks`. `lse` [T, H] is the forward's, in base 2."""
    H = q.shape[1]
    T, KV, head_dim = k.shape
    scale_log2 = scale / math.log(2)
    block_d = padded_width(head_dim)
    sizes = (H, KV, head_dim, block_d, window)
    query_tiling, key_tiling = _tilings(block_d, q.device)

    d_q = torch.empty_like(q)
    delta = torch.empty_like(lse)
    d_out = d_out.contiguous()
    tiles = metadata.tiles_for(H // KV, query_tiling.query_rows)
    _query_gradient_kernel[(KV, len(tiles))](
        q, k, v, out, d_out, lse, delta, d_q,
        tiles, metadata.positions, metadata.pages, scale, scale_log2,
        *sizes, query_tiling.query_rows, query_tiling.keys,
        num_warps=query_tiling.num_warps, num_stages=query_tiling.num_stages,
    )  # fmt: skip

    # At keys that the whole batch reads, a single program would keep the GPU waiting.
    block_n = key_tiling.keys
    num_common_blocks = metadata.num_common_blocks(block_n)
    max_splits = _MAX_SPLIT_PROGRAMS // max(num_common_blocks, 1)
    num_splits = max(min(T // _QUERIES_PER_SPLIT, max_splits), 1)
    scratch_rows = (num_splits - 1) * num_common_blocks * block_n
    d_kv = k.new_empty(2, scratch_rows + T, KV, head_dim)
    # With wide heads, the registers hold only one of the two gradients at a time.
    passes = [(True, True)] if block_d <= 128 else [(True, False), (False, True)]
    for computes_d_k, computes_d_v in passes:
        _key_gradient_kernel[(KV, cdiv(scratch_rows + T, block_n))](
            q, k, v, d_out, lse, delta, *d_kv,
            metadata.readers_end, metadata.span_ends if window else None, metadata.positions,
            metadata.key_block_order(block_n), T, num_common_blocks, num_splits, scale, scale_log2,
            *sizes, key_tiling.query_rows, block_n, computes_d_k, computes_d_v,
            num_warps=key_tiling.num_warps, num_stages=key_tiling.num_stages,
        )  # fmt: skip
    if scratch_rows:
        _sum_splits_(d_kv, num_splits, num_common_blocks * block_n)
    d_k, d_v = d_kv[:, scratch_rows:]

    d_sinks = None
    if sinks is not None:  # a sink is a key whose value is 0
        sink_probs = torch.exp2(sinks.float() / math.log(2) - lse)
        d_sinks = -column_sums(sink_probs * delta)
    return d_q, d_k, d_v, d_sinks

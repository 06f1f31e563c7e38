"""Causal flash attention with the same arithmetic for prefill, decoding and training.

A query visits its keys in order, in blocks of KEY_BLOCK at absolute positions, with an online
softmax. A block that lies wholly after the query multiplies the softmax's state by exactly 1 and
adds exactly 0, so the other rows of a tile leave no trace.

The loop can stop after any block, and resume from its saved state. That gives cascade attention
without changing a bit: a decoding group reads its shared prefix once, and then each sample goes on
through its own keys.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlmesh.kernels.matmul import device_limits
from rlmesh.kernels.metadata import AttentionMetadata
from rlmesh.kernels.ordered import gather_rows, ordered_sum

KEY_BLOCK = 64
SMALL_TILE_ROWS = 16  # of a query tile in decoding, and always in the portable form
SHARED_TILE_ROWS = 64  # of a query tile in the pass over a shared prefix

# The logit of the sink in a layer without sinks. Any real key leaves it a weight of exactly 0.
# With -inf, a block that lies wholly before a query's window would give NaN.
NO_SINK = -1e30

# The backward pass splits the queries of a key block that the whole batch reads between programs.
_QUERIES_PER_SPLIT = 1024
_MAX_SPLIT_PROGRAMS = 64  # for all such blocks together

_PORTABLE_TILES = 64  # the portable form takes this many query tiles at a time
_PORTABLE_BMM_SIZE = 256  # and on an accelerator, each of its bmm calls has this many matrices


@triton.jit
def _head_offsets(rows, H: tl.constexpr, KV: tl.constexpr):
    """Return where these tile rows of the program's KV head lie in a flat [T, H] array."""
    G: tl.constexpr = H // KV
    return (rows // G).to(tl.int64) * H + tl.program_id(0) * G + rows % G


@triton.jit
def _head_ptrs(ptr, offsets, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    return ptr + offsets[:, None] * HEAD_DIM + tl.arange(0, BLOCK_D)[None, :]


@triton.jit
def load_heads(ptr, offsets, valid, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """Load the head vectors at `offsets` as [len(offsets), BLOCK_D], padded with zeros."""
    mask = valid[:, None] & (tl.arange(0, BLOCK_D) < HEAD_DIM)[None, :]
    return tl.load(_head_ptrs(ptr, offsets, HEAD_DIM, BLOCK_D), mask, 0.0)


@triton.jit
def _store_heads(ptr, offsets, values, valid, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    mask = valid[:, None] & (tl.arange(0, BLOCK_D) < HEAD_DIM)[None, :]
    tl.store(_head_ptrs(ptr, offsets, HEAD_DIM, BLOCK_D), values, mask)


@triton.jit
def load_tile(tiles_ptr, positions_ptr, H: tl.constexpr, KV: tl.constexpr, BLOCK_M: tl.constexpr):
    """Look up this program's query tile.

    Returns its rows' head offsets, which rows are valid, their positions, the number of keys that
    the tile reads, and the start of its page list.
    """
    # Later tiles have more keys: starting with them evens out the last wave of programs.
    tile_ptr = tiles_ptr + 3 * (tl.num_programs(1) - 1 - tl.program_id(1))
    first_row = tl.load(tile_ptr)
    num_rows = tl.load(tile_ptr + 1)
    page_start = tl.load(tile_ptr + 2)
    rows = first_row + tl.arange(0, BLOCK_M)
    valid = tl.arange(0, BLOCK_M) < num_rows
    positions = tl.load(positions_ptr + rows // (H // KV), valid, 0)
    return _head_offsets(rows, H, KV), valid, positions, tl.max(positions) + 1, page_start


@triton.jit
def key_offsets(pages_ptr, keys, num_keys, KV: tl.constexpr, PAGE_SIZE: tl.constexpr):
    """Return where the keys at these positions lie in a flat [slots, KV] array."""
    pages = tl.load(pages_ptr + keys // PAGE_SIZE, keys < num_keys, 0)
    return (pages.to(tl.int64) * PAGE_SIZE + keys % PAGE_SIZE) * KV + tl.program_id(0)


@triton.jit
def causal_scores(q, k, keys, positions, scale_log2):
    """Return q @ k.T, scaled for exp2, with -inf for the keys that come after their query."""
    scores = tl.dot(q, tl.trans(k)) * scale_log2
    return tl.where(keys[None, :] <= positions[:, None], scores, -float("inf"))


@triton.jit
def accumulate_block(probs, rescale, v, row_sums, acc):
    """Rescale the online softmax's running sums, and add a block's unnormalised `probs` to them."""
    # tl.sum's order depends on the tile's height, and that of a matmul with ones does not.
    # So `row_sums` has 16 equal columns, the fewest that tl.dot allows.
    ones = tl.full((v.shape[0], 16), 1.0, tl.float32).to(v.dtype)
    row_sums = tl.dot(probs, ones, row_sums * rescale[:, None])
    acc = tl.dot(probs, v, acc * rescale[:, None])
    return row_sums, acc


@triton.jit
def _attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, positions_ptr, pages_ptr, scale_log2,
    tiles_ptr, prefix_blocks_ptr, prefix_acc_ptr, prefix_stats_ptr,
    H: tl.constexpr, KV: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    PREFIX_PASS: tl.constexpr,
):  # fmt: skip
    """Compute attention for one tile of queries of one KV head.

    With a shared prefix there are two launches. The PREFIX_PASS visits the shared blocks and saves
    the softmax's state, and the other resumes from that state.
    """
    heads, valid, positions, num_keys, page_start = load_tile(
        tiles_ptr, positions_ptr, H, KV, BLOCK_M
    )
    q = load_heads(q_ptr, heads, valid, HEAD_DIM, BLOCK_D)
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sums = tl.zeros((BLOCK_M, 16), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    first_key = 0
    if prefix_blocks_ptr is not None:
        prefix_len = tl.max(tl.load(prefix_blocks_ptr + heads // H, valid, 0)) * BLOCK_N
        if PREFIX_PASS:
            num_keys = prefix_len
        else:
            first_key = prefix_len
            resumes = valid & (prefix_len > 0)
            row_max = tl.where(
                prefix_len > 0, tl.load(prefix_stats_ptr + 2 * heads, resumes, 0.0), row_max
            )
            row_sums += tl.load(prefix_stats_ptr + 2 * heads + 1, resumes, 1.0)[:, None]
            acc = load_heads(prefix_acc_ptr, heads, resumes, HEAD_DIM, BLOCK_D)
    for start in range(first_key, num_keys, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        offsets = key_offsets(pages_ptr + page_start, keys, num_keys, KV, PAGE_SIZE)
        k = load_heads(k_ptr, offsets, keys < num_keys, HEAD_DIM, BLOCK_D)
        v = load_heads(v_ptr, offsets, keys < num_keys, HEAD_DIM, BLOCK_D)
        scores = causal_scores(q, k, keys, positions, scale_log2)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None]).to(q.dtype)
        row_sums, acc = accumulate_block(probs, tl.exp2(row_max - new_max), v, row_sums, acc)
        row_max = new_max
    row_sum = tl.max(row_sums, 1)
    if PREFIX_PASS:
        _store_heads(prefix_acc_ptr, heads, acc, valid, HEAD_DIM, BLOCK_D)
        tl.store(prefix_stats_ptr + 2 * heads, row_max, valid)
        tl.store(prefix_stats_ptr + 2 * heads + 1, row_sum, valid)
    else:
        _store_heads(out_ptr, heads, acc / row_sum[:, None], valid, HEAD_DIM, BLOCK_D)
        tl.store(lse_ptr + heads, row_max + tl.log2(row_sum), valid)


@triton.jit
def _query_gradient_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, d_out_ptr, lse_ptr, delta_ptr, d_q_ptr,
    tiles_ptr, positions_ptr, pages_ptr, scale, scale_log2,
    H: tl.constexpr, KV: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Compute d_q for one tile, and store FlashAttention's delta = sum(out * d_out) for d_k."""
    heads, valid, positions, num_keys, page_start = load_tile(
        tiles_ptr, positions_ptr, H, KV, BLOCK_M
    )
    q = load_heads(q_ptr, heads, valid, HEAD_DIM, BLOCK_D)
    d_out = load_heads(d_out_ptr, heads, valid, HEAD_DIM, BLOCK_D)
    out = load_heads(out_ptr, heads, valid, HEAD_DIM, BLOCK_D)
    lse = tl.load(lse_ptr + heads, valid, 0.0)
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(delta_ptr + heads, delta, valid)
    d_q = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, num_keys, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        offsets = key_offsets(pages_ptr + page_start, keys, num_keys, KV, 1)
        k = load_heads(k_ptr, offsets, keys < num_keys, HEAD_DIM, BLOCK_D)
        v = load_heads(v_ptr, offsets, keys < num_keys, HEAD_DIM, BLOCK_D)
        probs = tl.exp2(tl.dot(q, tl.trans(k)) * scale_log2 - lse[:, None])
        probs = tl.where(keys[None, :] <= positions[:, None], probs, 0.0)
        d_scores = probs * (tl.dot(d_out, tl.trans(v)) - delta[:, None])
        d_q = tl.dot(d_scores.to(k.dtype), k, d_q)
    _store_heads(d_q_ptr, heads, d_q * scale, valid, HEAD_DIM, BLOCK_D)


@triton.jit(do_not_specialize=["T", "num_common_blocks", "num_splits"])
def _key_gradient_kernel(
    q_ptr, k_ptr, v_ptr, d_out_ptr, lse_ptr, delta_ptr, d_k_ptr, d_v_ptr, readers_end_ptr,
    T, num_common_blocks, num_splits, scale, scale_log2,
    H: tl.constexpr, KV: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Compute d_k and d_v for one block of keys, from the queries that read it.

    Each of the first `num_common_blocks` blocks has `num_splits` programs, which share out its
    queries. Every program has output rows of its own, so there are no atomics.
    """
    G: tl.constexpr = H // KV
    program = tl.program_id(1)
    block = program - num_common_blocks * (num_splits - 1)
    split = 0
    stride = BLOCK_M
    if program < num_common_blocks * num_splits:
        block = program % num_common_blocks
        split = program // num_common_blocks
        stride = BLOCK_M * num_splits
    keys = block * BLOCK_N + tl.arange(0, BLOCK_N)
    offsets = keys.to(tl.int64) * KV + tl.program_id(0)
    k = load_heads(k_ptr, offsets, keys < T, HEAD_DIM, BLOCK_D)
    v = load_heads(v_ptr, offsets, keys < T, HEAD_DIM, BLOCK_D)
    readers_end = tl.load(readers_end_ptr + keys, keys < T, 0) * G
    end = tl.max(readers_end)
    d_k = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    d_v = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for start in range(block * BLOCK_N * G + split * BLOCK_M, end, stride):
        rows = start + tl.arange(0, BLOCK_M)
        heads = _head_offsets(rows, H, KV)
        q = load_heads(q_ptr, heads, rows < end, HEAD_DIM, BLOCK_D)
        d_out = load_heads(d_out_ptr, heads, rows < end, HEAD_DIM, BLOCK_D)
        lse = tl.load(lse_ptr + heads, rows < end, 0.0)
        delta = tl.load(delta_ptr + heads, rows < end, 0.0)
        attends = (rows[None, :] >= keys[:, None] * G) & (rows[None, :] < readers_end[:, None])
        probs = tl.where(attends, tl.exp2(tl.dot(k, tl.trans(q)) * scale_log2 - lse[None, :]), 0.0)
        d_v = tl.dot(probs.to(q.dtype), d_out, d_v)
        d_scores = probs * (tl.dot(v, tl.trans(d_out)) - delta[None, :])
        d_k = tl.dot(d_scores.to(q.dtype), q, d_k)
    offsets += (program - block) * BLOCK_N * KV
    _store_heads(d_k_ptr, offsets, d_k * scale, keys < T, HEAD_DIM, BLOCK_D)
    _store_heads(d_v_ptr, offsets, d_v, keys < T, HEAD_DIM, BLOCK_D)


def _launch_options(q: Tensor, k: Tensor, num_warps: int, num_stages: int) -> dict[str, int]:
    """Return the arguments that all three kernels take. Pipelining needs enough shared memory."""
    _, H, head_dim = q.shape
    block_d = max(triton.next_power_of_2(head_dim), 16)
    can_pipeline = device_limits(q.device).shared_memory_bytes >= 1536 * block_d
    return {
        "H": H,
        "KV": k.shape[1],
        "HEAD_DIM": head_dim,
        "BLOCK_D": block_d,
        "num_warps": num_warps,
        "num_stages": num_stages if can_pipeline else 1,
    }


def _warps_and_stages(tile_rows: int, num_programs: int, device: torch.device) -> tuple[int, int]:
    """Choose the forward kernel's `num_warps` and `num_stages`."""
    if tile_rows > SHARED_TILE_ROWS:
        return 8, 5
    # Several programs on one SM hide each other's latency. One alone has to prefetch far ahead.
    if num_programs > device_limits(device).num_sms:
        return 4, 2
    num_warps = 8 if tile_rows == SMALL_TILE_ROWS else 4
    return num_warps, 5


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        KV = k.shape[1]
        out = torch.empty_like(q)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)  # [T, H], in base 2
        passes = [(metadata.tiles, metadata.tile_rows, False)]
        prefix_state: list[Tensor | None] = [None, None, None]
        prefix = metadata.shared_prefix
        if prefix is not None:
            passes.insert(0, (prefix.tiles, SHARED_TILE_ROWS, True))
            prefix_acc = lse.new_empty(q.shape)
            prefix_stats = lse.new_empty(lse.numel(), 2)  # each row's maximum and sum
            prefix_state = [prefix.num_blocks, prefix_acc, prefix_stats]
        for tiles, tile_rows, is_prefix_pass in passes:
            num_warps, num_stages = _warps_and_stages(tile_rows, len(tiles) * KV, q.device)
            _attention_kernel[(KV, len(tiles))](
                q, k, v, out, lse, metadata.positions, metadata.pages, scale / math.log(2),
                tiles, *prefix_state,
                PAGE_SIZE=metadata.page_size, BLOCK_M=tile_rows, BLOCK_N=KEY_BLOCK,
                PREFIX_PASS=is_prefix_pass, enable_fp_fusion=False,
                **_launch_options(q, k, num_warps, num_stages),
            )  # fmt: skip
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.attn_metadata = metadata
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        metadata = ctx.attn_metadata
        scale = ctx.scale
        scale_log2 = scale / math.log(2)
        T, KV, head_dim = k.shape
        d_q = torch.empty_like(q)
        delta = torch.empty_like(lse)
        d_out = d_out.contiguous()
        _query_gradient_kernel[(KV, len(metadata.tiles))](
            q, k, v, out, d_out, lse, delta, d_q,
            metadata.tiles, metadata.positions, metadata.pages, scale, scale_log2,
            BLOCK_M=metadata.tile_rows, BLOCK_N=KEY_BLOCK,
            **_launch_options(q, k, num_warps=8, num_stages=5),
        )  # fmt: skip

        # At keys that the whole batch reads, a single program would keep the GPU waiting.
        num_common_blocks = min(triton.cdiv(metadata.common_prefix_len, KEY_BLOCK), T // KEY_BLOCK)
        max_splits = _MAX_SPLIT_PROGRAMS // max(num_common_blocks, 1)
        num_splits = max(min(T // _QUERIES_PER_SPLIT, max_splits), 1)
        scratch_rows = (num_splits - 1) * num_common_blocks * KEY_BLOCK
        d_kv = k.new_empty(2, scratch_rows + T, KV, head_dim)
        _key_gradient_kernel[(KV, triton.cdiv(scratch_rows + T, KEY_BLOCK))](
            q, k, v, d_out, lse, delta, *d_kv, metadata.readers_end,
            T, num_common_blocks, num_splits, scale, scale_log2,
            BLOCK_M=32, BLOCK_N=KEY_BLOCK, **_launch_options(q, k, num_warps=4, num_stages=3),
        )  # fmt: skip
        if scratch_rows:
            # The last split's rows are the real ones. Each split was rounded, which adds a little
            # noise to the sum.
            split_rows = scratch_rows + num_common_blocks * KEY_BLOCK
            splits = d_kv[:, :split_rows].unflatten(1, (num_splits, -1))
            splits[:, -1] = splits.sum(1)
        d_k, d_v = d_kv[:, scratch_rows:]
        return d_q, d_k, d_v, None, None


def attention(q: Tensor, k: Tensor, v: Tensor, metadata: AttentionMetadata, scale: float) -> Tensor:
    """Attend from q [T, H, head_dim] to the rows of k and v [rows, KV, head_dim] in `metadata`."""
    return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), metadata, scale)


def attention_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
    *,
    operand_dtype: torch.dtype,
) -> Tensor:
    """Compute `attention` with the same online softmax, in batched matmuls of one fixed shape."""
    T, H, head_dim = q.shape
    KV = k.shape[1]
    G = H // KV
    all_tiles = metadata.tiles_for(G, SMALL_TILE_ROWS)
    first_row, num_rows, page_start = all_tiles.long()[:, :, None].unbind(1)
    row_in_tile = torch.arange(int(num_rows.max()), device=q.device)
    rows = first_row + torch.minimum(row_in_tile, num_rows - 1)  # padding repeats a tile's last row
    positions = metadata.positions[rows // G].long()  # [tiles, rows]
    q_rows = q.view(T, KV, -1, head_dim).transpose(1, 2).reshape(-1, KV, head_dim)
    queries = _gather_tiles(q_rows.to(operand_dtype), rows, operand_dtype)
    if sinks is None:
        row_sinks = queries.new_full((*queries.shape[:3], 1), NO_SINK)
    else:
        sinks_by_row = sinks.to(q.dtype).to(operand_dtype).view(KV, G, 1).transpose(0, 1)
        row_sinks = _gather_tiles(sinks_by_row, rows % G, operand_dtype)
    if k.requires_grad:  # so that a key's gradient is summed before it is rounded
        k = k.to(operand_dtype)
        v = v.to(operand_dtype)

    outs = []
    for start in range(0, len(queries), _PORTABLE_TILES):
        tiles = slice(start, start + _PORTABLE_TILES)
        tile_inputs = (queries[tiles], row_sinks[tiles], positions[tiles], page_start[tiles])
        inputs = (*tile_inputs, k, v, metadata, scale, window)
        # Past two blocks the backward pass recomputes, or memory would grow quadratically.
        if k.requires_grad and positions[tiles].max() >= 2 * KEY_BLOCK:
            outs.append(checkpoint(_online_softmax, *inputs, use_reentrant=False))
        else:
            outs.append(_online_softmax(*inputs))
    out = torch.cat(outs).to(q.dtype).transpose(1, 2)
    out = out[row_in_tile < num_rows]  # [T * G, KV, value_dim]
    return out.view(T, G, KV, -1).transpose(1, 2).reshape(T, H, -1)


def _online_softmax(
    queries: Tensor,
    sinks: Tensor,
    positions: Tensor,
    page_start: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    window: int,
) -> Tensor:
    """Attend from queries [tiles, KV, rows, head_dim] at positions [tiles, rows] to their keys."""
    page_size = metadata.page_size
    row_max = sinks.detach()
    row_sum = torch.exp(sinks - row_max)  # exactly 1, with the sink's gradient
    acc = queries.new_zeros(*queries.shape[:3], v.shape[2])
    first_keys = (positions - window + 1).clamp(min=0) if window else torch.zeros_like(positions)
    tile_first_key = first_keys[:, :1]
    tile_last_key = positions[:, -1:]
    first_block = tile_first_key // KEY_BLOCK * KEY_BLOCK + torch.arange(KEY_BLOCK, device=k.device)
    for offset in range(0, int((tile_last_key - first_block[:, :1]).max()) + 1, KEY_BLOCK):
        keys = first_block + offset  # [tiles, KEY_BLOCK]
        written_keys = keys.clamp(tile_first_key, tile_last_key)  # other slots may hold anything
        pages = metadata.pages[page_start + written_keys // page_size].long()
        slots = pages * page_size + written_keys % page_size
        scores = _fixed_shape_bmm(queries, _gather_tiles(k, slots, queries.dtype).mT) * scale
        is_hidden = (keys[:, None] < first_keys[..., None]) | (keys[:, None] > positions[..., None])
        scores = scores.masked_fill(is_hidden[:, None], -math.inf)
        new_max = torch.maximum(row_max, scores.detach().amax(-1, keepdim=True))
        rescale = torch.exp(row_max - new_max)
        probs = torch.exp(scores - new_max)
        row_sum = row_sum * rescale + ordered_sum(probs)
        acc = acc * rescale + _fixed_shape_bmm(probs, _gather_tiles(v, slots, queries.dtype))
        row_max = new_max
    return acc / row_sum


def _fixed_shape_bmm(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b for each tile and head, padded so that the library always picks one kernel."""
    num_rows = a.shape[2]
    if num_rows < SMALL_TILE_ROWS:
        padded = F.pad(a, (0, 0, 0, SMALL_TILE_ROWS - num_rows))
        return _fixed_shape_bmm(padded, b)[:, :, :num_rows]
    if a.is_cpu:
        return a @ b

    # An accelerator's library also chooses by the number of matrices and by their strides.
    num_matrices = a.shape[:2].numel()

    def chunks(x: Tensor) -> tuple[Tensor, ...]:
        padded = F.pad(x.flatten(0, 1), (0, 0, 0, 0, 0, -num_matrices % _PORTABLE_BMM_SIZE))
        return padded.contiguous().split(_PORTABLE_BMM_SIZE)

    products = [torch.bmm(left, right) for left, right in zip(chunks(a), chunks(b), strict=True)]
    return torch.cat(products)[:num_matrices].unflatten(0, a.shape[:2])


def _gather_tiles(x: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Gather rows [tiles, n] of x [rows, KV, head_dim] into [tiles, KV, n, head_dim]."""
    gathered = gather_rows(x, rows).transpose(1, 2)
    return gathered.to(dtype, memory_format=torch.contiguous_format, copy=True)

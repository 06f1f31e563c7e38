"""Causal flash attention with the same arithmetic for prefill, decoding and training.

A query visits its keys in order, in blocks at absolute positions, with an online softmax. A block
that lies wholly after the query, or wholly before its window, multiplies the softmax's state by
exactly 1 and adds exactly 0, so the other rows of a tile leave no trace. A sink is the softmax's
initial state: its logit is the maximum, and the sum is 1.

The loop can stop after any block, and resume from its saved state. That gives cascade attention
without changing a bit: a decoding group reads its shared prefix once, and then each sample goes on
through its own keys.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlmesh.kernels.attention_backward import attention_gradients
from rlmesh.kernels.attention_tiles import (
    HOPPER_SHARED_BYTES,
    find_keys,
    is_visible,
    load_columns,
    load_heads,
    load_tile,
    padded_width,
    store_heads,
    window_start,
)
from rlmesh.kernels.matmul import DeviceLimits, device_limits
from rlmesh.kernels.metadata import AttentionMetadata
from rlmesh.kernels.ordered import gather_rows, ordered_sum
from rlmesh.kernels.sizes import cdiv

KEY_BLOCK = 64
SMALL_TILE_ROWS = 16  # of a query tile in decoding, and always in the portable form
_SHARED_TILE_ROWS = 64  # of a query tile in the pass over a shared prefix
_MIN_SHARED_WINDOW = 512  # a shorter window soon leaves a shared prefix behind

# The logit of the sink in a layer without sinks. Any real key leaves it a weight of exactly 0.
# With -inf, a block that lies wholly before a query's window would give NaN.
NO_SINK = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1 / math.log(2))

_PORTABLE_TILES = 64  # the portable form takes this many query tiles at a time
_PORTABLE_BMM_SIZE = 256  # and on an accelerator, each of its bmm calls has this many matrices


class HeadSizes(NamedTuple):
    """A layer's sizes, in the order in which the forward kernels take them."""

    num_heads: int
    num_kv_heads: int
    value_dim: int
    block_d: int  # `value_dim`, padded
    rope_dim: int  # the columns that a latent's key has besides its value; 0 in other layers
    block_r: int  # `rope_dim`, padded
    window: int
    key_block: int

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, window: int) -> "HeadSizes":
        """Return the sizes of `attention`'s arguments."""
        value_dim = v.shape[2]
        rope_dim = k.shape[2] - value_dim
        block_d = padded_width(value_dim)
        # Shared memory must hold the block in use, and the next one.
        block_bytes = 2 * KEY_BLOCK * (block_d + (rope_dim or block_d))
        is_too_big = 2 * block_bytes > device_limits(q.device).shared_memory_bytes
        key_block = KEY_BLOCK // 2 if block_d > 256 and is_too_big else KEY_BLOCK
        return HeadSizes(
            num_heads=q.shape[1],
            num_kv_heads=k.shape[1],
            value_dim=value_dim,
            block_d=block_d,
            rope_dim=rope_dim,
            block_r=padded_width(rope_dim),
            window=window,
            key_block=key_block,
        )

    @property
    def num_queries_per_kv(self) -> int:
        """The number of query heads that read one KV head."""
        return self.num_heads // self.num_kv_heads


def max_shared_tokens(num_queries_per_kv: int) -> int:
    """Return how many tokens a tile of a `SharedPrefix` may have, by its metadata's heads."""
    return max(_SHARED_TILE_ROWS // num_queries_per_kv, 8)


@triton.jit
def load_split_heads(
    ptr, offsets, valid,
    V_DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROPE_DIM: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """Load queries or keys in two parts: as many columns as a value has, and a latent's others."""
    main = load_columns(ptr, offsets, valid, V_DIM + ROPE_DIM, V_DIM, BLOCK_D)
    rest = main  # unused without ROPE_DIM
    if ROPE_DIM:
        rest = load_columns(ptr + V_DIM, offsets, valid, V_DIM + ROPE_DIM, ROPE_DIM, BLOCK_R)
    return main, rest


@triton.jit
def masked_scores(
    q, q_rope, k, k_rope, start, positions, min_position, scale_log2,
    ROPE_DIM: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """Return q @ k.T, scaled for exp2, with -inf for the keys that their query does not see.

    The keys' positions begin at `start`, and no valid query's position is below `min_position`.
    """
    scores = tl.dot(q, tl.trans(k)) * scale_log2
    if ROPE_DIM:
        scores += tl.dot(q_rope, tl.trans(k_rope)) * scale_log2
    # Triton spreads a matmul that feeds another over rows alone, so with the widest heads' short
    # tiles both warpgroups would compute all scores. It does not follow a value through a branch.
    if q.shape[1] <= 256 or WINDOW > 0 or start + k.shape[0] > min_position:
        keys = start + tl.arange(0, k.shape[0])
        scores = tl.where(is_visible(keys, positions, WINDOW), scores, -float("inf"))
    return scores


@triton.jit
def initial_max(sinks_ptr, heads, H: tl.constexpr):
    """Return the online softmax's first maximum for the rows at these offsets in [T, H]."""
    row_max = tl.full(heads.shape, NO_SINK, tl.float32)
    if sinks_ptr is not None:
        row_max = tl.load(sinks_ptr + heads % H).to(tl.float32) * _LOG2_E
    return row_max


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
    q_ptr, k_ptr, v_ptr, sinks_ptr, out_ptr, lse_ptr, positions_ptr, pages_ptr, scale_log2,
    tiles_ptr, prefix_blocks_ptr, prefix_acc_ptr, prefix_stats_ptr,
    H: tl.constexpr, KV: tl.constexpr, V_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    ROPE_DIM: tl.constexpr, BLOCK_R: tl.constexpr, WINDOW: tl.constexpr, BLOCK_N: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, PREFIX_BLOCK: tl.constexpr,
    PREFIX_PASS: tl.constexpr,
):  # fmt: skip
    """Compute attention for one tile of queries of one KV head.

    With a shared prefix there are two launches. The PREFIX_PASS visits the shared blocks and saves
    the softmax's state, and the other resumes from that state.
    """
    heads, valid, positions, keys_end, page_start = load_tile(
        tiles_ptr, positions_ptr, H, KV, BLOCK_M, PREFIX_PASS
    )
    q, q_rope = load_split_heads(q_ptr, heads, valid, V_DIM, BLOCK_D, ROPE_DIM, BLOCK_R)
    row_max = initial_max(sinks_ptr, heads, H)
    row_sums = tl.full((BLOCK_M, 16), 1.0, tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    min_position = tl.min(tl.where(valid, positions, keys_end))
    first_key = window_start(positions, valid, keys_end, WINDOW)
    if prefix_blocks_ptr is not None:
        prefix_len = tl.max(tl.load(prefix_blocks_ptr + heads // H, valid, 0)) * PREFIX_BLOCK
        if PREFIX_PASS:
            keys_end = prefix_len
        else:
            first_key = tl.maximum(first_key, prefix_len)
            resumes = valid & (prefix_len > 0)
            row_max = tl.where(
                prefix_len > 0, tl.load(prefix_stats_ptr + 2 * heads, resumes, 0.0), row_max
            )
            row_sums *= tl.load(prefix_stats_ptr + 2 * heads + 1, resumes, 1.0)[:, None]
            acc = load_heads(prefix_acc_ptr, heads, resumes, V_DIM, BLOCK_D)
    for start in range(first_key // BLOCK_N * BLOCK_N, keys_end, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        offsets, is_read = find_keys(
            pages_ptr + page_start, keys, first_key, keys_end, KV, PAGE_SIZE, WINDOW
        )
        k, k_rope = load_split_heads(k_ptr, offsets, is_read, V_DIM, BLOCK_D, ROPE_DIM, BLOCK_R)
        v = k if ROPE_DIM else load_heads(v_ptr, offsets, is_read, V_DIM, BLOCK_D)
        scores = masked_scores(
            q, q_rope, k, k_rope, start, positions, min_position, scale_log2, ROPE_DIM, WINDOW
        )
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None]).to(q.dtype)
        row_sums, acc = accumulate_block(probs, tl.exp2(row_max - new_max), v, row_sums, acc)
        row_max = new_max
    row_sum = tl.max(row_sums, 1)
    if PREFIX_PASS:
        store_heads(prefix_acc_ptr, heads, acc, valid, V_DIM, BLOCK_D)
        tl.store(prefix_stats_ptr + 2 * heads, row_max, valid)
        tl.store(prefix_stats_ptr + 2 * heads + 1, row_sum, valid)
    else:
        store_heads(out_ptr, heads, acc / row_sum[:, None], valid, V_DIM, BLOCK_D)
        tl.store(lse_ptr + heads, row_max + tl.log2(row_sum), valid)


def _tile_rows(requested: int, sizes: HeadSizes, limits: DeviceLimits) -> int:
    """Return the tile height nearest to `requested` that suits heads of this width."""
    if sizes.block_d <= 128:
        return requested
    if limits.shared_memory_bytes < HOPPER_SHARED_BYTES:
        return SMALL_TILE_ROWS
    if sizes.block_d == 256:
        return requested
    return 64


def _warps_and_stages(
    tile_rows: int, num_programs: int, sizes: HeadSizes, limits: DeviceLimits
) -> tuple[int, int]:
    """Choose the forward kernel's `num_warps` and `num_stages`."""
    if sizes.block_d > 128:
        num_warps = 4 if sizes.block_d == 256 and tile_rows <= 64 else 8
        return num_warps, 3 if limits.shared_memory_bytes >= HOPPER_SHARED_BYTES else 1
    is_light = sizes.block_d <= 64 or num_programs <= 2 * limits.num_sms
    if tile_rows > _SHARED_TILE_ROWS:
        num_warps = 8
        num_stages = 5
    elif tile_rows == SMALL_TILE_ROWS and num_programs > limits.num_sms and is_light:
        num_warps = 2
        num_stages = 5
    elif sizes.block_d <= 64 and limits.num_sms < num_programs <= 3 * limits.num_sms:
        num_warps = 4
        num_stages = 5
    elif num_programs > limits.num_sms:  # several programs on one SM hide each other's latency
        num_warps = 4
        num_stages = 2
    else:  # one alone has to prefetch far ahead
        num_warps = 8 if tile_rows == SMALL_TILE_ROWS else 4
        num_stages = 5
    can_pipeline = limits.shared_memory_bytes >= 1536 * sizes.block_d
    return num_warps, num_stages if can_pipeline else 1


def _sharing_pays(tile_rows: int, num_programs: int, sizes: HeadSizes, num_sms: int) -> bool:
    """Tell whether a pass of its own over the shared prefixes would save time."""
    if 0 < sizes.window < _MIN_SHARED_WINDOW or sizes.num_queries_per_kv >= _SHARED_TILE_ROWS:
        return False
    return tile_rows < _SHARED_TILE_ROWS or num_programs > num_sms


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    window: int,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log of each row's sum of exponentials [T, H], in base 2."""
    sizes = HeadSizes.of(q, k, v, window)
    limits = device_limits(q.device)
    KV = sizes.num_kv_heads
    out = q.new_empty(*q.shape[:2], sizes.value_dim)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    prefix_state: list[Tensor | None] = [None, None, None]

    def launch(tiles: Tensor, tile_rows: int, num_parts: int, is_prefix_pass: bool) -> None:
        num_programs = KV * len(tiles) * num_parts
        num_warps, num_stages = _warps_and_stages(tile_rows, num_programs, sizes, limits)
        _attention_kernel[(KV, len(tiles), num_parts)](
            q, k, v, sinks, out, lse, metadata.positions, metadata.pages, scale / math.log(2),
            tiles, *prefix_state, *sizes, metadata.page_size, tile_rows, KEY_BLOCK, is_prefix_pass,
            num_warps=num_warps, num_stages=num_stages, enable_fp_fusion=False,
        )  # fmt: skip

    tile_rows = _tile_rows(metadata.tile_rows, sizes, limits)
    tiles = metadata.tiles_for(sizes.num_queries_per_kv, tile_rows)
    prefix = metadata.shared_prefix
    if prefix is not None and _sharing_pays(tile_rows, KV * len(tiles), sizes, limits.num_sms):
        prefix_stats = lse.new_empty(lse.numel(), 2)  # each row's maximum and sum
        prefix_state = [prefix.num_blocks, lse.new_empty(out.shape), prefix_stats]
        shared_rows = _tile_rows(_SHARED_TILE_ROWS, sizes, limits)
        max_rows = max_shared_tokens(metadata.num_queries_per_kv) * sizes.num_queries_per_kv
        launch(prefix.tiles, shared_rows, cdiv(max_rows, shared_rows), is_prefix_pass=True)
    launch(tiles, tile_rows, 1, is_prefix_pass=False)
    return out, lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None,
        metadata: AttentionMetadata, scale: float, window: int,
    ) -> Tensor:  # fmt: skip
        out, lse = _forward(q, k, v, metadata, scale, window, sinks)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.arguments = (metadata, scale, window)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        metadata, scale, window = ctx.arguments
        gradients = attention_gradients(d_out, q, k, v, out, lse, metadata, scale, window, sinks)
        return *gradients, None, None, None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend from q [T, H, head_dim] to the rows of k and v [rows, KV, head_dim] in `metadata`.

    With a `window`, the query at position p sees the keys at p - window < j <= p, and the pages
    before those may hold anything. `sinks` [H] are logits that join each head's softmax.

    For latent attention, v is a view of k's first columns, which are then read once for both. That
    form has no backward pass.
    """
    q = q.contiguous()
    if sinks is not None:
        sinks = sinks.to(q.dtype)
    if v.shape[2] == k.shape[2]:
        return _Attention.apply(q, k.contiguous(), v.contiguous(), sinks, metadata, scale, window)
    assert v.data_ptr() == k.data_ptr()
    assert not torch.is_grad_enabled()
    return _forward(q, k.contiguous(), v, metadata, scale, window, sinks)[0]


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
        row_sinks = queries.new_full((*queries.shape[:3], 1), NO_SINK.value)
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

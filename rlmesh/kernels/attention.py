"""Causal attention with one arithmetic for prefill, decoding and training.

A query visits its keys in blocks of KEY_BLOCK, at absolute positions and in order, carrying a
running softmax. A block beyond the query multiplies that state by exactly 1 and adds exactly 0,
so the other rows of a tile leave no trace. The walk can pause between two blocks: that is how a
decoding group reads its prompt once, before each sample goes on alone.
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
from rlmesh.kernels.metadata import AttentionMetadata, take_rows
from rlmesh.kernels.ordered import ordered_sum

KEY_BLOCK = 64
SMALL_TILE_ROWS = 16
SHARED_TILE_ROWS = 64
_READERS_IN_A_PART = 1024  # of a common block of keys, in the backward pass
_MOST_PARTS = 64  # of all those blocks together
_TILES_AT_ONCE = 64  # in the portable form
_PRODUCTS_AT_ONCE = 256  # likewise, on an accelerator


@triton.jit
def _head_offsets(rows, H: tl.constexpr, KV: tl.constexpr):
    """Where the rows of this program's KV head lie in a [T, H] array."""
    G: tl.constexpr = H // KV
    return (rows // G).to(tl.int64) * H + tl.program_id(0) * G + rows % G


@triton.jit
def _vectors(ptr, offsets, DIM: tl.constexpr, BLOCK: tl.constexpr):
    return ptr + offsets[:, None] * DIM + tl.arange(0, BLOCK)[None, :]


@triton.jit
def load_vectors(ptr, offsets, inside, DIM: tl.constexpr, BLOCK: tl.constexpr):
    mask = inside[:, None] & (tl.arange(0, BLOCK) < DIM)[None, :]
    return tl.load(_vectors(ptr, offsets, DIM, BLOCK), mask, 0.0)


@triton.jit
def _store_vectors(ptr, offsets, values, inside, DIM: tl.constexpr, BLOCK: tl.constexpr):
    mask = inside[:, None] & (tl.arange(0, BLOCK) < DIM)[None, :]
    tl.store(_vectors(ptr, offsets, DIM, BLOCK), values, mask)


@triton.jit
def open_tile(tiles_ptr, positions_ptr, H: tl.constexpr, KV: tl.constexpr, ROWS: tl.constexpr):
    # Later tiles have more keys: starting with them evens out the last wave of programs.
    tile = tiles_ptr + 3 * (tl.num_programs(1) - 1 - tl.program_id(1))
    first, count, page_start = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    rows, inside = first + tl.arange(0, ROWS), tl.arange(0, ROWS) < count
    positions = tl.load(positions_ptr + rows // (H // KV), inside, 0)
    return _head_offsets(rows, H, KV), inside, positions, tl.max(positions) + 1, page_start


@triton.jit
def key_offsets(pages_ptr, keys, num_keys, KV: tl.constexpr, PAGE: tl.constexpr):
    pages = tl.load(pages_ptr + keys // PAGE, keys < num_keys, 0)
    return (pages.to(tl.int64) * PAGE + keys % PAGE) * KV + tl.program_id(0)


@triton.jit
def block_scores(q, k, keys, positions, scale_log2):
    scores = tl.dot(q, tl.trans(k)) * scale_log2
    return tl.where(keys[None, :] <= positions[:, None], scores, -float("inf"))


@triton.jit
def absorb(weights, decay, v, totals, out):
    """Add a block to the running sums of weights and of weighted values."""
    # tl.sum orders a row's sum by the tile's height. A product with ones does not.
    ones = tl.full((v.shape[0], 16), 1.0, tl.float32).to(v.dtype)
    return tl.dot(weights, ones, totals * decay[:, None]), tl.dot(weights, v, out * decay[:, None])


@triton.jit
def _attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, positions_ptr, pages_ptr, scale_log2,
    tiles_ptr, shared_blocks_ptr, paused_out_ptr, paused_softmax_ptr,
    H: tl.constexpr, KV: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PAUSES: tl.constexpr,
):  # fmt: skip
    """Given shared blocks, one launch walks those and `PAUSES`, and another walks the rest."""
    heads, inside, positions, num_keys, page_start = open_tile(
        tiles_ptr, positions_ptr, H, KV, ROWS
    )
    q = load_vectors(q_ptr, heads, inside, DIM, BLOCK)
    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    totals = tl.zeros((ROWS, 16), tl.float32)
    out = tl.zeros((ROWS, BLOCK), tl.float32)
    first_key = 0
    if shared_blocks_ptr is not None:
        num_shared = tl.max(tl.load(shared_blocks_ptr + heads // H, inside, 0)) * KEYS
        if PAUSES:
            num_keys = num_shared
        else:
            first_key, paused = num_shared, inside & (num_shared > 0)
            peak = tl.where(
                num_shared > 0, tl.load(paused_softmax_ptr + 2 * heads, paused, 0.0), peak
            )
            totals += tl.load(paused_softmax_ptr + 2 * heads + 1, paused, 1.0)[:, None]
            out = load_vectors(paused_out_ptr, heads, paused, DIM, BLOCK)
    for start in range(first_key, num_keys, KEYS):
        keys = start + tl.arange(0, KEYS)
        offsets = key_offsets(pages_ptr + page_start, keys, num_keys, KV, PAGE)
        k = load_vectors(k_ptr, offsets, keys < num_keys, DIM, BLOCK)
        v = load_vectors(v_ptr, offsets, keys < num_keys, DIM, BLOCK)
        scores = block_scores(q, k, keys, positions, scale_log2)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None]).to(q.dtype)
        totals, out = absorb(weights, tl.exp2(peak - new_peak), v, totals, out)
        peak = new_peak
    total = tl.max(totals, 1)
    if PAUSES:
        _store_vectors(paused_out_ptr, heads, out, inside, DIM, BLOCK)
        tl.store(paused_softmax_ptr + 2 * heads, peak, inside)
        tl.store(paused_softmax_ptr + 2 * heads + 1, total, inside)
    else:
        _store_vectors(out_ptr, heads, out / total[:, None], inside, DIM, BLOCK)
        tl.store(lse_ptr + heads, peak + tl.log2(total), inside)


@triton.jit
def _query_gradient_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, d_out_ptr, lse_ptr, along_ptr, d_q_ptr,
    tiles_ptr, positions_ptr, pages_ptr, scale, scale_log2,
    H: tl.constexpr, KV: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    heads, inside, positions, num_keys, page_start = open_tile(
        tiles_ptr, positions_ptr, H, KV, ROWS
    )
    q = load_vectors(q_ptr, heads, inside, DIM, BLOCK)
    d_out = load_vectors(d_out_ptr, heads, inside, DIM, BLOCK)
    out = load_vectors(out_ptr, heads, inside, DIM, BLOCK)
    lse = tl.load(lse_ptr + heads, inside, 0.0)
    along = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(along_ptr + heads, along, inside)
    d_q = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, num_keys, KEYS):
        keys = start + tl.arange(0, KEYS)
        offsets = key_offsets(pages_ptr + page_start, keys, num_keys, KV, 1)
        k = load_vectors(k_ptr, offsets, keys < num_keys, DIM, BLOCK)
        v = load_vectors(v_ptr, offsets, keys < num_keys, DIM, BLOCK)
        weights = tl.exp2(tl.dot(q, tl.trans(k)) * scale_log2 - lse[:, None])
        weights = tl.where(keys[None, :] <= positions[:, None], weights, 0.0)
        d_scores = weights * (tl.dot(d_out, tl.trans(v)) - along[:, None])
        d_q = tl.dot(d_scores.to(k.dtype), k, d_q)
    _store_vectors(d_q_ptr, heads, d_q * scale, inside, DIM, BLOCK)


@triton.jit(do_not_specialize=["T", "num_common", "num_parts"])
def _key_gradient_kernel(
    q_ptr, k_ptr, v_ptr, d_out_ptr, lse_ptr, along_ptr, d_k_ptr, d_v_ptr, readers_end_ptr,
    T, num_common, num_parts, scale, scale_log2,
    H: tl.constexpr, KV: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program visits the readers of a block of keys, and has outputs of its own: no atomics.

    The first `num_common` blocks come `num_parts` times, each with a share of their readers.
    """
    G: tl.constexpr = H // KV
    place = tl.program_id(1)
    block, part, stride = place - num_common * (num_parts - 1), 0, ROWS
    if place < num_common * num_parts:
        block, part, stride = place % num_common, place // num_common, ROWS * num_parts
    keys = block * KEYS + tl.arange(0, KEYS)
    offsets = keys.to(tl.int64) * KV + tl.program_id(0)
    k = load_vectors(k_ptr, offsets, keys < T, DIM, BLOCK)
    v = load_vectors(v_ptr, offsets, keys < T, DIM, BLOCK)
    readers_end = tl.load(readers_end_ptr + keys, keys < T, 0) * G
    end = tl.max(readers_end)
    d_k = tl.zeros((KEYS, BLOCK), tl.float32)
    d_v = tl.zeros((KEYS, BLOCK), tl.float32)
    for start in range(block * KEYS * G + part * ROWS, end, stride):
        rows = start + tl.arange(0, ROWS)
        heads = _head_offsets(rows, H, KV)
        q = load_vectors(q_ptr, heads, rows < end, DIM, BLOCK)
        d_out = load_vectors(d_out_ptr, heads, rows < end, DIM, BLOCK)
        lse = tl.load(lse_ptr + heads, rows < end, 0.0)
        along = tl.load(along_ptr + heads, rows < end, 0.0)
        reads = (rows[None, :] >= keys[:, None] * G) & (rows[None, :] < readers_end[:, None])
        weights = tl.where(reads, tl.exp2(tl.dot(k, tl.trans(q)) * scale_log2 - lse[None, :]), 0.0)
        d_v = tl.dot(weights.to(q.dtype), d_out, d_v)
        d_scores = weights * (tl.dot(v, tl.trans(d_out)) - along[None, :])
        d_k = tl.dot(d_scores.to(q.dtype), q, d_k)
    offsets += (place - block) * KEYS * KV
    _store_vectors(d_k_ptr, offsets, d_k * scale, keys < T, DIM, BLOCK)
    _store_vectors(d_v_ptr, offsets, d_v, keys < T, DIM, BLOCK)


def _launch(q: Tensor, k: Tensor, num_warps: int, num_stages: int) -> dict[str, int]:
    _, H, dim = q.shape
    block = max(triton.next_power_of_2(dim), 16)
    roomy = device_limits(q.device)[1] >= 1536 * block
    options = {"num_warps": num_warps, "num_stages": num_stages if roomy else 1}
    return {"H": H, "KV": k.shape[1], "DIM": dim, "BLOCK": block, **options}


def _warps_and_stages(rows: int, num_programs: int, device: torch.device) -> tuple[int, int]:
    if rows > SHARED_TILE_ROWS:
        return 8, 5
    # A program with a multiprocessor to itself has to load far ahead. Several hide their waits.
    if num_programs > device_limits(device)[0]:
        return 4, 2
    return 8 if rows == SMALL_TILE_ROWS else 4, 5


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: AttentionMetadata, scale: float
    ) -> Tensor:
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        walks = [(layout.tiles, layout.tile_rows, False)]
        pause: list[Tensor | None] = [None] * 3
        if (shared := layout.shared_prefix) is not None:
            walks.insert(0, (shared.tiles, SHARED_TILE_ROWS, True))
            pause = [shared.num_blocks, lse.new_empty(q.shape), lse.new_empty(lse.numel(), 2)]
        for tiles, rows, pauses in walks:
            _attention_kernel[(k.shape[1], len(tiles))](
                q, k, v, out, lse, layout.positions, layout.pages, scale / math.log(2),
                tiles, *pause, PAGE=layout.page_size, ROWS=rows, KEYS=KEY_BLOCK, PAUSES=pauses,
                **_launch(q, k, *_warps_and_stages(rows, len(tiles) * k.shape[1], q.device)),
                enable_fp_fusion=False,
            )  # fmt: skip
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.layout, ctx.scale = layout, scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        layout, scales = ctx.layout, (ctx.scale, ctx.scale / math.log(2))
        d_q, along = torch.empty_like(q), torch.empty_like(lse)
        d_out, (T, KV, dim) = d_out.contiguous(), k.shape
        _query_gradient_kernel[(KV, len(layout.tiles))](
            q, k, v, out, d_out, lse, along, d_q, layout.tiles, layout.positions, layout.pages,
            *scales, ROWS=layout.tile_rows, KEYS=KEY_BLOCK, **_launch(q, k, 8, 5),
        )  # fmt: skip
        # One program alone would keep the card waiting at keys that the whole batch reads.
        num_common = min(triton.cdiv(layout.common_prefix_len, KEY_BLOCK), T // KEY_BLOCK)
        num_parts = max(min(T // _READERS_IN_A_PART, _MOST_PARTS // max(num_common, 1)), 1)
        spare = (num_parts - 1) * num_common * KEY_BLOCK
        both = k.new_empty(2, spare + T, KV, dim)
        _key_gradient_kernel[(KV, triton.cdiv(spare + T, KEY_BLOCK))](
            q, k, v, d_out, lse, along, *both, layout.readers_end, T, num_common, num_parts,
            *scales, ROWS=32, KEYS=KEY_BLOCK, **_launch(q, k, 4, 3),
        )  # fmt: skip
        if spare:
            # The last part lies on the real rows. Each was rounded, which adds a little noise.
            parts = both[:, : spare + num_common * KEY_BLOCK].unflatten(1, (num_parts, -1))
            parts[:, -1] = parts.sum(1)
        return d_q, *both[:, spare:], None, None


def attention(q: Tensor, k: Tensor, v: Tensor, layout: AttentionMetadata, scale: float) -> Tensor:
    """Attend from q [T, H, head_dim] to the rows of k and v [rows, KV, head_dim] in `layout`."""
    return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), layout, scale)


def attention_torch(
    q: Tensor, k: Tensor, v: Tensor, layout: AttentionMetadata, scale: float, operands: torch.dtype
) -> Tensor:
    """The same walk, as batches of products whose shape never changes."""
    assert layout.tile_rows == SMALL_TILE_ROWS
    (T, H, dim), KV = q.shape, k.shape[1]
    first, count, page_start = layout.tiles.long()[:, :, None].unbind(1)
    within = torch.arange(int(count.max()), device=q.device)
    rows = first + torch.minimum(within, count - 1)  # [tiles, rows]; spare rows repeat the last
    positions = layout.positions[rows // (H // KV)].long()
    by_row = q.view(T, KV, -1, dim).transpose(1, 2).reshape(-1, KV, dim)
    queries = _gather(by_row.to(operands), rows, operands)
    if k.requires_grad:  # so that a key's gradient is summed before it is rounded
        k, v = k.to(operands), v.to(operands)

    outs = []
    for start in range(0, len(queries), _TILES_AT_ONCE):
        tiles = slice(start, start + _TILES_AT_ONCE)
        inputs = (queries[tiles], positions[tiles], page_start[tiles], k, v, layout, scale)
        # Past two blocks the backward pass walks again, or memory would grow quadratically.
        redo = k.requires_grad and positions[tiles].max() >= 2 * KEY_BLOCK
        outs.append(checkpoint(_walk, *inputs, use_reentrant=False) if redo else _walk(*inputs))
    out = torch.cat(outs).to(q.dtype).transpose(1, 2)[within < count]  # [T * G, KV, head_dim]
    return out.view(T, -1, KV, dim).transpose(1, 2).reshape(T, H, dim)


def _walk(
    queries: Tensor,
    positions: Tensor,
    page_start: Tensor,
    k: Tensor,
    v: Tensor,
    layout: AttentionMetadata,
    scale: float,
) -> Tensor:
    """Take queries [tiles, KV, rows, head_dim] at positions [tiles, rows] through their keys."""
    peak = queries.new_full((*queries.shape[:3], 1), -math.inf)
    total, out = torch.zeros_like(peak), torch.zeros_like(queries)
    for start in range(0, int(positions.max()) + 1, KEY_BLOCK):
        keys = torch.arange(start, start + KEY_BLOCK, device=k.device)
        written = torch.minimum(keys, positions[:, -1:])  # later slots may hold anything
        pages = layout.pages[page_start + written // layout.page_size].long()
        slots = pages * layout.page_size + written % layout.page_size
        scores = _products(queries, _gather(k, slots, queries.dtype).mT) * scale
        scores = scores.masked_fill((keys > positions[..., None])[:, None], -math.inf)
        new_peak = torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        decay, weights = torch.exp(peak - new_peak), torch.exp(scores - new_peak)
        total = total * decay + ordered_sum(weights)
        out = out * decay + _products(weights, _gather(v, slots, queries.dtype))
        peak = new_peak
    return out / total


def _products(a: Tensor, b: Tensor) -> Tensor:
    """For each tile and head. An accelerator's library chooses by their number and strides too."""
    if (height := a.shape[2]) < SMALL_TILE_ROWS:
        return _products(F.pad(a, (0, 0, 0, SMALL_TILE_ROWS - height)), b)[:, :, :height]
    if a.is_cpu:
        return a @ b
    count = a.shape[:2].numel()
    sides = (F.pad(x.flatten(0, 1), (0, 0, 0, 0, 0, -count % _PRODUCTS_AT_ONCE)) for x in (a, b))
    pieces = map(torch.bmm, *(x.contiguous().split(_PRODUCTS_AT_ONCE) for x in sides))
    return torch.cat(list(pieces))[:count].unflatten(0, a.shape[:2])


def _gather(x: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """x [rows, KV, head_dim] at rows [tiles, n], as [tiles, KV, n, head_dim]."""
    found = take_rows(x, rows).transpose(1, 2)
    return found.to(dtype, memory_format=torch.contiguous_format, copy=True)

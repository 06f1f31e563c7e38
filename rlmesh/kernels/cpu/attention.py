"""Attention on a CPU: torch's fused kernel, on tiles whose shapes leave a row's bits the same.

That kernel takes 32 queries through blocks of 512 keys at a time, with an online softmax. If the
keys begin at a block's absolute position and are padded to whole blocks, every product has one
shape, and a key that a row does not see adds exactly 0. Less padding is used wherever a check at
run time shows that it gives the same bits. Where even whole blocks round a row by its place in
them, the portable form takes over.
"""

from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmesh.kernels.attention import attention_torch
from rlmesh.kernels.metadata import AttentionMetadata

# These two are fixed by torch's kernel, which takes more rows at a time from 192 queries on.
_ROW_BLOCK = 32
_KEY_BLOCK = 512

_TILE_ROWS = 128
_KEY_MULTIPLE = 32  # whole vectors, as the kernel has another exp for a remainder
_BATCH_ELEMENTS = 1 << 19  # of the keys that are gathered at a time, to stay in the cache

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class _TileBatch(NamedTuple):
    """B tiles, each padded to R rows and S keys."""

    queries: Tensor  # [B, KV, R]: rows of q, flattened to [T * H, head_dim]
    keys: Tensor  # [B, KV, S]: rows of k and v, flattened likewise
    is_real: Tensor  # [B, 1, R, 1], fp32: 0 for a row of padding
    mask_table: Tensor  # [n, S], a view: the additive mask for each position of a query
    mask_rows: Tensor  # [B, 1, R]: rows of that table
    num_seen: int  # no row sees a later key, so the backward pass stops there


class _Plan(NamedTuple):
    batches: list[_TileBatch]
    outputs: Tensor  # [T * H]: where each head's result is among those of all batches


class TiledMetadata:
    """The metadata of one forward pass, with the tiles that its layers have in common."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        self.untiled = metadata
        self.plan = cache(lambda *sizes: _make_plan(metadata, *sizes))


def _gather(x: Tensor, rows: Tensor) -> Tensor:
    """Return x[rows] in fp32."""
    return x.index_select(0, rows.view(-1)).view(*rows.shape, *x.shape[1:]).float()


@cache
def _treats_rows_alike(head_dim: int) -> bool:
    """Tell whether a query has the same bits at every place in a tile."""
    rng = torch.Generator().manual_seed(0)
    q = torch.randn(2, 1, 1, head_dim, generator=rng).repeat(1, 1, _TILE_ROWS, 1)
    k, v = torch.randn(2, 2, 1, 2 * _KEY_BLOCK, head_dim, generator=rng)
    out, _ = _flash(q, k, v)
    first, _ = _flash(q[:, :, :_ROW_BLOCK], k, v)
    return torch.equal(out, first[:, :, :1].expand_as(out))


@cache
def _agrees(num_rows: int, num_keys: int, head_dim: int) -> bool:
    """Tell whether so few rows, and so short a last block of keys, give whole blocks' bits."""
    rng = torch.Generator().manual_seed(0)
    q = torch.randn(2, 1, _ROW_BLOCK, head_dim, generator=rng)
    k, v = torch.randn(2, 2, 1, 2 * _KEY_BLOCK, head_dim, generator=rng)

    def attend(rows: int, num_seen: int, padded: int) -> Tensor:
        mask = torch.zeros(1, 1, rows, padded)
        mask[..., num_seen:] = -torch.inf
        out, _ = _flash(q[:, :, :rows], k[:, :, :padded], v[:, :, :padded], attn_mask=mask)
        return out[:, :, :num_rows]

    return all(
        torch.equal(
            attend(num_rows, start + num_keys, start + num_keys),
            attend(_ROW_BLOCK, start + num_keys, start + _KEY_BLOCK),
        )
        for start in (0, _KEY_BLOCK)
    )


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _padded_shape(num_rows: int, num_keys: int, head_dim: int) -> tuple[int, int]:
    """Return the fewest rows and keys to which a tile may be padded."""
    whole_rows = _round_up(num_rows, _ROW_BLOCK)
    last_block = (num_keys - 1) // _KEY_BLOCK * _KEY_BLOCK
    short_keys = _round_up(num_keys - last_block, _KEY_MULTIPLE)
    for keys in (short_keys, _KEY_BLOCK):
        for rows in (4, 8, 16, whole_rows):
            if rows >= num_rows and _agrees(min(rows, _ROW_BLOCK), keys, head_dim):
                return rows, last_block + keys
    return whole_rows, last_block + _KEY_BLOCK


def _make_plan(metadata: AttentionMetadata, H: int, KV: int, head_dim: int, window: int) -> _Plan:
    """Cut the queries into tiles, and batch those that are padded to the same shape."""
    G = H // KV
    positions = metadata.positions.numpy()
    tiles_by_shape = defaultdict(list)
    for first_row, num_rows, page_start in metadata.tiles_for(G, _TILE_ROWS).tolist():
        first_key = max(int(positions[first_row // G]) - window + 1, 0) if window else 0
        last_key = int(positions[(first_row + num_rows - 1) // G])
        shape = _padded_shape(num_rows, last_key % _KEY_BLOCK + 1, head_dim)
        earlier_keys = (last_key // _KEY_BLOCK - first_key // _KEY_BLOCK) * _KEY_BLOCK
        tile = (first_row, num_rows, page_start, first_key, last_key)
        tiles_by_shape[shape[0], earlier_keys + shape[1]].append(tile)

    batches = []
    for (R, S), tiles in tiles_by_shape.items():
        max_tiles = max(_BATCH_ELEMENTS * torch.get_num_threads() // (KV * S * head_dim), 1)
        tiles.sort(key=lambda tile: tile[-1])
        # Of all these tiles, as their division into batches follows the heads and the threads.
        num_seen = max(last - first // _KEY_BLOCK * _KEY_BLOCK for *_, first, last in tiles) + 1
        for some in np.array_split(np.array(tiles), -(-len(tiles) // max_tiles)):
            # With only one piece of work, the kernel would let the library thread its products.
            is_one_piece = len(some) * KV == 1
            batch_tiles = some.repeat(2, 0) if is_one_piece else some
            batch = _tile_batch(metadata, batch_tiles, R, S, G, KV, window, num_seen)
            batch.is_real[len(some) :] = 0
            batches.append(batch)

    queries = torch.cat([batch.queries.view(-1) for batch in batches])
    is_real = torch.cat([b.is_real[..., 0].expand_as(b.queries).flatten() for b in batches])
    (real,) = is_real.nonzero(as_tuple=True)
    return _Plan(batches, torch.empty_like(real).index_put_((queries[real],), real))


def _tile_batch(
    metadata: AttentionMetadata,
    tiles: np.ndarray,
    R: int,
    S: int,
    G: int,
    KV: int,
    window: int,
    num_seen: int,
) -> _TileBatch:
    first_row, num_rows, page_start, first_key, last_key = tiles.T[:, :, None, None]
    kv_heads = np.arange(KV)[:, None]
    rows = first_row + np.minimum(np.arange(R), num_rows - 1)  # padding repeats the last row
    start = first_key // _KEY_BLOCK * _KEY_BLOCK
    keys = (start + np.arange(S)).clip(first_key, last_key)  # other slots may hold anything
    page_size = metadata.page_size
    pages = metadata.pages.numpy()[page_start + keys // page_size].astype(np.int64)
    # Each row of the mask is a slice of this line, whose entry S - 1 is for the query's own key.
    line = torch.full((2 * S - 1,), -torch.inf)
    line[max(S - window, 0) if window else 0 : S] = 0
    return _TileBatch(
        queries=torch.from_numpy((rows // G * KV + kv_heads) * G + rows % G),
        keys=torch.from_numpy((pages * page_size + keys % page_size) * KV + kv_heads),
        is_real=torch.from_numpy(np.arange(R) < num_rows).float()[..., None],
        mask_table=line.unfold(0, S, 1),
        mask_rows=torch.from_numpy(S - 1 - (metadata.positions.numpy()[rows // G] - start)),
        num_seen=_round_up(num_seen, 16),
    )


class _Attention(torch.autograd.Function):
    """Takes and returns heads that are flattened to [rows, head_dim], and sinks [H]."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, plan: _Plan, scale: float
    ) -> Tensor:
        outs = []
        lses = []
        for batch in plan.batches:
            keys = _gather(k, batch.keys)
            values = keys if v is k else _gather(v, batch.keys)
            queries = _gather(q, batch.queries)
            mask = _gather(batch.mask_table, batch.mask_rows)
            out, lse = _flash(queries, keys, values, attn_mask=mask, scale=scale)
            if sinks is not None:
                row_sinks = _gather(sinks, batch.queries % len(sinks))
                out = out / (1 + torch.exp(row_sinks - lse))[..., None]
                lse = torch.logaddexp(lse, row_sinks)
            outs.append(out)
            lses.append(lse)
        ctx.save_for_backward(q, k, v, sinks, *outs, *lses)
        ctx.plan = plan
        ctx.scale = scale
        return _in_order(outs, plan, q.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, *results = ctx.saved_tensors
        plan = ctx.plan
        outs = results[: len(plan.batches)]
        lses = results[len(plan.batches) :]
        d_out = d_out.contiguous()
        d_queries = []
        d_k = torch.zeros(k.shape)
        d_v = torch.zeros(v.shape)
        d_sinks = None if sinks is None else torch.zeros(sinks.shape)
        for batch, out, lse in zip(plan.batches, outs, lses, strict=True):
            d_tiles = _gather(d_out, batch.queries).mul_(batch.is_real)
            keys = batch.keys[..., : batch.num_seen].contiguous()
            mask = _gather(batch.mask_table[:, : batch.num_seen], batch.mask_rows)
            d_tile_q, d_tile_k, d_tile_v = _flash_backward(
                d_tiles, _gather(q, batch.queries), _gather(k, keys), _gather(v, keys),
                out, lse, 0.0, False, attn_mask=mask, scale=ctx.scale,
            )  # fmt: skip
            d_queries.append(d_tile_q)
            _add_rows_(d_k, keys, d_tile_k)
            _add_rows_(d_v, keys, d_tile_v)
            if d_sinks is not None:
                heads = batch.queries % len(sinks)
                d_rows = -torch.exp(_gather(sinks, heads) - lse) * (d_tiles * out).sum(-1)
                d_sinks.index_add_(0, heads.view(-1), d_rows.flatten())
        return _in_order(d_queries, plan, q.dtype), d_k, d_v, d_sinks, None, None


def _in_order(results: list[Tensor], plan: _Plan, dtype: torch.dtype) -> Tensor:
    """Turn the batches' results [B, KV, R, head_dim] into one for each head of each token."""
    sizes = [batch.queries.numel() for batch in plan.batches]
    padded = results[0].new_empty(sum(sizes), results[0].shape[-1], dtype=dtype)
    for part, result in zip(padded.split(sizes), results, strict=True):
        part.view(result.shape).copy_(result)
    return padded.index_select(0, plan.outputs)


def _add_rows_(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """Add values [B, KV, S, head_dim] to rows [B, KV, S] of `total`, in a fixed order."""
    total.index_add_(0, rows.transpose(1, 2).flatten(), values.transpose(1, 2).flatten(0, 2))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: AttentionMetadata | TiledMetadata,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute `attention.attention` on a CPU, in fp32."""
    T, H, head_dim = q.shape
    value_dim = v.shape[2]
    if isinstance(metadata, AttentionMetadata):
        metadata = TiledMetadata(metadata)
    if not _treats_rows_alike(head_dim):
        arguments = (q, k, v, metadata.untiled, scale, window, sinks)
        return attention_torch(*arguments, operand_dtype=torch.float32)
    plan = metadata.plan(H, k.shape[1], head_dim, window)
    keys = k.reshape(-1, head_dim)
    values = v.reshape(-1, head_dim) if value_dim == head_dim else keys  # a latent begins with v
    if sinks is not None:
        sinks = sinks.to(q.dtype)
    out = _Attention.apply(q.reshape(-1, head_dim), keys, values, sinks, plan, scale)
    return out.view(T, H, head_dim)[..., :value_dim]

"""Put tokens' copies in the order of their experts, and add up what the experts make of them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


class Sorted(NamedTuple):
    """A stable sort of keys [M]."""

    places: Tensor  # [M], int64: where each key goes
    order: Tensor  # [M], int64: which key each place gets
    ends: Tensor  # [num_keys], int32: the place at which each value ends


@triton.jit(do_not_specialize=["M"])
def _sort_kernel(keys_ptr, places_ptr, order_ptr, ends_ptr, M, BLOCK: tl.constexpr):
    """A program for each value: it counts the smaller keys, and then numbers its own."""
    value, smaller = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, M, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        smaller += (tl.load(keys_ptr + rows, rows < M, value) < value).to(tl.int32)
    end = tl.sum(smaller)
    for start in range(0, M, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        mine = tl.load(keys_ptr + rows, rows < M, -1) == value
        places = end + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(places_ptr + rows, places, mine)
        tl.store(order_ptr + places, rows, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(ends_ptr + value, end)


@triton.jit
def _combine_kernel(
    rows_ptr, places_ptr, weights_ptr, out_ptr, D, K: tl.constexpr, BLOCK: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(K):
        row = tl.load(
            rows_ptr + tl.load(places_ptr + token * K + j) * D + columns, columns < D, 0.0
        )
        total = tl.fma(row.to(tl.float32), tl.load(weights_ptr + token * K + j), total)
    tl.store(out_ptr + token * D + columns, total, columns < D)


def sort(keys: Tensor, num_keys: int) -> Sorted:
    """A key may also be `num_keys`, which goes after the last end."""
    places, order = torch.empty_like(keys), torch.empty_like(keys)
    ends = keys.new_zeros(num_keys + 1, dtype=torch.int32)
    if len(keys):
        _sort_kernel[(num_keys + 1,)](keys.contiguous(), places, order, ends, len(keys), _BLOCK)
    return Sorted(places, order, ends[:-1])


def sort_torch(keys: Tensor, num_keys: int) -> Sorted:
    ordered, order = keys.sort(stable=True)
    values = torch.arange(num_keys, device=keys.device)
    ends = torch.searchsorted(ordered, values, right=True, out_int32=True)
    return Sorted(order.argsort(), order, ends)


def combine(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """For places and weights [T, k]: each token's rows [M, D], weighted and added in order."""
    (T, k), D = places.shape, rows.shape[1]
    out = rows.new_empty(T, D)
    if T:
        _combine_kernel[(T, triton.cdiv(D, _BLOCK))](
            rows.contiguous(), places.contiguous(), weights.contiguous(), out, D, k, _BLOCK
        )
    return out


def combine_torch(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    terms = [rows[p] * w[:, None] for p, w in zip(places.T, weights.T, strict=True)]
    return sum(terms[1:], terms[0]).to(rows.dtype)

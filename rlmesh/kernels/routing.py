"""MoE routing: sort the tokens' copies by expert, and combine the experts' outputs for a token."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.sizes import cdiv

_BLOCK = 1024


class SortResult(NamedTuple):
    """The result of a stable sort of ids [M]."""

    inverse_order: Tensor  # [M], int64: where each element goes
    order: Tensor  # [M], int64: the argsort, which element each position gets
    ends: Tensor  # [num_ids], int32: the position at which each id's elements end


@triton.jit(do_not_specialize=["M"])
def _sort_kernel(ids_ptr, inverse_order_ptr, order_ptr, ends_ptr, M, BLOCK: tl.constexpr):
    """Counting sort with a program for each id: it counts the smaller ids, then places its own."""
    own_id = tl.program_id(0)
    num_smaller = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, M, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        num_smaller += (tl.load(ids_ptr + rows, rows < M, own_id) < own_id).to(tl.int32)
    end = tl.sum(num_smaller)
    for start in range(0, M, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        is_own = tl.load(ids_ptr + rows, rows < M, -1) == own_id
        positions = end + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(inverse_order_ptr + rows, positions, is_own)
        tl.store(order_ptr + positions, rows, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(ends_ptr + own_id, end)


@triton.jit
def _combine_kernel(
    x_ptr, token_rows_ptr, weights_ptr, out_ptr, D, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(TOP_K):
        row = tl.load(token_rows_ptr + token * TOP_K + j)
        x = tl.load(x_ptr + row * D + columns, columns < D, 0.0)
        acc = tl.fma(x.to(tl.float32), tl.load(weights_ptr + token * TOP_K + j), acc)
    tl.store(out_ptr + token * D + columns, acc, columns < D)


@triton.jit
def _combine_backward_kernel(
    d_out_ptr, x_ptr, token_rows_ptr, weights_ptr, d_x_ptr, d_weights_ptr, D,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    choice = tl.program_id(0).to(tl.int64)
    row = tl.load(token_rows_ptr + choice)
    weight = tl.load(weights_ptr + choice)
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, D, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        d_out = tl.load(d_out_ptr + choice // TOP_K * D + columns, columns < D, 0.0).to(tl.float32)
        products += d_out * tl.load(x_ptr + row * D + columns, columns < D, 0.0).to(tl.float32)
        tl.store(d_x_ptr + row * D + columns, d_out * weight, columns < D)
    tl.store(d_weights_ptr + choice, tl.sum(products))


def sort(ids: Tensor, num_ids: int) -> SortResult:
    """Stably sort ids [M] in range(num_ids). The id `num_ids` is padding, and goes after them."""
    inverse_order = torch.empty_like(ids)
    order = torch.empty_like(ids)
    ends = ids.new_empty(num_ids + 1, dtype=torch.int32)
    if len(ids) == 0:
        ends.zero_()
    else:
        _sort_kernel[(num_ids + 1,)](ids.contiguous(), inverse_order, order, ends, len(ids), _BLOCK)
    return SortResult(inverse_order, order, ends[:-1])


def sort_torch(ids: Tensor, num_ids: int) -> SortResult:
    """Compute `sort` in torch."""
    sorted_ids, order = ids.sort(stable=True)
    all_ids = torch.arange(num_ids, device=ids.device)
    ends = torch.searchsorted(sorted_ids, all_ids, right=True, out_int32=True)
    return SortResult(order.argsort(), order, ends)


def combine(x: Tensor, token_rows: Tensor, weights: Tensor) -> Tensor:
    """Sum each token's rows of x [M, D] in order, given `token_rows` and their `weights` [T, k]."""
    T, top_k = token_rows.shape
    D = x.shape[1]
    out = x.new_empty(T, D)
    if T:
        _combine_kernel[(T, cdiv(D, _BLOCK))](
            x.contiguous(), token_rows.contiguous(), weights.contiguous(), out, D, top_k, _BLOCK
        )
    return out


def combine_torch(x: Tensor, token_rows: Tensor, weights: Tensor) -> Tensor:
    """Compute `combine` in torch."""
    pairs = zip(token_rows.T, weights.T, strict=True)
    terms = [x[rows] * row_weights[:, None] for rows, row_weights in pairs]
    return sum(terms[1:], terms[0]).to(x.dtype)


def combine_backward(
    d_out: Tensor, x: Tensor, token_rows: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `combine`'s x and weights. A row of padding gets zeros."""
    T, top_k = token_rows.shape
    d_x = torch.empty_like(x) if len(x) == T * top_k else torch.zeros_like(x)
    d_weights = weights.new_empty(T, top_k)
    _combine_backward_kernel[(T * top_k,)](
        d_out.contiguous(), x.contiguous(), token_rows.contiguous(), weights.contiguous(),
        d_x, d_weights, x.shape[1], top_k, _BLOCK,
    )  # fmt: skip
    return d_x, d_weights


def combine_backward_torch(
    d_out: Tensor, x: Tensor, token_rows: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `combine_backward` in torch."""
    d_out = d_out[:, None].to(weights.dtype)  # [T, 1, D]
    d_x = torch.zeros_like(x)
    d_x[token_rows] = (d_out * weights[..., None]).to(x.dtype)
    return d_x, (x[token_rows] * d_out).sum(2)

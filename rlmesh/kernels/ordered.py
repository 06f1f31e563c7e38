"""Operations whose sums, in the forward or the backward pass, have a fixed order."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _OrderedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        size = x.shape[-1]
        ctx.size = size
        padded_size = 1 << (size - 1).bit_length()  # the next power of two
        if padded_size != size:
            x = F.pad(x, (0, padded_size - size))
        while x.shape[-1] > 1:
            x = torch.add(*x.chunk(2, -1))
        return x

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        return d_out.expand(*d_out.shape[:-1], ctx.size)


def ordered_sum(x: Tensor) -> Tensor:
    """Sum the last dimension, keeping it, by adding its halves until one column is left.

    `torch.sum` picks its order from the whole tensor's shape; elementwise adds leave no choice.
    """
    return _OrderedSum.apply(x)


def sum_over(x: Tensor, dim: int) -> Tensor:
    """Sum one dimension, keeping it, in an order that depends on its size alone."""
    if not x.shape[dim]:
        return x.sum(dim, keepdim=True)
    while (size := x.shape[dim]) > 1:
        first, second, odd = x.split([size // 2, size // 2, size % 2], dim)
        x = first + second
        x.narrow(dim, 0, size % 2).add_(odd)
    return x


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.shape = x.shape
        return x.expand(shape)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        d_x = d_out.to(torch.promote_types(d_out.dtype, torch.float32))
        for dim, size in enumerate([1] * (d_x.dim() - len(ctx.shape)) + list(ctx.shape)):
            if size == 1:
                d_x = sum_over(d_x, dim)
        return d_x.reshape(ctx.shape), None


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Expand x, with a backward pass that sums the new dimensions in turn, each by `sum_over`."""
    return _Broadcast.apply(x, shape) if x.requires_grad else x.expand(shape)


def sum_into_rows(values: Tensor, rows: Tensor, num_rows: int, skipped_row: int = -1) -> Tensor:
    """Return [num_rows, D] with the sum of each row's `values` [..., D], in a fixed order."""
    # Unless it is told not to, CUDA's kernel uses atomics when many values go to few rows.
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    try:
        return torch.ops.aten.embedding_dense_backward(values, rows, num_rows, skipped_row, False)
    finally:
        torch.set_deterministic_debug_mode(mode)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.num_rows = len(x)
        return F.embedding(rows, x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        return sum_into_rows(d_out, rows, ctx.num_rows), None


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Return x[rows], with a backward pass that sums repeated rows in a fixed order."""
    flat = x.flatten(1)
    gathered = _GatherRows.apply(flat, rows) if x.requires_grad else F.embedding(rows, flat)
    return gathered.unflatten(-1, x.shape[1:])


def sigmoid(x: Tensor) -> Tensor:
    """Return the sigmoid. On a CPU, torch's own rounds by an element's index, and exp does not."""
    return 1 / (1 + torch.exp((-x).clamp(max=80)))  # the clamp keeps the gradient finite

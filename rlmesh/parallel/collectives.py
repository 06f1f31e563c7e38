"""A process group with its collectives, some of which are differentiable.

No operation adds numbers from different ranks, in either pass, so sharding changes no bit. An
activation that all ranks have has its whole gradient on all of them. The gradient of an all-gather
is therefore this rank's part, and that of taking this rank's part an all-gather.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rlmesh.kernels.nvidia import CAPTURABLE_BACKEND
from rlmesh.parallel.symmetric import exchange_if_active

_Value = TypeVar("_Value")


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "RankGroup") -> Tensor:
        ctx.group = group
        out = x.new_empty(group.size, *x.shape)
        dist.all_gather_into_tensor(out.flatten(0, 1), x.contiguous(), group.process_group)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return d_out[ctx.group.rank], None


class _OwnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "RankGroup") -> Tensor:
        ctx.group = group
        return x.unflatten(0, (group.size, -1))[group.rank]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_gather(d_out).flatten(0, 1), None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "RankGroup") -> Tensor:
        return group.all_reduce_sum_(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return d_out, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, send_counts: list[int], recv_counts: list[int], group: "RankGroup"
    ) -> Tensor:
        ctx.send_counts = send_counts
        ctx.recv_counts = recv_counts
        ctx.group = group
        out = x.new_empty(sum(recv_counts), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), recv_counts, send_counts, group.process_group)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_x = _AllToAll.apply(d_out, ctx.recv_counts, ctx.send_counts, ctx.group)
        return d_x, None, None, None


@dataclass(frozen=True)
class RankGroup:
    """A process group, its size, and this process's rank in it.

    The default is a group of one, which needs no process group for anything but `all_to_all`.
    """

    size: int = 1
    rank: int = 0
    # None is torch's default group. It is also None where a model is only being measured.
    process_group: Any = None

    @property
    def capturable(self) -> bool:
        """Tell whether this group's collectives can be captured in a CUDA graph."""
        return self.size == 1 or dist.get_backend(self.process_group) == CAPTURABLE_BACKEND

    def all_gather(self, x: Tensor) -> Tensor:
        """Stack every rank's x along a new first dimension."""
        if self.size == 1:
            return x[None]
        parts = exchange_if_active(x, self.process_group)
        return _AllGather.apply(x, self) if parts is None else torch.stack(parts)

    def all_gather_columns(self, x: Tensor) -> Tensor:
        """Concatenate every rank's x [T, n] into [T, size * n]."""
        if self.size == 1:
            return x
        parts = exchange_if_active(x, self.process_group)
        if parts is None:
            return _AllGather.apply(x, self).transpose(0, 1).flatten(1)
        return torch.cat(parts, dim=1)

    def own_rows(self, x: Tensor) -> Tensor:
        """Return this rank's equal share of the rows of x, which all ranks have."""
        return x if self.size == 1 else _OwnRows.apply(x, self)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum x over the ranks, differentiably.

        Each element must be 0 on all ranks but one, so that the order of the sum cannot matter.
        """
        return x if self.size == 1 else _AllReduce.apply(x, self)

    def all_to_all(self, x: Tensor, send_counts: list[int], recv_counts: list[int]) -> Tensor:
        """Send `send_counts[r]` rows of x to each rank r, and receive `recv_counts[r]` from it."""
        return _AllToAll.apply(x, send_counts, recv_counts, self)

    def all_reduce_sum_(self, x: Tensor) -> Tensor:
        """Sum x over the ranks in place, in an order that the backend chooses."""
        if self.size > 1:
            dist.all_reduce(x, group=self.process_group)
        return x

    def all_reduce_max_(self, x: Tensor) -> Tensor:
        """Take the elementwise maximum of x over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(x, dist.ReduceOp.MAX, self.process_group)
        return x

    def all_gather_object(self, value: _Value) -> list[_Value]:
        """Return every rank's Python value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.process_group)
        return values

    def gather_object(self, value: _Value) -> list[_Value]:
        """Return every rank's Python value on rank 0, and an empty list on the other ranks.

        The destination is global rank 0, so this is only for `Ranks.world`.
        """
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.process_group)
        return values

    def broadcast_object(self, value: _Value) -> _Value:
        """Return the Python value of this group's rank 0."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.process_group, group_src=0)
        return values[0]

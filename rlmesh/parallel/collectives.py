"""A group of ranks, and what they do together.

No forward operation adds numbers from different ranks, so sharding changes no bit. In the backward
pass each rank holds a *part* of the gradient of every replicated activation, and the parts add up
to the whole: a gather's gradient is a reduce-scatter, and nothing else needs to communicate.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rlmesh.kernels.nvidia import CAPTURABLE_BACKEND

_Value = TypeVar("_Value")


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "RankGroup") -> Tensor:
        ctx.group, out = group, x.new_empty(group.size, *x.shape)
        dist.all_gather_into_tensor(out.flatten(0, 1), x.contiguous(), group.handle)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        out = grad.new_empty(grad.shape[1:])
        dist.reduce_scatter_tensor(out, grad.contiguous().flatten(0, 1), group=ctx.group.handle)
        return out, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "RankGroup") -> Tensor:
        ctx.group = group
        return group.all_reduce_sum_(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_reduce_sum_(grad.clone(memory_format=torch.contiguous_format)), None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, sent: list[int], received: list[int], group: "RankGroup"
    ) -> Tensor:
        ctx.way_back, out = (received, sent, group), x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x.contiguous(), received, sent, group.handle)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


@dataclass(frozen=True)
class RankGroup:
    """By default this rank alone, which can do everything but `all_to_all` without a handle."""

    size: int = 1
    rank: int = 0
    handle: Any = None  # the process group; None also where a model is only being measured

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold its operations."""
        return self.size == 1 or dist.get_backend(self.handle) == CAPTURABLE_BACKEND

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, as [size, ...]."""
        return x[None] if self.size == 1 else _AllGather.apply(x, self)

    def all_gather_columns(self, x: Tensor) -> Tensor:
        """Every rank's x [T, n], side by side."""
        return x if self.size == 1 else self.all_gather(x).transpose(0, 1).flatten(1)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The union of tensors in which each element is 0 on all ranks but one."""
        return x if self.size == 1 else _AllReduce.apply(x, self)

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """All-to-all: send `sent[r]` rows to rank r, and get `received[r]` from it."""
        return _AllToAll.apply(x, sent, received, self)

    def all_reduce_sum_(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def all_reduce_max_(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, dist.ReduceOp.MAX, self.handle)
        return x

    def all_gather_object(self, value: _Value) -> list[_Value]:
        """Every rank's Python value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values

    def gather_object(self, value: _Value) -> list[_Value]:
        """Every rank's Python value on the first rank, and nothing on the others. For `world`."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.handle)
        return values

    def broadcast_object(self, value: _Value) -> _Value:
        """The first rank's Python value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.handle, group_src=0)
        return values[0]

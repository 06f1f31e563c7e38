"""Move between a TP rank's own columns of a tensor and all of them, in the unsharded order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharded_tensor import ShardSpec


class ColumnShards:
    """A rank's columns are its shards of several tensors, such as q, k and v, side by side.

    Unsharded, those tensors lie side by side whole. The columns are dimension 1.
    """

    def __init__(self, tp: RankGroup, shards: Sequence[ShardSpec]) -> None:
        self.tp = tp
        self.shards = list(shards)
        self.is_replicated = all(shard.size == shard.total for shard in shards)
        self.total = sum(shard.total for shard in shards)

    @staticmethod
    def even(tp: RankGroup, total: int) -> "ColumnShards":
        """Return the shards of one tensor, of which each rank has an equal part."""
        return ColumnShards(tp, [ShardSpec.split(total, tp)])

    def gather(self, x: Tensor) -> Tensor:
        """Return all ranks' columns. The backward pass takes this rank's of the gradient."""
        return x if self.is_replicated else _Gather.apply(x, self)

    def own(self, x: Tensor) -> Tensor:
        """Return this rank's columns of x, which all ranks have. The backward pass gathers."""
        return x if self.is_replicated else _Own.apply(x, self)

    def own_inputs(self, weight: Tensor) -> Tensor:
        """Reshard a weight from this rank's rows [n, K] to all rows of its inputs [N, K / tp]."""
        size = self.tp.size
        by_receiver = weight.unflatten(1, (size, -1)).transpose(0, 1)
        by_sender = self.tp.all_to_all(by_receiver, [1] * size, [1] * size)
        return torch.cat(self._in_order(by_sender, dim=0))

    def all_rows(self, weight: Tensor) -> Tensor:
        """Gather a weight from this rank's rows [n, K] to all [N, K]."""
        return torch.cat(self._in_order(self.tp.all_gather(weight), dim=0))

    def _in_order(self, by_rank: Tensor, dim: int) -> list[Tensor]:
        """Cut each rank's part into its shards along `dim`, and return each shard once."""
        pieces = by_rank.split([shard.size for shard in self.shards], dim + 1)
        return [
            piece
            for shard, of_all_ranks in zip(self.shards, pieces, strict=True)
            for piece in of_all_ranks[:: shard.copies.size]
        ]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, columns: ColumnShards) -> Tensor:
        ctx.columns = columns
        return torch.cat(columns._in_order(columns.tp.all_gather(x), dim=1), dim=1)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return ctx.columns.own(d_out), None


class _Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, columns: ColumnShards) -> Tensor:
        ctx.columns = columns
        wholes = x.split([shard.total for shard in columns.shards], dim=1)
        pairs = zip(wholes, columns.shards, strict=True)
        return torch.cat([whole.narrow(1, s.start, s.size) for whole, s in pairs], dim=1)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return ctx.columns.gather(d_out), None

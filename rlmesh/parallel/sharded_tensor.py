"""Tensors that are sharded on their first dimension, so that each rank holds a range of rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from rlmesh.parallel.collectives import RankGroup


class ShardSpec(NamedTuple):
    """Which rows this rank holds of a tensor that has `total` rows."""

    total: int
    start: int
    size: int
    copies: RankGroup  # the ranks that hold the same rows

    @staticmethod
    def split(total: int, group: RankGroup, copies: RankGroup = RankGroup()) -> "ShardSpec":
        """Split the rows evenly over `group`, in which the ranks of `copies` get the same ones."""
        size = total * copies.size // group.size
        return ShardSpec(total, group.rank // copies.size * size, size, copies)

    @staticmethod
    def replicated(total: int, group: RankGroup = RankGroup()) -> "ShardSpec":
        """Give all rows to every rank of `group`."""
        return ShardSpec(total, 0, total, group)


@dataclass(frozen=True)
class ShardedTensor:
    """This rank's rows, from `start` on, of a tensor that has `total` rows."""

    tensor: Tensor  # a view of the rank's own memory
    start: int
    total: int
    copies: RankGroup  # the ranks that hold the same rows; the first of them saves and sends them

    @property
    def rows(self) -> range:
        return range(self.start, self.start + len(self.tensor))

    def part(self, rows: range) -> Tensor:
        """Return a view of these rows, which are numbered as in the full tensor."""
        return self.tensor[rows.start - self.start : rows.stop - self.start]


def overlap(a: range, b: range) -> range:
    """Return the rows that are in both ranges."""
    return range(max(a.start, b.start), min(a.stop, b.stop))


def local_rows(tensor: Any) -> tuple[Tensor, range]:
    """Return the rows of a parameter or gradient that FSDP leaves on this rank, and their range.

    A tensor that is not a DTensor is returned whole.
    """
    tensor = tensor.detach()
    if not _is_dtensor(tensor):
        return tensor, range(len(tensor))
    local = tensor.to_local()
    start = tensor.device_mesh.get_local_rank() * _rows_per_rank(tensor)
    return local, range(start, start + len(local))


def all_rows(tensor: Any) -> Tensor:
    """Gather FSDP's shards into the full tensor. DTensor's gather crashes on a GPU over gloo."""
    if not _is_dtensor(tensor):
        return tensor
    mesh = tensor.device_mesh
    local = tensor.to_local()
    padded = local.new_zeros(_rows_per_rank(tensor), *local.shape[1:])
    padded[: len(local)] = local
    group = RankGroup(mesh.size(), mesh.get_local_rank(), mesh.get_group())
    return group.all_gather(padded).flatten(0, 1)[: len(tensor)]


def _is_dtensor(tensor: Tensor) -> bool:
    # Not isinstance: importing DTensor is slow, and most ranks never use it.
    return hasattr(tensor, "device_mesh")


def _rows_per_rank(dtensor: Any) -> int:
    return -(-len(dtensor) // dtensor.device_mesh.size())

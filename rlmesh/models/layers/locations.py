"""Where the tensors of a Hugging Face folder lie in a rank's parameters."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharded_tensor import ShardSpec

_PART_MARK = re.compile(r"\.#[0-9]+")


class Location(NamedTuple):
    """Where in a parameter, or a buffer, this rank's shard of a Hugging Face tensor lies.

    It is `parameter[row : row + shard.size]`, or `parameter[row, inner]` if `inner` is given.
    """

    name: str
    parameter: Tensor
    row: int
    shard: ShardSpec
    inner: slice | None = None
    transposed: bool = False  # the folder has its last two dimensions the other way round


def replicated(name: str, parameter: Tensor, tp: RankGroup) -> Location:
    """Return the location of a tensor that is all of `parameter`, on every TP rank."""
    return Location(name, parameter, 0, ShardSpec.replicated(len(parameter), tp))


def under(prefix: str, locations: Iterable[Location]) -> Iterator[Location]:
    """Yield the locations with their names inside the module `prefix`."""
    for location in locations:
        yield location._replace(name=f"{prefix}.{location.name}")


def part_of(module: str, index: int) -> str:
    """Name one part of a module whose tensors fuse several, as Phi's `qkv_proj` does.

    A rank holds rows of each part, so a state dict lists the parts as tensors of their own. In a
    folder they are one tensor, in the order of their locations.
    """
    return f"{module}.#{index}"


def stored_name(name: str) -> str:
    """Return the name in a folder of the tensor that this is, or is a part of."""
    return _PART_MARK.sub("", name)

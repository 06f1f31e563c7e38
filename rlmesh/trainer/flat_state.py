"""A rank's state, laid out in one buffer that another process can read."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharded_tensor import ShardedTensor

# A state dict for each kind of tensor, such as "master" or "moment1".
State = dict[str, dict[str, ShardedTensor]]

_ALIGNMENT = 64  # bytes


class _Entry(NamedTuple):
    span: slice  # of bytes
    dtype: torch.dtype
    shape: torch.Size
    start: int
    total: int


@dataclass(frozen=True)
class StateLayout:
    """Where each tensor is in the buffer. Its kinds are only numbered, as their names change."""

    kinds: list[dict[str, _Entry]]
    num_bytes: int

    @staticmethod
    def of(state: State) -> "StateLayout":
        kinds: list[dict[str, _Entry]] = []
        size = 0
        for shards in state.values():
            kinds.append({})
            for name, shard in shards.items():
                tensor = shard.tensor
                span = slice(size, size + tensor.nbytes)
                kinds[-1][name] = _Entry(span, tensor.dtype, tensor.shape, shard.start, shard.total)
                size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return StateLayout(kinds, max(size, _ALIGNMENT))

    def views(self, memory: Tensor, kinds: list[str]) -> State:
        """Return the first kinds under these names, as views of uint8 `memory`."""
        return {
            kind: {
                name: ShardedTensor(memory[span].view(dtype).view(shape), start, total, RankGroup())
                for name, (span, dtype, shape, start, total) in entries.items()
            }
            for kind, entries in zip(kinds, self.kinds, strict=False)
        }

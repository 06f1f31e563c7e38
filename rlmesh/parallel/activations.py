"""Keep only a share of the activations that all ranks of a TP group save for the backward pass."""

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from rlmesh.parallel.collectives import RankGroup


def saved_in_shards(group: RankGroup) -> saved_tensors_hooks:
    """Return a context in which autograd saves only this rank's share of each matrix [T, D].

    The backward pass all-gathers the shares. Every rank must have the same matrix, so that it gets
    its own bits back, and the group's size must divide D.
    """

    def pack(x: Tensor) -> tuple[Tensor, torch.Size | None]:
        if x.dim() != 2:
            return x.detach(), None
        return x.detach().reshape(group.size, -1)[group.rank].clone(), x.shape

    def unpack(packed: tuple[Tensor, torch.Size | None]) -> Tensor:
        share, shape = packed
        return share if shape is None else group.all_gather(share).view(shape)

    return saved_tensors_hooks(pack, unpack)

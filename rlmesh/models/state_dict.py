"""A rank's weights as a sharded state dict: rows of Hugging Face's tensors, under their names.

These names are the same for every sharding, so loading, saving, exporting and weight sync all work
by copying the rows that two state dicts have in common.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rlmesh.models.decoder import Decoder
from rlmesh.models.layers.locations import stored_name
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.sharded_tensor import ShardedTensor, local_rows, overlap


class StoredRows(NamedTuple):
    """Where a folder has the tensor that a state dict lists."""

    name: str
    first_row: int  # not 0 for the later parts of a fused tensor
    transposed: bool


def sharded_state_dict(
    decoder: Decoder, select: Callable[[Tensor], Tensor | None] = lambda parameter: parameter
) -> dict[str, ShardedTensor]:
    """Return views of this rank's weights. FSDP may move them, so call again after a forward pass.

    `select` maps each parameter to the tensor to view in its place, such as its gradient. That has
    the parameter's local shape, or is None to leave the parameter out.
    """
    state_dict = {}
    for name, parameter, row, shard, inner, _ in decoder.locations():
        selected = select(parameter)
        if selected is None:
            continue
        local, _ = local_rows(selected)
        _, fsdp_rows = local_rows(parameter)
        if inner is not None:
            if row in fsdp_rows:
                view = local[row - fsdp_rows.start, inner]
                state_dict[name] = ShardedTensor(view, 0, shard.total, shard.copies)
            continue
        num_rows = min(shard.size, shard.total - shard.start)  # without the vocabulary's padding
        rows = overlap(fsdp_rows, range(row, row + num_rows))
        if rows:
            view = local[rows.start - fsdp_rows.start : rows.stop - fsdp_rows.start]
            start = shard.start + rows.start - row
            state_dict[name] = ShardedTensor(view, start, shard.total, shard.copies)
    return state_dict


def sharded_gradients(decoder: Decoder) -> dict[str, ShardedTensor]:
    """Return views of this rank's gradients, under their weights' names."""
    return sharded_state_dict(decoder, lambda parameter: parameter.grad)


def deduplicated(state_dict: dict[str, ShardedTensor]) -> dict[str, ShardedTensor]:
    """Drop the shards that an earlier rank has too, so that the ranks hold each element once."""
    return {name: shard for name, shard in state_dict.items() if shard.copies.rank == 0}


def trainable_only(
    state_dict: dict[str, ShardedTensor], spec: ModelSpec
) -> dict[str, ShardedTensor]:
    """Keep the weights that training changes."""

    def is_trainable(name: str) -> bool:
        if spec.lora_rank:
            return is_adapter(name)
        if spec.is_carried(name):
            return False
        return spec.vision is None or not spec.vision.is_frozen(name)

    return {name: shard for name, shard in state_dict.items() if is_trainable(name)}


def is_adapter(name: str) -> bool:
    """Tell whether this is the name of a LoRA matrix."""
    return ".lora_" in name


def stored_rows(decoder: Decoder) -> dict[str, StoredRows]:
    """Return where a folder has each tensor of the decoder's state dict."""
    found = {}
    num_rows = Counter[str]()
    for location in decoder.locations():
        name = stored_name(location.name)
        found[location.name] = StoredRows(name, num_rows[name], location.transposed)
        num_rows[name] += location.shard.total
    return found


def as_stored(tensors: dict[str, Tensor], rows: dict[str, StoredRows]) -> dict[str, Tensor]:
    """Join and transpose whole tensors, which are in the state dict's order, as a folder does."""
    parts = defaultdict(list)
    for name, tensor in tensors.items():
        parts[rows[name].name].append(tensor.mT if rows[name].transposed else tensor)
    return {name: torch.cat(some) if len(some) > 1 else some[0] for name, some in parts.items()}

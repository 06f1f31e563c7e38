"""Pieces of tensors in torch.distributed.checkpoint's files, from and into any layout.

The files are safetensors, whose headers say which rows each holds, so nothing is ever unpickled.
Each rank works alone: writing needs no collective, and can go on beside a backward pass.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from rlmesh.errors import RunError
from rlmesh.parallel.sharded_tensor import ShardedTensor

State = dict[
    str, dict[str, ShardedTensor]
]  # by kind, such as "master", and then by the weight's name

_FILE_BYTES = 256 << 20  # one file at a time passes through a rank's host memory


def save(state: State, folder: Path, rank: int) -> list[Path]:
    """Returns this rank's files, which have reached the disk."""
    flat, numbers, number, size = _flat(state), {}, 1, 0
    for key, piece in flat.items():
        if size and size + piece.tensor.nbytes > _FILE_BYTES:
            number, size = number + 1, 0
        numbers[key], size = number, size + piece.tensor.nbytes
    with _plain_errors():
        writer = _Writer(folder, numbers, rank)
        planner = _Saver(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.save(flat, storage_writer=writer, planner=planner, no_dist=True)
    return sorted(folder.glob(f"shard-{rank + 1:05}-*"))


def load(state: State, folder: Path) -> None:
    with _plain_errors():
        reader = dcp.HuggingFaceStorageReader(str(folder))
        dcp.load(_flat(state), storage_reader=reader, planner=_Loader(folder), no_dist=True)


def _flat(state: State) -> dict[str, ShardedTensor]:
    return {f"{kind}/{name}": p for kind, held in state.items() for name, p in held.items()}


def _chunk(piece: ShardedTensor) -> dcp.ChunkStorageMetadata:
    offsets = torch.Size([piece.start] + [0] * (piece.tensor.dim() - 1))
    return dcp.ChunkStorageMetadata(offsets, piece.tensor.shape)


def _whole_shape(piece: ShardedTensor) -> torch.Size:
    return torch.Size([piece.total, *piece.tensor.shape[1:]])


@contextmanager
def _plain_errors() -> Iterator[None]:
    """The library wraps every error in one that is not even an Exception."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None


class _Writer(dcp.HuggingFaceStorageWriter):
    def __init__(self, folder: Path, file_numbers: dict[str, int], rank: int) -> None:
        super().__init__(str(folder), file_numbers, save_distributed=True)
        self.shard_index, self.per_thread_copy_ahead = rank + 1, 0

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        [plan] = super().prepare_global_plan(plans)
        return [replace(plan, storage_data=plan.storage_data | {"shard_index": self.shard_index})]


class _Saver(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, piece in self.state_dict.items():
            chunk = _chunk(piece)
            data = TensorWriteData(chunk, TensorProperties(piece.tensor.dtype), _whole_shape(piece))
            index = MetadataIndex(key, chunk.offsets)
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def create_global_plan(
        self, all_plans: list[dcp.SavePlan]
    ) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return all_plans, dcp.Metadata({})

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].tensor


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def set_up_planner(
        self, state_dict: Any, metadata: dcp.Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        self.state_dict, self.metadata = state_dict, metadata  # the library's would drop the pieces

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for key, piece in self.state_dict.items():
            stored, reads = self.metadata.state_dict_metadata.get(key), []
            if isinstance(stored, dcp.TensorStorageMetadata) and stored.size == _whole_shape(piece):
                reads = create_read_items_for_chunk_list(key, stored, [_chunk(piece)])
            if sum(read.lengths.numel() for read in reads) != piece.tensor.numel():
                raise RunError(f"{self.folder} has no {key} of shape {list(_whole_shape(piece))}")
            items += reads
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].tensor

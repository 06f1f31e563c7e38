"""Save sharded state dicts with torch.distributed.checkpoint, and load them on any sharding.

The files are safetensors, whose headers say which rows each holds, so nothing is ever unpickled.
Each rank works alone: saving needs no collective, and can overlap with a backward pass.
"""

import warnings
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from rlmesh.errors import RunError
from rlmesh.parallel.sharded_tensor import ShardedTensor
from rlmesh.trainer.flat_state import State

_MAX_FILE_BYTES = 256 << 20  # one file at a time passes through a rank's host memory


def save(state: State, folder: Path, rank: int) -> dict[str, list[int]]:
    """Write this rank's shards, and wait for the disk. Return each file's size and CRC-32."""
    flat = _flatten(state)
    file_numbers = {}
    file_number = 1
    file_bytes = 0
    for key, shard in flat.items():
        if file_bytes and file_bytes + shard.tensor.nbytes > _MAX_FILE_BYTES:
            file_number += 1
            file_bytes = 0
        file_numbers[key] = file_number
        file_bytes += shard.tensor.nbytes
    with _unwrapped_errors():
        writer = _Writer(folder, file_numbers, rank)
        planner = _SavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.save(flat, storage_writer=writer, planner=planner, no_dist=True)
    return writer.fs.checksums


def load(state: State, folder: Path) -> None:
    """Fill the shards of `state` in place, from files that any sharding may have written."""
    with _unwrapped_errors():
        reader = dcp.HuggingFaceStorageReader(str(folder))
        dcp.load(_flatten(state), storage_reader=reader, planner=_LoadPlanner(folder), no_dist=True)


def _flatten(state: State) -> dict[str, ShardedTensor]:
    return {
        f"{kind}/{name}": shard
        for kind, state_dict in state.items()
        for name, shard in state_dict.items()
    }


def _chunk(shard: ShardedTensor) -> dcp.ChunkStorageMetadata:
    offsets = torch.Size([shard.start] + [0] * (shard.tensor.dim() - 1))
    return dcp.ChunkStorageMetadata(offsets, shard.tensor.shape)


def _full_shape(shard: ShardedTensor) -> torch.Size:
    return torch.Size([shard.total, *shard.tensor.shape[1:]])


@contextmanager
def _unwrapped_errors() -> Iterator[None]:
    """Raise the original error, which the library wraps in one that is not even an Exception."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None


class _ChecksummingFileSystem(FileSystem):
    """Takes each file's size and CRC-32 from the bytes in memory, while they go to the disk."""

    def __init__(self) -> None:
        self.checksums: dict[str, list[int]] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        checksum = self.checksums[Path(path).name] = [0, 0]

        def add(data: bytes) -> None:
            checksum[0] += len(data)
            checksum[1] = zlib.crc32(data, checksum[1])

        with super().create_stream(path, mode) as stream, ThreadPoolExecutor(1) as thread:

            def write(data: bytes) -> None:
                thread.submit(add, data)
                stream.write(data)
                stream.flush()  # the library calls fsync before it closes the file

            others = {name: getattr(stream, name) for name in ("tell", "flush", "fileno", "close")}
            yield SimpleNamespace(write=write, **others)


class _Writer(dcp.HuggingFaceStorageWriter):
    """Names the files after this rank, which the library cannot know without a process group."""

    fs: _ChecksummingFileSystem

    def __init__(self, folder: Path, file_numbers: dict[str, int], rank: int) -> None:
        super().__init__(str(folder), file_numbers, save_distributed=True)
        self.fs = _ChecksummingFileSystem()
        self.shard_index = rank + 1
        self.per_thread_copy_ahead = 0

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        [plan] = super().prepare_global_plan(plans)
        return [replace(plan, storage_data=plan.storage_data | {"shard_index": self.shard_index})]


class _SavePlanner(dcp.DefaultSavePlanner):
    """Writes each ShardedTensor as one chunk of its full tensor."""

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, shard in self.state_dict.items():
            chunk = _chunk(shard)
            data = TensorWriteData(chunk, TensorProperties(shard.tensor.dtype), _full_shape(shard))
            index = MetadataIndex(key, chunk.offsets)
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def create_global_plan(
        self, all_plans: list[dcp.SavePlan]
    ) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return all_plans, dcp.Metadata({})

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].tensor


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Reads each ShardedTensor's rows from the stored chunks that overlap them."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def set_up_planner(
        self, state_dict: Any, metadata: dcp.Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        # The library's own version would drop the values that are not tensors.
        self.state_dict = state_dict
        self.metadata = metadata

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for key, shard in self.state_dict.items():
            stored = self.metadata.state_dict_metadata.get(key)
            reads = []
            if isinstance(stored, dcp.TensorStorageMetadata) and stored.size == _full_shape(shard):
                reads = create_read_items_for_chunk_list(key, stored, [_chunk(shard)])
            if sum(read.lengths.numel() for read in reads) != shard.tensor.numel():
                raise RunError(f"{self.folder} has no {key} of shape {list(_full_shape(shard))}")
            items += reads
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].tensor

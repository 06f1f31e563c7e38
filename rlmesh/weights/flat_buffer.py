"""A rank's shards of the weights, flattened into one buffer that any sharding can read from.

Sizes and offsets count 16-bit words. The buffer's dtype is bf16, even where it holds FP8 values or
fp32 scales.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from rlmesh.models.fp8 import inference_dtype
from rlmesh.parallel.sharded_tensor import ShardedTensor, overlap


class Entry(NamedTuple):
    """Some rows of one tensor, and where they start in the buffer."""

    rows: range  # of the unsharded tensor
    offset: int


class CopyPlan(NamedTuple):
    """Pairs of views to copy. Reuse it: on a GPU, making the views takes longer than copying."""

    targets: list[Tensor]
    sources: list[Tensor]

    def run(self) -> int:
        """Copy, and wait until other processes can see the result. Return the elements written."""
        by_kind = defaultdict[Hashable, CopyPlan](lambda: CopyPlan([], []))
        for target, source in zip(self.targets, self.sources, strict=True):
            kind = (target.dtype, source.dtype, target.is_contiguous() and source.is_contiguous())
            by_kind[kind].targets.append(target)
            by_kind[kind].sources.append(source)
        for plan in by_kind.values():  # on a GPU, a few launches copy all tensors of a kind
            torch._foreach_copy_(plan.targets, plan.sources)
        devices = {tensor.device for tensor in (*self.targets[:1], *self.sources[:1])}
        for device in devices - {torch.device("cpu")}:
            torch.accelerator.synchronize(device)
        return sum(target.numel() for target in self.targets)


@dataclass(frozen=True)
class FlatIndex:
    """The table of contents of a flat buffer."""

    entries: dict[str, Entry]  # by Hugging Face's name for the tensor
    size: int

    @staticmethod
    def of(
        shards: dict[str, ShardedTensor], wanted: dict[str, ShardedTensor] | None = None
    ) -> "FlatIndex":
        """Lay out all of `shards`, or only those of their rows that `wanted` has too."""
        wanted = shards if wanted is None else wanted
        entries = {}
        size = 0
        for name, shard in shards.items():
            if name in wanted and (rows := overlap(shard.rows, wanted[name].rows)):
                entries[name] = Entry(rows, size)
                size += _num_words(len(rows) * _row_bytes(name, shard))
        return FlatIndex(entries, size)

    def split(self, max_size: int, shards: dict[str, ShardedTensor]) -> list["FlatIndex"]:
        """Split the index into chunks of at most `max_size` words. A larger row goes alone."""
        chunks = []
        entries: dict[str, Entry] = {}
        size = 0
        for name, (rows, _) in self.entries.items():
            row_bytes = _row_bytes(name, shards[name])
            row_words = _num_words(row_bytes)
            while rows:
                if name in entries or (entries and size + row_words > max_size):
                    chunks.append(FlatIndex(entries, size))
                    entries = {}
                    size = 0
                taken = rows[: max((max_size - size) // row_words, 1)]
                entries[name] = Entry(taken, size)
                size += _num_words(len(taken) * row_bytes)
                rows = rows[len(taken) :]
        if entries:
            chunks.append(FlatIndex(entries, size))
        return chunks

    def plan_pack(self, buffer: Tensor, shards: dict[str, ShardedTensor]) -> CopyPlan:
        """Plan the copy of the indexed rows of `shards` into `buffer`."""
        in_buffer, in_shards = self._matching_views(buffer, shards)
        return CopyPlan(targets=in_buffer, sources=in_shards)

    def plan_unpack(self, buffer: Tensor, shards: dict[str, ShardedTensor]) -> CopyPlan:
        """Plan the copy from `buffer` into `shards`. It is in place, so CUDA graphs stay valid."""
        in_buffer, in_shards = self._matching_views(buffer, shards)
        return CopyPlan(targets=in_shards, sources=in_buffer)

    def views(self, buffer: Tensor, shards: dict[str, ShardedTensor]) -> dict[str, ShardedTensor]:
        """Return shards like those that were packed into `buffer`, as views of the buffer."""
        in_buffer, _ = self._matching_views(buffer, shards)
        return {
            name: replace(shards[name], tensor=view)
            for name, view in zip(self.entries, in_buffer, strict=True)
        }

    def _matching_views(
        self, buffer: Tensor, shards: dict[str, ShardedTensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return views of the rows that both have: a list for `buffer`, and one for `shards`."""
        in_buffer = []
        in_shards = []
        for name, entry in self.entries.items():
            shard = shards.get(name)
            if shard is None or not (rows := overlap(entry.rows, shard.rows)):
                continue
            part = shard.part(rows)
            row_bytes = _row_bytes(name, shard)
            first_byte = 2 * entry.offset + (rows.start - entry.rows.start) * row_bytes
            raw = buffer.view(torch.uint8).narrow(0, first_byte, len(rows) * row_bytes)
            in_buffer.append(raw.view(inference_dtype(name, shard)).view(part.shape))
            in_shards.append(part)
        return in_buffer, in_shards


def _row_bytes(name: str, shard: ShardedTensor) -> int:
    return shard.tensor.shape[1:].numel() * inference_dtype(name, shard).itemsize


def _num_words(num_bytes: int) -> int:
    """Round up to an even number of words, so that an fp32 tensor that follows is aligned."""
    return 2 * ceil(num_bytes / 4)

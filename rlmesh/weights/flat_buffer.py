"""Pieces of weights end to end in one buffer, from which any sharding can read its own.

The buffer counts in 16-bit words, and has the type bf16 whatever they hold.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rlmesh.models.fp8 import inference_dtype
from rlmesh.parallel.sharded_tensor import ShardedTensor, overlap


class Entry(NamedTuple):
    rows: range  # of the whole tensor
    offset: int  # in the buffer


class Copy(NamedTuple):
    """Worth keeping: on a GPU, making the views takes longer than copying them."""

    targets: list[Tensor]
    sources: list[Tensor]

    def __call__(self) -> int:
        """Returns the elements written, once another process would find all of them."""
        count = sum(target.copy_(source).numel() for target, source in zip(*self, strict=True))
        for device in {side[0].device for side in self if side} - {torch.device("cpu")}:
            torch.accelerator.synchronize(device)
        return count


@dataclass(frozen=True)
class FlatIndex:
    entries: dict[str, Entry]
    size: int

    @staticmethod
    def of(
        held: dict[str, ShardedTensor], wanted: dict[str, ShardedTensor] | None = None
    ) -> "FlatIndex":
        """For all of `held`, or for those rows of it that `wanted` has too."""
        entries, size = {}, 0
        for name, piece in held.items():
            other = piece if wanted is None else wanted.get(name)
            if other is not None and (rows := overlap(piece.rows, other.rows)):
                entries[name] = Entry(rows, size)
                size += _words(len(rows) * _row_bytes(name, piece))
        return FlatIndex(entries, size)

    def split(self, limit: int, held: dict[str, ShardedTensor]) -> list["FlatIndex"]:
        """Into parts of at most `limit` words, or of one row."""
        parts, entries, size = [], dict[str, Entry](), 0
        for name, (rows, _) in self.entries.items():
            width = _words(row_bytes := _row_bytes(name, held[name]))
            while rows:
                if name in entries or (entries and size + width > limit):
                    parts.append(FlatIndex(entries, size))
                    entries, size = {}, 0
                count = max((limit - size) // width, 1)
                entries[name], rows = Entry(rows[:count], size), rows[count:]
                size += _words(len(entries[name].rows) * row_bytes)
        return [*parts, FlatIndex(entries, size)] if entries else parts

    def plan_pack(self, buffer: Tensor, pieces: dict[str, ShardedTensor]) -> "Copy":
        pairs = self._common(buffer, pieces)
        return Copy([packed for packed, _ in pairs], [own for _, own in pairs])

    def plan_unpack(self, buffer: Tensor, pieces: dict[str, ShardedTensor]) -> "Copy":
        """It overwrites `pieces` in place, so CUDA graphs stay valid."""
        packed, own = self.plan_pack(buffer, pieces)
        return Copy(own, packed)

    def views(self, buffer: Tensor, held: dict[str, ShardedTensor]) -> dict[str, ShardedTensor]:
        """The buffer that `held` was written to, as pieces like those."""
        pairs = zip(self.entries, self._common(buffer, held), strict=True)
        return {name: replace(held[name], tensor=packed) for name, (packed, _) in pairs}

    def _common(
        self, buffer: Tensor, pieces: dict[str, ShardedTensor]
    ) -> list[tuple[Tensor, Tensor]]:
        pairs = []
        for name, entry in self.entries.items():
            if name in pieces and (rows := overlap(entry.rows, pieces[name].rows)):
                own = pieces[name].part(rows)
                row_bytes = _row_bytes(name, pieces[name])
                offset = 2 * entry.offset + (rows.start - entry.rows.start) * row_bytes
                packed = buffer.view(torch.uint8).narrow(0, offset, len(rows) * row_bytes)
                pairs.append(
                    (packed.view(inference_dtype(name, pieces[name])).view(own.shape), own)
                )
        return pairs


def _row_bytes(name: str, piece: ShardedTensor) -> int:
    return piece.tensor.shape[1:].numel() * inference_dtype(name, piece).itemsize


def _words(num_bytes: int) -> int:
    """An even number, so that fp32 can follow."""
    return -(-num_bytes // 4) * 2

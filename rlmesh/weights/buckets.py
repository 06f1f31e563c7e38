"""The weights between hosts: chunks of rows or of their deltas, joined into large buckets.

A bucket stays in its trainer rank's memory, and is read from there through Monarch's `RDMABuffer`.
That uses RDMA where the hosts have it, and otherwise TCP.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmesh.parallel.sharded_tensor import ShardedTensor
from rlmesh.weights import deltas
from rlmesh.weights.flat_buffer import FlatIndex

BUCKET_BYTES = 64 << 20
_ALIGNMENT = 8

Weights = dict[str, ShardedTensor]


@dataclass(frozen=True)
class Chunk:
    """Some rows of the weights, and where they are in a bucket."""

    index: FlatIndex
    checksum: int  # of the rows themselves, even if the bucket has their delta
    is_delta: bool
    span: slice  # of bytes


def pack(
    indexes: Iterable[FlatIndex], weights: Weights, base: Weights | None, device: torch.device
) -> Iterator[tuple[Tensor, list[Chunk]]]:
    """Yield buckets of bytes in host memory, with a chunk for each index.

    With a `base`, a chunk is the delta from that, so one bucket holds many.
    """
    payloads: list[Tensor] = []
    chunks: list[Chunk] = []
    size = 0
    for index in indexes:
        rows = _flatten(index, weights, device)
        payload = rows if base is None else deltas.encode(rows, _flatten(index, base, device))
        if payloads and size + payload.nbytes > BUCKET_BYTES:
            yield _join(payloads), chunks
            payloads = []
            chunks = []
            size = 0
        span = slice(size, size + payload.nbytes)
        chunks.append(Chunk(index, deltas.checksum(rows), payload is not rows, span))
        payload = payload.view(torch.uint8).cpu()
        if padding := -len(payload) % _ALIGNMENT:
            payload = F.pad(payload, (0, padding))
        payloads.append(payload)
        size += len(payload)
    if payloads:
        yield _join(payloads), chunks


def unpack(bucket: Tensor, chunks: list[Chunk], weights: Weights, device: torch.device) -> int:
    """Load the chunks whose checksums match, and return the number of elements written."""
    num_written = 0
    for chunk in chunks:
        payload = bucket[chunk.span].to(device)
        if chunk.is_delta:
            rows = _flatten(chunk.index, weights, device)
            deltas.apply_(rows, payload)
        else:
            rows = payload.view(torch.bfloat16)
        if deltas.checksum(rows) == chunk.checksum:
            num_written += chunk.index.plan_unpack(rows, weights).run()
    return num_written


def _flatten(index: FlatIndex, weights: Weights, device: torch.device) -> Tensor:
    """Copy the indexed rows of `weights` into a new flat buffer."""
    buffer = torch.zeros(index.size, dtype=torch.bfloat16, device=device)
    index.plan_pack(buffer, weights).run()
    return buffer


def _join(payloads: list[Tensor]) -> Tensor:
    return payloads[0] if len(payloads) == 1 else torch.cat(payloads)

"""Publish a version from every trainer rank, and fetch it into every generator rank.

On one host a trainer rank publishes a handle to shared memory, from which each reader copies its
own rows. Between hosts it puts in the store, for each generator rank, what has changed in the rows
that one holds.
"""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmesh.models.decoder import Decoder
from rlmesh.models.pieces import Piece, changing, owned_pieces, pieces
from rlmesh.models.sharding import Ranks, Sharding
from rlmesh.weights import deltas
from rlmesh.weights.packs import Index
from rlmesh.weights.shared_memory import Region, allocate
from rlmesh.weights.store import Store

_MESSAGE_ELEMENTS = 1 << 25  # a tensor in the store is at most 64 MiB


class Handle(NamedTuple):
    region: Region
    contents: Index


class Published(NamedTuple):
    """One trainer rank's part of a version."""

    handle: Handle | None = None  # unless it is in the store
    num_bytes: int = 0  # of the tensors that it put there


@dataclass(frozen=True)
class Route:
    """What both ends must agree on."""

    store: Store | None  # without one, the driver carries the handles
    generator: Sharding
    between_hosts: bool


class Publisher:
    """One version exists at a time: the last is withdrawn before its memory is written again."""

    def __init__(self, decoder: Decoder, route: Route, device: torch.device) -> None:
        """`device` is where shared memory is taken."""
        self.decoder, self.route = decoder, route
        self.keys: list[str] = []
        held, spec = self._held(), decoder.spec
        if route.between_hosts:
            readers = [
                Ranks.of(route.generator, rank, spec) for rank in range(route.generator.size)
            ]
            wanted = (pieces(Decoder(spec, decoder.kernels, ranks)) for ranks in readers)
            self.messages = [Index.of(held, w).split(_MESSAGE_ELEMENTS, held) for w in wanted]
            self.sent: dict[tuple[int, int], Tensor] = {}  # by reader and message, on the host
        else:
            index = Index.of(held)
            memory, region = allocate(max(index.size, 1) * torch.bfloat16.itemsize, device)
            self.buffer, self.handle = memory.view(torch.bfloat16), Handle(region, index)

    async def publish(self, version: int, whole: bool) -> Published:
        """Between hosts only the changes since the last call are sent, unless `whole`."""
        store, held = self.route.store, self._held()
        key = f"{version}/{self.decoder.ranks.world.rank}"
        while store and self.keys:
            await store.delete(self.keys.pop())
        if not self.route.between_hosts:
            self.handle.contents.write(self.buffer, held)
            if store is None:
                return Published(self.handle)
            await self._put(key, self.handle)
            return Published()
        num_bytes = 0
        for reader, indices in enumerate(self.messages):
            contents = []
            for number, index in enumerate(indices):
                new, old = (
                    _packed(index, held, self.decoder.device),
                    self.sent.get((reader, number)),
                )
                message = new if whole or old is None else deltas.encode(new, old.to(new.device))
                await self._put(f"{key}/{reader}/{number}", message.cpu())
                contents.append((index, deltas.checksum(new)))
                self.sent[reader, number] = new.cpu()
                num_bytes += message.nbytes
            await self._put(f"{key}/{reader}", contents)
        return Published(num_bytes=num_bytes)

    def _held(self) -> dict[str, Piece]:
        return changing(owned_pieces(self.decoder), self.decoder.spec)

    async def _put(self, key: str, value: Any) -> None:
        assert self.route.store is not None
        await self.route.store.put(key, value)
        self.keys.append(key)


class Fetcher:
    def __init__(self, decoder: Decoder, route: Route) -> None:
        self.route, self.rank, self.device = route, decoder.ranks.world.rank, decoder.device
        self.pieces = changing(pieces(decoder), decoder.spec)
        self.mapped: dict[Region, Tensor] = {}

    async def fetch(self, version: int, published: list[Published]) -> bool:
        """Whether all weights are now that version's. If not, it has to be published whole."""
        read = self._receive if self.route.between_hosts else self._copy
        reads = (read(f"{version}/{writer}", part) for writer, part in enumerate(published))
        written = sum(await asyncio.gather(*reads))
        return written == sum(piece.tensor.numel() for piece in self.pieces.values())

    async def _copy(self, key: str, part: Published) -> int:
        handle = part.handle or await self._get(key)
        if handle.region not in self.mapped:
            self.mapped[handle.region] = handle.region.map().view(torch.bfloat16)
        return handle.contents.read(self.mapped[handle.region], self.pieces)

    async def _receive(self, key: str, _: Published) -> int:
        written = 0
        for number, (index, checksum) in enumerate(await self._get(f"{key}/{self.rank}")):
            buffer = (await self._get(f"{key}/{self.rank}/{number}")).to(self.device)
            if buffer.dtype == torch.uint8:
                changes, buffer = buffer, _packed(index, self.pieces, self.device)
                deltas.apply_(buffer, changes)
            if deltas.checksum(buffer) == checksum:
                written += index.read(buffer, self.pieces)
        return written

    async def _get(self, key: str) -> Any:
        assert self.route.store is not None
        return await self.route.store.get(key)


def _packed(index: Index, held: dict[str, Piece], device: torch.device) -> Tensor:
    index.write(buffer := torch.empty(index.size, dtype=torch.bfloat16, device=device), held)
    return buffer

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
from rlmesh.models.fp8 import inference_state_dict
from rlmesh.models.state_dict import deduplicated, sharded_state_dict, trainable_only
from rlmesh.parallel.sharded_tensor import ShardedTensor
from rlmesh.parallel.sharding import Ranks, Sharding
from rlmesh.weights import deltas
from rlmesh.weights.flat_buffer import Copy, FlatIndex
from rlmesh.weights.shared_memory import Region, allocate
from rlmesh.weights.store import Store

_MESSAGE_ELEMENTS = 1 << 25  # a tensor in the store is at most 64 MiB


class Handle(NamedTuple):
    region: Region
    contents: FlatIndex


class Published(NamedTuple):
    """One trainer rank's part of a version."""

    key: str
    handle: Handle | None = None  # unless it is in the store
    num_bytes: int = 0  # of the tensors that it put there


@dataclass(frozen=True)
class TransferConfig:
    """What both ends must agree on."""

    store: Store | None  # without one, the driver carries the handles
    generator: Sharding
    between_hosts: bool


class Publisher:
    """Keeps `num_versions` copies of the weights. A new version takes the oldest one's memory."""

    def __init__(
        self, decoder: Decoder, route: TransferConfig, on_card: bool, num_versions: int
    ) -> None:
        """Unless `on_card`, the copies are in the host's memory."""
        self.decoder, self.route, spec = decoder, route, decoder.spec
        self._find_pieces()
        self.index, self.keys = FlatIndex.of(self.held), dict[int, list[str]]()
        size = max(self.index.size, 1) * torch.bfloat16.itemsize
        self.slots = [
            allocate(size, on_card and not route.between_hosts) for _ in range(num_versions)
        ]
        self.announced: set[Region] = set()  # the slots whose handles are in the store
        readers = range(route.generator.size) if route.between_hosts else ()
        shards = (
            Decoder(spec, decoder.kernels, Ranks.of(route.generator, r, spec)) for r in readers
        )
        self.messages = [
            FlatIndex.of(self.held, inference_state_dict(shard)).split(_MESSAGE_ELEMENTS, self.held)
            for shard in shards
        ]

    def refresh(self) -> None:
        """Find the masters again, which FSDP may have moved. The trainer must be idle."""
        if self.decoder.ranks.need_fsdp:
            self._find_pieces()

    def copy_of(self, version: int) -> dict[str, ShardedTensor]:
        return self.index.views(self._slot(version)[0], self.held)

    async def publish(self, version: int) -> Published:
        """Of the masters. Between hosts it sends the changes since the version before, if any."""
        slot = version % len(self.slots)
        self.refresh()
        published = None
        if self.route.between_hosts and version - 1 in self.keys:
            published = await self._send(version, self.held, self.copy_of(version - 1))
        for old in [old for old in self.keys if old <= version - len(self.slots)]:
            for key in self.keys.pop(old):
                await self._store.delete(key)
        if slot not in self.writings:
            self.writings[slot] = self.index.plan_pack(self._slot(version)[0], self.held)
        self.writings[slot]()
        return published or await self.publish_full(version)

    async def publish_full(self, version: int) -> Published:
        """Of a version's copy, for a reader that has any other."""
        if self.route.between_hosts:
            return await self._send(version, self.copy_of(version), None)
        # A slot's handle serves all its versions: asking the store takes longer than a GPU's copy.
        handle = Handle(self._slot(version)[1], self.index)
        if self.route.store is None:
            return Published(handle.region.id, handle)
        if handle.region not in self.announced:
            await self._store.put(handle.region.id, handle)
            self.announced.add(handle.region)
        return Published(handle.region.id)

    async def _send(
        self, version: int, held: dict[str, ShardedTensor], before: dict[str, ShardedTensor] | None
    ) -> Published:
        form, num_bytes = "whole" if before is None else "changes", 0
        key = f"{version}/{form}/{self.decoder.ranks.world.rank}"
        for reader, indices in enumerate(self.messages):
            contents = []
            for number, index in enumerate(indices):
                message = new = _packed(index, held, self.decoder.device)
                if before is not None:
                    message = deltas.encode(new, _packed(index, before, new.device))
                await self._put(version, f"{key}/{reader}/{number}", message.cpu())
                contents.append((index, deltas.checksum(new)))
                num_bytes += message.nbytes
            await self._put(version, f"{key}/{reader}", contents)
        return Published(key, num_bytes=num_bytes)

    def _find_pieces(self) -> None:
        """While the trainer is idle. A checkpoint needs the masters' while it is not."""
        decoder, spec = self.decoder, self.decoder.spec
        self.held = trainable_only(deduplicated(inference_state_dict(decoder)), spec)
        self.masters = (
            trainable_only(deduplicated(sharded_state_dict(decoder)), spec)
            if spec.fp8
            else self.held
        )
        self.writings: dict[int, Copy] = {}  # by slot

    def _slot(self, version: int) -> tuple[Tensor, Region]:
        memory, region = self.slots[version % len(self.slots)]
        return memory.view(torch.bfloat16), region

    @property
    def _store(self) -> Store:
        assert self.route.store is not None
        return self.route.store

    async def _put(self, version: int, key: str, value: Any) -> None:
        await self._store.put(key, value)
        if key not in self.keys.setdefault(version, []):
            self.keys[version].append(key)


class Fetcher:
    def __init__(self, decoder: Decoder, route: TransferConfig) -> None:
        self.route, self.rank, self.device = route, decoder.ranks.world.rank, decoder.device
        self.pieces = trainable_only(inference_state_dict(decoder), decoder.spec)
        self.vision = decoder.vision
        self.readings: dict[str, Copy] = {}  # by the key of their handle

    async def fetch(self, published: list[Published]) -> bool:
        """Whether all weights are now that version's. If not, it has to be published whole."""
        read = self._receive if self.route.between_hosts else self._copy
        written = sum(await asyncio.gather(*map(read, published)))
        if self.vision is not None:
            self.vision.invalidate_cache()
        return written == sum(piece.tensor.numel() for piece in self.pieces.values())

    async def _copy(self, part: Published) -> int:
        if part.key not in self.readings:
            handle = part.handle or await self._get(part.key)
            memory = handle.region.map().view(torch.bfloat16)
            self.readings[part.key] = handle.contents.plan_unpack(memory, self.pieces)
        return self.readings[part.key]()

    async def _receive(self, part: Published) -> int:
        written = 0
        for number, (index, checksum) in enumerate(await self._get(f"{part.key}/{self.rank}")):
            buffer = (await self._get(f"{part.key}/{self.rank}/{number}")).to(self.device)
            if buffer.dtype == torch.uint8:
                changes, buffer = buffer, _packed(index, self.pieces, self.device)
                deltas.apply_(buffer, changes)
            if deltas.checksum(buffer) == checksum:
                written += index.plan_unpack(buffer, self.pieces)()
        return written

    async def _get(self, key: str) -> Any:
        assert self.route.store is not None
        return await self.route.store.get(key)


def _packed(index: FlatIndex, held: dict[str, ShardedTensor], device: torch.device) -> Tensor:
    index.plan_pack(buffer := torch.zeros(index.size, dtype=torch.bfloat16, device=device), held)()
    return buffer

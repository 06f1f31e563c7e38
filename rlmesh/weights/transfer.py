"""Publish a version of the weights from every trainer rank, and fetch it on every generator rank.

On one host, a trainer rank publishes a handle to shared memory, from which each generator rank
copies its own rows. Between hosts, it puts buckets in the store for each generator rank, with the
delta of the rows that this rank holds.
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
from rlmesh.weights.flat_buffer import CopyPlan, FlatIndex
from rlmesh.weights.shared_memory import SharedRegion, allocate
from rlmesh.weights.store import Store

_BUCKET_WORDS = 1 << 25  # so that a tensor in the store is at most 64 MiB


class SharedBuffer(NamedTuple):
    """The handle with which another process reads a flat buffer in shared memory."""

    region: SharedRegion
    contents: FlatIndex


class PublishedShard(NamedTuple):
    """Where to find one trainer rank's part of a version."""

    key: str
    handle: SharedBuffer | None = None  # None if the handle, or the data, is in the store
    num_bytes: int = 0  # of the tensors that were put in the store


@dataclass(frozen=True)
class TransferConfig:
    """What the trainer and the generators must agree on."""

    store: Store | None  # without one, the driver passes the handles on
    generator_sharding: Sharding
    between_hosts: bool

    @property
    def required_store(self) -> Store:
        assert self.store is not None
        return self.store


class Publisher:
    """A trainer rank's end. It keeps copies of the last versions in a ring of shared buffers."""

    def __init__(
        self, decoder: Decoder, config: TransferConfig, on_gpu: bool, num_versions: int
    ) -> None:
        """The copies are on the GPU if `on_gpu` and the run has one host, and else on the host."""
        self._decoder = decoder
        self._config = config
        self._rank = decoder.ranks.world.rank
        self._find_weights()
        self._index = FlatIndex.of(self._served)
        num_bytes = max(self._index.size, 1) * torch.bfloat16.itemsize
        on_gpu = on_gpu and not config.between_hosts
        self._ring = [allocate(num_bytes, on_gpu) for _ in range(num_versions)]
        self._regions_in_store: set[SharedRegion] = set()  # those whose handles have been put
        self._store_keys: dict[int, list[str]] = {}  # by version
        self._buckets_by_reader = self._plan_buckets() if config.between_hosts else []

    def refresh(self) -> None:
        """Find the master weights again, as FSDP may have moved them. The trainer must be idle."""
        if self._decoder.ranks.need_fsdp:
            self._find_weights()

    def copy_of(self, version: int) -> dict[str, ShardedTensor]:
        """Return views of the copy of a version, which must be one of the last `num_versions`."""
        return self._index.views(self._buffer(version), self._served)

    async def publish(self, version: int) -> PublishedShard:
        """Publish the master weights as `version`, in place of the oldest copy.

        Between hosts it sends the delta from the version before, if that one was sent.
        """
        self.refresh()
        delta = None
        if self._config.between_hosts and version - 1 in self._store_keys:
            # First, as the new copy may overwrite the one before.
            delta = await self._send(version, self._served, base=self.copy_of(version - 1))
        await self._delete_versions_up_to(version - len(self._ring))
        slot = self._slot(version)
        if slot not in self._pack_plans:
            self._pack_plans[slot] = self._index.plan_pack(self._buffer(version), self._served)
        self._pack_plans[slot].run()
        return await self.publish_full(version) if delta is None else delta

    async def publish_full(self, version: int) -> PublishedShard:
        """Publish a version's copy in full, for a generator that may hold any other version."""
        if self._config.between_hosts:
            return await self._send(version, self.copy_of(version), base=None)
        _, region = self._ring[self._slot(version)]
        handle = SharedBuffer(region, self._index)
        if self._config.store is None:
            return PublishedShard(region.id, handle)
        # One handle serves all versions in a slot, as asking the store is slower than a GPU's copy.
        if region not in self._regions_in_store:
            await self._config.store.put(region.id, handle)
            self._regions_in_store.add(region)
        return PublishedShard(region.id)

    def _find_weights(self) -> None:
        """Take views of the weights that this rank publishes, and of their master weights.

        That needs an idle trainer. A checkpoint is written while it is busy, and uses `masters`.
        """
        spec = self._decoder.spec
        self._served = trainable_only(deduplicated(inference_state_dict(self._decoder)), spec)
        self.masters = (
            trainable_only(deduplicated(sharded_state_dict(self._decoder)), spec)
            if spec.fp8
            else self._served
        )
        self._pack_plans: dict[int, CopyPlan] = {}  # by slot

    def _plan_buckets(self) -> list[list[FlatIndex]]:
        """Return, for each generator rank, the buckets of the rows that it needs from this rank."""
        spec = self._decoder.spec
        sharding = self._config.generator_sharding
        buckets = []
        for reader in range(sharding.size):
            shard = Decoder(spec, self._decoder.kernels, Ranks.of(sharding, reader, spec))
            index = FlatIndex.of(self._served, wanted=inference_state_dict(shard))
            buckets.append(index.split(_BUCKET_WORDS, self._served))
        return buckets

    def _slot(self, version: int) -> int:
        return version % len(self._ring)

    def _buffer(self, version: int) -> Tensor:
        memory, _ = self._ring[self._slot(version)]
        return memory.view(torch.bfloat16)

    async def _send(
        self, version: int, weights: dict[str, ShardedTensor], base: dict[str, ShardedTensor] | None
    ) -> PublishedShard:
        """Put every reader's buckets in the store, as deltas from `base` if there is one.

        A reader's manifest, with each bucket's index and checksum, is at KEY/READER, and the
        buckets are at KEY/READER/NUMBER.
        """
        device = self._decoder.device
        key = f"{version}/{'full' if base is None else 'delta'}/{self._rank}"
        num_bytes = 0
        for reader, buckets in enumerate(self._buckets_by_reader):
            manifest = []
            for number, index in enumerate(buckets):
                packed = _pack(index, weights, device)
                payload = packed
                if base is not None:
                    payload = deltas.encode(packed, _pack(index, base, device))
                await self._put(version, f"{key}/{reader}/{number}", payload.cpu())
                manifest.append((index, deltas.checksum(packed)))
                num_bytes += payload.nbytes
            await self._put(version, f"{key}/{reader}", manifest)
        return PublishedShard(key, num_bytes=num_bytes)

    async def _put(self, version: int, key: str, value: Any) -> None:
        """Put a value in the store, to be deleted along with its version."""
        await self._config.required_store.put(key, value)
        keys = self._store_keys.setdefault(version, [])
        if key not in keys:
            keys.append(key)

    async def _delete_versions_up_to(self, last: int) -> None:
        for version in [version for version in self._store_keys if version <= last]:
            for key in self._store_keys.pop(version):
                await self._config.required_store.delete(key)


class Fetcher:
    """A generator rank's end. It overwrites the decoder's weights in place."""

    def __init__(self, decoder: Decoder, config: TransferConfig) -> None:
        self._config = config
        self._rank = decoder.ranks.world.rank
        self._device = decoder.device
        self.weights = trainable_only(inference_state_dict(decoder), decoder.spec)
        self._vision = decoder.vision
        self._unpack_plans: dict[str, CopyPlan] = {}  # by the key of their handle

    async def fetch(self, shards: list[PublishedShard]) -> bool:
        """Load a version from every trainer rank's shard, and return whether all of it arrived.

        If not, it has to be published in full and fetched again.
        """
        load = self._load_from_store if self._config.between_hosts else self._load_from_memory
        num_written = sum(await asyncio.gather(*map(load, shards)))
        if self._vision is not None:
            self._vision.invalidate_cache()
        return num_written == sum(weight.tensor.numel() for weight in self.weights.values())

    async def _load_from_memory(self, shard: PublishedShard) -> int:
        """Copy this rank's rows out of shared memory. Return the number of elements written."""
        if shard.key not in self._unpack_plans:
            handle = shard.handle or await self._config.required_store.get(shard.key)
            buffer = handle.region.map().view(torch.bfloat16)
            self._unpack_plans[shard.key] = handle.contents.plan_unpack(buffer, self.weights)
        return self._unpack_plans[shard.key].run()

    async def _load_from_store(self, shard: PublishedShard) -> int:
        """Load this rank's buckets whose checksums match. Return the number of elements written."""
        store = self._config.required_store
        manifest = await store.get(f"{shard.key}/{self._rank}")
        num_written = 0
        for number, (index, checksum) in enumerate(manifest):
            buffer = (await store.get(f"{shard.key}/{self._rank}/{number}")).to(self._device)
            if buffer.dtype == torch.uint8:
                delta = buffer
                buffer = _pack(index, self.weights, self._device)
                deltas.apply_(buffer, delta)
            if deltas.checksum(buffer) == checksum:
                num_written += index.plan_unpack(buffer, self.weights).run()
        return num_written


def _pack(index: FlatIndex, weights: dict[str, ShardedTensor], device: torch.device) -> Tensor:
    """Copy the indexed rows of `weights` into a new flat buffer."""
    buffer = torch.zeros(index.size, dtype=torch.bfloat16, device=device)
    index.plan_pack(buffer, weights).run()
    return buffer

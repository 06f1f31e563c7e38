"""Publish a version of the weights from every trainer rank, and fetch it on every generator rank.

On one host, a trainer rank publishes a handle to shared memory, from which each generator rank
copies its own rows. Between hosts, it packs buckets for each generator rank, with the delta of the
rows that this rank holds. Each host's relay reads those once, and its replicas copy from there.
"""

import asyncio
import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmesh.models.decoder import Decoder
from rlmesh.models.fp8 import inference_state_dict
from rlmesh.models.state_dict import deduplicated, sharded_state_dict, trainable_only
from rlmesh.parallel.sharded_tensor import ShardedTensor
from rlmesh.parallel.sharding import Ranks, Sharding
from rlmesh.weights import buckets
from rlmesh.weights.flat_buffer import CopyPlan, FlatIndex
from rlmesh.weights.relay import RemoteBucket
from rlmesh.weights.shared_memory import SharedRegion, allocate, unmap
from rlmesh.weights.store import Store, errors_as_faults


class SharedBuffer(NamedTuple):
    """The handle with which another process reads a flat buffer in shared memory."""

    region: SharedRegion
    contents: FlatIndex


class PublishedShard(NamedTuple):
    """Where to find one trainer rank's part of a version."""

    version: int
    key: str
    handle: SharedBuffer | None = None  # None if the handle, or the manifests, are in the store
    num_bytes: int = 0  # of the buckets for other hosts


@dataclass(frozen=True)
class TransferConfig:
    """What the trainer and the generators must agree on."""

    store: Store | None  # without one, the driver passes the handles on
    generator_sharding: Sharding
    relays: tuple[Any, ...] = ()  # each host's `RelayActor`, if there are several hosts

    @property
    def between_hosts(self) -> bool:
        return bool(self.relays)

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
        self._manifests: dict[int, dict[str, list[RemoteBucket]]] = {}  # by version and key
        self._chunks_by_reader = self._plan_chunks() if config.between_hosts else []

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
        if self._config.between_hosts and version - 1 in self._manifests:
            # First, as the new copy may overwrite the one before.
            delta = await self._send(version, self._served, base=self.copy_of(version - 1))
        await self._drop_versions_far_from(version)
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
            return PublishedShard(version, region.id, handle)
        # One handle serves all versions in a slot, as asking the store is slower than a GPU's copy.
        if region not in self._regions_in_store:
            await self._config.store.put(region.id, handle)
            self._regions_in_store.add(region)
        return PublishedShard(version, region.id)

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

    def _plan_chunks(self) -> list[list[FlatIndex]]:
        """Return, for each generator rank, the chunks of the rows that it needs from this rank."""
        spec = self._decoder.spec
        sharding = self._config.generator_sharding
        chunks = []
        for reader in range(sharding.size):
            shard = Decoder(spec, self._decoder.kernels, Ranks.of(sharding, reader, spec))
            index = FlatIndex.of(self._served, wanted=inference_state_dict(shard))
            chunks.append(index.split(buckets.BUCKET_BYTES // 2, self._served))
        return chunks

    def _slot(self, version: int) -> int:
        return version % len(self._ring)

    def _buffer(self, version: int) -> Tensor:
        memory, _ = self._ring[self._slot(version)]
        return memory.view(torch.bfloat16)

    async def _send(
        self, version: int, weights: dict[str, ShardedTensor], base: dict[str, ShardedTensor] | None
    ) -> PublishedShard:
        """Pack every reader's buckets, as deltas from `base` if there is one.

        They stay in this process. A reader's manifest of them goes in the store, at KEY/READER.
        """
        from monarch.rdma import RDMABuffer  # a run on one host never needs it

        key = uuid.uuid4().hex  # a version's number comes again when an earlier state is loaded
        manifests = self._manifests.setdefault(version, {})
        num_bytes = 0
        for reader, indexes in enumerate(self._chunks_by_reader):
            manifest = []
            for bucket, chunks in buckets.pack(indexes, weights, base, self._decoder.device):
                manifest.append(RemoteBucket(RDMABuffer(bucket), chunks))
                num_bytes += bucket.nbytes
            await self._config.required_store.put(f"{key}/{reader}", manifest)
            manifests[f"{key}/{reader}"] = manifest
        return PublishedShard(version, key, num_bytes=num_bytes)

    async def _drop_versions_far_from(self, version: int) -> None:
        """Free the buckets of the versions that the ring cannot hold beside this one."""
        for old in [old for old in self._manifests if abs(old - version) >= len(self._ring)]:
            for key, manifest in self._manifests.pop(old).items():
                await self._config.required_store.delete(key)
                await asyncio.gather(*(bucket.buffer.drop().as_asyncio() for bucket in manifest))


class Fetcher:
    """A generator rank's end. It overwrites the decoder's weights in place."""

    def __init__(self, decoder: Decoder, config: TransferConfig, host: int = 0) -> None:
        self._config = config
        self._host = host
        self._rank = decoder.ranks.world.rank
        self._device = decoder.device
        self.weights = trainable_only(inference_state_dict(decoder), decoder.spec)
        self._vision = decoder.vision
        self._unpack_plans: dict[str, CopyPlan] = {}  # by the key of their handle
        self._mapped: list[Tensor] = []

    async def fetch(self, shards: list[PublishedShard]) -> bool:
        """Load a version from every trainer rank's shard, and return whether all of it arrived.

        If not, it has to be published in full and fetched again.
        """
        if self._config.between_hosts:
            num_written = await self._load_from_relay(shards)
        else:
            num_written = sum(await asyncio.gather(*map(self._load_from_memory, shards)))
        if self._vision is not None:
            self._vision.invalidate_cache()
        return num_written == sum(weight.tensor.numel() for weight in self.weights.values())

    def close(self) -> None:
        """Let go of the trainer's memory."""
        self._unpack_plans.clear()
        while self._mapped:
            unmap(self._mapped.pop())

    async def _load_from_memory(self, shard: PublishedShard) -> int:
        """Copy this rank's rows out of shared memory. Return the number of elements written."""
        if shard.key not in self._unpack_plans:
            handle = shard.handle or await self._config.required_store.get(shard.key)
            self._mapped.append(handle.region.map())
            buffer = self._mapped[-1].view(torch.bfloat16)
            self._unpack_plans[shard.key] = handle.contents.plan_unpack(buffer, self.weights)
        return self._unpack_plans[shard.key].run()

    async def _load_from_relay(self, shards: list[PublishedShard]) -> int:
        """Load each bucket as it reaches this host. Return the number of elements written."""
        relay = self._config.relays[self._host]
        version = shards[0].version
        keys = tuple(f"{shard.key}/{self._rank}" for shard in shards)
        with errors_as_faults():
            region, expected = await relay.start.call_one(version, keys).as_asyncio()
            memory = region.map()
        num_written = 0
        for number, (span, chunks) in enumerate(expected):
            with errors_as_faults():
                await relay.wait.call_one(version, keys, number).as_asyncio()
            num_written += buckets.unpack(memory[span], chunks, self.weights, self._device)
        return num_written

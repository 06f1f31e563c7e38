"""The actor on each host that reads a version's buckets once, for all the replicas there."""

import asyncio
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

from monarch.actor import Actor, concurrent_endpoint
from torch import Tensor

from rlmesh.weights import shared_memory
from rlmesh.weights.buckets import Chunk
from rlmesh.weights.shared_memory import SharedRegion
from rlmesh.weights.store import Store

# Enough to keep the link busy. Monarch gives up on a message that waits 30 s behind others.
READS_AT_ONCE = 3
READ_TIMEOUT_S = 600


class RemoteBucket(NamedTuple):
    """A bucket in a trainer rank's memory. A manifest in the store is a list of these."""

    buffer: Any  # Monarch's RDMABuffer
    chunks: list[Chunk]


class LocalBucket(NamedTuple):
    """A bucket's place in a relay's shared memory."""

    span: slice  # of bytes
    chunks: list[Chunk]


@dataclass(frozen=True)
class _Download:
    region: SharedRegion
    buckets: list[LocalBucket]
    reads: list[asyncio.Task[None]]  # by bucket


class RelayActor(Actor):
    """Keeps a download, in shared memory, for as long as the trainer keeps its version.

    A download is named by a version, and by the keys of the manifests for one generator rank.
    """

    def __init__(self, store: Store, num_versions: int) -> None:
        self._store = store
        self._num_versions = num_versions
        self._downloads: dict[tuple[int, tuple[str, ...]], _Download] = {}
        self._starting = asyncio.Lock()
        self._link = asyncio.Semaphore(READS_AT_ONCE)

    @concurrent_endpoint
    async def start(
        self, version: int, keys: tuple[str, ...]
    ) -> tuple[SharedRegion, list[LocalBucket]]:
        """Start a download, unless another replica has. Return where its buckets will be."""
        async with self._starting:
            if (version, keys) not in self._downloads:
                self._drop_versions_far_from(version)
                self._downloads[version, keys] = await self._download(keys)
        download = self._downloads[version, keys]
        return download.region, download.buckets

    @concurrent_endpoint
    async def wait(self, version: int, keys: tuple[str, ...], bucket: int) -> None:
        """Wait until one bucket of a download has arrived."""
        await self._downloads[version, keys].reads[bucket]

    async def _download(self, keys: tuple[str, ...]) -> _Download:
        manifests = await asyncio.gather(*map(self._store.get, keys))
        remotes: list[RemoteBucket] = [bucket for manifest in manifests for bucket in manifest]
        random.shuffle(remotes)  # so that the hosts do not all read from the same one at once
        buckets = []
        size = 0
        for remote in remotes:
            buckets.append(LocalBucket(slice(size, size + remote.buffer.size()), remote.chunks))
            size += remote.buffer.size()
        memory, region = shared_memory.allocate(size, on_gpu=False)
        reads = [
            asyncio.create_task(self._read(remote, memory[bucket.span]))
            for remote, bucket in zip(remotes, buckets, strict=True)
        ]
        return _Download(region, buckets, reads)

    async def _read(self, remote: RemoteBucket, target: Tensor) -> None:
        async with self._link:
            await remote.buffer.read_into(target, timeout=READ_TIMEOUT_S).as_asyncio()

    def _drop_versions_far_from(self, version: int) -> None:
        """Free the versions that the trainer cannot have beside this one. Nobody reads them."""
        for name in list(self._downloads):
            if abs(name[0] - version) >= self._num_versions:
                download = self._downloads.pop(name)
                for read in download.reads:
                    read.cancel()
                shared_memory.free(download.region)

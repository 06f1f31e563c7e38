"""The driver's record of the published versions of the weights, and their loading."""

import asyncio
from collections import Counter

from rlmesh.errors import RunError
from rlmesh.mesh.processes import Endpoint
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.trainer.digest import combine
from rlmesh.weights.transfer import PublishedShard


class WeightVersions:
    """The last `num_versions` versions. None is overwritten while a generator is reading it."""

    def __init__(self, trainer: RoleMesh, num_versions: int) -> None:
        self.kept: dict[int, list[PublishedShard]] = {}  # between hosts, these may be deltas
        self.newest = 0
        self.digest = 0  # of the master weights that were last published
        self.sent_bytes = 0  # the total that has been packed for other hosts
        self._trainer = trainer
        self._num_versions = num_versions
        self._published_in_full: dict[int, list[PublishedShard]] = {}
        self._publish_full_lock = asyncio.Lock()
        self._num_readers = Counter[int]()  # by version
        self._reader_finished = asyncio.Event()

    def evicted_by(self, version: int) -> list[int]:
        """Return the versions that publishing this one drops. After a jump, that is all of them."""
        if version - 1 not in self.kept:
            return list(self.kept)
        return [old for old in self.kept if old <= version - self._num_versions]

    async def publish(self, version: int) -> None:
        """Publish the trainer's master weights as `version`.

        It blocks while a generator is reading a version that this one evicts. The end of that
        generator's `load` frees it. Where nothing samples, and no version is kept, it only counts.
        """
        self.digest = combine(await self._trainer.call(lambda actor: actor.digest_part))
        if not self._num_versions:
            await self._trainer.call(lambda actor: actor.refresh)  # for a checkpoint
            self.newest = version
            return
        for old in self.evicted_by(version):
            del self.kept[old]
            while self._num_readers[old]:
                self._reader_finished.clear()
                await self._reader_finished.wait()
            del self._num_readers[old]
            self._published_in_full.pop(old, None)
        self.kept[version] = await self._call_trainer(lambda actor: actor.publish, version)
        self.newest = version

    async def publish_restored(self, version: int) -> None:
        """Publish an earlier version, whose copy the trainer has restored from a checkpoint."""
        self.kept[version] = await self._publish_full(version)

    async def load(self, generator: RoleMesh, version: int) -> None:
        """Load a kept version into every rank of a generator."""
        self._num_readers[version] += 1
        try:
            if await _fetch(generator, version, self.kept[version]):
                return
            # A delta does not apply on a generator that does not hold the version before.
            if not await _fetch(generator, version, await self._publish_full(version)):
                raise RunError(
                    f"version {version} of the weights was damaged on its way to the generator"
                )
        finally:
            self._num_readers[version] -= 1
            self._reader_finished.set()

    async def _publish_full(self, version: int) -> list[PublishedShard]:
        """Have the trainer publish its copy of a version in full, unless it has done so."""
        async with self._publish_full_lock:
            if version not in self._published_in_full:
                shards = await self._call_trainer(lambda actor: actor.publish_full, version)
                self._published_in_full[version] = shards
        return self._published_in_full[version]

    async def _call_trainer(self, endpoint: Endpoint, version: int) -> list[PublishedShard]:
        shards = await self._trainer.call(endpoint, version)
        self.sent_bytes += sum(shard.num_bytes for shard in shards)
        return shards


class FixedVersion:
    """The only version of weights that no trainer sends, and that replicas read from disk."""

    kept = (0,)

    async def load(self, generator: RoleMesh, version: int) -> None:
        return None


async def _fetch(generator: RoleMesh, version: int, shards: list[PublishedShard]) -> bool:
    """Have a generator fetch the shards, and return whether every rank got all of its weights."""
    return all(await generator.call(lambda actor: actor.fetch, version, shards))

"""The versions of the weights that exist, and their way into a generator."""

import asyncio
from collections import Counter

from rlmesh.errors import RunError
from rlmesh.mesh.processes import Endpoint
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.weights.transfer import PublishedShard


class Versions:
    """The last `count`. None is overwritten while a generator is reading it."""

    def __init__(self, trainer: RoleMesh, count: int) -> None:
        self.kept: dict[int, list[PublishedShard]] = {}
        self.newest = 0
        self.sent_bytes = 0  # put in the store for other hosts, in all
        self._trainer, self._count, self._whole = trainer, count, dict[int, list[PublishedShard]]()
        self._readers, self._read = Counter[int](), asyncio.Event()
        self._asking = asyncio.Lock()

    def outdated_by(self, version: int) -> list[int]:
        """Return the versions that publishing this one drops. After a jump, that is all of them."""
        follows = version - 1 in self.kept
        return [old for old in self.kept if old <= version - self._count or not follows]

    async def publish(self, version: int) -> None:
        """Make the trainer's masters `version`."""
        for old in self.outdated_by(version):
            del self.kept[old]
            while self._readers[old]:
                self._read.clear()
                await self._read.wait()
            del self._readers[old]
            self._whole.pop(old, None)
        self.kept[version] = await self._ask(lambda actor: actor.publish, version)
        self.newest = version

    async def publish_full(self, version: int) -> list[PublishedShard]:
        """A version of which the trainer has a copy."""
        async with self._asking:
            if version not in self._whole:
                self._whole[version] = await self._ask(lambda actor: actor.publish_full, version)
        return self._whole[version]

    async def load(self, generator: RoleMesh, version: int) -> None:
        self._readers[version] += 1
        try:
            if all(await generator.call(lambda actor: actor.fetch, version, self.kept[version])):
                return
            # Changes do not fit a generator that has not got the version before.
            if not all(
                await generator.call(
                    lambda actor: actor.fetch, version, await self.publish_full(version)
                )
            ):
                raise RunError(
                    f"version {version} of the weights was damaged on its way to the generator"
                )
        finally:
            self._readers[version] -= 1
            self._read.set()

    async def _ask(self, endpoint: Endpoint, version: int) -> list[PublishedShard]:
        published = await self._trainer.call(endpoint, version)
        self.sent_bytes += sum(part.num_bytes for part in published)
        return published


class FixedVersion:
    """A judge's weights, which its replicas read from their folder as they start."""

    kept = (0,)

    async def load(self, generator: RoleMesh, version: int) -> None:
        return None

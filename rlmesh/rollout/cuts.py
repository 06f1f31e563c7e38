"""Cut an episode's turns every so many tokens, and go on with them under the next weights."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rlmesh.rollout.conversation import EpisodeEnded
from rlmesh.rollout.episodes import GeneratorGroup
from rlmesh.types import Request, RequestOutput


class LatestVersion:
    """A version of the weights that only rises, and that can be waited for."""

    def __init__(self, version: int) -> None:
        self.version = version
        self._risen = asyncio.Event()

    def rise_to(self, version: int) -> None:
        if version > self.version:
            self.version = version
            self._risen.set()
            self._risen.clear()

    async def wait_for(self, version: int) -> None:
        """Block until `rise_to` has been called with `version` or a later one."""
        while self.version < version:
            await self._risen.wait()


class CutGroup:
    """Samples a group's episodes with `tokens_per_version` tokens under each of `versions`.

    The last version samples whatever is left. A token's version follows from the number of tokens
    that were sampled before it in its conversation, and from nothing else.
    """

    def __init__(
        self,
        open_group: Callable[[int, int], GeneratorGroup],
        available: LatestVersion,
        versions: range,
        tokens_per_version: int,
        size: int,
    ) -> None:
        """`open_group` takes a version, which is never later than `available`, and a size."""
        self.open_group = open_group
        self.available = available
        self.versions = versions
        self.tokens_per_version = tokens_per_version
        self.needed = LatestVersion(versions[0])  # the latest that any episode has asked for
        first_place = open_group(versions[0], size)
        self.episodes = [CutEpisode(self, first_place) for _ in range(size)]


class CutEpisode:
    """The access of one episode to the generators, under whichever version it has reached.

    Between turns it keeps its place on a replica, for the prefix cache. It gives that up before it
    waits for another version, as the replica could not load that one otherwise.
    """

    def __init__(self, group: CutGroup, first_place: GeneratorGroup) -> None:
        self._group = group
        self._places = {group.versions[0]: first_place}  # by version
        self._num_requests = Counter[int]()  # that are under way, by version
        self._has_ended = False

    async def sample(self, request: Request) -> RequestOutput:
        """Sample one turn, in as many parts as it has versions."""
        versions = self._group.versions
        tokens_per_version = self._group.tokens_per_version
        parts = []
        while True:
            num_cuts, num_used = divmod(
                request.earlier_tokens + request.resumed_tokens, tokens_per_version
            )
            version = min(versions[0] + num_cuts, versions[-1])
            max_tokens = request.max_tokens
            if version < versions[-1]:
                max_tokens = min(max_tokens, tokens_per_version - num_used)
            part = await self._sample_with(version, replace(request, max_tokens=max_tokens))
            parts.append(part)
            if part.finish != "length" or max_tokens == request.max_tokens:
                return _joined(parts)
            request = replace(
                request,
                prompt=np.concatenate([request.prompt, part.tokens], dtype=np.int32),
                max_tokens=request.max_tokens - max_tokens,
                resumed_tokens=request.resumed_tokens + max_tokens,
            )

    def end_episode(self) -> None:
        """Release the places of an episode that will make no more requests."""
        self._has_ended = True
        while self._places:
            self._places.popitem()[1].end_episode()

    async def _sample_with(self, version: int, request: Request) -> RequestOutput:
        """Sample under `version`. It blocks until the step that starts from that one has begun."""
        group = self._group
        self._check_not_ended()
        group.needed.rise_to(version)
        self._num_requests[version] += 1
        try:
            self._release_unused_places()
            await group.available.wait_for(version)
            self._check_not_ended()
            if version not in self._places:
                self._places[version] = group.open_group(version, 1)
            return await self._places[version].sample(request)
        finally:
            self._num_requests[version] -= 1
            if self._num_requests.total():  # an agent may make several calls at once
                self._release_unused_places()

    def _check_not_ended(self) -> None:
        """Stop a task that an episode function has left behind. Nothing would free its place."""
        if self._has_ended:
            raise EpisodeEnded

    def _release_unused_places(self) -> None:
        for version in [version for version in self._places if not self._num_requests[version]]:
            self._places.pop(version).end_episode()


def _joined(parts: Sequence[RequestOutput]) -> RequestOutput:
    """Return the parts of a turn as one output, which records where each later one begins."""
    starts = np.cumsum([len(part.tokens) for part in parts[:-1]]).tolist()
    return RequestOutput(
        tokens=np.concatenate([part.tokens for part in parts]),
        logprobs=np.concatenate([part.logprobs for part in parts]),
        logit_checksums=np.concatenate([part.logit_checksums for part in parts]),
        finish=parts[-1].finish,
        version=parts[0].version,
        num_drafted=sum(part.num_drafted for part in parts),
        num_accepted=sum(part.num_accepted for part in parts),
        cuts=tuple(zip(starts, (part.version for part in parts[1:]), strict=True)),
    )

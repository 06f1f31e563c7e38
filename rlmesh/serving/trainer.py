"""The driver's side of the trainer: each rank gets its own share, about a megabyte at a time.

So no heartbeat waits behind a batch, and the driver never holds a second copy of one.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rlmesh.algorithms.pickled_loss import PickledLoss
from rlmesh.errors import RunError
from rlmesh.mesh.actors import CheckpointActor
from rlmesh.mesh.keeper import RankState
from rlmesh.mesh.processes import Cluster, Endpoint
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.models.hf.export import ExportOptions
from rlmesh.placement.placement import Placement
from rlmesh.store.checkpoints import Checkpoint, DamagedCheckpointError, Files
from rlmesh.trainer.batching import split_across_ranks
from rlmesh.trainer.trainer import Microbatch
from rlmesh.types import (
    BatchSize,
    MicrobatchResult,
    OptimStepResult,
    Sampling,
    TokenScores,
    Trajectory,
)

CALL_BYTES = 1 << 20  # of one call, over all ranks, unless a single pass needs more
_Shares = list[list[slice]]  # each DP rank's micro-batches


class TrainerMesh:
    """Calls the ranks of the trainer, and puts their answers together."""

    def __init__(self, placement: Placement, cluster: Cluster) -> None:
        assert placement.trainer.microbatch_tokens is not None
        self.mesh = RoleMesh(placement.roles[0], cluster)
        self._sharding = self.mesh.role.sharding
        self._microbatch_tokens = placement.trainer.microbatch_tokens
        self._savers = self.mesh.processes.spawn(CheckpointActor)

    @property
    def has_failed(self) -> bool:
        """Whether one of the trainer's processes has died or hung."""
        return self.mesh.processes.failure.done()

    async def wait_until_idle(self, timeout_s: float) -> bool:
        """Wait for the trainer's unanswered calls, and return whether it is idle in time."""
        calls = self.mesh.processes.calls
        if calls:
            await asyncio.wait(calls, timeout=timeout_s)
        return not calls

    async def forward_backward(
        self,
        trajectories: Sequence[Trajectory],
        sampling: Sampling,
        size: BatchSize,
        loss: PickledLoss | None,
        accumulate: bool,
    ) -> AsyncIterator[tuple[slice, MicrobatchResult]]:
        """Yield each micro-batch with its result. Unless `accumulate`, the gradient starts at 0."""
        for shares in await self._calls(trajectories):
            answers = await self.mesh.call_each(
                lambda actor: actor.forward_backward,
                partial(self._arguments, trajectories, shares, (sampling, size, loss, accumulate)),
            )
            if errors := [answer for answer in answers if isinstance(answer, RunError)]:
                raise errors[0]
            accumulate = True
            for share, results in zip(shares, answers[:: self._sharding.tp], strict=True):
                for part, result in zip(_not_empty(share), results, strict=True):
                    yield part, result

    async def logprobs(
        self, trajectories: Sequence[Trajectory], sampling: Sampling, version: int | None
    ) -> AsyncIterator[tuple[slice, list[TokenScores]]]:
        """Yield each micro-batch with its scores, under the masters or a published `version`."""
        for shares in await self._calls(trajectories):
            answers = await self.mesh.call_each(
                lambda actor: actor.logprobs,
                partial(self._arguments, trajectories, shares, (sampling, version)),
            )
            for share, found in zip(shares, answers[:: self._sharding.tp], strict=True):
                for part, scores in zip(_not_empty(share), found, strict=True):
                    yield part, scores

    async def optim_step(self, lr: float) -> OptimStepResult:
        return (await self.mesh.call(lambda actor: actor.optim_step, lr))[0]

    async def export(self, folder: Path, options: ExportOptions) -> None:
        await self.mesh.call(lambda actor: actor.export, folder, options)

    async def save(self, folder: Path, versions: list[int]) -> tuple[int, Files]:
        """Write the masters, the moments and `versions`. Return Adam's steps, and the files."""
        parts = await self.mesh.processes.call_despite_errors(
            self._savers, lambda actor: actor.save, folder, versions
        )
        if errors := [part for part in parts if isinstance(part, OSError)]:
            raise errors[0]
        return parts[0][0], {name: check for _, files in parts for name, check in files.items()}

    async def state_sizes(self) -> list[RankState]:
        return await self._call_savers(lambda actor: actor.state_size, lambda _: ())

    async def map_state_buffers(self, files: dict[int, list[str]]) -> bool:
        """Have each rank map its keeper's files, and tell whether all could."""
        return all(await self._call_savers(lambda a: a.map_buffers, lambda rank: [files[rank]]))

    async def copy_state(self, buffer: int, versions: list[int]) -> int:
        """Copy what `save` would write into that one of the buffers, and return Adam's steps."""
        return (await self._call_savers(lambda actor: actor.copy, lambda _: (buffer, versions)))[0]

    async def refresh(self) -> None:
        """Prepare a `save` of masters that have been used since they were last published."""
        await self.mesh.call(lambda actor: actor.refresh)

    async def check(self, checkpoint: Checkpoint) -> None:
        """Have each rank read a share of the `unchecked` files, or raise DamagedCheckpointError."""
        files = list(checkpoint.unchecked.items())
        num_ranks = self._sharding.size

        def arguments(rank: int) -> tuple[Path, Files]:
            # Consecutive files, which are mostly those that the rank goes on to load.
            start = len(files) * rank // num_ranks
            end = len(files) * (rank + 1) // num_ranks
            return checkpoint.path, dict(files[start:end])

        answers = await self.mesh.call_each(lambda actor: actor.changed_files, arguments)
        if changed := [name for names in answers for name in names]:
            raise DamagedCheckpointError(checkpoint.path, f"{changed[0]} has changed")

    async def restore(self, checkpoint: Checkpoint, versions: list[int]) -> None:
        await self.mesh.call(lambda actor: actor.restore, checkpoint, versions)

    async def _call_savers(
        self, endpoint: Endpoint, arguments: Callable[[int], Sequence[Any]]
    ) -> list[Any]:
        return await self.mesh.processes.call(self._savers, endpoint, arguments)

    async def _calls(self, trajectories: Sequence[Trajectory]) -> list[_Shares]:
        """Divide the passes among calls. A large batch takes a while, and so gets a thread."""

        def divide() -> list[_Shares]:
            shares = split_across_ranks(trajectories, self._microbatch_tokens, self._sharding.dp)
            sizes = [
                sum(trajectory.num_bytes for part in parts for trajectory in trajectories[part])
                for parts in zip(*shares, strict=True)
            ]
            return [[share[passes] for share in shares] for passes in runs_of(sizes, CALL_BYTES)]

        return await asyncio.to_thread(divide)

    def _arguments(
        self,
        trajectories: Sequence[Trajectory],
        shares: _Shares,
        rest: tuple[object, ...],
        rank: int,
    ) -> tuple[object, ...]:
        """Only the first rank of a TP group is sent its share, which it passes on."""
        dp_rank, tp_rank = divmod(rank, self._sharding.tp)
        microbatches: list[Microbatch] = [trajectories[part] for part in shares[dp_rank]]
        return (None if tp_rank else microbatches, *rest)


def runs_of(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Yield runs of items whose sizes add up to at most `limit`. A larger item goes alone."""
    start = 0
    total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > limit:
            yield slice(start, index)
            start = index
            total = 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


def _not_empty(parts: list[slice]) -> list[slice]:
    return [part for part in parts if part.stop > part.start]

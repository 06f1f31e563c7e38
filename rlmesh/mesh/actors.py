"""One rank of each role, as a Monarch actor: a thin wrapper over a plain class.

Each is built in `start`, whose errors reach the driver as errors. A constructor's would be a fault.
"""

import ctypes
import signal
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from monarch.actor import Actor, endpoint
from safetensors import SafetensorError

from rlmesh.errors import RunError
from rlmesh.generator.runner import ModelRunner
from rlmesh.kernels import devices
from rlmesh.kernels.registry import get_kernels
from rlmesh.models.decoder import Decoder
from rlmesh.models.fp8 import requantize
from rlmesh.models.hf.export import ExportOptions, export
from rlmesh.models.hf.weights import load_weights
from rlmesh.models.state_dict import deduplicated, sharded_state_dict, trainable_only
from rlmesh.parallel.sharding import Ranks
from rlmesh.placement.placement import Placement
from rlmesh.placement.roles import Role
from rlmesh.store.checkpoints import Checkpoint, Files, checksum
from rlmesh.trainer import state
from rlmesh.trainer.reference import Reference
from rlmesh.trainer.trainer import Loss, Microbatch, Trainer
from rlmesh.types import (
    BatchSize,
    MicrobatchResult,
    OptimStepResult,
    Request,
    RequestOutput,
    Sampling,
    TokenScores,
    Trajectory,
)
from rlmesh.weights.transfer import Fetcher, PublishedShard, Publisher, TransferConfig


@dataclass(frozen=True)
class Assignment:
    """What one rank is to be."""

    placement: Placement
    role: Role
    rank: int
    rendezvous: Path  # a file that does not exist yet, at which the role's ranks meet
    route: TransferConfig

    def build_decoder(self) -> Decoder:
        """Claim the device, join the role's other ranks, and allocate this rank's shard."""
        placement, role, seat = self.placement, self.role, self.role.device_slots[self.rank]
        # The roles are seldom busy at once, so the ranks of each may use all of their host's cores.
        peers = [s for other in placement.roles_of(role.kind) for s in other.device_slots]
        torch.set_num_threads(
            max(torch.get_num_threads() // max(sum(s.host == seat.host for s in peers), 1), 1)
        )
        device = torch.device("cpu") if seat.gpu is None else devices.claim(seat.gpu)
        if role.sharding.size > 1:
            store = dist.FileStore(str(self.rendezvous), role.sharding.size)
            dist.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=role.sharding.size
            )
        ranks = Ranks.connect(
            role.sharding, placement.spec, partial(role.backend, placement.hardware.device)
        )
        spec = replace(placement.spec, lora_rank=0) if role.kind == "reference" else placement.spec
        decoder = Decoder(
            spec, get_kernels(placement.kernels, placement.attention_of(role), spec.fp8), ranks
        )
        return decoder.allocate(device, placement.limits.max_positions, role.kind == "trainer")


class _RankActor(Actor):
    profile: Any = None

    @endpoint
    async def start_profile(self) -> None:
        if self.profile is None:  # else the step failed, and is being tried again
            self.profile = torch.profiler.profile()
            self.profile.start()

    @endpoint
    async def save_profile(self, file: Path) -> None:
        self.profile.stop()
        self.profile.export_chrome_trace(str(file))
        self.profile = None


class GeneratorActor(_RankActor):
    @endpoint
    async def start(self, assignment: Assignment) -> None:
        decoder = assignment.build_decoder()
        held = sharded_state_dict(decoder)
        if assignment.role.judge or len(trainable_only(held, decoder.spec)) < len(held):
            load_weights(decoder)  # for those that the trainer does not send
        self.runner = ModelRunner(decoder, assignment.placement.limits)
        self.fetcher, self.generator = Fetcher(self.runner.decoder, assignment.route), None
        if assignment.rank == 0:
            from rlmesh.generator.generator import Generator  # vLLM: ten seconds and a gigabyte

            self.generator = Generator(self.runner)

    @endpoint
    async def fetch(self, version: int, published: list[PublishedShard]) -> bool:
        is_whole = await self.fetcher.fetch(published)
        if is_whole and self.generator is not None:
            self.generator.version = version
        return is_whole

    @endpoint
    async def step(
        self, new: dict[str, Request] | None, dropped: list[str]
    ) -> tuple[dict[str, RequestOutput], float]:
        """The samples that have ended, and the share of the cache that is in use."""
        if self.generator is not None:
            return self.generator.step(new or {}, dropped), self.generator.cache_use
        self.runner.run_as_worker()
        return {}, 0.0


class TrainerActor(_RankActor):
    here: ClassVar["TrainerActor"]  # this process's, for its `CheckpointActor`

    @endpoint
    async def start(self, assignment: Assignment) -> None:
        decoder, config = load_weights(assignment.build_decoder()), assignment.placement.trainer
        self.trainer = Trainer(decoder, config, assignment.placement.algorithm)
        on_card = decoder.kernels.fused and not config.offload_optimizer
        num_versions = assignment.placement.num_versions
        self.publisher = Publisher(decoder, assignment.route, on_card, num_versions)
        self.moments = {f"moment{n}": self.trainer.optimizer.sharded_moments(n) for n in (1, 2)}
        TrainerActor.here = self
        # A scheduler or a closing terminal signals the whole job, and the driver then wants a
        # checkpoint.
        for number in (signal.SIGTERM, signal.SIGHUP):
            ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_IGN))

    @endpoint
    async def restore(self, checkpoint: Checkpoint, versions: list[int]) -> None:
        decoder, self.trainer.optimizer.num_steps = self.trainer.decoder, checkpoint.updates
        masters = trainable_only(sharded_state_dict(decoder), decoder.spec)
        state.load({"master": masters, **self.moments, **self.copies(versions)}, checkpoint.path)
        requantize(decoder)

    def copies(self, versions: list[int]) -> state.State:
        return {f"version{version}": self.publisher.copy_of(version) for version in versions}

    @endpoint
    async def logprobs(
        self, microbatches: list[Microbatch] | None, sampling: Sampling, version: int | None
    ) -> list[list[TokenScores]]:
        """Score with the masters, or with a published `version`."""
        own = self._from_first_rank(microbatches)
        if version is None:
            return self.trainer.logprobs(own, sampling)
        with self.trainer.using_weights(self.publisher.copy_of(version)):
            return self.trainer.logprobs(own, sampling)

    @endpoint
    async def forward_backward(
        self,
        microbatches: list[Microbatch] | None,
        sampling: Sampling,
        size: BatchSize,
        loss: Loss | None,
        accumulate: bool,
    ) -> list[MicrobatchResult]:
        if not accumulate:
            self.trainer.zero_grad()
        return self.trainer.forward_backward(
            self._from_first_rank(microbatches), sampling, size, loss
        )

    @endpoint
    async def optim_step(self, lr: float) -> OptimStepResult:
        result = self.trainer.optim_step(lr)
        if self.trainer.decoder.device.type != "cpu":  # or the next phase would be charged for it
            torch.accelerator.synchronize()
        return result

    @endpoint
    async def refresh(self) -> None:
        self.publisher.refresh()

    def _from_first_rank(self, microbatches: list[Microbatch] | None) -> list[Microbatch]:
        return self.trainer.decoder.ranks.tp.broadcast_object(microbatches or [])

    @endpoint
    async def publish(self, version: int) -> PublishedShard:
        return await self.publisher.publish(version)

    @endpoint
    async def publish_full(self, version: int) -> PublishedShard:
        return await self.publisher.publish_full(version)

    @endpoint
    async def export(self, folder: Path, options: ExportOptions) -> None:
        try:
            export(self.trainer.decoder, folder, options)
        except (OSError, SafetensorError) as error:
            raise RunError(f"cannot write {folder}: {error}") from None


class CheckpointActor(Actor):
    """Writes from the trainer's own memory while that works. The driver holds back updates."""

    @endpoint
    async def save(self, folder: Path, versions: list[int]) -> tuple[int, Files] | OSError:
        """The updates so far and this rank's files. A full disk is no fault of the trainer's."""
        actor = TrainerActor.here
        moments = {kind: deduplicated(held) for kind, held in actor.moments.items()}
        tensors = {"master": actor.publisher.masters, **moments, **actor.copies(versions)}
        try:
            files = state.save(tensors, folder, actor.trainer.decoder.ranks.world.rank)
            return actor.trainer.optimizer.num_steps, {file.name: checksum(file) for file in files}
        except OSError as error:
            return error


class ReferenceActor(_RankActor):
    @endpoint
    async def start(self, assignment: Assignment) -> None:
        microbatch_tokens = assignment.placement.trainer.microbatch_tokens
        assert microbatch_tokens is not None
        self.reference = Reference(load_weights(assignment.build_decoder()), microbatch_tokens)

    @endpoint
    async def score(
        self, trajectories: list[Trajectory] | None, temperature: float
    ) -> list[np.ndarray]:
        """Only the first rank is sent the trajectories, and only it returns their log-probs."""
        world = self.reference.decoder.ranks.world
        logprobs = self.reference.score(world.broadcast_object(trajectories or []), temperature)
        return [] if world.rank else logprobs

"""The Monarch actors. Each is one rank of a role, and a thin wrapper around a plain class.

An actor builds its model in `start`, and not in its constructor: an endpoint's error reaches the
driver as that error, whereas a constructor's would reach it as a supervision fault.
"""

import pickle
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import torch
from monarch.actor import Actor, endpoint
from safetensors import SafetensorError

from rlmesh.algorithms.pickled_loss import PickledLoss
from rlmesh.errors import RunError
from rlmesh.generator.runner import ModelRunner
from rlmesh.mesh.assignment import RankAssignment
from rlmesh.mesh.checkpointer import RankCheckpointer
from rlmesh.mesh.keeper import RankState
from rlmesh.mesh.progress import process_progress
from rlmesh.models.hf.export import ExportOptions, export
from rlmesh.models.hf.weights import load_weights
from rlmesh.models.state_dict import sharded_state_dict, trainable_only
from rlmesh.store.checkpoints import Checkpoint, Files, changed_files
from rlmesh.trainer.digest import WeightsDigest
from rlmesh.trainer.reference import Reference
from rlmesh.trainer.trainer import Microbatch, Trainer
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

# Monarch pickles whatever one actor sends to another, even within a process. So this is how a
# `TrainerActor` hands its live tensors, once, to the `CheckpointActor` of the same process.
_process_checkpointer: Future[RankCheckpointer] = Future()


class _RankActor(Actor):
    """The endpoints that every role has."""

    def __init__(self) -> None:
        self._profiler: torch.profiler.profile | None = None

    @endpoint
    async def start_profile(self) -> None:
        if self._profiler is None:  # if it is running, the step failed and is being retried
            self._profiler = torch.profiler.profile()
            self._profiler.start()

    @endpoint
    async def save_profile(self, file: Path) -> None:
        """Stop the profiler, and write its Chrome trace."""
        assert self._profiler is not None
        self._profiler.stop()
        self._profiler.export_chrome_trace(str(file))
        self._profiler = None


class GeneratorActor(_RankActor):
    """One rank of a replica of the generator or of a judge. Only rank 0 has an engine."""

    @endpoint
    async def start(self, assignment: RankAssignment) -> None:
        decoder = assignment.build_decoder()
        weights = sharded_state_dict(decoder)
        has_frozen_weights = len(trainable_only(weights, decoder.spec)) < len(weights)
        has_trainer = bool(assignment.placement.roles_of("trainer")) and not assignment.role.judge
        if has_frozen_weights or not has_trainer:
            load_weights(decoder)  # no trainer will send these
        self.runner = ModelRunner(decoder, assignment.placement.limits)
        self.host = assignment.role.device_slots[assignment.rank].host
        self.fetcher = Fetcher(decoder, assignment.transfer, self.host)
        self.generator = None
        if assignment.rank == 0:
            # Importing vLLM takes ten seconds and a gigabyte, which the other ranks are spared.
            from rlmesh.generator.generator import Generator

            self.generator = Generator(self.runner)

    @endpoint
    async def disconnect(self) -> None:
        """Drop all requests, and unmap the trainer's memory, which would otherwise outlast it."""
        if self.generator is None:
            self.runner.run_as_worker()
        else:
            self.generator.forget()
        self.fetcher.close()

    @endpoint
    async def connect(self, transfer: TransferConfig) -> None:
        """Take the weights from a new trainer from now on."""
        self.fetcher = Fetcher(self.runner.decoder, transfer, self.host)

    @endpoint
    async def fetch(self, version: int, shards: list[PublishedShard]) -> bool:
        """Load a published version of the weights, and return whether all of it arrived."""
        is_complete = await self.fetcher.fetch(shards)
        if is_complete and self.generator is not None:
            self.generator.version = version
        return is_complete

    @endpoint
    async def step(
        self, new_requests: dict[str, Request] | None, aborted: list[str]
    ) -> tuple[dict[str, RequestOutput], float]:
        """Run one engine step. Rank 0 returns the finished outputs and the KV cache's usage."""
        if self.generator is None:
            self.runner.run_as_worker()
            return {}, 0.0
        outputs = self.generator.step(new_requests or {}, aborted)
        return outputs, self.generator.cache_use


class TrainerActor(_RankActor):
    """One rank of the trainer."""

    @endpoint
    async def start(self, assignment: RankAssignment) -> None:
        placement = assignment.placement
        decoder = load_weights(assignment.build_decoder())
        self.decoder = decoder
        self.trainer = Trainer(decoder, placement.trainer, placement.algorithm)
        on_gpu = decoder.kernels.fused and not placement.trainer.offload_optimizer
        self.publisher = Publisher(decoder, assignment.transfer, on_gpu, placement.num_versions)
        self.digest = WeightsDigest(decoder)
        self.checkpointer = RankCheckpointer(self.trainer, self.publisher, placement.num_versions)
        _process_checkpointer.set_result(self.checkpointer)
        if decoder.ranks.world.size > 1:
            # Not the layers themselves, as recomputation calls only their parts again.
            modules = [module for layer in decoder.layers for module in layer.children()]
            process_progress.follow(modules, on_cpu=decoder.device.type == "cpu")

    @endpoint
    async def changed_files(self, folder: Path, files: Files) -> list[str]:
        return changed_files(folder, files)

    @endpoint
    async def restore(self, checkpoint: Checkpoint, versions: list[int]) -> None:
        self.checkpointer.restore(checkpoint, versions)

    @endpoint
    async def logprobs(
        self, microbatches: list[Microbatch] | None, sampling: Sampling, version: int | None
    ) -> list[list[TokenScores]]:
        """Score the micro-batches with the master weights, or with a published `version`."""
        with process_progress.in_update():
            microbatches = self._broadcast_in_tp_group(microbatches)
            if version is None:
                return self.trainer.logprobs(microbatches, sampling)
            with self.trainer.using_weights(self.publisher.copy_of(version)):
                return self.trainer.logprobs(microbatches, sampling)

    @endpoint
    async def forward_backward(
        self,
        microbatches: list[Microbatch] | None,
        sampling: Sampling,
        size: BatchSize,
        loss: PickledLoss | None,
        accumulate: bool,
    ) -> list[MicrobatchResult] | RunError:
        """Add the micro-batches' gradient to the present one, or to 0 without `accumulate`.

        An error of `loss` is returned and not raised, because the trainer can go on after it.
        """
        if not accumulate:
            self.trainer.zero_grad()
        with process_progress.in_update():
            microbatches = self._broadcast_in_tp_group(microbatches)
            results = self.trainer.forward_backward(microbatches, sampling, size, loss)
        if loss is not None and loss.error is not None:
            return loss.error
        return results

    @endpoint
    async def warm_up(self, microbatch: Microbatch) -> None:
        with process_progress.in_update():
            self.trainer.warm_up(microbatch)

    @endpoint
    async def optim_step(self, lr: float) -> OptimStepResult:
        with process_progress.in_update():
            result = self.trainer.optim_step(lr)
            if self.decoder.device.type != "cpu":
                # Otherwise the step's time would be counted towards the next phase.
                torch.accelerator.synchronize()
        return result

    @endpoint
    async def digest_part(self) -> int:
        return self.digest.part()

    @endpoint
    async def refresh(self) -> None:
        self.publisher.refresh()

    @endpoint
    async def publish(self, version: int) -> PublishedShard:
        return await self.publisher.publish(version)

    @endpoint
    async def publish_full(self, version: int) -> PublishedShard:
        return await self.publisher.publish_full(version)

    @endpoint
    async def export(self, folder: Path, options: ExportOptions) -> None:
        try:
            export(self.decoder, folder, options)
        except (OSError, SafetensorError) as error:
            raise RunError(f"cannot write {folder}: {error}") from None

    def _broadcast_in_tp_group(self, microbatches: list[Microbatch] | None) -> list[Microbatch]:
        """Return the micro-batches on every rank. The driver sends them to a TP group's first."""
        return self.decoder.ranks.tp.broadcast_object(microbatches or [])


class CheckpointActor(Actor):
    """Writes or copies a trainer rank's state from a thread of its own, while the trainer goes on.

    The driver holds back optimizer steps until it is done.
    """

    @endpoint
    async def save(self, folder: Path, versions: list[int]) -> tuple[int, Files] | OSError:
        """Return the number of optimizer steps, and this rank's files.

        An OSError is returned and not raised, because a full disk is no fault of the trainer's.
        """
        checkpointer = _process_checkpointer.result(timeout=0)
        try:
            return checkpointer.save(folder, versions)
        except OSError as error:
            return error

    @endpoint
    async def state_size(self) -> RankState:
        layout = _process_checkpointer.result(timeout=0).layout
        return RankState(layout.num_bytes, pickle.dumps(layout))

    @endpoint
    async def map_buffers(self, files: list[str]) -> bool:
        try:
            _process_checkpointer.result(timeout=0).map_buffers(files)
        except RuntimeError:  # the keeper has died, which is no fault of the trainer's
            return False
        return True

    @endpoint
    async def copy(self, buffer: int, versions: list[int]) -> int:
        return _process_checkpointer.result(timeout=0).copy(buffer, versions)


class ReferenceActor(_RankActor):
    """One rank of the frozen reference model."""

    @endpoint
    async def start(self, assignment: RankAssignment) -> None:
        microbatch_tokens = assignment.placement.trainer.microbatch_tokens
        assert microbatch_tokens is not None
        decoder = load_weights(assignment.build_decoder())
        self.world = decoder.ranks.world
        self.reference = Reference(decoder, microbatch_tokens)

    @endpoint
    async def score(
        self, trajectories: list[Trajectory] | None, temperature: float
    ) -> list[np.ndarray]:
        """Return the trajectories' log-probs. Only rank 0 is sent them, and only it answers."""
        trajectories = self.world.broadcast_object(trajectories or [])
        logprobs = self.reference.score(trajectories, temperature)
        return logprobs if self.world.rank == 0 else []

"""One rank of each role, as a Monarch actor: a thin wrapper over a plain class.

Each is built in `start`, whose errors reach the driver as errors. A constructor's would be a fault.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from monarch.actor import Actor, endpoint

from rlmesh.contracts import BatchSize, Gradient, Request, Sample, Sampling, Trajectory
from rlmesh.generator.runner import Runner
from rlmesh.kernels.sets import kernel_set
from rlmesh.mesh.placement import Placement
from rlmesh.mesh.seating import Role
from rlmesh.models.decoder import Decoder
from rlmesh.models.export import export
from rlmesh.models.hf import load_weights
from rlmesh.models.sharding import Ranks
from rlmesh.trainer.reference import Reference
from rlmesh.trainer.trainer import Trainer
from rlmesh.weights.store import import_torchstore
from rlmesh.weights.transfer import Fetcher, Published, Publisher, Route


def prepare_process(
    log_file: Path, environment: dict[str, str], uses_store: bool, path: Sequence[str] = ()
) -> None:
    """Runs in each process before its actors start."""
    with log_file.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.environ.update(environment)
    sys.path += [folder for folder in path if folder not in sys.path]  # for a user's loss function
    if uses_store:
        import_torchstore()


@dataclass(frozen=True)
class Assignment:
    """What one rank is to be."""

    placement: Placement
    role: Role
    rank: int
    rendezvous: Path  # a file that does not exist yet, at which the role's ranks meet
    route: Route

    def take_seat(self) -> Decoder:
        """Claim the device, join the role's other ranks, and allocate this rank's shard."""
        placement, role, seat = self.placement, self.role, self.role.seats[self.rank]
        # The roles take turns, so the ranks of each may use all of their host's cores.
        peers = [s for other in placement.roles if other.kind == role.kind for s in other.seats]
        torch.set_num_threads(
            max(torch.get_num_threads() // sum(s.host == seat.host for s in peers), 1)
        )
        if seat.gpu is not None:
            torch.accelerator.set_device_index(seat.gpu)
        if role.sharding.size > 1:
            store = dist.FileStore(str(self.rendezvous), role.sharding.size)
            dist.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=role.sharding.size
            )
        ranks = Ranks.connect(role.sharding, placement.spec, role.backend)
        spec = replace(placement.spec, lora_rank=0) if role.kind == "reference" else placement.spec
        decoder = Decoder(spec, kernel_set(placement.kernels, placement.attention), ranks)
        device = torch.device(
            placement.hardware.device + ("" if seat.gpu is None else f":{seat.gpu}")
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
        decoder = assignment.take_seat()
        if decoder.spec.lora_rank:  # the trainer sends only the adapters
            load_weights(decoder)
        self.runner = Runner(decoder, assignment.placement.limits)
        self.fetcher, self.generator = Fetcher(self.runner.decoder, assignment.route), None
        if assignment.rank == 0:
            from rlmesh.generator.generator import Generator  # vLLM: ten seconds and a gigabyte

            self.generator = Generator(self.runner)

    @endpoint
    async def fetch(self, version: int, published: list[Published]) -> bool:
        is_whole = await self.fetcher.fetch(version, published)
        if is_whole and self.generator is not None:
            self.generator.version = version
        return is_whole

    @endpoint
    async def step(self, new: dict[str, Request], dropped: list[str]) -> dict[str, Sample]:
        if self.generator is not None:
            return self.generator.step(new, dropped)
        self.runner.follow()
        return {}


class TrainerActor(_RankActor):
    @endpoint
    async def start(self, assignment: Assignment) -> None:
        decoder, config = load_weights(assignment.take_seat()), assignment.placement.trainer
        self.trainer = Trainer(decoder, config, assignment.placement.algorithm)
        device = torch.device("cpu") if config.offload_optimizer else decoder.device
        self.publisher = Publisher(decoder, assignment.route, device)

    @endpoint
    async def backward(
        self,
        trajectories: list[Trajectory],
        reference_logprobs: list[np.ndarray] | None,
        sampling: Sampling,
        size: BatchSize,
    ) -> Gradient:
        return self.trainer.backward(trajectories, reference_logprobs, sampling, size)

    @endpoint
    async def apply(self, lr: float) -> None:
        self.trainer.apply(lr)
        if self.trainer.decoder.device.type != "cpu":  # or the next phase would be charged for it
            torch.accelerator.synchronize()

    @endpoint
    async def publish(self, version: int, whole: bool) -> Published:
        return await self.publisher.publish(version, whole)

    @endpoint
    async def export(self, folder: Path, chat_template: str | None) -> None:
        export(self.trainer.decoder, folder, chat_template)


class ReferenceActor(_RankActor):
    @endpoint
    async def start(self, assignment: Assignment) -> None:
        microbatch_tokens = assignment.placement.trainer.microbatch_tokens
        assert microbatch_tokens is not None
        self.reference = Reference(load_weights(assignment.take_seat()), microbatch_tokens)

    @endpoint
    async def score(self, trajectories: list[Trajectory], temperature: float) -> list[np.ndarray]:
        return self.reference.score(trajectories, temperature)

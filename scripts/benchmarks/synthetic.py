"""A whole run whose roles compute nothing, so that a batch can be as large as a cluster's.

The driver, Monarch, the reward workers and the run folder are the real ones.
"""

import asyncio
import pickle
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from monarch.actor import Actor, endpoint

import rlmesh
from rlmesh.generator.outbox import Outbox
from rlmesh.mesh import role_mesh
from rlmesh.mesh.actors import TrainerActor
from rlmesh.mesh.assignment import RankAssignment
from rlmesh.types import (
    MicrobatchResult,
    OptimStepResult,
    Request,
    RequestOutput,
    TokenScores,
    Trajectory,
)

VOCAB_SIZE = 600
# A random model's tokenizer writes the first with one character and the others with five. That
# makes four characters a token, as in English.
_TOKEN_IDS = np.array([*range(90), *range(300, 570)], np.int32)
_TICK_S = 0.005


class DriverLoad(NamedTuple):
    """The worst of the steps that were measured."""

    sent_bytes: int  # to all of the trainer's ranks, in one step
    held_bytes: int  # the driver's peak resident memory, beyond what it had before the first step
    stall_s: float
    step_s: float


class SyntheticGenerator(Actor):
    """Each step ends as many sequences as the engine could run, all at their full length."""

    @endpoint
    async def start(self, assignment: RankAssignment) -> None:
        self.max_sequences = assignment.placement.limits.max_sequences
        self.waiting: dict[str, Request] = {}
        self.outbox = Outbox()

    @endpoint
    async def fetch(self, version: int, published: Any) -> bool:
        self.version = version
        return True

    @endpoint
    async def step(
        self, new: dict[str, Request], dropped: list[str]
    ) -> tuple[dict[str, RequestOutput], float]:
        self.waiting |= new
        for request_id in list(self.waiting)[: self.max_sequences]:
            self.outbox.outputs[request_id] = self._answer(self.waiting.pop(request_id))
        return self.outbox.take(), 0.0

    def _answer(self, request: Request) -> RequestOutput:
        rng = np.random.default_rng(request.noise_key)
        tokens = rng.choice(_TOKEN_IDS, request.max_tokens)
        logprobs = -rng.random(request.max_tokens, np.float32)
        checksums = np.zeros(request.max_tokens, np.uint16)
        return RequestOutput(tokens, logprobs, checksums, "length", self.version)


class SyntheticTrainer(TrainerActor):
    """It echoes the log-probs, so that the driver has as much to compare as in a real run."""

    received_bytes = 0

    @endpoint
    async def forward_backward(
        self, microbatches: list[list[Trajectory]] | None, *rest: Any
    ) -> list[MicrobatchResult]:
        self.received_bytes += len(pickle.dumps((microbatches, rest)))
        zero = np.float32(0)
        return [
            MicrobatchResult(
                scores=list(map(_echo, microbatch)), loss=zero, kl=zero, entropy=0, num_clipped=0
            )
            for microbatch in microbatches or []
            if microbatch
        ]

    @endpoint
    async def optim_step(self, lr: float) -> OptimStepResult:
        return OptimStepResult(grad_norm=1.0, applied=True)

    @endpoint
    async def take_received_bytes(self) -> int:
        received_bytes = self.received_bytes
        self.received_bytes = 0
        return received_bytes


class SyntheticReference(Actor):
    @endpoint
    async def start(self, assignment: RankAssignment) -> None:
        pass

    @endpoint
    async def score(self, trajectories: list[Trajectory], temperature: float) -> list[np.ndarray]:
        return [_echo(trajectory).logprobs for trajectory in trajectories]


def _echo(trajectory: Trajectory) -> TokenScores:
    logprobs = trajectory.logprobs[trajectory.sampled]
    return TokenScores(logprobs, np.zeros(len(logprobs), np.uint16))


class Run:
    def __init__(self, config: rlmesh.Config) -> None:
        role_mesh._ACTORS |= {
            "generator": SyntheticGenerator,
            "trainer": SyntheticTrainer,
            "reference": SyntheticReference,
        }
        self.experiment = rlmesh.Experiment(config)
        self.stall_s = 0.0

    def run(self, num_steps: int) -> DriverLoad:
        """The steps follow one another, so each begins while the last one's log is written."""
        events = self.experiment._events
        resting_bytes = psutil.Process().memory_info().rss
        Path("/proc/self/clear_refs").write_text("5")  # this resets the peak
        watching = events.submit(self._watch_loop())
        metrics = self.experiment.train(steps=num_steps).metrics
        watching.cancel()
        trainer = self.experiment._supervisor.loop.meshes.trainer.mesh
        received = events.run(trainer.call(lambda actor: actor.take_received_bytes))
        return DriverLoad(
            sent_bytes=sum(received) // num_steps,
            held_bytes=_peak_resident_bytes() - resting_bytes,
            stall_s=self.stall_s,
            step_s=max(line["seconds"] or 0 for line in metrics),
        )

    async def _watch_loop(self) -> None:
        while True:
            before = time.perf_counter()
            await asyncio.sleep(_TICK_S)
            self.stall_s = max(self.stall_s, time.perf_counter() - before - _TICK_S)


def _peak_resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])

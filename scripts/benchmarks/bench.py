"""What all rows share: models, configs, contenders, and the printing of results."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from random_models import SHAPES, SMALL_QWEN3, SMALL_QWEN3_MOE, save_model

import rlmesh
from benchmarks.contender import Contender, ContenderError
from benchmarks.device import ON_GPU, Ceilings
from benchmarks.work import UNTIMED_STEPS, UNTRUNCATED, Timing, Work
from rlmesh.config.registry import load_config
from rlmesh.models.families import read_spec
from rlmesh.models.spec import ModelSpec
from rlmesh.types import Sampling

SMALLEST = "Qwen/Qwen3-0.6B"
# Huge pages, as rlmesh has, and not the strict MKL that a peer would inherit from it.
PEER_ON_A_CPU = {"THP_MEM_ALLOC_ENABLE": "1", "MKL_CBWR": "OFF"}
_NEED_A_GPU = ("vllm", "vllm-invariant", "xformers")
T = TypeVar("T")


@dataclass
class Bench:
    logs: Path
    scratch: Path
    without: list[str]
    repeats: int
    seeds: int = 1  # of the time to a result
    text_model: str | None = None  # for the rows on GSM8K, in place of their own
    tiny: bool = False  # small models and little work: a check of this script, not a measurement
    missed: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    row: str = ""  # the one that is running

    @cached_property
    def ceilings(self) -> Ceilings:
        return Ceilings.measure()

    def spec(self, name: str, layers: int = 0, toy: dict[str, Any] | None = None) -> ModelSpec:
        """Both sides load the same random weights, so that experts get the same loads.

        `toy` is the shape for --tiny, if that of a small Qwen3 will not do.
        """
        shape = copy.deepcopy(SHAPES[name])
        if self.tiny:
            shape = toy or (SMALL_QWEN3_MOE if "num_experts" in shape else SMALL_QWEN3)
        text_shape = shape.get("text_config", shape)
        if layers and not self.tiny:
            text_shape["num_hidden_layers"] = layers
        folder = self.scratch / f"{name}-{text_shape['num_hidden_layers']}"
        if not folder.exists():
            save_model(folder, shape, text_shape["vocab_size"])
        return read_spec(folder, text_shape["vocab_size"])

    def sized(self, work: Work) -> Work:
        return Work(min(work.prompts, 2), work.samples, 20, 6) if self.tiny else work

    def config(self, work: Work, num_rows: int = 1024) -> rlmesh.Config:
        return work.config(self.spec(SMALLEST).folder, Path(self.folder()), num_rows)

    def quickstart(self) -> rlmesh.Config:
        config = load_config("quickstart")
        config.device, config.out, config.task.eval_data = "cpu", self.folder(), None
        config.task.eval_reward, config.checkpoint_every = None, 0
        return config

    def folder(self) -> str:
        return tempfile.mkdtemp(dir=self.scratch)

    def start(
        self, name: str, factory: str, *arguments: Any, **environment: str
    ) -> closing[Contender]:
        return closing(Contender(name, self.logs, factory, *arguments, **environment))

    def time_generation(
        self, side: Contender, work: Work, first_seed: int = 1, sampling: Sampling = UNTRUNCATED
    ) -> float:
        seeds = range(first_seed, first_seed + self.repeats)
        return min(side.call("run", work, seed, sampling).seconds for seed in seeds)

    def time_update(self, side: Contender, *arguments: Any) -> Timing:
        return min([side.call("run", *arguments) for _ in range(1 + self.repeats)][1:])

    def time_step(self, run: Contender) -> Timing:
        run.call("run", UNTIMED_STEPS - 1)  # its start has taken one
        return run.call("run", self.repeats + 1)

    @contextmanager
    def optional(self) -> Iterator[None]:
        """A side that fails is reported, and the rest goes on."""
        try:
            yield
        except ContenderError as error:
            self.failed.append(f"In {self.row}, {error}")
            print(f"| {error} |", flush=True)

    def takes_part(self, side: str) -> bool:
        return side not in self.without and (ON_GPU or side not in _NEED_A_GPU)

    def of_peer(self, peer: str, measure: Callable[[], T]) -> T | None:
        """None if it is left out or fails, so that our own figure is still printed."""
        with self.optional():
            if self.takes_part(peer):
                return measure()
        return None

    def report(
        self, work: str, against: str, figures: str, result: str, target: str = "", met: bool = True
    ) -> None:
        verdict = "" if self.tiny else target + ("" if met else ": missed")
        if not (met or self.tiny):
            self.missed.append(f"{work}, against {against}")
        print(f"| {work} | {against} | {figures} | {result} | {verdict} |", flush=True)

    def race(
        self, work: str, peer: str, ours: float, theirs: float | None, target: float = 0,
        floor: float = 0,
    ) -> None:  # fmt: skip
        """`floor` is the least time that the hardware allows."""
        time = f"{ours:.2f} s" + (f", {floor / ours:.0%} of the limit" if floor else "")
        if theirs is None:
            return self.report(work, "", f"{time} | ", "")
        ratio, wanted = theirs / ours, f"{target}x" if target else ""
        self.report(
            work, peer, f"{time} | {theirs:.2f} s", f"{ratio:.2f}x", wanted, ratio >= target
        )

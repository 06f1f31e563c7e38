"""rlmesh's side. Every measurement checks that trainer and generator agree, or it fails."""

import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np
import psutil
import torch

import rlmesh
from benchmarks.device import DEVICE, ON_GPU, timed
from benchmarks.work import UNTRUNCATED, Timing, Work
from rlmesh.config.schema import AlgorithmConfig, TrainerConfig
from rlmesh.generator.runner import ModelRunner
from rlmesh.kernels.registry import get_kernels
from rlmesh.models.decoder import Decoder
from rlmesh.models.fp8 import inference_state_dict
from rlmesh.models.hf.weights import load_weights
from rlmesh.models.spec import ModelSpec
from rlmesh.placement.sizing import generator_limits
from rlmesh.run.plan import make_plan
from rlmesh.trainer.batching import microbatches
from rlmesh.trainer.scoring import by_trajectory, score
from rlmesh.trainer.trainer import Trainer
from rlmesh.types import (
    BatchSize,
    Metrics,
    Request,
    RequestOutput,
    Sampling,
    TokenScores,
    Trajectory,
)
from rlmesh.weights.flat_buffer import FlatIndex

_MOST_DRAFTING_SEQUENCES = 128


def _load(spec: ModelSpec, max_positions: int, trainable: bool = False) -> Decoder:
    decoder = Decoder(spec, get_kernels("triton" if ON_GPU else "torch-fp32", in_fp8=spec.fp8))
    return load_weights(decoder.allocate(DEVICE, max_positions, trainable))


def _check_gap(scored: list[TokenScores], batch: list[Trajectory]) -> None:
    pairs = zip(scored, batch, strict=True)
    if not all(np.array_equal(ours.logprobs, t.logprobs[t.sampled]) for ours, t in pairs):
        raise rlmesh.RunError("the trainer's log-probs are not the generator's")


class Generation:
    def __init__(self, spec: ModelSpec, works: list[Work], draft_tokens: int | None = None) -> None:
        from rlmesh.generator.generator import Generator

        context, cache_tokens = max(w.context for w in works), max(w.cache_tokens for w in works)
        limits = replace(
            generator_limits(DEVICE.type, context, draft_tokens),
            cache_tokens=cache_tokens,
            window_cache_tokens=cache_tokens,
            cache_states=max(w.prompts * (w.samples + 1) for w in works),
        )
        self.generator = Generator(ModelRunner(_load(spec, limits.max_positions), limits))
        self.batch: list[Trajectory] = []
        self.num_passes = 0

    def run(self, work: Work, seed: int, sampling: Sampling = UNTRUNCATED) -> Timing:
        requests = [
            Request(prompt, work.new_tokens, sampling, (seed, 0, draw, index, 0))
            for draw, prompt in enumerate(work.token_ids(seed))
            for index in range(work.samples)
        ]
        samples = []
        timing = timed(lambda: samples.extend(self.generator.generate(requests)))
        self.num_passes = max(len(sample.tokens) - sample.num_accepted for sample in samples)
        not_sampled = np.full(work.prompt_tokens, np.nan, np.float32)
        self.batch = [
            Trajectory(
                np.concatenate([request.prompt, sample.tokens]),
                np.concatenate([not_sampled, sample.logprobs]),
                advantages=n % 3 - 1,
            )
            for n, (request, sample) in enumerate(zip(requests, samples, strict=True))
        ]
        # The trainer's own forward pass, on these weights.
        with torch.no_grad():
            for part in microbatches(self.batch, 8192):
                scores = score(self.generator.decoder, self.batch[part], sampling)
                _check_gap(by_trajectory(scores, self.batch[part]), self.batch[part])
        return timing

    def last_batch(self) -> list[Trajectory]:
        return self.batch

    def last_passes(self) -> int:
        """The forward passes of the last run's slowest sequence."""
        return self.num_passes

    def weight_bytes(self) -> tuple[int, int]:
        """Those that the generator holds, and those of a whole version on its way there."""
        decoder = self.generator.decoder
        scales = (weight.scales for m in decoder.fp8_modules() for weight in m.fp8.values())
        held = sum(tensor.nbytes for tensor in (*decoder.parameters(), *scales))
        return held, 2 * FlatIndex.of(inference_state_dict(decoder)).size

    def sample(self, work: Work) -> list[Trajectory]:
        self.run(work, 0)
        return self.batch


class Drafts:
    """A generator for each of several `draft_tokens`, on a config's own model and prompts."""

    def __init__(self, config: rlmesh.Config, depths: list[int | None]) -> None:
        from rlmesh.generator.generator import Generator

        self.plan = make_plan(config)
        placement = self.plan.placement
        self.device = torch.device(placement.hardware.device)
        context = placement.limits.max_context
        limits = {
            depth: replace(
                generator_limits(self.device.type, context, depth),
                cache_tokens=_MOST_DRAFTING_SEQUENCES * context,
            )
            for depth in depths
        }
        decoder = Decoder(placement.spec, get_kernels(placement.kernels))
        max_positions = max(sizes.max_positions for sizes in limits.values())
        load_weights(decoder.allocate(self.device, max_positions))
        self.generators = {
            depth: Generator(ModelRunner(decoder, sizes)) for depth, sizes in limits.items()
        }

    def run(
        self, prompts: int, samples: int, num_batches: int
    ) -> dict[int | None, tuple[float, float]]:
        """Return each depth's seconds, which on a CPU are CPU time, and its tokens a pass."""
        rollout = self.plan.config.rollout
        sampling = Sampling(rollout.temperature)
        rows = self.plan.train[0].in_order()
        seconds = dict.fromkeys(self.generators, 0.0)
        outputs: dict[int | None, list[RequestOutput]] = {depth: [] for depth in self.generators}
        for batch in range(num_batches):
            requests = [
                Request(
                    prompt.tokens, rollout.max_tokens, sampling, (batch, 0, draw, index, 0),
                    self.plan.chat.end_tokens,
                )
                for draw, prompt in enumerate(islice(rows, prompts))
                for index in range(samples)
            ]  # fmt: skip
            for depth, generator in self.generators.items():
                generator.version += 1  # so that no prompt is cached
                started = self._clock()
                outputs[depth] += generator.generate(requests)
                seconds[depth] += self._clock() - started
        if len({_bits(found) for found in outputs.values()}) > 1:
            raise rlmesh.RunError("drafts changed a sample")
        return {depth: (seconds[depth], _tokens_per_pass(outputs[depth])) for depth in outputs}

    def _clock(self) -> float:
        if self.device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()


def _bits(outputs: list[RequestOutput]) -> bytes:
    return b"".join(
        array.tobytes() for o in outputs for array in (o.tokens, o.logprobs, o.logit_checksums)
    )


def _tokens_per_pass(outputs: list[RequestOutput]) -> float:
    num_tokens = sum(len(output.tokens) for output in outputs)
    return num_tokens / (num_tokens - sum(output.num_accepted for output in outputs))


class Update:
    """At a learning rate of 0, which is the same work, so that the gap can be checked each time."""

    def __init__(self, spec: ModelSpec, context: int) -> None:
        self.trainer = Trainer(_load(spec, context, True), TrainerConfig(lr=0), AlgorithmConfig())

    def run(
        self, work: Work, batch: list[Trajectory], at_once: int, sampling: Sampling = UNTRUNCATED,
        with_kl: bool = False,
    ) -> Timing:  # fmt: skip
        self.trainer.kl_weight = 0.01 if with_kl else 0.0
        if with_kl:
            batch = [replace(t, reference_logprobs=t.logprobs) for t in batch]
        prompts = max(at_once // work.samples, 1)
        microbatch_tokens = prompts * work.prompt_tokens + at_once * work.new_tokens
        size = BatchSize(len(batch), len(batch) * work.new_tokens, work.new_tokens)

        def update() -> None:
            parts = [batch[part] for part in microbatches(batch, microbatch_tokens)]
            results = self.trainer.forward_backward(parts, sampling, size)
            _check_gap([scores for result in results for scores in result.scores], batch)
            self.trainer.optim_step(lr=0)

        return timed(update)


class Learner:
    """A whole run, from its first evaluation to its last."""

    def __init__(self, config: rlmesh.Config) -> None:
        """The first evaluation counts as part of the start, as it captures the CUDA graphs."""
        self.experiment = rlmesh.Experiment(config)
        self.experiment.evaluate()

    def train(self) -> list[Metrics]:
        self.experiment.train()
        return self.experiment.metrics


class Evaluator:
    """Gives other weights a config's held-out evaluation."""

    def __init__(self, config: rlmesh.Config) -> None:
        self.config = config

    def accuracy(self, model: str | Path, out: str) -> float | None:
        with rlmesh.Experiment(replace(self.config, model=model, out=out)) as run:
            return run.evaluate().pass_at[1]


class Run:
    """A whole run, which is stopped by any gap."""

    def __init__(self, config: rlmesh.Config) -> None:
        self.on_gpu = ON_GPU and config.device != "cpu"
        self.samples = config.algorithm.name != "sft"
        self.experiment = rlmesh.Experiment(config)
        self.metrics = self.experiment.train(steps=1).metrics

    def run(self, num_steps: int) -> Timing:
        """A step's mean time up to the writing of its metrics, which follow its episodes."""
        started = time.time()
        self.metrics = self.experiment.train(steps=num_steps).metrics
        seconds = (self.experiment.out / "metrics.jsonl").stat().st_mtime - started
        return Timing(seconds / num_steps, 0, self.mean("sampled_tokens") if self.samples else 0)

    def losses(self) -> list[float | None]:
        return [line["loss"] for line in self.experiment.metrics]

    def mean(self, key: str) -> float:
        return fmean(line[key] or 0 for line in self.metrics)

    def largest(self, key: str) -> float:
        return max(value for line in self.metrics if (value := line[key]) is not None)

    def planned_bytes(self) -> int:
        return sum(self.experiment._plan.placement.planned_bytes().values())

    def memory(self) -> tuple[int, int]:
        """The driver's bytes, and those in use on the GPU or else by all of the run's processes."""
        driver = psutil.Process()
        if self.on_gpu:
            return driver.memory_info().rss, torch.cuda.device_memory_used(0)
        family = [driver, *driver.children(recursive=True)]
        return driver.memory_info().rss, sum(p.memory_full_info().pss for p in family)

"""Timing on the device, and the least time that its memory and its tensor cores allow."""

import math
import threading
import time
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import torch

from benchmarks.work import Timing, Work
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.layers.block import StateCache, TokenCache
from rlmesh.models.spec import ModelSpec

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")


def timed(action: Callable[[], object]) -> Timing:
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    action()
    if ON_GPU:
        torch.cuda.synchronize()
    return Timing(time.perf_counter() - started, torch.cuda.max_memory_allocated() if ON_GPU else 0)


class BusyMeter:
    """While it is open, it notes the share of time in which the GPU runs a kernel, from NVML."""

    def __init__(self) -> None:
        self._readings: list[tuple[float, float]] = []  # by `time.time()`
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._poll)

    def __enter__(self) -> "BusyMeter":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_closed.set()
        self._thread.join()

    def share(self, start: float, end: float) -> float:
        """The mean between two times. Without a GPU it is NaN."""
        return fmean([share for at, share in self._readings if start <= at <= end] or [math.nan])

    def _poll(self) -> None:
        while ON_GPU and not self._is_closed.wait(0.02):
            self._readings.append((time.time(), torch.cuda.utilization(0) / 100))


def _cache_bytes(spec: ModelSpec, num_tokens: int) -> int:
    caches = Decoder(spec, KERNELS["triton"]).cache_specs()
    shapes = [shape for cache in caches if isinstance(cache, TokenCache) for shape in cache.shapes]
    return num_tokens * 2 * sum(map(math.prod, shapes))


def state_bytes(spec: ModelSpec) -> int:
    """The size of one sequence's recurrent states."""
    caches = Decoder(spec, KERNELS["triton"]).cache_specs()
    return sum(
        math.prod(shape) * dtype.itemsize
        for cache in caches
        if isinstance(cache, StateCache)
        for shape, dtype in zip(cache.shapes, cache.dtypes, strict=True)
    )


def vllm_cache_bytes(spec: ModelSpec, work: Work) -> int:
    """A cache in which vLLM runs all of the work at once."""
    if not (state := state_bytes(spec)):
        return _cache_bytes(spec, work.cache_tokens)
    # Beside recurrent layers, a page is as large as a state, so little of a prompt is shared.
    # A sequence holds two states while it crosses into a page.
    sequences = work.prompts * (work.samples + 1)
    return sequences * (_cache_bytes(spec, work.context) + 2 * state)


def weight_bytes(spec: ModelSpec) -> int:
    """What a decoding step reads if it uses every expert."""
    layers = spec.num_layer_parameters(active_only=False)
    return (1 if spec.fp8 else 2) * layers + 2 * spec.vocab_size * spec.hidden_size


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops: float

    @staticmethod
    def measure() -> "Ceilings":
        """By the faster of a large copy and a large sum, and by a large matmul in bf16."""
        size = 8192 if ON_GPU else 256
        x = torch.randn(4, size, size, dtype=torch.bfloat16, device=DEVICE)

        def seconds(action: Callable[[], object]) -> float:
            return min(timed(lambda: [action() for _ in range(8)]).seconds for _ in range(3)) / 8

        ceilings = Ceilings(
            x.nbytes / min(seconds(x.clone) / 2, seconds(x.sum)),
            2 * size**3 / seconds(lambda: x[0] @ x[1]),
        )
        torch.cuda.empty_cache()
        return ceilings

    def generation_seconds(self, spec: ModelSpec, work: Work) -> float:
        """Prefill at the matmul's rate, then decoding at the slower of the two."""
        prefill, decoding = _flops(spec, work)
        read = work.new_tokens * (weight_bytes(spec) + _cache_bytes_read(spec, work))
        return prefill / self.flops + max(decoding / self.flops, read / self.bytes_per_second)

    def update_seconds(self, spec: ModelSpec, work: Work) -> float:
        return 3 * sum(_flops(spec, work)) / self.flops

    def step_seconds(self, spec: ModelSpec, work: Work, sampled_tokens: float) -> float:
        """Generation, the reference and the update, as if all samples had the mean length."""
        even = work._replace(new_tokens=round(sampled_tokens / (work.prompts * work.samples)))
        return self.generation_seconds(spec, even) + 4 / 3 * self.update_seconds(spec, even)


def _cache_bytes_read(spec: ModelSpec, work: Work) -> int:
    """What the middle decoding step reads of the cache, with each prompt counted once."""
    group_bytes = work.samples * state_bytes(spec)
    for cache in Decoder(spec, KERNELS["triton"]).cache_specs():
        if isinstance(cache, TokenCache):
            window = cache.window or work.context
            own = min(work.new_tokens // 2, window)
            shared = min(work.prompt_tokens, window - own)
            group_bytes += (shared + work.samples * own) * 2 * sum(map(math.prod, cache.shapes))
    return work.prompts * group_bytes


def _flops(spec: ModelSpec, work: Work) -> tuple[int, int]:
    """Of a forward pass over the prompts, each once, and of one over the samples.

    One in FP8 counts as half, as the tensor cores are rated at twice the speed there.
    """
    spared = spec.num_layer_parameters(active_only=True) * spec.fp8  # for each token
    prompt = spec.forward_flops(range(work.prompt_tokens), 0) - spared * work.prompt_tokens
    sample = spec.forward_flops(range(work.prompt_tokens, work.context), work.new_tokens)
    return work.prompts * prompt, work.prompts * work.samples * (sample - spared * work.new_tokens)

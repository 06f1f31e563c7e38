"""The rows of the table, each a function that runs both sides and prints its lines."""

import json
import os
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from driver import start_hosts

import rlmesh
from benchmarks.bench import PEER_ON_A_CPU, SMALLEST, Bench
from benchmarks.contender import Contender, ContenderError
from benchmarks.device import ON_GPU, vllm_cache_bytes, weight_bytes
from benchmarks.work import Timing, Work, slowed, text_checksum
from rlmesh.models.spec import ModelSpec

GB = 1e9
GRPO_STEP = Work(32, 8, 256, 512)
_NATIVE_CONTEXT = 32_768
VLLM_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
VLLM_ENVIRONMENT |= {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # a fork could not use CUDA


def generation(bench: Bench, name: str, targets: dict[Work, float], layers: int = 0) -> None:
    spec = bench.spec(name, layers)
    compare_generation(bench, name, spec, targets, peers=["vllm", "vllm-invariant"])


def compare_generation(
    bench: Bench, name: str, spec: ModelSpec, targets: dict[Work, float], peers: list[str]
) -> None:
    works = [bench.sized(work) for work in targets]
    sides = {
        "rlmesh": ("ours.Generation", {}),
        "vllm": ("peers.Vllm", VLLM_ENVIRONMENT),
        "vllm-invariant": ("peers.Vllm", VLLM_ENVIRONMENT | {"VLLM_BATCH_INVARIANT": "1"}),
    }
    floors = [bench.ceilings.generation_seconds(spec, work) for work in works]
    names, seconds = [side for side in ["rlmesh", *peers] if bench.takes_part(side)], {}
    # As many as fit start together, since that takes most of the time.
    needed = weight_bytes(spec) + max(vllm_cache_bytes(spec, work) for work in works) + 7 * GB
    together = max(int(torch.cuda.mem_get_info()[0] / needed), 1) if ON_GPU else 1
    for first in range(0, len(names), together):
        with ExitStack() as stack:
            contenders = [
                stack.enter_context(
                    bench.start(side, sides[side][0], spec, works, **sides[side][1])
                )
                for side in names[first : first + together]
            ]
            ready = []
            for contender in contenders:
                with bench.optional():
                    for work in works:
                        contender.call("run", work.warm_up, 0)
                    ready.append(contender)
            for contender in ready:
                with bench.optional():
                    seconds[contender.name] = [
                        bench.time_generation(contender, work, 1 + 100 * w)
                        for w, work in enumerate(works)
                    ]
    ours = seconds.pop("rlmesh", [])
    for n, (work, target, time) in enumerate(zip(works, targets.values(), ours, strict=False)):
        label = f"Generation, {name.split('/')[1]}, {len(spec.layers)} layers, {work}"
        for peer, theirs in seconds.items():
            bench.race(label, peer, time, theirs[n], target if peer == "vllm" else 1.0, floors[n])
        if not seconds:
            bench.race(label, "", time, None, floor=floors[n])


def update(bench: Bench) -> None:
    """Both take as many sequences at once: the most that fit transformers on an H100, and 2."""
    spec = bench.spec("Qwen/Qwen3-1.7B")
    grouped = Work(8, 8, 1024, 256)
    cases = [(grouped, 8, 2.0), (grouped, 2, 2.0), (Work(16, 1, 3840, 256), 2, 0.9)]
    cases = [(bench.sized(work), at_once, target) for work, at_once, target in cases]
    works = [work for work, _, _ in cases]
    floors = [bench.ceilings.update_seconds(spec, work) for work in works]
    with bench.start("rlmesh", "ours.Generation", spec, works) as generator:
        batches = [generator.call("sample", work) for work in works]

    def timings(name: str, factory: str) -> list[Timing]:
        with bench.start(name, factory, spec, max(work.context for work in works)) as side:
            return [
                bench.time_update(side, work, batch, at_once)
                for (work, at_once, _), batch in zip(cases, batches, strict=True)
            ]

    own = timings("rlmesh", "ours.Update")
    peer = bench.of_peer("transformers", lambda: timings("transformers", "peers.Transformers"))
    for n, (work, at_once, target) in enumerate(cases):
        ours, theirs = own[n], peer[n] if peer else None
        label = f"Update, Qwen3-1.7B, {work}, {at_once} at once"
        bench.race(
            label, "transformers", ours.seconds, theirs and theirs.seconds, target, floors[n]
        )
        if ON_GPU and theirs:
            figures = f"{ours.peak_bytes / GB:.1f} GB | {theirs.peak_bytes / GB:.1f} GB"
            share = ours.peak_bytes / theirs.peak_bytes
            verdict = ("100%", share < 1) if work.samples > 1 else ()
            bench.report(f"{label}: memory", "transformers", figures, f"{share:.0%}", *verdict)


def fp8_generation(bench: Bench) -> None:
    """vLLM quantises the same folder itself, with one scale for each tensor."""
    spec, work = bench.spec("Qwen/Qwen3-8B"), bench.sized(Work(8, 8, 256, 512))
    label, small = f"Generation in FP8, Qwen3-8B, {work}", replace(spec, fp8=True)
    floor = bench.ceilings.generation_seconds(small, work)

    def seconds(side: Contender) -> float:
        side.call("run", work.warm_up, 0)
        return bench.time_generation(side, work)

    with (
        bench.start("rlmesh fp8", "ours.Generation", small, [work]) as ours,
        bench.start("rlmesh", "ours.Generation", spec, [work]) as plain,
    ):
        sizes = ours.call("weight_bytes"), plain.call("weight_bytes")
        bench.race(label, "bf16", time := seconds(ours), seconds(plain), 1.25, floor)
    for what, new, old in zip(("The generator's weights", "A full sync"), *sizes, strict=True):
        figures = f"{new / GB:.2f} GB | {old / GB:.2f} GB"
        bench.report(what, "bf16", figures, f"{new / old:.1%}", "60%", new <= 0.6 * old)
    if bench.takes_part("vllm"):
        with bench.start("vllm", "peers.Vllm", small, [work], **VLLM_ENVIRONMENT) as peer:
            bench.race(label, "vllm in FP8", time, seconds(peer))


def fp8_update(bench: Bench) -> None:
    """Of the largest model whose masters, gradients and moments fit the card."""
    is_roomy = ON_GPU and torch.cuda.mem_get_info()[0] > 110 * GB
    name, work = "Qwen3-4B" if is_roomy else "Qwen3-1.7B", bench.sized(Work(8, 8, 1024, 256))
    seconds = []
    for spec in (replace(bench.spec(f"Qwen/{name}"), fp8=fp8) for fp8 in (True, False)):
        with bench.start("rlmesh", "ours.Generation", spec, [work]) as generator:
            batch = generator.call("sample", work)
        with bench.start("rlmesh", "ours.Update", spec, work.context) as side:
            seconds.append(bench.time_update(side, work, batch, 24).seconds)
    floor = bench.ceilings.update_seconds(replace(spec, fp8=True), work)
    bench.race(f"Update in FP8, {name}, {work}", "bf16", seconds[0], seconds[1], 1.1, floor)


def _spread_lengths(bench: Bench, work: Work) -> rlmesh.Config:
    """One id in 256 ends a turn."""
    config = bench.config(work)
    ends = list(range(257, bench.spec(SMALLEST).vocab_size, 256))
    config.model = _with_changed_file(bench, "generation_config.json", eos_token_id=ends)
    return config


def _with_changed_file(bench: Bench, name: str, **changes: Any) -> Path:
    """Return a folder like the smallest model's, with these changes to one of its JSON files."""
    folder = Path(bench.folder())
    for file in bench.spec(SMALLEST).folder.iterdir():
        if file.name == name:
            (folder / name).write_text(json.dumps(json.loads(file.read_text()) | changes))
        else:
            (folder / file.name).symlink_to(file)
    return folder


def step(bench: Bench) -> None:
    config = _spread_lengths(bench, work := bench.sized(GRPO_STEP))
    with bench.start("rlmesh", "ours.Run", config) as run:
        ours, sync_s = bench.time_step(run), run.call("mean", "sync_seconds")
    figures, share = f"{sync_s:.3f} s | {ours.seconds:.2f} s", sync_s / ours.seconds
    bench.report("Weights, one host", "the step", figures, f"{share:.1%}", "2%", share < 0.02)
    floor = bench.ceilings.step_seconds(bench.spec(SMALLEST), work, ours.sampled_tokens)
    label = f"GRPO step, Qwen3-0.6B, {work} at most"
    _against_trl(bench, label, config, ours, 2.0, floor)


def inexact(bench: Bench) -> None:
    """What exactness buys, and costs."""
    work = bench.sized(GRPO_STEP)

    def measure(attention: Literal["varlen", "xformers"]) -> tuple[float, str]:
        config = replace(_spread_lengths(bench, work), attention=attention)
        with bench.start(attention, "ours.Run", config) as run:
            seconds, update_s = bench.time_step(run).seconds, run.call("mean", "update_seconds")
            gap = run.call("largest", "logprob_gap")
        return seconds, f"{seconds:.2f} s (update {update_s:.2f}), gap {gap:.3g}"

    label, (seconds, figures) = f"GRPO step, Qwen3-0.6B, {work} at most", measure("varlen")
    if theirs := bench.of_peer("xformers", lambda: measure("xformers")):
        bench.report(label, "xformers", f"{figures} | {theirs[1]}", f"{theirs[0] / seconds:.2f}x")
    else:
        bench.report(label, "", f"{figures} | ", "")


def quickstart(bench: Bench) -> None:
    """At a learning rate of 0, or the side that learns to be brief first would have less work."""
    config = bench.quickstart()
    config.trainer.lr = 0
    with bench.start("rlmesh", "ours.Run", config) as run:
        ours = bench.time_step(run)
    _against_trl(bench, f"Quickstart step, {os.cpu_count()} CPU cores", config, ours, 4.0)


def _against_trl(
    bench: Bench, label: str, config: rlmesh.Config, ours: Timing, target: float, floor: float = 0
) -> None:
    """TRL trains on 32 sequences at once, or on 16 if that is too much for the card."""

    def time(at_once: int) -> tuple[Timing, int]:
        environment = VLLM_ENVIRONMENT | (PEER_ON_A_CPU if config.device == "cpu" else {})
        arguments = config, config.task.reward, at_once
        try:
            with bench.start("trl", "peers.Trl", *arguments, **environment) as peer:
                return peer.call("run", bench.repeats + 1), at_once
        except ContenderError as error:
            if "OutOfMemory" not in str(error) or at_once <= 16:
                raise
        return time(16)

    num_sequences = config.rollout.prompts * config.rollout.group_size
    if not (found := bench.of_peer("trl", lambda: time(min(32, num_sequences)))):
        return bench.race(label, "", ours.seconds, None, floor=floor)
    theirs, at_once = found
    label += f" ({ours.sampled_tokens:,.0f} and {theirs.sampled_tokens:,.0f} tokens sampled)"
    bench.race(label, f"trl, {at_once} at once", ours.seconds, theirs.seconds, target, floor)


def staleness(bench: Bench) -> None:
    """The reward workers need as long for a batch as a step takes without them."""
    num_steps, workers = 10, 2

    def seconds(ahead: int, delay_s: float, num_steps: int) -> float:
        config = bench.quickstart()
        config.trainer.lr, config.task.reward = 0, slowed(config.task.reward, delay_s)
        config.rollout.staleness, config.rollout.reward_workers = ahead, workers
        with bench.start("rlmesh", "ours.Run", config) as run:
            return run.call("run", num_steps).seconds

    rollout, rest_s = bench.quickstart().rollout, seconds(0, 0, 3)
    delay_s = rest_s * workers / (rollout.prompts * rollout.group_size)
    in_turns = seconds(0, delay_s, num_steps)
    for ahead in (1, 2):
        label = f"Quickstart step at staleness {ahead}, {rest_s:.1f} s of reward"
        bench.race(label, "staleness 0", seconds(ahead, delay_s, num_steps), in_turns, 1.6)


def hosts(bench: Bench) -> None:
    """The quickstart's real model, as random weights have other sizes, on two local hosts."""
    config = bench.quickstart()
    config.trainer.lr, config.algorithm.kl, config.cluster.launcher = 1e-6, 0, "workers"
    with ExitStack() as stack:
        config.cluster.workers = start_hosts(stack, 2, subprocess.DEVNULL)
        run = stack.enter_context(bench.start("rlmesh", "ours.Run", config))
        run.call("run", 9)
        sent = run.call("largest", "sync_bytes")
    whole = Path(str(config.out), "model", "model.safetensors").stat().st_size
    figures, share = f"{sent / 1e6:.1f} MB | {whole / 1e6:.0f} MB", sent / whole
    label = "Weights between hosts, SmolLM2-135M, the largest of steps 2 to 10"
    bench.report(label, "the model", figures, f"{share:.1%}", "15%", share < 0.15)


def start(bench: Bench) -> None:
    """From a new process to the end of step 1 and the export, against vLLM being ready."""
    work = bench.sized(GRPO_STEP)

    def seconds(name: str, factory: str, *arguments: Any) -> float:
        caches = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")
        environment = VLLM_ENVIRONMENT | {variable: bench.folder() for variable in caches}
        with bench.start(name, factory, *arguments, **environment) as contender:
            return contender.wait()

    ours = seconds("rlmesh", "ours.Run", bench.config(work))
    theirs = bench.of_peer(
        "vllm", lambda: seconds("vllm", "peers.Vllm", bench.spec(SMALLEST), [work])
    )
    bench.race("Start and first step, Qwen3-0.6B, cold caches", "vllm's start", ours, theirs, 1.0)


def long_episode(bench: Bench, work: Work) -> None:
    """Past its native context, the model gets more positions, and trains without a KL term."""
    config = bench.config(work := bench.sized(work), 4)
    if work.context > _NATIVE_CONTEXT:
        config.model = _with_changed_file(
            bench, "config.json", max_position_embeddings=work.context
        )
        config.algorithm.kl = 0
    config.task.reward = text_checksum
    with bench.start("rlmesh", "ours.Run", config) as run:
        norm, seconds = run.call("mean", "grad_norm"), run.call("mean", "seconds")
        in_use, planned = run.call("memory")[1] / GB, run.call("planned_bytes") / GB
    if not norm > 0:
        raise ContenderError(f"rlmesh failed: the gradient's norm is {norm}")
    figures, share = f"{in_use:.1f} GB | {planned:.1f} GB", in_use / planned
    result = f"gap 0.0, {seconds:.0f} s, {share:.0%} of the memory"
    verdict = ("Within 10%", abs(share - 1) <= 0.1) if work.context > _NATIVE_CONTEXT else ()
    bench.report(f"A step on {work}", "the plan", figures, result, *verdict)

"""Measure rlmesh and its peers in one run on one machine, and print the ratios.

    uv run python scripts/benchmark.py [ROW ...]

It exits with 1 if a target is missed or a side fails, and says which.
docs/performance.md explains the rows.
"""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

_PEERS = ("vllm", "vllm-invariant", "transformers", "trl", "xformers")


def main() -> int:
    # Here, as each contender's process imports this file, and must not start with torch loaded.
    import torch
    import transformers
    from benchmarks import comparisons
    from benchmarks.bench import SMALLEST, Bench
    from benchmarks.comparisons import GRPO_STEP, generation
    from benchmarks.drafts import drafts_on_a_cpu, drafts_on_a_gpu, verifying_pass
    from benchmarks.driver import driver
    from benchmarks.endpoint import endpoint
    from benchmarks.families import MODELS, family, family_update
    from benchmarks.growth import growth
    from benchmarks.gsm8k import real_step, time_to_result
    from benchmarks.neighbours import neighbours
    from benchmarks.partial_rollouts import partial_rollouts_on_a_cpu, partial_rollouts_on_a_gpu
    from benchmarks.restart import restart
    from benchmarks.sft import sft_on_a_cpu, sft_on_a_gpu
    from benchmarks.truncation import truncation, truncation_and_tail
    from benchmarks.work import Work

    def sampling(name: str, targets: dict[Work, float], layers: int = 0) -> Callable[[Bench], None]:
        return partial(generation, name=name, targets=targets, layers=layers)

    rows: dict[str, Callable[[Bench], None]] = {
        "0.6b": sampling(SMALLEST, {GRPO_STEP: 1.5, Work(32, 8, 1024, 256): 1.8}),
        "tail": sampling(SMALLEST, {Work(1, 8, 256, 8192): 0.8}),
        "8b": sampling("Qwen/Qwen3-8B", {GRPO_STEP: 1.0}),
        "moe": sampling("Qwen/Qwen3-30B-A3B", {GRPO_STEP: 0.9}, layers=12),
        **{row: partial(family, model=model) for row, model in MODELS.items()},
        **{f"{row}-update": partial(family_update, model=model) for row, model in MODELS.items()},
        "truncation": truncation,
        "8b-top-p": truncation_and_tail,
        "8b-drafts": verifying_pass,
        "drafts": drafts_on_a_gpu,
        "update": comparisons.update,
        "fp8": comparisons.fp8_generation,
        "fp8-update": comparisons.fp8_update,
        "step": comparisons.step,
        "gsm8k-step": real_step,
        "gsm8k-result": time_to_result,
        "sft": sft_on_a_gpu,
        "partial": partial_rollouts_on_a_gpu,
        "inexact": comparisons.inexact,
        "start": comparisons.start,
        "restart": restart,
        "32k": partial(comparisons.long_episode, work=Work(1, 2, 31_744, 1024)),
        "128k": partial(comparisons.long_episode, work=Work(1, 2, 130_816, 256)),
    }
    on_a_cpu = {
        "quickstart": comparisons.quickstart,
        "sft-cpu": sft_on_a_cpu,
        "drafts-cpu": drafts_on_a_cpu,
        "staleness": comparisons.staleness,
        "partial-cpu": partial_rollouts_on_a_cpu,
        "hosts": comparisons.hosts,
        "neighbours": neighbours,
        "growth": growth,
        "driver": driver,
        "endpoint": endpoint,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "rows", nargs="*", help=f"on a GPU: {' '.join(rows)}; on a CPU: {' '.join(on_a_cpu)}"
    )
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        choices=_PEERS,
        help="peers to leave out, after the rows",
    )
    parser.add_argument("--repeats", type=int, default=2, help="how often each side is timed")
    parser.add_argument("--seeds", type=int, default=1, help="how often gsm8k-result trains")
    parser.add_argument("--text-model", help="a hub name or a folder, for the rows on GSM8K")
    parser.add_argument(
        "--logs", type=Path, default=Path("outputs/benchmark"), help="where sides log"
    )
    parser.add_argument(
        "--tiny", action="store_true", help="try the GPU rows on a toy model, anywhere"
    )
    options, on_gpu = parser.parse_args(), torch.cuda.is_available()
    chosen = options.rows or list(rows if on_gpu or options.tiny else on_a_cpu)
    if unknown := set(chosen) - set(rows | on_a_cpu):
        parser.error(f"there is no row {min(unknown)!r}; there are {' '.join(rows | on_a_cpu)}")
    if not (on_gpu or options.tiny) and (need_gpu := set(chosen) & set(rows)):
        parser.error(f"the row {min(need_gpu)!r} needs a GPU; --tiny tries it on a toy model")
    try:
        options.logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--logs: cannot make the folder {options.logs}: {error.strerror}")

    installed = {d.name.lower() for d in metadata.distributions()}
    packages = [
        f"{p} {metadata.version(p)}"
        for p in ("torch", "triton", "vllm", "transformers", "trl", "fla-core")
        if p in installed
    ]
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}; {', '.join(packages)}")
    if options.tiny:
        print("With --tiny the GPU rows run on a toy model, and no target is judged.")
        print("" if on_gpu else "vLLM and xformers need a GPU, and are left out.\n", end="")
    print("\n| Work | Against | rlmesh | The other | Result | Target |\n" + "|---" * 6 + "|")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = scratch  # the sides are killed, and cannot tidy up
        bench = Bench(options.logs, Path(scratch), options.without, max(options.repeats, 1))
        bench.seeds = max(options.seeds, 1)
        bench.text_model = options.text_model
        for row in chosen:
            bench.row, bench.tiny = row, options.tiny and row in rows
            with bench.optional():
                (rows | on_a_cpu)[row](bench)
    if on_gpu:
        bandwidth, flops = bench.ceilings
        print(f"\nLimits as measured: {bandwidth / 1e12:.2f} TB/s and {flops / 1e12:.0f} TFLOP/s.")
    problems = [f"Missed: {what}" for what in bench.missed] + bench.failed
    print("", *problems, sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the sides are ended too
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

"""Measure rlmesh and its peers in one run on one machine, and print the ratios.

    uv run python scripts/benchmark.py [ROW ...]

It exits with 1 if a target is missed. docs/performance.md explains the rows.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path


def main() -> int:
    # Here, as each contender's process imports this file, and must not start with torch loaded.
    import torch
    from benchmarks import comparisons
    from benchmarks.bench import SMALLEST, Bench
    from benchmarks.comparisons import GRPO_STEP, generation
    from benchmarks.work import Work

    def sampling(name: str, targets: dict[Work, float], layers: int = 0) -> Callable[[Bench], None]:
        return partial(generation, name=name, targets=targets, layers=layers)

    rows = {
        "0.6b": sampling(SMALLEST, {GRPO_STEP: 1.5, Work(32, 8, 1024, 256): 1.8}),
        "tail": sampling(SMALLEST, {Work(1, 8, 256, 8192): 0.8}),
        "8b": sampling("Qwen/Qwen3-8B", {GRPO_STEP: 1.0}),
        "moe": sampling("Qwen/Qwen3-30B-A3B", {GRPO_STEP: 0.9}, layers=12),
        "update": comparisons.update,
        "fp8": comparisons.fp8_generation,
        "fp8-update": comparisons.fp8_update,
        "step": comparisons.step,
        "inexact": comparisons.inexact,
        "start": comparisons.start,
        "32k": comparisons.long_episode,
    }
    on_a_cpu = {
        "quickstart": comparisons.quickstart,
        "staleness": comparisons.staleness,
        "hosts": comparisons.hosts,
        "growth": comparisons.growth,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "rows", nargs="*", help=f"on a GPU: {' '.join(rows)}; on a CPU: {' '.join(on_a_cpu)}"
    )
    parser.add_argument(
        "--without", nargs="+", default=[], choices=["vllm", "vllm-invariant", "trl"]
    )
    parser.add_argument("--repeats", type=int, default=2, help="of which the fastest counts")
    parser.add_argument("--logs", type=Path, default=Path("outputs/benchmark"), help="of each side")
    parser.add_argument(
        "--tiny", action="store_true", help="try the GPU rows on a toy model, anywhere"
    )
    options, on_gpu = parser.parse_args(), torch.cuda.is_available()
    chosen = options.rows or list(rows if on_gpu or options.tiny else on_a_cpu)
    if unknown := set(chosen) - set(rows | on_a_cpu):
        parser.error(f"there is no row {min(unknown)!r}")
    if not (on_gpu or options.tiny) and (need_gpu := set(chosen) & set(rows)):
        parser.error(f"the row {min(need_gpu)!r} needs a GPU")

    versions = {d.name.lower(): d.version for d in metadata.distributions()}
    packages = [
        f"{p} {versions[p]}"
        for p in ("torch", "triton", "vllm", "transformers", "trl")
        if p in versions
    ]
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}; {', '.join(packages)}")
    print(
        "\n| Work | Against | rlmesh | It | Result, of the target |\n|---|---|---|---|---|",
        flush=True,
    )
    options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            options.logs, Path(scratch), options.without, max(options.repeats, 1), options.tiny
        )
        for row in chosen:
            with bench.optional():
                (rows | on_a_cpu)[row](bench)
    if on_gpu:
        bandwidth, flops = bench.ceilings
        print(f"\nLimits as measured: {bandwidth / 1e12:.2f} TB/s and {flops / 1e12:.0f} TFLOP/s.")
    return int(bool(bench.missed))


if __name__ == "__main__":
    sys.exit(main())

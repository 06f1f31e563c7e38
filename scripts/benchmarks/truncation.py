"""What top-k and top-p cost in generation and in the update, against the same work without them."""

from benchmarks.bench import SMALLEST, Bench
from benchmarks.comparisons import GRPO_STEP
from rlmesh.types import Sampling

_SAMPLINGS = {
    "untruncated": Sampling(),
    "top-p 0.95": Sampling(top_p=0.95),
    "top-p 0.95 and top-k 20": Sampling(top_k=20, top_p=0.95),
}
_MOST_EXTRA_TIME = 0.1
_SEQUENCES_AT_ONCE = 32


def truncation(bench: Bench) -> None:
    """A random model's rows are flat, so top-p alone keeps most of the vocabulary."""
    spec = bench.spec(SMALLEST)
    work = bench.sized(GRPO_STEP)
    generation_seconds = {}
    batches = {}
    with bench.start("rlmesh", "ours.Generation", spec, [work]) as generator:
        for number, (name, sampling) in enumerate(_SAMPLINGS.items()):
            generator.call("run", work.warm_up, 0, sampling)
            seeds = [1 + 100 * number + repeat for repeat in range(bench.repeats)]
            timings = [generator.call("run", work, seed, sampling) for seed in seeds]
            generation_seconds[name] = min(timings).seconds
            batches[name] = generator.call("last_batch")
    _report(bench, f"Generation, Qwen3-0.6B, {work}", generation_seconds)

    with bench.start("rlmesh", "ours.Update", spec, work.context) as trainer:
        for with_kl, label in [(False, "Update"), (True, "Update with a KL term")]:
            update_seconds = {
                name: bench.time_update(
                    trainer, work, batches[name], _SEQUENCES_AT_ONCE, sampling, with_kl
                ).seconds
                for name, sampling in _SAMPLINGS.items()
            }
            _report(bench, f"{label}, Qwen3-0.6B, {work}", update_seconds)


def _report(bench: Bench, label: str, seconds: dict[str, float]) -> None:
    (against, baseline), *truncated = seconds.items()
    for name, time in truncated:
        extra = time / baseline - 1
        bench.report(
            f"{label}, {name}", against, f"{time:.2f} s | {baseline:.2f} s", f"{extra:+.1%}",
            f"{_MOST_EXTRA_TIME:+.0%}", extra <= _MOST_EXTRA_TIME,
        )  # fmt: skip

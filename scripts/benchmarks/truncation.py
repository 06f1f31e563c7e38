"""What top-k and top-p cost in generation and in the update, against the same work without them."""

from benchmarks.bench import SMALLEST, Bench
from benchmarks.comparisons import GRPO_STEP, VLLM_ENVIRONMENT
from benchmarks.contender import Contender
from benchmarks.work import Work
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


def truncation_and_tail(bench: Bench) -> None:
    """Qwen3-8B against stock vLLM with truncation, and with as few sequences as a step's tail."""
    spec = bench.spec("Qwen/Qwen3-8B")
    batch = bench.sized(Work(16, 8, 256, 512))
    tail = bench.sized(Work(1, 8, 256, 512))
    cases = [(batch, name, 1.3) for name in _SAMPLINGS if _SAMPLINGS[name].truncates]
    cases.append((tail, "untruncated", 1.0))

    def seconds(side: Contender) -> list[float]:
        for work, name, _ in cases:
            side.call("run", work.warm_up, 0, _SAMPLINGS[name])
        return [
            bench.time_generation(side, work, 1 + 100 * number, _SAMPLINGS[name])
            for number, (work, name, _) in enumerate(cases)
        ]

    def with_vllm() -> list[float]:
        with bench.start("vllm", "peers.Vllm", spec, [batch, tail], **VLLM_ENVIRONMENT) as peer:
            return seconds(peer)

    with bench.start("rlmesh", "ours.Generation", spec, [batch, tail]) as generator:
        ours = seconds(generator)
    theirs = bench.of_peer("vllm", with_vllm)
    for number, (work, name, target) in enumerate(cases):
        floor = bench.ceilings.generation_seconds(spec, work)
        peer_seconds = theirs[number] if theirs else None
        label = f"Generation, Qwen3-8B, {work}, {name}"
        bench.race(label, "vllm", ours[number], peer_seconds, target, floor)


def _report(bench: Bench, label: str, seconds: dict[str, float]) -> None:
    (against, baseline), *truncated = seconds.items()
    for name, time in truncated:
        extra = time / baseline - 1
        bench.report(
            f"{label}, {name}", against, f"{time:.2f} s | {baseline:.2f} s", f"{extra:+.1%}",
            f"{_MOST_EXTRA_TIME:+.0%}", extra <= _MOST_EXTRA_TIME,
        )  # fmt: skip

"""What drafts gain on real text, and what a pass that verifies them costs."""

from benchmarks.bench import Bench
from benchmarks.gsm8k import gsm8k_config
from benchmarks.work import Work

_DEPTH = 4
_MOST_PASS_COST = 1.15


def drafts_on_a_gpu(bench: Bench) -> None:
    """The default, and a fixed depth. The largest batch shows where drafts stop paying."""
    batches = [(1, 4)] if bench.tiny else [(1, 8), (2, 16), (8, 16)]
    with bench.start("rlmesh", "ours.Drafts", gsm8k_config(bench), [0, None, _DEPTH]) as side:
        for prompts, samples in batches:
            # The first run captures the graphs.
            runs = [side.call("run", prompts, samples, 4) for _ in range(1 + bench.repeats)][1:]
            results = {depth: min(run[depth] for run in runs) for depth in runs[0]}
            work = f"{prompts} x {samples}"
            target = 1.4 if prompts * samples <= 32 else 0.97
            _race(bench, f"{work}, the default drafts", results, None, target)
            _race(bench, f"{work}, {_DEPTH} drafts", results, _DEPTH, 0)


def drafts_on_a_cpu(bench: Bench) -> None:
    """The default depth for SmolLM2-135M, in CPU time on one thread."""
    config = gsm8k_config(bench)
    config.model = bench.text_model or "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.device = "cpu"
    config.rollout.max_tokens = 160
    with bench.start("rlmesh", "ours.Drafts", config, [0, None], OMP_NUM_THREADS="1") as side:
        for prompts, samples, num_batches in [(1, 8, 2), (2, 16, 1)]:
            results = side.call("run", prompts, samples, num_batches)
            _race(bench, f"{prompts} x {samples}, the default drafts", results, None, 0.97)


def _race(
    bench: Bench, work: str, results: dict[int | None, tuple[float, float]], depth: int | None,
    target: float,
) -> None:  # fmt: skip
    seconds, tokens_per_pass = results[depth]
    label = f"Generation on GSM8K, {work} ({tokens_per_pass:.2f} tokens a pass)"
    bench.race(label, "no drafts", seconds, results[0][0], target)


def verifying_pass(bench: Bench) -> None:
    """A random model accepts hardly any draft, so both sides make about as many passes."""
    spec = bench.spec("Qwen/Qwen3-8B")
    work = bench.sized(Work(1, 8, 256, 512))
    pass_ms = []
    with (
        bench.start("rlmesh drafts", "ours.Generation", spec, [work], _DEPTH) as drafting,
        bench.start("rlmesh", "ours.Generation", spec, [work], 0) as plain,
    ):
        for side in (drafting, plain):
            side.call("run", work.warm_up, 0)
        for side in (drafting, plain):
            seconds_per_pass = [
                side.call("run", work, 1 + repeat).seconds / side.call("last_passes")
                for repeat in range(bench.repeats)
            ]
            pass_ms.append(1000 * min(seconds_per_pass))
    cost = pass_ms[0] / pass_ms[1]
    bench.report(
        f"A pass that verifies {_DEPTH} drafts, Qwen3-8B, {work}", "a plain pass",
        "{:.2f} ms | {:.2f} ms".format(*pass_ms), f"{cost:.2f} passes", f"{_MOST_PASS_COST}",
        cost <= _MOST_PASS_COST,
    )  # fmt: skip

"""The rows of the hybrid, windowed and latent models: generation, the update, and long episodes."""

from typing import Any, NamedTuple

from random_models import SHAPES, SMALL, SMALL_QWEN3_5

from benchmarks import comparisons
from benchmarks.bench import Bench
from benchmarks.work import Timing, Work

WORK = Work(16, 8, 1024, 512)
LONG = Work(1, 2, 8192, 40)
AT_ONCE = 8  # sequences in a micro-batch, which is one group

_SMALL_WINDOWS = SMALL | {
    "head_dim": 32,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
}
_SMALL_LATENT = SMALL | {
    "num_key_value_heads": SMALL["num_attention_heads"],
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 8,
    "moe_intermediate_size": 48,
}


class Model(NamedTuple):
    name: str
    generation_layers: int  # with which both sides fit an H100 together
    update_layers: int  # with which fp32 masters, gradients and moments fit it
    toy_sizes: dict[str, Any]  # for --tiny


MODELS = {
    "qwen3.5": Model("Qwen/Qwen3.5-4B", 32, 16, SMALL_QWEN3_5),
    "gpt-oss": Model("openai/gpt-oss-20b", 12, 2, _SMALL_WINDOWS | {"num_local_experts": 8}),
    "glm": Model("zai-org/GLM-4.7-Flash", 12, 4, _SMALL_LATENT),
    "gemma": Model("google/gemma-3-4b-it", 34, 18, _SMALL_WINDOWS),
}


def family(bench: Bench, model: Model) -> None:
    """Compare generation with stock vLLM's."""
    spec = bench.spec(model.name, model.generation_layers, SHAPES[model.name] | model.toy_sizes)
    comparisons.compare_generation(bench, model.name, spec, {WORK: 1.0}, peers=["vllm"])


def family_update(bench: Bench, model: Model) -> None:
    """Compare the update with transformers', and train on long episodes."""
    spec = bench.spec(model.name, model.update_layers, SHAPES[model.name] | model.toy_sizes)
    work = bench.sized(WORK)
    long = bench.sized(LONG)
    floor = bench.ceilings.update_seconds(spec, work)
    title = f"{model.name.split('/')[1]}, {len(spec.layers)} layers"
    with bench.start("rlmesh", "ours.Generation", spec, [work, long]) as generator:
        batch = generator.call("sample", work)
        long_batch = generator.call("sample", long)
    with bench.start("rlmesh", "ours.Update", spec, long.context) as trainer:
        ours = bench.time_update(trainer, work, batch, AT_ONCE)
        trainer.call("run", long, long_batch, long.samples)  # which fails on any gap
    bench.report(f"Training, {title}, {long}", "", "gap 0.0 | ", "")

    def time_transformers() -> tuple[Timing, int]:
        with bench.start("transformers", "peers.Transformers", spec, work.context) as peer:
            at_once = peer.call("most_at_once", work, batch, AT_ONCE)
            return bench.time_update(peer, work, batch, at_once), at_once

    label = f"Update, {title}, {work}, {AT_ONCE} at once"
    if measured := bench.of_peer("transformers", time_transformers):
        theirs, at_once = measured
        against = f"transformers, {at_once} at once"
        bench.race(label, against, ours.seconds, theirs.seconds, 1.5, floor)
    else:
        bench.race(label, "", ours.seconds, None, floor=floor)

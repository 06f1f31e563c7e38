"""Qwen3, its mixture of experts, and Qwen3-VL: a norm on each query and key head."""

from dataclasses import replace

from rlmesh.kernels.router import Routing
from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    head_dim,
    layer_spec,
    layer_windows,
    mlp_spec,
    model_spec,
    sliding_window,
)
from rlmesh.models.layers.moe import MoESpec
from rlmesh.models.spec import ModelSpec, VisionSpec


def _dense(source: Source, windows: list[int]) -> ModelSpec:
    layers = []
    for window in windows:
        attention = attention_spec(source, window=window, qk_norm_eps=source.config.rms_norm_eps)
        layers.append(layer_spec(source, attention, mlp_spec(source)))
    return model_spec(source, layers)


def qwen3(source: Source) -> ModelSpec:
    return _dense(source, layer_windows(source))


def qwen3_moe(source: Source) -> ModelSpec:
    config = source.config
    dense = _dense(source, [sliding_window(source)] * config.num_hidden_layers)
    moe = MoESpec(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.num_experts,
        routing=Routing(
            experts_per_token=config.num_experts_per_tok, normalize=config.norm_topk_prob
        ),
        fused_routing=False,
    )
    layers = [
        replace(layer, mlp=moe) if has_experts(source, index) else layer
        for index, layer in enumerate(dense.layers)
    ]
    return replace(dense, layers=tuple(layers))


def has_experts(source: Source, index: int) -> bool:
    """Tell whether this layer of Qwen3-MoE or Qwen3-Next has experts, and not a dense MLP."""
    config = source.config
    step = config.decoder_sparse_step
    if step < 1:
        raise source.unsupported("decoder_sparse_step", step, "it must be positive")
    is_sparse = (index + 1) % step == 0
    return is_sparse and config.num_experts > 0 and index not in config.mlp_only_layers


def qwen3_vl(source: Source) -> ModelSpec:
    vision = qwen_vision(source, head_dim(source.config) // 2, default_sections=[24, 20, 20])
    text = _dense(source, [0] * source.config.num_hidden_layers)
    return replace(text, prefix="model.language_model", vision=vision)


def qwen_vision(source: Source, num_frequencies: int, default_sections: list[int]) -> VisionSpec:
    # Interleaved M-RoPE: the frequencies take time, height and width in turn, until height and
    # width have filled their sections. The rest take time.
    sections = source.config.rope_parameters.get("mrope_section", default_sections)
    axes = (n % 3 if n // 3 < sections[n % 3] else 0 for n in range(num_frequencies))
    mergers = ("model.visual.merger.", "model.visual.deepstack_merger_list.")
    return VisionSpec(tower="model.visual.", projector=mergers, mrope_axes=tuple(axes))


FAMILIES = {
    "qwen3": Family("Qwen3ForCausalLM", qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen3_moe),
    "qwen3_vl": Family("Qwen3VLForConditionalGeneration", qwen3_vl, "qwen3_vl_text"),
}

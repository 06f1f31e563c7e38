"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rlmesh.kernels.delta_net.types import DeltaNetHeads
from rlmesh.kernels.router import Routing
from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_spec,
    mlp_spec,
    model_spec,
    norm_spec,
    rope_spec,
)
from rlmesh.models.families.qwen3 import has_experts, qwen_vision
from rlmesh.models.layers.block import BlockSpec
from rlmesh.models.layers.experts import STACKED_NAMES
from rlmesh.models.layers.gated_delta_net import GatedDeltaNetSpec
from rlmesh.models.layers.mlp import MLPSpec
from rlmesh.models.layers.moe import MoESpec
from rlmesh.models.spec import ModelSpec


def qwen3_5(source: Source) -> ModelSpec:
    return _qwen3_5(source, mlp_spec(source))


def qwen3_5_moe(source: Source) -> ModelSpec:
    return _qwen3_5(source, replace(_moe(source), stacked_names=STACKED_NAMES))


def qwen3_next(source: Source) -> ModelSpec:
    config = source.config
    mlps: list[BlockSpec] = []
    for index in range(config.num_hidden_layers):
        if has_experts(source, index):
            mlps.append(_moe(source, normalize=config.norm_topk_prob))
        else:
            mlps.append(mlp_spec(source))
    return _hybrid(source, mlps, is_stored_by_head=True)


def _qwen3_5(source: Source, mlp: BlockSpec) -> ModelSpec:
    spec = _hybrid(source, [mlp] * source.config.num_hidden_layers, is_stored_by_head=False)
    spec = replace(spec, prefix="model.language_model")
    if source.config is source.full_config:
        # A text model that transformers has taken from a vision model is saved under its old names.
        return replace(spec, module_prefix="model", carried=(*spec.carried, r"model\.visual\."))
    num_frequencies = len(rope_spec(source, partial=True).frequencies)
    return replace(spec, vision=qwen_vision(source, num_frequencies, default_sections=[11, 11, 10]))


def _hybrid(source: Source, mlps: Sequence[BlockSpec], is_stored_by_head: bool) -> ModelSpec:
    config = source.config
    heads = DeltaNetHeads(
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
    )
    if heads.num_key_heads < 1 or heads.num_value_heads % heads.num_key_heads:
        hint = "it must divide linear_num_value_heads"
        raise source.unsupported("linear_num_key_heads", heads.num_key_heads, hint)
    if config.linear_conv_kernel_dim < 2:
        hint = "it must be at least 2"
        raise source.unsupported("linear_conv_kernel_dim", config.linear_conv_kernel_dim, hint)
    mixers = {
        "linear_attention": GatedDeltaNetSpec(
            hidden_size=config.hidden_size,
            heads=heads,
            conv_taps=config.linear_conv_kernel_dim,
            norm_eps=config.rms_norm_eps,
            is_stored_by_head=is_stored_by_head,
        ),
        "full_attention": attention_spec(
            source,
            rope=rope_spec(source, partial=True),
            window=0,
            qk_norm_eps=config.rms_norm_eps,
            qk_norm_offset=1.0,
            output_gate=True,
        ),
    }
    layers = []
    for layer_type, mlp in zip(config.layer_types, mlps, strict=True):
        if layer_type not in mixers:
            raise source.unsupported("layer_types", layer_type)
        layers.append(layer_spec(source, mixers[layer_type], mlp, offset=1.0))
    final_norm = norm_spec(source, "norm", offset=1.0)
    return model_spec(source, layers, final_norm=final_norm, carried=(r"mtp\.",))


def _moe(source: Source, normalize: bool = True) -> MoESpec:
    config = source.config
    shared = MLPSpec(
        name="shared_expert",
        hidden_size=config.hidden_size,
        intermediate_size=config.shared_expert_intermediate_size,
    )
    return MoESpec(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.num_experts,
        routing=Routing(experts_per_token=config.num_experts_per_tok, normalize=normalize),
        shared=shared,
        shared_gate_name="shared_expert_gate",
    )


def _family(
    architecture: str, read: Callable[[Source], ModelSpec], text_model_type: str | None = None
) -> Family:
    implemented = {
        "partial_rotary_factor": None,
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
    }
    return Family(architecture, read, text_model_type, implemented)


FAMILIES = {
    "qwen3_5": _family("Qwen3_5ForConditionalGeneration", qwen3_5, "qwen3_5_text"),
    "qwen3_5_text": _family("Qwen3_5ForCausalLM", qwen3_5),
    "qwen3_5_moe": _family("Qwen3_5MoeForConditionalGeneration", qwen3_5_moe, "qwen3_5_moe_text"),
    "qwen3_5_moe_text": _family("Qwen3_5MoeForCausalLM", qwen3_5_moe),
    "qwen3_next": _family("Qwen3NextForCausalLM", qwen3_next),
}

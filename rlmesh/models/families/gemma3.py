"""Gemma 3's text model: windows, two RoPE tables, GELU, and a norm on each side of a block."""

from dataclasses import replace

from rlmesh.kernels.swiglu import GELU_TANH
from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_windows,
    mlp_spec,
    model_spec,
    norm_spec,
    rope_spec,
)
from rlmesh.models.layers.decoder_layer import LayerSpec
from rlmesh.models.spec import ModelSpec

_NORM_OFFSET = 1.0  # every norm's weight is stored less one


def gemma3_text(source: Source) -> ModelSpec:
    config = source.config
    layers = []
    for layer_type, window in zip(config.layer_types, layer_windows(source), strict=True):
        attention = attention_spec(
            source,
            window=window,
            rope=rope_spec(source, layer_type),
            scale=config.query_pre_attn_scalar**-0.5,
            qk_norm_eps=config.rms_norm_eps,
            qk_norm_offset=_NORM_OFFSET,
        )
        layer = LayerSpec(
            mixer_norm=norm_spec(source, "input_layernorm", offset=_NORM_OFFSET),
            mixer=attention,
            mixer_post_norm=norm_spec(source, "post_attention_layernorm", offset=_NORM_OFFSET),
            mlp_norm=norm_spec(source, "pre_feedforward_layernorm", offset=_NORM_OFFSET),
            mlp=mlp_spec(source, activation=GELU_TANH),
            mlp_post_norm=norm_spec(source, "post_feedforward_layernorm", offset=_NORM_OFFSET),
        )
        layers.append(layer)
    return model_spec(
        source,
        layers,
        final_norm=norm_spec(source, "norm", offset=_NORM_OFFSET),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


def gemma3(source: Source) -> ModelSpec:
    cap = source.config.final_logit_softcapping
    if cap is not None:
        hint = "transformers applies it only in a gemma3_text model"
        raise source.unsupported("final_logit_softcapping", cap, hint)
    return replace(
        gemma3_text(source),
        prefix="language_model.model",
        module_prefix="model.language_model",
        text_side_of="gemma3",
        lm_head_name="language_model.lm_head.weight",
        carried=(r"(model\.)?(vision_tower|multi_modal_projector)\.",),
    )


_IMPLEMENTED = {
    "hidden_act": None,  # transformers reads only hidden_activation
    "hidden_activation": ("gelu_pytorch_tanh",),
    "attn_logit_softcapping": (),
    "use_bidirectional_attention": (False,),
}
FAMILIES = {
    "gemma3": Family("Gemma3ForConditionalGeneration", gemma3, "gemma3_text", _IMPLEMENTED),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma3_text, implemented=_IMPLEMENTED),
}

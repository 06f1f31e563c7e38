"""Phi-3, Phi-3.5 and Phi-4: projections that are stored fused, partial RoPE, and LongRoPE."""

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_spec,
    mlp_spec,
    model_spec,
    rope_spec,
    sliding_window,
)
from rlmesh.models.layers.block import RopeSpec
from rlmesh.models.layers.decoder_layer import LayerSpec
from rlmesh.models.spec import LongContext, ModelSpec


def _layers(source: Source, rope: RopeSpec) -> tuple[LayerSpec, ...]:
    attention = attention_spec(
        source,
        rope=rope,
        window=sliding_window(source),
        qkv_bias=False,
        out_bias=False,
        is_stored_fused=True,
    )
    layer = layer_spec(source, attention, mlp_spec(source, is_stored_fused=True))
    return (layer,) * source.config.num_hidden_layers


def _long_rope(source: Source, length: int) -> RopeSpec:
    """Return the table that transformers uses for a sequence of this length."""
    frequencies, scale = ROPE_INIT_FUNCTIONS["longrope"](source.config, seq_len=length)
    return RopeSpec(tuple(frequencies.tolist()), scale)


def phi3(source: Source) -> ModelSpec:
    rope = source.config.rope_parameters
    if rope["rope_type"] != "longrope":
        return model_spec(source, _layers(source, rope_spec(source, partial=True)))
    threshold = rope["original_max_position_embeddings"]
    short_layers = _layers(source, _long_rope(source, threshold))
    long_layers = _layers(source, _long_rope(source, threshold + 1))
    return model_spec(source, short_layers, long_context=LongContext(threshold, long_layers))


_IMPLEMENTED = {
    "auto_map": None,  # the published configs name code that transformers has since taken in
    "partial_rotary_factor": None,
    "resid_pdrop": (0,),
    "embd_pdrop": (0,),
}
FAMILIES = {"phi3": Family("Phi3ForCausalLM", phi3, implemented=_IMPLEMENTED)}

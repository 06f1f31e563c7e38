"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, with the experts that GLM-4.5 has too."""

from transformers.modeling_rope_utils import yarn_apply_mscale

from rlmesh.models.families.common import Family, Source, head_dim, rope_spec
from rlmesh.models.families.glm4_moe import sigmoid_moe_model
from rlmesh.models.layers.latent_attention import LatentAttentionSpec
from rlmesh.models.spec import ModelSpec

_LATENT_NORM_EPS = 1e-6  # whatever `rms_norm_eps` says, as in transformers
# The widest that the attention kernels hold in shared memory.
_MAX_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_head_dim": 512, "v_head_dim": 512}

# DeepSeek's configs point to code of their own, which is never run. It reads the other keys here,
# where transformers assumes these values.
_IMPLEMENTED = {
    "auto_map": None,
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
}


def deepseek_v3(source: Source) -> ModelSpec:
    config = source.config
    indices = range(config.num_hidden_layers)
    has_experts = [index >= config.first_k_dense_replace for index in indices]
    return sigmoid_moe_model(source, _attention(source), has_experts)


def glm4_moe_lite(source: Source) -> ModelSpec:
    config = source.config
    # transformers allows a list that is longer than the model, and ignores the rest.
    kinds = config.mlp_layer_types[: config.num_hidden_layers]
    if len(kinds) < config.num_hidden_layers:
        raise source.unsupported("mlp_layer_types", kinds, "list every layer")
    has_experts = [kind == "sparse" for kind in kinds]
    return sigmoid_moe_model(source, _attention(source), has_experts)


def _attention(source: Source) -> LatentAttentionSpec:
    config = source.config
    for key, limit in _MAX_SIZES.items():
        size = getattr(config, key)
        if not 0 < (size or 0) <= limit:
            raise source.unsupported(key, size, f"it must be from 1 to {limit}")
    if config.qk_rope_head_dim % 2 or config.qk_rope_head_dim != head_dim(config):
        hint = "it must be even, and equal to any head_dim"
        raise source.unsupported("qk_rope_head_dim", config.qk_rope_head_dim, hint)
    if config.num_key_value_heads != config.num_attention_heads:
        hint = "it must equal num_attention_heads"
        raise source.unsupported("num_key_value_heads", config.num_key_value_heads, hint)
    return LatentAttentionSpec(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        scale=yarn_apply_mscale(config.rope_parameters, config.qk_head_dim**-0.5),
        rope=rope_spec(source),
        rope_interleaved=bool(config.rope_interleave),
        norm_eps=_LATENT_NORM_EPS,
        bias=config.attention_bias,
    )


FAMILIES = {
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek_v3, implemented=_IMPLEMENTED),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM", glm4_moe_lite, implemented=_IMPLEMENTED),
}

"""A small shape of each family, for tests/test_families.py. Keep each family's lines together."""

from scripts.random_models import SMALL, SMALL_QWEN3_5_TEXT, SMALL_QWEN3_MOE

WINDOW = 40  # between the sizes of a page and of a key block, and no multiple of either
SHAPES = {}

# Qwen3

SHAPES["qwen3-moe-one-kv-head"] = SMALL_QWEN3_MOE | {"num_key_value_heads": 1}

# Mistral, Phi-3, SmolLM3 and OLMo 3

SHAPES["qwen2-window"] = SMALL | {
    "model_type": "qwen2",
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "max_window_layers": 1,
}
SHAPES["mistral"] = SMALL | {"model_type": "mistral", "sliding_window": WINDOW}
SHAPES["phi3"] = SMALL | {
    "model_type": "phi3",
    "original_max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5],
        "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    },
}
SHAPES["smollm3"] = SMALL | {"model_type": "smollm3", "no_rope_layer_interval": 2}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
SHAPES["olmo3"] = (
    SMALL
    | _ALTERNATING
    | {
        "model_type": "olmo3",
        "num_attention_heads": 4,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    }
)

# Gemma

_GEMMA3 = (
    SMALL
    | _ALTERNATING
    | {
        "model_type": "gemma3_text",
        "num_attention_heads": 4,
        "head_dim": 32,
        "query_pre_attn_scalar": 200,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
)
_SMALL_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
SHAPES["gemma3"] = {
    "model_type": "gemma3",
    "text_config": _GEMMA3,
    "vision_config": _SMALL_TOWER | {"image_size": 28},
    "mm_tokens_per_image": 4,
}
_GEMMA4 = (
    SMALL
    | _ALTERNATING
    | {
        "model_type": "gemma4_text",
        "num_attention_heads": 4,
        "head_dim": 16,
        "global_head_dim": 32,
        "final_logit_softcapping": 3.0,
    }
)
SHAPES["gemma4-shared-keys"] = {
    "model_type": "gemma4",
    "text_config": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": _ALTERNATING["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "pad_token_id": 300,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 1100,  # so it is sharded unlike the main table
    },
    "vision_config": _SMALL_TOWER | {"position_embedding_size": 4, "use_clipped_linears": True},
}
SHAPES["gemma4-moe"] = _GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 48,
}

# Qwen3.5 and Qwen3-Next

_QWEN3_5_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 32,
}
SHAPES["qwen3.5-text"] = SMALL_QWEN3_5_TEXT
SHAPES["qwen3.5-moe-text"] = (
    SMALL_QWEN3_5_TEXT | _QWEN3_5_EXPERTS | {"model_type": "qwen3_5_moe_text"}
)
SHAPES["qwen3-next"] = {
    **SMALL_QWEN3_5_TEXT,
    **_QWEN3_5_EXPERTS,
    "model_type": "qwen3_next",
    "mlp_only_layers": [1],
    "norm_topk_prob": False,
    "linear_conv_kernel_dim": 3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}

# GLM-4.5 and gpt-oss

SHAPES["glm4-moe"] = SMALL | {
    "model_type": "glm4_moe",
    "head_dim": 32,
    "num_attention_heads": 4,
    "attention_bias": True,
    "use_qk_norm": True,
    "moe_intermediate_size": 48,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
}
SHAPES["gpt-oss"] = SMALL | {
    "model_type": "gpt_oss",
    "head_dim": 16,
    "num_attention_heads": 8,
    "sliding_window": WINDOW,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,  # which these weights often exceed
    "max_position_embeddings": 131_072,
}

# DeepSeek-V3 and GLM-4.7-Flash

_LATENT = SMALL | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 40,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
}
SHAPES["glm4-moe-lite"] = _LATENT | {
    "model_type": "glm4_moe_lite",
    "q_lora_rank": 56,
    "v_head_dim": 32,
}
SHAPES["deepseek-v3"] = _LATENT | {
    "model_type": "deepseek_v3",
    "q_lora_rank": None,
    "v_head_dim": 16,
    "attention_bias": True,
    "rope_interleave": False,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 100.0,
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "mscale": 0.8,
        "mscale_all_dim": 1.0,
    },
}

"""A small shape of each family, for tests/test_families.py. Keep each family's lines together."""

from scripts.random_models import SMALL, SMALL_QWEN3_MOE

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

# Gemma

# Qwen3.5 and Qwen3-Next

# GLM-4.5 and gpt-oss

SHAPES["glm4-moe"] = SMALL | {
    "model_type": "glm4_moe",
    "head_dim": 32,
    "num_attention_heads": 4,
    "partial_rotary_factor": 1.0,
    "attention_bias": True,
    "use_qk_norm": True,
    "moe_intermediate_size": 48,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
}

# DeepSeek-V3 and GLM-4.7-Flash

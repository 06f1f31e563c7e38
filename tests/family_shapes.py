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

# DeepSeek-V3 and GLM-4.7-Flash

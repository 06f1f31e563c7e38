"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_spec,
    mlp_spec,
    model_spec,
)
from rlmesh.models.spec import ModelSpec


def qwen2(source: Source) -> ModelSpec:
    attention = attention_spec(source, qkv_bias=True, out_bias=False)
    layer = layer_spec(source, attention, mlp_spec(source))
    return model_spec(source, [layer] * source.config.num_hidden_layers)


FAMILIES = {"qwen2": Family("Qwen2ForCausalLM", qwen2)}

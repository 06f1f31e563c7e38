"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_spec,
    layer_windows,
    mlp_spec,
    model_spec,
)
from rlmesh.models.spec import ModelSpec


def qwen2(source: Source) -> ModelSpec:
    layers = []
    for window in layer_windows(source):
        attention = attention_spec(source, window=window, qkv_bias=True, out_bias=False)
        layers.append(layer_spec(source, attention, mlp_spec(source)))
    return model_spec(source, layers)


FAMILIES = {"qwen2": Family("Qwen2ForCausalLM", qwen2)}

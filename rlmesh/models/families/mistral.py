"""Mistral: Llama without biases, and with one window for all layers, or Ministral's for some."""

from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_spec,
    layer_windows,
    mlp_spec,
    model_spec,
    sliding_window,
)
from rlmesh.models.spec import ModelSpec


def _with_windows(source: Source, windows: list[int]) -> ModelSpec:
    layers = []
    for window in windows:
        attention = attention_spec(source, window=window, qkv_bias=False, out_bias=False)
        layers.append(layer_spec(source, attention, mlp_spec(source)))
    return model_spec(source, layers)


def mistral(source: Source) -> ModelSpec:
    return _with_windows(source, [sliding_window(source)] * source.config.num_hidden_layers)


def ministral(source: Source) -> ModelSpec:
    return _with_windows(source, layer_windows(source))


FAMILIES = {
    "mistral": Family("MistralForCausalLM", mistral),
    # transformers also reads a mistral config that has layer_types as this.
    "ministral": Family("MinistralForCausalLM", ministral),
}

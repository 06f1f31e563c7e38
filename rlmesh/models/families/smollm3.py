"""SmolLM3: Llama in which some layers have no RoPE."""

from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_spec,
    layer_windows,
    mlp_spec,
    model_spec,
    rope_spec,
)
from rlmesh.models.spec import ModelSpec


def smollm3(source: Source) -> ModelSpec:
    config = source.config
    if len(config.no_rope_layers) < config.num_hidden_layers:
        raise source.unsupported("no_rope_layers", config.no_rope_layers, "list every layer")
    layers = []
    for index, window in enumerate(layer_windows(source)):
        # In spite of its name, `no_rope_layers` has a 1 for each layer that has RoPE.
        rope = rope_spec(source) if config.no_rope_layers[index] else None
        attention = attention_spec(source, window=window, rope=rope)
        layers.append(layer_spec(source, attention, mlp_spec(source, bias=config.mlp_bias)))
    return model_spec(source, layers)


FAMILIES = {"smollm3": Family("SmolLM3ForCausalLM", smollm3)}

"""Llama, and SmolVLM, whose text model is one."""

from dataclasses import replace

from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_spec,
    mlp_spec,
    model_spec,
)
from rlmesh.models.spec import ModelSpec, VisionSpec


def llama(source: Source) -> ModelSpec:
    mlp = mlp_spec(source, bias=source.config.mlp_bias)
    layer = layer_spec(source, attention_spec(source), mlp)
    return model_spec(source, [layer] * source.config.num_hidden_layers)


def smolvlm(source: Source) -> ModelSpec:
    vision = VisionSpec(tower="model.vision_model.", projector=("model.connector.",))
    return replace(llama(source), prefix="model.text_model", vision=vision)


FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama),
    "idefics3": Family("Idefics3ForConditionalGeneration", smolvlm, "llama"),
}

"""Granite MoE: stacked experts, and multipliers on the embeddings, the blocks and the logits."""

from rlmesh.kernels.router import Routing
from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_spec,
    model_spec,
    norm_spec,
)
from rlmesh.models.layers.moe import MoESpec
from rlmesh.models.spec import ModelSpec


def granite_moe(source: Source) -> ModelSpec:
    config = source.config
    moe = MoESpec(
        name="block_sparse_moe",
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_experts=config.num_local_experts,
        routing=Routing(experts_per_token=config.num_experts_per_tok),
        fused_routing=False,
        router_name="router.layer",
        stacked_names=("input_linear.weight", "output_linear.weight"),
    )
    attention = attention_spec(source, scale=config.attention_multiplier)
    layer = layer_spec(source, attention, moe, residual_scale=config.residual_multiplier)
    return model_spec(
        source,
        [layer] * config.num_hidden_layers,
        final_norm=norm_spec(source, "norm", residual_scale=config.residual_multiplier),
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


FAMILIES = {"granitemoe": Family("GraniteMoeForCausalLM", granite_moe)}

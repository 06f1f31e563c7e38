"""GLM-4.5 and its successors: partial RoPE, and DeepSeek-V3's experts after some dense layers."""

from rlmesh.kernels.router import Routing
from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_spec,
    mlp_spec,
    model_spec,
    rope_spec,
)
from rlmesh.models.layers.block import BlockSpec
from rlmesh.models.layers.moe import SCORE_BIAS_NAME, MoESpec
from rlmesh.models.spec import ModelSpec


def glm4_moe(source: Source) -> ModelSpec:
    config = source.config
    qk_norm_eps = config.rms_norm_eps if config.use_qk_norm else None
    rope = rope_spec(source, partial=True)
    attention = attention_spec(source, rope=rope, qk_norm_eps=qk_norm_eps, out_bias=False)
    indices = range(config.num_hidden_layers)
    return sigmoid_moe_model(
        source, attention, [index >= config.first_k_dense_replace for index in indices]
    )


def sigmoid_moe_model(source: Source, attention: BlockSpec, has_experts: list[bool]) -> ModelSpec:
    """Return a model whose layers have either DeepSeek-V3's experts or a dense MLP.

    The routers' biases are not trained. Nor are the layers after the last, which are for MTP.
    """
    config = source.config
    mlps = [_moe(source) if is_moe else mlp_spec(source) for is_moe in has_experts]
    layers = [layer_spec(source, attention, mlp) for mlp in mlps]
    num_mtp_layers = max(getattr(config, "num_nextn_predict_layers", None) or 0, 1)
    mtp_layers = range(len(layers), len(layers) + num_mtp_layers)
    carried = [rf"model\.layers\.{index}\." for index in mtp_layers]
    if not config.n_shared_experts:
        carried.append(r".*\.shared_experts\.")  # transformers saves empty tensors for them
    return model_spec(source, layers, carried=(rf".*\.{SCORE_BIAS_NAME}$", *carried))


def _moe(source: Source) -> MoESpec:
    config = source.config
    shared = None
    if config.n_shared_experts:
        size = config.moe_intermediate_size * config.n_shared_experts
        shared = mlp_spec(source, name="shared_experts", intermediate_size=size)
    return MoESpec(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.n_routed_experts,
        routing=_routing(source),
        fp32_logits=True,
        shared=shared,
    )


def _routing(source: Source) -> Routing:
    config = source.config
    num_groups = config.n_group or 1
    groups_per_token = config.topk_group or num_groups
    group_size, leftover = divmod(config.n_routed_experts, num_groups)
    if leftover or group_size < 2:
        hint = "it must divide the experts into groups of 2 or more"
        raise source.unsupported("n_group", num_groups, hint)
    if groups_per_token > num_groups or groups_per_token * group_size < config.num_experts_per_tok:
        hint = "it must be at most n_group, and those groups must hold num_experts_per_tok experts"
        raise source.unsupported("topk_group", groups_per_token, hint)
    return Routing(
        experts_per_token=config.num_experts_per_tok,
        scoring="sigmoid",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        num_groups=num_groups,
        groups_per_token=groups_per_token,
    )


FAMILIES = {
    "glm4_moe": Family("Glm4MoeForCausalLM", glm4_moe, implemented={"partial_rotary_factor": None})
}

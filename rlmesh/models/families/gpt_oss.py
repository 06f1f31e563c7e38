"""gpt-oss: attention with sinks and alternating windows, and biased, clamped experts."""

from rlmesh.kernels.router import Routing
from rlmesh.kernels.swiglu import Activation
from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_spec,
    layer_windows,
    model_spec,
)
from rlmesh.models.layers.experts import STACKED_NAMES
from rlmesh.models.layers.moe import MoESpec
from rlmesh.models.spec import ModelSpec


def gpt_oss(source: Source) -> ModelSpec:
    config = source.config
    moe = MoESpec(
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_experts=config.num_local_experts,
        routing=Routing(experts_per_token=config.num_experts_per_tok),
        router_name="router",
        router_bias=True,
        fp32_logits=True,  # in bf16, as transformers has them, close experts often tie
        activation=Activation("clamped", config.swiglu_alpha, config.swiglu_limit),
        bias=True,
        stacked_names=STACKED_NAMES,
        transposed=True,
    )
    layers = [
        layer_spec(source, attention_spec(source, window=window, sinks=True), moe)
        for window in layer_windows(source)
    ]
    return model_spec(source, layers)


FAMILIES = {"gpt_oss": Family("GptOssForCausalLM", gpt_oss, reads_mxfp4=True)}

"""Gemma 4's text model: Gemma 3's layers, with shared keys, embeddings and experts added.

The last layers may use the keys and values of earlier ones. Each layer may mix in an embedding of
its own, and may have experts beside its MLP.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from rlmesh.kernels.ordered import gather_rows
from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rope import QKNorm
from rlmesh.kernels.rounding import cast_weight
from rlmesh.kernels.router import Routing
from rlmesh.kernels.swiglu import GELU_TANH
from rlmesh.models.families.common import (
    Family,
    Source,
    attention_spec,
    layer_windows,
    mlp_spec,
    model_spec,
    norm_spec,
    rope_spec,
)
from rlmesh.models.layers.attention import Attention, AttentionSpec
from rlmesh.models.layers.block import Block, BlockSpec, ForwardContext
from rlmesh.models.layers.decoder_layer import DecoderLayer, LayerSpec
from rlmesh.models.layers.embeddings import LayerEmbeddingsSpec
from rlmesh.models.layers.experts import STACKED_NAMES
from rlmesh.models.layers.linear import Linear
from rlmesh.models.layers.locations import Location, replicated
from rlmesh.models.layers.moe import MixtureOfExperts, MoESpec
from rlmesh.models.layers.norm import NormSpec, RMSNorm
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.sharded_tensor import ShardSpec
from rlmesh.parallel.sharding import Ranks


@dataclass(frozen=True, kw_only=True)
class Gemma4AttentionSpec(AttentionSpec):
    # How many of q_proj, k_proj and v_proj it has. Without v_proj, the values are made from k_proj.
    # Without either, the keys and values are an earlier layer's.
    num_projections: int

    def build(self, kernels: Kernels, ranks: Ranks) -> "Gemma4Attention":
        return Gemma4Attention(self, kernels, ranks)

    def num_parameters(self, active_only: bool) -> int:
        num_heads = 2 * self.num_heads + (self.num_projections - 1) * self.num_kv_heads
        return num_heads * self.head_dim * self.hidden_size


class Gemma4Attention(Attention):
    """Attention that also normalises its values."""

    spec: Gemma4AttentionSpec

    def __init__(self, spec: Gemma4AttentionSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__(spec, kernels, ranks)
        if spec.num_projections == 1:
            self.cache = None
            self.qk_norm = nn.Parameter(torch.empty(1, spec.head_dim))  # it has no k_norm

    def attend(
        self, x: Tensor, fp8_x: Quantized | None, context: ForwardContext, shared: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the block's output, and the keys and values that it used: `shared`, if any."""
        q, k, v = self._rotate(self._project(x, fp8_x), context)
        if shared:
            k, v = shared
        return self._attend(q, k, v, context), [k, v]

    def _qkv_shards(self) -> list[ShardSpec]:
        return super()._qkv_shards()[: self.spec.num_projections]

    def _project(self, x: Tensor, fp8_x: Quantized | None) -> Tensor:
        heads = super()._project(x, fp8_x)
        if self.spec.num_projections == 2:
            return torch.cat([heads, heads[:, self.num_heads :]], dim=1)
        return heads

    def _head_norm(self) -> QKNorm:
        norm = super()._head_norm()
        assert norm is not None
        weight = cast_weight(norm.weight, self.kernels.dtype)
        return norm._replace(weight=weight.expand(2, -1).contiguous(), values=True)


@dataclass(frozen=True, kw_only=True)
class Gemma4MoESpec(MoESpec):
    norm_eps: float

    def build(self, kernels: Kernels, ranks: Ranks) -> "Gemma4MoE":
        return Gemma4MoE(self, kernels, ranks)


class Gemma4MoE(MixtureOfExperts):
    """Experts beside a dense MLP. They and their router each normalise the residual stream."""

    spec: Gemma4MoESpec

    def __init__(self, spec: Gemma4MoESpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__(spec, kernels, ranks)

        def norm(name: str) -> RMSNorm:
            norm_spec = NormSpec(name=name, size=spec.hidden_size, eps=spec.norm_eps)
            return RMSNorm(norm_spec, kernels, ranks.tp)

        self.input_norm = norm("pre_feedforward_layernorm_2")
        self.output_norm = norm("post_feedforward_layernorm_2")
        self.dense_norm = norm("post_feedforward_layernorm_1")  # of the dense MLP's output
        self.router_scale = nn.Parameter(torch.empty(spec.hidden_size))
        self.expert_scales = nn.Parameter(torch.empty(spec.num_experts))

    def forward(self, x: Tensor, fp8_x: Quantized | None, context: ForwardContext) -> Tensor:
        """Return the experts' normalised output for the residual stream x [T, D]."""
        spec = self.spec
        router_scale = cast_weight(self.router_scale, x.dtype).float() * spec.hidden_size**-0.5
        router_input = self.kernels.rms_norm(x, router_scale, spec.norm_eps)
        weights, expert_ids = self._route(router_input)
        expert_scales = cast_weight(self.expert_scales, x.dtype).to(weights.dtype)
        weights = weights * gather_rows(expert_scales[:, None], expert_ids)[..., 0]
        out = self.run_experts(self.input_norm.normalize(x), weights, expert_ids, context)
        return self.output_norm.normalize(out)

    def locations(self) -> Iterator[Location]:
        yield from super().locations()
        yield replicated("router.scale", self.router_scale, self.tp)
        yield replicated("router.per_expert_scale", self.expert_scales, self.tp)
        for norm in (self.input_norm, self.output_norm, self.dense_norm):
            yield from norm.locations()

    def activation_bytes_per_token(self) -> int:
        return super().activation_bytes_per_token() + 10 * self.spec.hidden_size


@dataclass(frozen=True, kw_only=True)
class EmbeddingGateSpec(BlockSpec):
    size: int  # of the layer's own embedding
    norm_eps: float

    def build(self, kernels: Kernels, ranks: Ranks) -> "EmbeddingGate":
        return EmbeddingGate(self, kernels, ranks)

    def sharded_sizes(self) -> dict[str, int]:
        return {"hidden_size": self.hidden_size, "hidden_size_per_layer_input": self.size}

    def num_parameters(self, active_only: bool) -> int:
        return 2 * self.size * self.hidden_size


class EmbeddingGate(Block):
    """A gated MLP in which the layer's own embedding of the token takes the place of `up`."""

    def __init__(self, spec: EmbeddingGateSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        tp = ranks.tp
        self.spec = spec
        self.kernels = kernels
        self.tp = tp
        self.gate = Linear(spec.hidden_size, [ShardSpec.split(spec.size, tp)], False, kernels, tp)
        self.down = Linear(spec.size, [ShardSpec.split(spec.hidden_size, tp)], False, kernels, tp)
        norm = NormSpec(name="post_per_layer_input_norm", size=spec.hidden_size, eps=spec.norm_eps)
        self.norm = RMSNorm(norm, kernels, tp)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:  # type: ignore[override]
        """Return the output for the residual stream x [T, D] and the embedding [T, size]."""
        gate = self.tp.all_gather_columns(self.gate(x))
        gated = self.kernels.swiglu(torch.cat([gate, embedding], dim=1), None, GELU_TANH)
        return self.norm.normalize(self.tp.all_gather_columns(self.down(gated)))

    def locations(self) -> Iterator[Location]:
        yield from self.gate.locations("per_layer_input_gate")
        yield from self.down.locations("per_layer_projection")
        yield from self.norm.locations()

    def projections(self) -> list[Linear]:
        return [self.gate, self.down]

    def activation_bytes_per_token(self) -> int:
        return 4 * self.spec.hidden_size + 6 * self.spec.size


@dataclass(frozen=True, kw_only=True)
class Gemma4LayerSpec(LayerSpec):
    moe: Gemma4MoESpec | None
    embedding_gate: EmbeddingGateSpec | None
    embedding_name: str
    # What its keys and values are called as its inputs, or as its outputs, if they are either.
    kv_inputs: tuple[str, ...]
    kv_outputs: tuple[str, ...]

    @property
    def blocks(self) -> tuple[BlockSpec, ...]:
        return *super().blocks, *filter(None, [self.moe, self.embedding_gate])

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.kv_inputs, self.embedding_name) if self.embedding_gate else self.kv_inputs

    def build(self, kernels: Kernels, ranks: Ranks) -> "Gemma4Layer":
        return Gemma4Layer(self, kernels, ranks)


class Gemma4Layer(DecoderLayer):
    spec: Gemma4LayerSpec
    mixer: Gemma4Attention
    mixer_post_norm: RMSNorm
    mlp_post_norm: RMSNorm
    layer_scalar: Tensor  # [1]: multiplies the whole residual stream, and is never trained

    def __init__(self, spec: Gemma4LayerSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__(spec, kernels, ranks)
        self.tp = ranks.tp
        self.moe = spec.moe.build(kernels, ranks) if spec.moe else None
        gate = spec.embedding_gate
        self.embedding_gate = gate.build(kernels, ranks) if gate else None
        self.register_buffer("layer_scalar", torch.empty(1))

    @property
    def blocks(self) -> tuple[Block, ...]:
        return *super().blocks, *filter(None, [self.moe, self.embedding_gate])

    def locations(self) -> Iterator[Location]:
        yield from super().locations()
        for block in filter(None, [self.moe, self.embedding_gate]):
            yield from block.locations()  # their tensors lie directly in the layer
        yield replicated("layer_scalar", self.layer_scalar, self.tp)

    def _forward(
        self, hidden: Tensor, residual: Tensor, inputs: dict[str, Tensor], context: ForwardContext
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        spec = self.spec
        x, fp8_x, residual = self._block_input(self.mixer_norm, self.mixer, hidden, residual)
        shared = [inputs[name] for name in spec.kv_inputs]
        hidden, keys_and_values = self.mixer.attend(x, fp8_x, context, shared)
        hidden = self.mixer_post_norm.normalize(hidden)

        x, fp8_x, residual = self._block_input(self.mlp_norm, self.mlp, hidden, residual)
        hidden = self.mlp(x, fp8_x, context)
        if self.moe is not None:
            hidden = self.moe.dense_norm.normalize(hidden)
            hidden = hidden + self.moe(residual.to(hidden.dtype), None, context)
        residual = residual + self.mlp_post_norm.normalize(hidden)

        if self.embedding_gate is not None:
            embedding = inputs[spec.embedding_name]
            residual = residual + self.embedding_gate(residual.to(hidden.dtype), embedding)
        outputs = dict(zip(spec.kv_outputs, keys_and_values, strict=False))
        return torch.zeros_like(hidden), residual * self.layer_scalar, outputs


def _attention(source: Source, index: int, window: int) -> Gemma4AttentionSpec:
    config = source.config
    layer_type = config.layer_types[index]
    num_projections = 3
    if config.kv_sharing_modes[index] == "reuse":
        num_projections = 1
    elif config.attention_k_eq_v and layer_type == "full_attention":
        num_projections = 2
    source = replace(source, config=config.per_layer_config[index])  # which has its head sizes
    rope = rope_spec(source, layer_type)
    eps = config.rms_norm_eps
    attention = attention_spec(source, window=window, rope=rope, scale=1.0, qk_norm_eps=eps)
    return Gemma4AttentionSpec(**vars(attention), num_projections=num_projections)


def _moe(source: Source) -> Gemma4MoESpec | None:
    config = source.config
    if not config.enable_moe_block:
        return None
    return Gemma4MoESpec(
        name="experts",
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        num_experts=config.num_experts,
        routing=Routing(experts_per_token=config.top_k_experts),
        router_name="router.proj",
        activation=GELU_TANH,
        stacked_names=STACKED_NAMES,
        norm_eps=config.rms_norm_eps,
    )


def _layer(source: Source, index: int, window: int) -> Gemma4LayerSpec:
    config = source.config
    sharing = config.kv_sharing_modes[index]
    kv_names = (f"{config.layer_types[index]} keys", f"{config.layer_types[index]} values")
    intermediate_size = config.intermediate_size
    if config.use_double_wide_mlp and sharing == "reuse":
        intermediate_size *= 2
    gate = None
    if config.hidden_size_per_layer_input:
        gate = EmbeddingGateSpec(
            name="per_layer_input_gate",
            hidden_size=config.hidden_size,
            size=config.hidden_size_per_layer_input,
            norm_eps=config.rms_norm_eps,
        )
    return Gemma4LayerSpec(
        mixer_norm=norm_spec(source, "input_layernorm"),
        mixer=_attention(source, index, window),
        mixer_post_norm=norm_spec(source, "post_attention_layernorm"),
        mlp_norm=norm_spec(source, "pre_feedforward_layernorm"),
        mlp=mlp_spec(source, intermediate_size=intermediate_size, activation=GELU_TANH),
        mlp_post_norm=norm_spec(source, "post_feedforward_layernorm"),
        moe=_moe(source),
        embedding_gate=gate,
        embedding_name=f"embedding {index}",
        kv_inputs=kv_names if sharing == "reuse" else (),
        kv_outputs=kv_names if sharing == "store" else (),
    )


def _layer_embeddings(source: Source, names: tuple[str, ...]) -> LayerEmbeddingsSpec | None:
    config = source.config
    if not config.hidden_size_per_layer_input:
        return None
    vocab_size = config.vocab_size_per_layer_input
    if vocab_size < config.vocab_size:
        hint = "it must be at least vocab_size"
        raise source.unsupported("vocab_size_per_layer_input", vocab_size, hint)
    return LayerEmbeddingsSpec(
        names=names,
        vocab_size=vocab_size,
        hidden_size=config.hidden_size,
        size=config.hidden_size_per_layer_input,
        norm_eps=config.rms_norm_eps,
    )


def gemma4_text(source: Source) -> ModelSpec:
    config = source.config
    num_layers = config.num_hidden_layers
    num_shared = config.num_kv_shared_layers
    first_shared = num_layers - num_shared
    if first_shared < 0 or set(config.layer_types[:first_shared]) != set(config.layer_types):
        hint = "each type of layer needs an earlier one with keys of its own"
        raise source.unsupported("num_kv_shared_layers", num_shared, hint)
    layers = [_layer(source, index, window) for index, window in enumerate(layer_windows(source))]
    # The published folders still have keys and values for the layers that share another's.
    unused = [rf"{index}\.self_attn\.[kv]_" for index in range(first_shared, num_layers)]
    in_layers = "|".join([r"\d+\.layer_scalar", *unused])
    return model_spec(
        source,
        layers,
        layer_embeddings=_layer_embeddings(source, tuple(layer.embedding_name for layer in layers)),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        carried=(rf"model\.(language_model\.)?layers\.({in_layers})",),
    )


def gemma4(source: Source) -> ModelSpec:
    text = gemma4_text(source)
    towers = r"model\.(vision_tower|audio_tower|embed_vision|embed_audio)\."
    carried = (*text.carried, towers)
    return replace(text, prefix="model.language_model", carried=carried, text_side_of="gemma4")


_IMPLEMENTED = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "use_bidirectional_attention": ("vision",),  # among an image's tokens, of which there are none
}
FAMILIES = {
    "gemma4": Family("Gemma4ForConditionalGeneration", gemma4, "gemma4_text", _IMPLEMENTED),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4_text, implemented=_IMPLEMENTED),
}

"""OLMo 3: windows, norms after the blocks and not before, and a QK norm over all heads at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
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
from rlmesh.models.layers.decoder_layer import LayerSpec
from rlmesh.models.layers.locations import Location
from rlmesh.models.layers.norm import NormSpec, RMSNorm
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.columns import ColumnShards
from rlmesh.parallel.sharding import Ranks


@dataclass(frozen=True, kw_only=True)
class OlmoAttentionSpec(AttentionSpec):
    norm_eps: float

    def build(self, kernels: Kernels, ranks: Ranks) -> "OlmoAttention":
        return OlmoAttention(self, kernels, ranks)


class OlmoAttention(Attention):
    """Attention that normalises all of a token's queries together, and likewise its keys.

    Every TP rank gathers and normalises them all, so that the sum has one order on any layout.
    """

    def __init__(self, spec: OlmoAttentionSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__(spec, kernels, ranks)
        q_shard, k_shard, _ = self.qkv_proj.shards
        q_norm = NormSpec(name="q_norm", size=q_shard.total, eps=spec.norm_eps)
        k_norm = NormSpec(name="k_norm", size=k_shard.total, eps=spec.norm_eps)
        self.q_norm = RMSNorm(q_norm, kernels, ranks.tp)
        self.k_norm = RMSNorm(k_norm, kernels, ranks.tp)

    def locations(self) -> Iterator[Location]:
        yield from self.q_norm.locations()
        yield from self.k_norm.locations()
        yield from super().locations()

    def activation_bytes_per_token(self) -> int:
        gathered = 2 * (self.q_norm.spec.size + self.k_norm.spec.size)
        return super().activation_bytes_per_token() + gathered

    def _project(self, x: Tensor, fp8_x: Quantized | None) -> Tensor:
        q_shard, k_shard, v_shard = self.qkv_proj.shards
        qk, v = self.qkv_proj(x, fp8_x).split([q_shard.size + k_shard.size, v_shard.size], dim=1)
        columns = ColumnShards(self.tp, [q_shard, k_shard])
        q, k = columns.gather(qk).split([q_shard.total, k_shard.total], dim=1)
        qk = columns.own(torch.cat([self.q_norm.normalize(q), self.k_norm.normalize(k)], dim=1))
        return torch.cat([qk, v], dim=1).unflatten(1, (-1, self.spec.head_dim))


def olmo3(source: Source) -> ModelSpec:
    config = source.config
    layers = []
    for layer_type, window in zip(config.layer_types, layer_windows(source), strict=True):
        attention = attention_spec(source, window=window, rope=rope_spec(source, layer_type))
        layer = LayerSpec(
            mixer_norm=None,
            mixer=OlmoAttentionSpec(**vars(attention), norm_eps=config.rms_norm_eps),
            mixer_post_norm=norm_spec(source, "post_attention_layernorm"),
            mlp_norm=None,
            mlp=mlp_spec(source),
            mlp_post_norm=norm_spec(source, "post_feedforward_layernorm"),
        )
        layers.append(layer)
    return model_spec(source, layers)


FAMILIES = {"olmo3": Family("Olmo3ForCausalLM", olmo3)}

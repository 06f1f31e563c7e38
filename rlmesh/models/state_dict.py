"""A rank's weights as a sharded state dict: rows of Hugging Face's tensors, under their names.

These names are the same for every sharding, so loading, saving, exporting and weight sync all work
by copying the rows that two state dicts have in common.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from rlmesh.models.decoder import Decoder
from rlmesh.models.layers.experts import Experts
from rlmesh.models.layers.linear import Linear
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharded_tensor import ShardedTensor, ShardSpec, local_rows, overlap

LM_HEAD = "lm_head.weight"
_PEFT_NAMES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}


class _Location(NamedTuple):
    """Where in one of the decoder's parameters this rank's shard of a Hugging Face tensor lies.

    It is `parameter[row : row + shard.size]`, or `parameter[row, inner]` if `inner` is given.
    """

    name: str
    parameter: Tensor
    row: int
    shard: ShardSpec
    inner: slice | None = None


def sharded_state_dict(
    decoder: Decoder, select: Callable[[Tensor], Tensor | None] = lambda parameter: parameter
) -> dict[str, ShardedTensor]:
    """Return views of this rank's weights. FSDP may move them, so call again after a forward pass.

    `select` maps each parameter to the tensor to view in its place, such as its gradient. That has
    the parameter's local shape, or is None to leave the parameter out.
    """
    state_dict = {}
    for name, parameter, row, shard, inner in _locations(decoder):
        selected = select(parameter)
        if selected is None:
            continue
        local, _ = local_rows(selected)
        _, fsdp_rows = local_rows(parameter)
        if inner is not None:
            if row in fsdp_rows:
                view = local[row - fsdp_rows.start, inner]
                state_dict[name] = ShardedTensor(view, 0, shard.total, shard.copies)
            continue
        num_rows = min(shard.size, shard.total - shard.start)  # without the vocabulary's padding
        rows = overlap(fsdp_rows, range(row, row + num_rows))
        if rows:
            view = local[rows.start - fsdp_rows.start : rows.stop - fsdp_rows.start]
            start = shard.start + rows.start - row
            state_dict[name] = ShardedTensor(view, start, shard.total, shard.copies)
    return state_dict


def sharded_gradients(decoder: Decoder) -> dict[str, ShardedTensor]:
    """Return views of this rank's gradients, under their weights' names."""
    return sharded_state_dict(decoder, lambda parameter: parameter.grad)


def deduplicated(state_dict: dict[str, ShardedTensor]) -> dict[str, ShardedTensor]:
    """Drop the shards that an earlier rank has too, so that the ranks hold each element once."""
    return {name: shard for name, shard in state_dict.items() if shard.copies.rank == 0}


def trainable_only(
    state_dict: dict[str, ShardedTensor], spec: ModelSpec
) -> dict[str, ShardedTensor]:
    """Keep the weights that training changes."""

    def is_trainable(name: str) -> bool:
        if spec.lora_rank:
            return is_adapter(name)
        return spec.vision is None or not spec.vision.is_frozen(name)

    return {name: shard for name, shard in state_dict.items() if is_trainable(name)}


def is_adapter(name: str) -> bool:
    """Tell whether this is the name of a LoRA matrix."""
    return ".lora_" in name


def embedding_name(spec: ModelSpec) -> str:
    """Return the name of the input embedding in the model's folder."""
    return f"{spec.prefix}.embed_tokens.weight"


def _locations(decoder: Decoder) -> Iterator[_Location]:
    """Yield every tensor's location. The gradient's norm is summed in this order."""
    spec = decoder.spec
    tp = decoder.ranks.tp
    vocab_shard = decoder.vocab_shard._replace(total=spec.vocab_size)
    yield _Location(embedding_name(spec), decoder.embed_tokens, 0, vocab_shard)
    for index, layer in enumerate(decoder.layers):
        yield from _layer_locations(layer, f"{spec.prefix}.layers.{index}", spec, tp)
    yield _replicated(f"{spec.prefix}.norm.weight", decoder.norm.weight, tp)
    if decoder.untied_lm_head is not None:
        yield _Location(LM_HEAD, decoder.untied_lm_head, 0, vocab_shard)
    if decoder.vision is not None:
        for name, weight in decoder.vision.named_weights():
            yield _replicated(name, weight, tp)


def _replicated(name: str, parameter: Tensor, tp: RankGroup) -> _Location:
    return _Location(name, parameter, 0, ShardSpec.replicated(len(parameter), tp))


def _layer_locations(
    layer: Any, prefix: str, spec: ModelSpec, tp: RankGroup
) -> Iterator[_Location]:
    def linear(module: Linear, *names: str) -> Iterator[_Location]:
        return _linear_locations(module, [f"{prefix}.{name}" for name in names], tp)

    attention = layer.self_attn
    yield _replicated(f"{prefix}.input_layernorm.weight", layer.input_layernorm.weight, tp)
    if spec.qk_norm:
        shard = ShardSpec.replicated(spec.head_dim, tp)
        for row, norm in enumerate(["q_norm", "k_norm"]):
            name = f"{prefix}.self_attn.{norm}.weight"
            yield _Location(name, attention.qk_norm, row, shard, inner=slice(None))
    yield from linear(
        attention.qkv_proj, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    )
    yield from linear(attention.o_proj, "self_attn.o_proj")

    mlp = layer.mlp
    mlp_norm = layer.post_attention_layernorm
    yield _replicated(f"{prefix}.post_attention_layernorm.weight", mlp_norm.weight, tp)
    if not layer.is_moe:
        yield from linear(mlp.gate_up_proj, "mlp.gate_proj", "mlp.up_proj")
        yield from linear(mlp.down_proj, "mlp.down_proj")
    elif spec.stacked_experts:
        yield from linear(mlp.router, "block_sparse_moe.router.layer")
        yield from _stacked_expert_locations(mlp.experts, f"{prefix}.block_sparse_moe")
    else:
        yield from linear(mlp.router, "mlp.gate")
        yield from _expert_locations(mlp.experts, f"{prefix}.mlp.experts")


def _linear_locations(linear: Linear, names: list[str], tp: RankGroup) -> Iterator[_Location]:
    """Split each parameter of a fused linear layer into the projections that `names` lists."""
    for parameter_name, parameter in linear.named_parameters():
        suffix = _PEFT_NAMES.get(parameter_name, parameter_name)
        row = 0
        for name, shard in zip(names, linear.shards, strict=True):
            if parameter_name == "lora_a":
                shard = ShardSpec.replicated(len(parameter) // len(names), tp)
            yield _Location(f"{name}.{suffix}", parameter, row, shard)
            row += shard.size


def _stacked_expert_locations(experts: Experts, prefix: str) -> Iterator[_Location]:
    yield _Location(f"{prefix}.input_linear.weight", experts.gate_up_proj, 0, experts.shard)
    yield _Location(f"{prefix}.output_linear.weight", experts.down_proj, 0, experts.shard)


def _expert_locations(experts: Experts, prefix: str) -> Iterator[_Location]:
    gate_up = experts.gate_up_proj
    down = experts.down_proj
    num_experts, hidden_size, intermediate_size = down.shape
    up_shard = ShardSpec.replicated(intermediate_size)
    down_shard = ShardSpec.replicated(hidden_size)
    gate_rows = slice(intermediate_size)
    up_rows = slice(intermediate_size, None)
    for index in range(num_experts):
        name = f"{prefix}.{experts.shard.start + index}"
        yield _Location(f"{name}.gate_proj.weight", gate_up, index, up_shard, gate_rows)
        yield _Location(f"{name}.up_proj.weight", gate_up, index, up_shard, up_rows)
        yield _Location(f"{name}.down_proj.weight", down, index, down_shard, slice(None))

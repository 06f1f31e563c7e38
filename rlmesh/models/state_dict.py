"""What one rank holds, as rows of Hugging Face's tensors: the names that all shardings share."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from rlmesh.models.decoder import Decoder
from rlmesh.models.layers.experts import Experts
from rlmesh.models.layers.linear import Linear, Shard
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharded_tensor import ShardedTensor, local_rows, overlap

HEAD = "lm_head.weight"
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_LINEARS = {
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
    "mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
    "mlp.router": ["mlp.gate"],
}
_ADAPTERS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}  # as PEFT names them
_GRANITE_LINEARS = _LINEARS | {"mlp.router": ["block_sparse_moe.router.layer"]}


class _Place(NamedTuple):
    """A shard that lies in a parameter from row `row` on, or, given `inner`, inside that row."""

    name: str
    parameter: Tensor
    row: int
    shard: Shard
    inner: slice | None = None


def sharded_state_dict(
    decoder: Decoder, of: Callable[[Tensor], Tensor | None] = lambda parameter: parameter
) -> dict[str, ShardedTensor]:
    """Views of this rank's weights. FSDP may move those: take them anew after a forward pass.

    `of` gives something else in each parameter's local shape, such as its gradient, or None.
    """
    found = {}
    for name, parameter, row, shard, inner in _places(decoder):
        if (values := of(parameter)) is None:
            continue
        local, held = local_rows(values)[0], local_rows(parameter)[1]
        if inner is not None:
            if row in held:
                found[name] = ShardedTensor(
                    local[row - held.start, inner], 0, shard.total, shard.copies
                )
        elif rows := overlap(held, range(row, row + min(shard.size, shard.total - shard.start))):
            view = local[rows.start - held.start : rows.stop - held.start]
            found[name] = ShardedTensor(
                view, shard.start + rows.start - row, shard.total, shard.copies
            )
    return found


def sharded_gradients(decoder: Decoder) -> dict[str, ShardedTensor]:
    return sharded_state_dict(decoder, lambda parameter: parameter.grad)


def deduplicated(held: dict[str, ShardedTensor]) -> dict[str, ShardedTensor]:
    """Over all of a trainer's ranks, these hold every number exactly once."""
    return {name: piece for name, piece in held.items() if piece.copies.rank == 0}


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def trainable_only(held: dict[str, ShardedTensor], spec: ModelSpec) -> dict[str, ShardedTensor]:
    """Those that training changes."""
    if spec.lora_rank:
        return {name: piece for name, piece in held.items() if is_adapter(name)}
    return {n: piece for n, piece in held.items() if not (spec.vision and spec.vision.is_frozen(n))}


def embedding_name(spec: ModelSpec) -> str:
    return f"{spec.prefix}.embed_tokens.weight"


def _places(decoder: Decoder) -> Iterator[_Place]:
    spec, tp = decoder.spec, decoder.ranks.tp
    vocab, norm = (
        decoder.vocab_shard._replace(total=spec.vocab_size),
        Shard.of(spec.hidden_size, tp, tp),
    )
    linears = _GRANITE_LINEARS if spec.stacked_experts else _LINEARS
    yield _Place(embedding_name(spec), decoder.embedding, 0, vocab)
    for index, layer in enumerate(decoder.layers):
        prefix = f"{spec.prefix}.layers.{index}"
        for path, module in layer.named_modules():
            if path in _NORMS:
                yield _Place(f"{prefix}.{_NORMS[path]}.weight", module.weight, 0, norm)
            elif isinstance(module, Linear):
                yield from _linear_places(
                    module, [f"{prefix}.{name}" for name in linears[path]], tp
                )
            elif isinstance(module, Experts):
                yield from _expert_places(module, prefix, spec.stacked_experts)
            elif path == "attention" and spec.qk_norm:
                for row, kind in enumerate("qk"):
                    name, whole = (
                        f"{prefix}.self_attn.{kind}_norm.weight",
                        Shard.of(spec.head_dim, tp, tp),
                    )
                    yield _Place(name, module.qk_norm, row, whole, slice(None))
    yield _Place(f"{spec.prefix}.norm.weight", decoder.norm.weight, 0, norm)
    if decoder.untied_head is not None:
        yield _Place(HEAD, decoder.untied_head, 0, vocab)
    for name, weight in decoder.vision.named_weights() if decoder.vision else ():
        yield _Place(name, weight, 0, Shard.of(len(weight), tp, tp))


def _linear_places(linear: Linear, names: list[str], tp: RankGroup) -> Iterator[_Place]:
    for kind, parameter in linear.named_parameters():
        row = 0
        for name, shard in zip(names, linear.shards, strict=True):
            if kind == "lora_a":
                shard = Shard.of(len(parameter) // len(names), tp, copies=tp)
            yield _Place(f"{name}.{_ADAPTERS.get(kind, kind)}", parameter, row, shard)
            row += shard.size


def _expert_places(experts: Experts, prefix: str, stacked: bool) -> Iterator[_Place]:
    shard, (_, width, inner_width) = experts.shard, experts.down.shape
    if stacked:
        yield _Place(f"{prefix}.block_sparse_moe.input_linear.weight", experts.gate_up, 0, shard)
        yield _Place(f"{prefix}.block_sparse_moe.output_linear.weight", experts.down, 0, shard)
        return
    inner, outer = Shard.of(inner_width, RankGroup()), Shard.of(width, RankGroup())
    for row in range(shard.size):
        name = f"{prefix}.mlp.experts.{shard.start + row}"
        yield _Place(f"{name}.gate_proj.weight", experts.gate_up, row, inner, slice(inner_width))
        yield _Place(
            f"{name}.up_proj.weight", experts.gate_up, row, inner, slice(inner_width, None)
        )
        yield _Place(f"{name}.down_proj.weight", experts.down, row, outer, slice(None))

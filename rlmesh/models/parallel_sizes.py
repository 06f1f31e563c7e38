"""The tensor- and expert-parallel sizes that a model allows."""

from collections.abc import Sequence

from rlmesh.errors import ConfigError
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.sharding import Sharding

_MAX_TP = 64


def possible_tp(spec: ModelSpec) -> list[int]:
    """Return the TP sizes that divide every sharded dimension. KV heads may be replicated."""
    dims = [spec.num_heads, spec.hidden_size]
    has_dense_layers = len(spec.moe_layers) < spec.num_layers
    if has_dense_layers:
        dims.append(spec.intermediate_size)
    return [
        tp
        for tp in range(1, _MAX_TP + 1)
        if all(dim % tp == 0 for dim in dims)
        and (spec.num_kv_heads % tp == 0 or tp % spec.num_kv_heads == 0)
    ]


def possible_ep(spec: ModelSpec, num_ranks: int) -> list[int]:
    """Return the EP sizes that divide both the experts and the ranks."""
    num_experts = spec.num_experts or 1
    return [ep for ep in range(1, num_ranks + 1) if num_ranks % ep == 0 and num_experts % ep == 0]


def make_sharding(role: str, spec: ModelSpec, dp: int, tp: int, ep: int | None) -> Sharding:
    """Return a role's sharding, or raise ConfigError if the model does not allow it.

    An `ep` of None means the largest possible one.
    """
    tp_sizes = possible_tp(spec)
    if tp not in tp_sizes:
        raise ConfigError(
            f"{role}.tp={tp} does not divide this model ({spec.num_heads} heads, "
            f"{spec.num_kv_heads} KV heads, widths {spec.hidden_size} and "
            f"{spec.intermediate_size}); use {_join_with_or(tp_sizes)}"
        )
    ep_sizes = possible_ep(spec, dp * tp)
    if ep is not None and ep not in ep_sizes:
        if not spec.num_experts:
            raise ConfigError(f"{role}.ep={ep}, but the model has no experts; use 1")
        raise ConfigError(
            f"{role}.ep={ep} must divide the model's {spec.num_experts} experts and the "
            f"{role}'s {dp * tp} ranks; use {_join_with_or(ep_sizes)}"
        )
    return Sharding(dp, tp, ep or ep_sizes[-1])


def _join_with_or(values: Sequence[int]) -> str:
    *first, last = map(str, values)
    return f"{', '.join(first)} or {last}" if first else last

"""The tensor- and expert-parallel sizes that a model allows."""

from collections.abc import Sequence

from rlmesh.errors import ConfigError
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.sharding import Sharding

_MAX_TP = 64


def possible_tp(spec: ModelSpec) -> list[int]:
    """Return the TP sizes that divide every sharded dimension. KV heads may be replicated."""
    sizes = {size for block in spec.blocks for size in block.sharded_sizes().values()}
    return [
        tp
        for tp in range(1, _MAX_TP + 1)
        if all(size % tp == 0 for size in sizes)
        and all(count % tp == 0 or tp % count == 0 for count in spec.kv_head_counts)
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
        sizes = [item for block in spec.blocks for item in block.sharded_sizes().items()]
        sizes += [("KV heads", count) for count in sorted(spec.kv_head_counts)]
        listed = ", ".join(dict.fromkeys(f"{name}: {size}" for name, size in sizes))
        raise ConfigError(
            f"{role}.tp={tp} does not divide this model ({listed}); use {_join_with_or(tp_sizes)}"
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

"""How a role's ranks divide a model between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch.distributed as dist

from rlmesh.errors import ConfigError
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.collectives import RankGroup

_LARGEST_TP = 64


@dataclass(frozen=True)
class Sharding:
    """dp * tp ranks, numbered along tp first. Each `ep` consecutive ones hold all the experts."""

    dp: int = 1
    tp: int = 1
    ep: int = 1

    @property
    def size(self) -> int:
        return self.dp * self.tp

    def __str__(self) -> str:
        return " ".join(f"{name}={size}" for name, size in vars(self).items() if size > 1) or "tp=1"

    def members(self, rank: int, spec: ModelSpec) -> dict[str, range]:
        """The ranks of each group that `rank` belongs to."""

        def consecutive(size: int) -> range:
            return range(rank // size * size, rank // size * size + size)

        expert_stride = self.ep if spec.num_experts else self.size
        return {
            "tp": consecutive(self.tp),
            "dp": range(rank % self.tp, self.size, self.tp),
            "ep": consecutive(self.ep),
            "kv_copies": consecutive(max(self.tp // spec.num_kv_heads, 1)),
            "expert_copies": range(rank % expert_stride, self.size, expert_stride),
        }


def possible_tp(spec: ModelSpec) -> list[int]:
    widths = [spec.num_heads, spec.hidden_size]
    widths += [spec.intermediate_size] if len(spec.moe_layers) < spec.num_layers else []
    return [
        tp
        for tp in range(1, _LARGEST_TP + 1)
        if not any(width % tp for width in widths)
        and (spec.num_kv_heads % tp == 0 or tp % spec.num_kv_heads == 0)
    ]


def possible_ep(spec: ModelSpec, num_ranks: int) -> list[int]:
    experts = spec.num_experts or 1
    return [ep for ep in range(1, num_ranks + 1) if num_ranks % ep == 0 and experts % ep == 0]


def checked_sharding(role: str, spec: ModelSpec, dp: int, tp: int, ep: int | None) -> Sharding:
    """An `ep` of None is the largest there is."""
    if tp not in (tps := possible_tp(spec)):
        raise ConfigError(
            f"{role}.tp={tp} does not divide this model ({spec.num_heads} heads, "
            f"{spec.num_kv_heads} KV heads, widths {spec.hidden_size} and "
            f"{spec.intermediate_size}); use {_either(tps)}"
        )
    eps = possible_ep(spec, dp * tp)
    if ep is not None and ep not in eps:
        raise ConfigError(
            f"{role}.ep={ep} must divide the model's {spec.num_experts} experts and the "
            f"{role}'s {dp * tp} ranks; use {_either(eps)}"
            if spec.num_experts
            else f"{role}.ep={ep}, but the model has no experts; use 1"
        )
    return Sharding(dp, tp, ep or eps[-1])


def _either(values: Sequence[int]) -> str:
    *first, last = map(str, values)
    return f"{', '.join(first)} or {last}" if first else last


@dataclass(frozen=True)
class Ranks:
    """The groups that one rank belongs to. By default it is alone."""

    world: RankGroup = RankGroup()  # the whole role, always over gloo: it carries Python values
    tp: RankGroup = RankGroup()
    dp: RankGroup = RankGroup()
    ep: RankGroup = RankGroup()
    kv_copies: RankGroup = RankGroup()  # those of `tp` that hold the same KV head
    expert_copies: RankGroup = RankGroup()  # those that are given the same experts

    @property
    def need_fsdp(self) -> bool:
        """Whether several of a trainer's ranks would otherwise hold the same masters."""
        return self.dp.size > 1 or self.expert_copies.size > 1

    @staticmethod
    def of(
        sharding: Sharding,
        rank: int,
        spec: ModelSpec,
        handle: Callable[[range], Any] = lambda _: None,
    ) -> "Ranks":
        """Without `handle` they cannot communicate, which is enough to measure a shard."""
        groups = {
            name: RankGroup(len(members), members.index(rank), handle(members))
            for name, members in sharding.members(rank, spec).items()
        }
        return Ranks(RankGroup(sharding.size, rank), **groups)

    @staticmethod
    def connect(sharding: Sharding, spec: ModelSpec, backend: Callable[[range], str]) -> "Ranks":
        """All ranks of the default process group call this together."""
        if sharding.size == 1:
            return Ranks()

        @cache
        def handle(members: range) -> Any:
            return dist.new_group(list(members), backend=backend(members)) if members[1:] else None

        for rank in range(sharding.size):  # every rank has to create every group, in one order
            for members in sharding.members(rank, spec).values():
                handle(members)
        return Ranks.of(sharding, dist.get_rank(), spec, handle)

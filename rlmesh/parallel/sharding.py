"""The data-, tensor- and expert-parallel sizes of a role, and the process groups they imply."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, Protocol

import torch.distributed as dist

from rlmesh.parallel.collectives import RankGroup


class ModelSizes(Protocol):
    """The sizes of a model that decide which ranks hold the same weights."""

    @property
    def kv_head_counts(self) -> set[int]: ...

    @property
    def num_experts(self) -> int: ...


@dataclass(frozen=True)
class Sharding:
    """The parallel sizes of a role that has dp * tp ranks.

    The ranks of a TP group are consecutive. Each `ep` consecutive ranks hold all of the experts.
    """

    dp: int = 1
    tp: int = 1
    ep: int = 1

    @property
    def size(self) -> int:
        return self.dp * self.tp

    def __str__(self) -> str:
        sizes = [f"{name}={size}" for name, size in asdict(self).items() if size > 1]
        return " ".join(sizes) or "tp=1"

    def members(self, rank: int) -> dict[str, range]:
        """Return the ranks of the TP, DP and EP groups that `rank` belongs to."""
        return {
            "tp": _consecutive(rank, self.tp),
            "dp": range(rank % self.tp, self.size, self.tp),
            "ep": _consecutive(rank, self.ep),
        }


def _consecutive(rank: int, size: int) -> range:
    first = rank // size * size
    return range(first, first + size)


@dataclass(frozen=True)
class Ranks:
    """The process groups that one rank belongs to. By default it is the only rank."""

    world: RankGroup = RankGroup()  # the whole role, always over gloo: it carries Python values
    tp: RankGroup = RankGroup()
    dp: RankGroup = RankGroup()
    ep: RankGroup = RankGroup()
    # The ranks of `tp` that hold the same KV head, for each number of heads that is below its size.
    kv_copies: tuple[RankGroup, ...] = ()
    expert_copies: RankGroup = RankGroup()  # the ranks that are assigned the same experts
    dp_hosts: tuple[int, ...] = ()  # the host of each rank of `dp`; empty if they are on one

    @property
    def need_fsdp(self) -> bool:
        """Tell whether several trainer ranks would hold the same master weights without FSDP."""
        return self.dp.size > 1 or self.expert_copies.size > 1

    def copies_of(self, num_kv_heads: int) -> RankGroup:
        """Return the ranks that hold the same one of so many KV heads."""
        size = self.tp.size // num_kv_heads
        return next((group for group in self.kv_copies if group.size == size), RankGroup())

    @staticmethod
    def of(
        sharding: Sharding,
        rank: int,
        model: ModelSizes,
        process_group_of: Callable[[range], Any] = lambda _: None,
    ) -> "Ranks":
        """Return the groups of `rank`.

        Without `process_group_of` they cannot communicate, which is enough to measure a shard.
        """

        def group(members: range) -> RankGroup:
            return RankGroup(len(members), members.index(rank), process_group_of(members))

        members = sharding.members(rank)
        tp = sharding.tp
        expert_stride = sharding.ep if model.num_experts else sharding.size
        few_heads = sorted(count for count in model.kv_head_counts if count < tp)
        return Ranks(
            world=RankGroup(sharding.size, rank),
            tp=group(members["tp"]),
            dp=group(members["dp"]),
            ep=group(members["ep"]),
            kv_copies=tuple(group(_consecutive(rank, tp // count)) for count in few_heads),
            expert_copies=group(range(rank % expert_stride, sharding.size, expert_stride)),
        )

    @staticmethod
    def connect(
        sharding: Sharding,
        model: ModelSizes,
        backend: Callable[[range], str],
        hosts: Sequence[int] = (),
    ) -> "Ranks":
        """Create the process groups. All ranks of the default process group call this together.

        `hosts` has each rank's host, if there are several.
        """
        if sharding.size == 1:
            return Ranks()

        @cache
        def process_group_of(members: range) -> Any:
            if len(members) == 1:
                return None
            return dist.new_group(list(members), backend=backend(members))

        # torch needs every rank to create every group, and in the same order.
        for rank in range(sharding.size):
            Ranks.of(sharding, rank, model, process_group_of)
        ranks = Ranks.of(sharding, dist.get_rank(), model, process_group_of)
        return replace(ranks, dp_hosts=tuple(hosts[ranks.tp.rank :: sharding.tp]))

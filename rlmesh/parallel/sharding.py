"""The data-, tensor- and expert-parallel sizes of a role, and the process groups they imply."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, Protocol

import torch.distributed as dist

from rlmesh.parallel.collectives import RankGroup


class ModelSizes(Protocol):
    """The sizes of a model that decide which ranks hold the same weights."""

    @property
    def num_kv_heads(self) -> int: ...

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

    def members(self, rank: int, model: ModelSizes) -> dict[str, range]:
        """Return the ranks of each group that `rank` belongs to, by its field in `Ranks`."""

        def consecutive(size: int) -> range:
            first = rank // size * size
            return range(first, first + size)

        expert_stride = self.ep if model.num_experts else self.size
        return {
            "tp": consecutive(self.tp),
            "dp": range(rank % self.tp, self.size, self.tp),
            "ep": consecutive(self.ep),
            "kv_copies": consecutive(max(self.tp // model.num_kv_heads, 1)),
            "expert_copies": range(rank % expert_stride, self.size, expert_stride),
        }


@dataclass(frozen=True)
class Ranks:
    """The process groups that one rank belongs to. By default it is the only rank."""

    world: RankGroup = RankGroup()  # the whole role, always over gloo: it carries Python values
    tp: RankGroup = RankGroup()
    dp: RankGroup = RankGroup()
    ep: RankGroup = RankGroup()
    kv_copies: RankGroup = RankGroup()  # the ranks of `tp` that hold the same KV head
    expert_copies: RankGroup = RankGroup()  # the ranks that are assigned the same experts

    @property
    def need_fsdp(self) -> bool:
        """Tell whether several trainer ranks would hold the same master weights without FSDP."""
        return self.dp.size > 1 or self.expert_copies.size > 1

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
        groups = {
            name: RankGroup(len(members), members.index(rank), process_group_of(members))
            for name, members in sharding.members(rank, model).items()
        }
        return Ranks(RankGroup(sharding.size, rank), **groups)

    @staticmethod
    def connect(sharding: Sharding, model: ModelSizes, backend: Callable[[range], str]) -> "Ranks":
        """Create the process groups. All ranks of the default process group call this together."""
        if sharding.size == 1:
            return Ranks()

        @cache
        def process_group_of(members: range) -> Any:
            if len(members) == 1:
                return None
            return dist.new_group(list(members), backend=backend(members))

        # torch needs every rank to create every group, and in the same order.
        for rank in range(sharding.size):
            for members in sharding.members(rank, model).values():
                process_group_of(members)
        return Ranks.of(sharding, dist.get_rank(), model, process_group_of)

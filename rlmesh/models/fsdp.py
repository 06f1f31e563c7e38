"""FSDP2 over the trainer's ranks that would otherwise hold the same masters."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from rlmesh.models.layers.experts import Experts
from rlmesh.models.sharding import Ranks
from rlmesh.parallel.collectives import RankGroup


def shard_masters(
    decoder: nn.Module,
    layers: list[nn.Module],
    ranks: Ranks,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Experts are sharded over the ranks that are given the same ones, and all else over `dp`."""
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def shard(modules: list[nn.Module], group: RankGroup, ignored: set[nn.Parameter]) -> None:
        if group.size == 1:
            return
        mesh = DeviceMesh.from_group(group.handle, device.type)
        for module in modules:
            # The head is used after the decoder's forward pass, so the root stays gathered.
            sharded = fully_shard(
                module, mesh=mesh, mp_policy=policy, ignored_params=ignored,
                reshard_after_forward=module is not decoder,
            )  # fmt: skip
            # The loss is already a mean over the whole batch, and gloo has only plain sums.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    experts: list[nn.Module] = [m for m in decoder.modules() if isinstance(m, Experts)]
    shard(experts, ranks.expert_copies, set())
    shard([*layers, decoder], ranks.dp, {p for module in experts for p in module.parameters()})

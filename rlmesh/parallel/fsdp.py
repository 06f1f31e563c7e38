"""Shard the trainer's master weights with FSDP2, over the ranks that would hold the same ones."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharding import Ranks


def apply_fsdp(
    root: nn.Module,
    layers: Sequence[nn.Module],
    experts: Sequence[nn.Module],
    ranks: Ranks,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Shard `experts` over the ranks that are assigned the same ones, and all else over `dp`.

    Weights are gathered as `dtype`, and gradients are summed in fp32.
    """
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def shard(modules: Sequence[nn.Module], group: RankGroup, ignored: set[nn.Parameter]) -> None:
        if group.size == 1:
            return
        mesh = DeviceMesh.from_group(group.process_group, device.type)
        for module in modules:
            # The LM head is used after the root's forward pass, so the root stays gathered.
            sharded = fully_shard(
                module,
                mesh=mesh,
                mp_policy=policy,
                ignored_params=ignored,
                reshard_after_forward=module is not root,
            )
            # The loss is already a mean over the whole batch, and gloo has only plain sums.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    shard(experts, ranks.expert_copies, ignored=set())
    expert_parameters = {parameter for module in experts for parameter in module.parameters()}
    shard([*layers, root], ranks.dp, ignored=expert_parameters)

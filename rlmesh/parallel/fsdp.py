"""Shard the trainer's master weights with FSDP2, over the ranks that would hold the same ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_api import ReduceScatter

from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.ordered_total import add_in_rank_order_
from rlmesh.parallel.sharding import Ranks


class OrderedReduceScatter(ReduceScatter):
    """Adds each rank's gradient to the shard's running total in turn, as one rank would.

    FSDP makes its first result the gradient, and would add later ones to that as a whole. So these
    are added to the first one here, and FSDP is given zeros.
    """

    def __init__(self, group: RankGroup, hosts: Sequence[int]) -> None:
        self.total: Tensor | None = None  # set it to None whenever the gradients are dropped
        self._group = group
        self._hosts = hosts

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any,
        async_op: bool = False,
    ) -> None:  # fmt: skip
        output_tensor.zero_()
        if self.total is None:
            self.total = output_tensor
        parts = input_tensor.view(self._group.size, -1)
        add_in_rank_order_(self.total, parts, self._group, self._hosts)


def apply_fsdp(
    root: nn.Module,
    layers: Sequence[nn.Module],
    experts: Sequence[nn.Module],
    ranks: Ranks,
    dtype: torch.dtype,
    device: torch.device,
) -> list[OrderedReduceScatter]:
    """Shard `experts` over the ranks that are assigned the same ones, and all else over `dp`.

    Weights are gathered as `dtype`, and their gradients are fp32. The experts compute their shards'
    gradients themselves. Returns the sums of all the others.
    """
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def shard(module: nn.Module, group: RankGroup, ignored: set[nn.Parameter]) -> Any:
        return fully_shard(
            module,
            mesh=DeviceMesh.from_group(group.process_group, device.type),
            mp_policy=policy,
            ignored_params=ignored,
            # The LM head is used after the root's forward pass, so the root stays gathered.
            reshard_after_forward=module is not root,
        )

    for module in experts if ranks.expert_copies.size > 1 else ():
        shard(module, ranks.expert_copies, ignored=set())
    expert_parameters = {parameter for module in experts for parameter in module.parameters()}
    sums = []
    for module in [*layers, root] if ranks.dp.size > 1 else ():
        sharded = shard(module, ranks.dp, expert_parameters)
        # The loss is already a mean over the whole batch.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        sums.append(OrderedReduceScatter(ranks.dp, ranks.dp_hosts))
        sharded.set_custom_reduce_scatter(sums[-1])
        module.register_forward_pre_hook(_accept_fp32_gradients)
    return sums


def _accept_fp32_gradients(module: nn.Module, inputs: object) -> None:
    """Keep autograd from rounding the gradients of the weights that FSDP has just gathered."""
    for parameter in module.parameters():
        if parameter.requires_grad and parameter.grad_dtype != torch.float32:
            parameter.grad_dtype = torch.float32

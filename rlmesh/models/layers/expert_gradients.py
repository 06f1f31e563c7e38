"""Sum the experts' gradients on several ranks as one rank does: one micro-batch after another.

An expert's rank sees the tokens of several micro-batches at once, and with copies of the experts
only some of each. So the rows go to the rank that owns the expert's master weights, which takes
each micro-batch's rows together and in their order.
"""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rlmesh.kernels.registry import Kernels
from rlmesh.parallel.sharded_tensor import local_rows
from rlmesh.parallel.sharding import Ranks

NO_MICROBATCH = -1  # of a row of padding


class _Route(NamedTuple):
    send_counts: list[int]
    recv_counts: list[int]
    order: Tensor  # of the received rows, by micro-batch and then by expert
    bounds: list[int]  # of each micro-batch in that order
    expert_ends: Tensor  # [micro-batches, owned experts], within the micro-batch's rows


class ExpertGradients:
    """One forward pass's rows, which are sorted by expert, on their way into the gradients."""

    def __init__(
        self, expert_ids: Tensor, microbatches: Tensor, num_experts: int, ranks: Ranks,
        kernels: Kernels,
    ) -> None:  # fmt: skip
        """Each row has its expert among this rank's, and the DP rank whose token it is."""
        self._labels = torch.stack([expert_ids, microbatches], dim=1)
        self._copies = ranks.expert_copies
        self._num_microbatches = ranks.dp.size
        self._experts_per_owner = -(-num_experts // self._copies.size)  # as FSDP divides them
        self._kernels = kernels

    def add(self, master: Tensor, d_out: Tensor, x: Tensor) -> None:
        """Add d_out.T @ x to the gradient of the weights [E, N, K], or with ones of the biases.

        All ranks with these experts call this together.
        """
        route = self._route
        d_out, x = (self._to_owners(rows, route)[route.order] for rows in (d_out, x))
        if master.grad is None:
            master.grad = torch.zeros_like(master)
        total, owned = local_rows(master.grad)
        for (start, end), ends in zip(pairwise(route.bounds), route.expert_ends, strict=True):
            if start == end:
                continue
            arguments = (d_out[start:end], x[start:end], ends[: len(owned)])
            if total.dim() == 2:
                total += self._kernels.grouped_weight_grad(*arguments)[..., 0]
            else:
                self._kernels.grouped_weight_grad(*arguments, total)

    @cached_property
    def _route(self) -> _Route:
        copies = self._copies
        per_owner = self._experts_per_owner
        labels = self._labels
        send_counts = recv_counts = [len(labels)]
        if copies.size > 1:
            counts = torch.bincount(labels[:, 0] // per_owner, minlength=copies.size)
            send_counts = counts.tolist()
            recv_counts = copies.all_to_all(counts, [1] * copies.size, [1] * copies.size).tolist()
            labels = copies.all_to_all(labels, send_counts, recv_counts)
        expert_ids, microbatches = labels.T
        (rows,) = (microbatches != NO_MICROBATCH).nonzero(as_tuple=True)
        keys = (microbatches * per_owner + expert_ids % per_owner)[rows]
        sizes = torch.bincount(keys, minlength=self._num_microbatches * per_owner)
        expert_ends = sizes.view(-1, per_owner).cumsum(1, dtype=torch.int32)
        bounds = [0, *expert_ends[:, -1].cumsum(0).tolist()]
        return _Route(
            send_counts, recv_counts, rows[keys.argsort(stable=True)], bounds, expert_ends
        )

    def _to_owners(self, rows: Tensor, route: _Route) -> Tensor:
        if self._copies.size == 1:
            return rows
        return self._copies.all_to_all(rows, route.send_counts, route.recv_counts)

"""Projections, sharded on their outputs, so that each output is one rank's own sum."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlmesh.kernels import fp8_backward
from rlmesh.kernels.quantize import BLOCK, DTYPE, Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.parallel.collectives import RankGroup


class Shard(NamedTuple):
    """This rank's rows of a weight that has `total`."""

    total: int
    start: int
    size: int
    copies: RankGroup  # the ranks that have the same rows

    @staticmethod
    def of(total: int, group: RankGroup, copies: RankGroup = RankGroup()) -> "Shard":
        size = total * copies.size // group.size
        return Shard(total, group.rank // copies.size * size, size, copies)


class Matrices(nn.Module):
    """A module whose weights [..., outputs, inputs] may be multiplied in FP8."""

    def __init__(self, rows: dict[str, list[Shard]], group: RankGroup) -> None:
        """`rows` has, for each weight, the Hugging Face tensors that `group` divides it into."""
        super().__init__()
        self.rows, self.group = rows, group
        self.fp8: dict[str, Quantized] = {}  # by the weight's name. FSDP does not shard these

    def allocate_fp8(self, device: torch.device) -> None:
        for name, shards in self.rows.items():
            weight = self.get_parameter(name)
            alike = math.gcd(BLOCK, *(edge for s in shards for edge in (s.start, s.size)))
            self.fp8[name] = Quantized.empty(weight.shape, device, alike)
            if weight.dtype == DTYPE:  # a frozen model has nothing else
                self.fp8[name] = replace(self.fp8[name], values=weight.detach())


class _Matmul(torch.autograd.Function):
    """Rounds master weights on the way in, and gives them an unrounded gradient.

    The gradient passes straight through any quantisation.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kernels: Kernels,
        fp8: Quantized | None,
    ) -> Tensor:
        ctx.kernels, ctx.master, bias = kernels, weight, None if bias is None else bias.to(x.dtype)
        ctx.in_fp8 = fp8 and kernels.fp8_tensor_cores and fp8_backward.pays(len(x), weight)
        ctx.save_for_backward(x, weight := weight if fp8 else weight.to(x.dtype))
        return kernels.fp8_matmul(x, fp8, bias) if fp8 else kernels.matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, for_weight, for_bias, *_ = ctx.needs_input_grad
        d_bias = grad.sum(0, dtype=ctx.kernels.compute_dtype) if for_bias else None
        if ctx.in_fp8:
            return *fp8_backward.gradients(grad, x, weight, for_weight), d_bias, None, None
        d_x = ctx.kernels.backward_matmul(grad, weight.to(x.dtype), x.dtype)
        d_weight, master = None, ctx.master
        # With FSDP the weight is a rounded copy, and FSDP keeps the sum itself.
        if master.is_leaf and master.grad is not None and master.dtype != x.dtype:
            ctx.kernels.accumulate_matmul(master.grad, grad.T, x)
        elif for_weight:
            d_weight = ctx.kernels.backward_matmul(grad.T, x, master.dtype)
        return d_x, d_weight, d_bias, None, None


class Linear(Matrices):
    """This rank's outputs of several projections of one input, fused."""

    def __init__(
        self, inputs: int, shards: list[Shard], bias: bool, kernels: Kernels, tp: RankGroup
    ) -> None:
        super().__init__({"weight": shards}, tp)
        self.shards, self.kernels = shards, kernels
        outputs = sum(shard.size for shard in shards)
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.lora_scale: float | None = None

    def add_adapters(self, rank: int, scale: float) -> None:
        """One for each projection. Every rank has all of A, and its own rows of B."""
        outputs, inputs = self.weight.shape
        self.lora_a = nn.Parameter(torch.empty(len(self.shards) * rank, inputs))
        self.lora_b = nn.Parameter(torch.empty(outputs, rank))
        self.lora_scale = scale

    def matmul_shapes(self) -> list[tuple[int, int]]:
        outputs, inputs = self.weight.shape
        if self.lora_scale is None:
            return [(outputs, inputs)]
        return [(outputs, inputs), (len(self.lora_a), inputs), (outputs, len(self.lora_a))]

    def forward(self, x: Tensor) -> Tensor:
        out = _Matmul.apply(x, self.weight, self.bias, self.kernels, self.fp8.get("weight"))
        if self.lora_scale is None:
            return out
        narrow = _Matmul.apply(x, self.lora_a, None, self.kernels, None) * self.lora_scale
        b = torch.block_diag(*self.lora_b.split([shard.size for shard in self.shards]))
        return out + _Matmul.apply(narrow, b, None, self.kernels, None)

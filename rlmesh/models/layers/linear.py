"""Column-parallel linear layers: each output is summed on one rank, so TP changes no bit.

That goes even for the projections that Megatron makes row-parallel. A block all-gathers their
inputs and their outputs.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from rlmesh.kernels import fp8_backward
from rlmesh.kernels.quantize import BLOCK, FP8_DTYPE, Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rounding import cast_weight, rounded
from rlmesh.models.layers.locations import Location, part_of
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.columns import ColumnShards
from rlmesh.parallel.sharded_tensor import ShardSpec

PEFT_NAMES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}


class QuantizableModule(nn.Module):
    """A module whose weights [..., out_features, in_features] may be multiplied in FP8.

    A weight's rows may fuse several Hugging Face tensors, such as q, k and v. For each weight's
    name, `weight_shards` lists this rank's rows of those tensors, which are sharded over `group`.
    """

    num_fused = 1  # the first so many shards of a weight are rows of one and the same tensor

    def __init__(self, weight_shards: dict[str, list[ShardSpec]], group: RankGroup) -> None:
        super().__init__()
        self.weight_shards = weight_shards
        self.group = group
        self.fuse_grad_accumulation = False  # see `Decoder.fused_grad_accumulation`
        # The quantised weights by name, or none in a bf16 model. FSDP does not shard these.
        self.fp8: dict[str, Quantized] = {}

    def stored_sizes(self) -> list[int]:
        """Return the numbers of columns and of rows of the Hugging Face matrices that it holds."""
        columns = [self.get_parameter(name).shape[-1] for name in self.weight_shards]
        return columns + [shard.total for some in self.weight_shards.values() for shard in some]

    def cast_weights_to_fp8(self) -> None:
        """Make FP8 the dtype of the parameters themselves, for a model that is not trained."""
        for name in self.weight_shards:
            weight = self.get_parameter(name)
            weight.data = weight.data.to(FP8_DTYPE)

    def allocate_fp8(self, device: torch.device) -> None:
        """Allocate each weight's FP8 values and scales, uninitialised."""
        for name, shards in self.weight_shards.items():
            weight = self.get_parameter(name)
            starts = [shard.start for shard in shards]
            sizes = [shard.size for shard in shards]
            quantized = Quantized.empty(weight.shape, device, math.gcd(BLOCK, *starts, *sizes))
            if weight.dtype == FP8_DTYPE:  # a frozen model keeps no other copy of the weight
                quantized = replace(quantized, values=weight.detach())
            self.fp8[name] = quantized


def has_fp32_grad(weight: Tensor, activation_dtype: torch.dtype) -> bool:
    """Tell whether this is a master weight that has a gradient to add to."""
    # Under FSDP the weight is a rounded copy, and FSDP accumulates the gradient itself.
    return weight.is_leaf and weight.grad is not None and weight.dtype != activation_dtype


class _Matmul(torch.autograd.Function):
    """x @ weight.T + bias, where the weight may be an fp32 master, and is some of `outputs`' rows.

    The weight is rounded to x's dtype on the way in, and gets an unrounded gradient. With
    `fp8_weight` the product is of quantised numbers, and the gradient passes straight through the
    quantisation. With `gathers`, x is this rank's columns of the input, and the result is all
    ranks' columns of the output.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: "Linear",
        outputs: ColumnShards, fp8: tuple[Quantized, Quantized | None] | None, gathers: bool,
    ) -> Tensor:  # fmt: skip
        kernels = layer.kernels
        ctx.master_weight = weight
        ctx.fuse_grad_accumulation = layer.fuse_grad_accumulation
        ctx.arguments = (kernels, outputs, fp8 is not None, gathers)
        if gathers:
            x = outputs.tp.all_gather_columns(x)
        if bias is not None:
            bias = rounded(bias, x.dtype)
        if fp8 is not None:
            out = kernels.fp8_matmul(x, fp8[0], bias, fp8[1])
        else:
            weight = rounded(weight, x.dtype)
            out = kernels.matmul(x, weight, bias)
        ctx.save_for_backward(x, weight)
        return outputs.tp.all_gather_columns(out) if gathers else out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        kernels, outputs, is_fp8, gathers = ctx.arguments
        master = ctx.master_weight
        needs_d_x, needs_d_weight, needs_d_bias, *_ = ctx.needs_input_grad
        in_fp8 = (
            is_fp8
            and kernels.fp8_tensor_cores
            and fp8_backward.is_faster(x.shape[0], outputs.total, x.shape[1])
        )
        d_own = outputs.own(d_out) if gathers else d_out
        fp8_d_own = fp8_backward.OutputGradient(d_own) if in_fp8 else None

        d_weight = None
        if fp8_d_own is not None:
            d_weight = fp8_d_own.of_weight(x) if needs_d_weight else None
        elif ctx.fuse_grad_accumulation and has_fp32_grad(master, x.dtype):
            kernels.accumulate_matmul(master.grad, d_own.T, x)
        elif needs_d_weight:
            d_weight = kernels.gradient_matmul(d_own.T, x, torch.float32)
        d_bias = kernels.column_sums(d_own) if needs_d_bias else None

        def input_gradient(d_all: Tensor, all_rows: Tensor) -> Tensor:
            if fp8_d_own is None:
                return kernels.gradient_matmul(d_all, all_rows.to(x.dtype), x.dtype)
            fp8_d_all = fp8_d_own if d_all is d_own else fp8_backward.OutputGradient(d_all)
            return fp8_d_all.of_input(all_rows)

        def of_own_inputs(d_all: Tensor) -> Tensor:
            """Return this rank's columns of d_x."""
            width = x.shape[1] // outputs.tp.size
            if in_fp8 and width % BLOCK:  # so the ranks' columns share blocks of the weight
                columns = slice(outputs.tp.rank * width, (outputs.tp.rank + 1) * width)
                all_rows = outputs.all_rows(weight.to(x.dtype))
                return fp8_backward.OutputGradient(d_all).of_input(all_rows, columns)
            return input_gradient(d_all, outputs.own_inputs(weight.to(x.dtype)))

        # Each element of d_x is summed on one rank, over all ranks' outputs.
        if not needs_d_x:
            d_x = None
        elif outputs.is_replicated:
            d_x = input_gradient(d_out, weight)
        elif gathers:
            d_x = of_own_inputs(d_out)
        elif x.shape[1] % outputs.tp.size:
            d_x = input_gradient(outputs.gather(d_out), outputs.all_rows(weight.to(x.dtype)))
        else:
            d_x = outputs.tp.all_gather_columns(of_own_inputs(outputs.gather(d_out)))
        return d_x, d_weight, d_bias, None, None, None, None


def _in_stored_tensors(shards: list[ShardSpec], num_fused: int) -> list[ShardSpec]:
    """Number the rows of the first shards as in the one tensor that fuses their projections."""
    totals = [shard.total for shard in shards[:num_fused]]
    fused = [
        shard._replace(total=sum(totals), start=sum(totals[:index]) + shard.start)
        for index, shard in enumerate(shards[:num_fused])
    ]
    return fused + shards[num_fused:]


class Linear(QuantizableModule):
    """One or more projections of the same input, fused, with this rank's outputs of each.

    This is vLLM's MergedColumnParallelLinear, with optional LoRA adapters. The first `num_fused`
    projections are one module in the model's folder too, and so share one adapter.
    """

    def __init__(
        self,
        in_features: int,
        shards: list[ShardSpec],
        bias: bool,
        kernels: Kernels,
        tp: RankGroup,
        num_fused: int = 1,
    ) -> None:
        super().__init__({"weight": _in_stored_tensors(shards, num_fused)}, tp)
        self.shards = shards
        self.outputs = ColumnShards(tp, shards)
        self.kernels = kernels
        out_features = sum(shard.size for shard in shards)
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.num_fused = num_fused
        sizes = [shard.size for shard in shards]
        self.adapter_rows = [sum(sizes[:num_fused]), *sizes[num_fused:]]
        self.lora_scale: float | None = None

    def add_adapters(self, ranks: Sequence[int], scale: float) -> None:
        """Add a LoRA adapter to each projection whose rank is not 0. Those ranks must be equal.

        A TP rank has all of A and its own rows of B.
        """
        [rank] = set(ranks) - {0}
        self.has_adapter = [bool(own_rank) for own_rank in ranks]
        num_rows = sum(compress(self.adapter_rows, ranks))
        self.lora_a = nn.Parameter(torch.empty(sum(ranks), self.weight.shape[1]))
        self.lora_b = nn.Parameter(torch.empty(num_rows, rank))
        self.lora_scale = scale

    def locations(self, *modules: str) -> Iterator[Location]:
        """Split each parameter into the tensors of these modules, one for each projection.

        The projections that are stored fused have the first module between them.
        """
        parts = list(modules)
        if self.num_fused > 1:
            parts[:1] = [part_of(modules[0], index) for index in range(self.num_fused)]
        for parameter_name, parameter in self.named_parameters():
            named_shards = list(zip(parts, self.shards, strict=True))
            if parameter_name == "lora_a":
                shard = ShardSpec.replicated(self.lora_b.shape[1], self.group)
                named_shards = [(name, shard) for name in compress(modules, self.has_adapter)]
            elif parameter_name == "lora_b":
                has_adapter = self.has_adapter[:1] * self.num_fused + self.has_adapter[1:]
                named_shards = list(compress(named_shards, has_adapter))
            suffix = PEFT_NAMES.get(parameter_name, parameter_name)
            row = 0
            for name, shard in named_shards:
                yield Location(f"{name}.{suffix}", parameter, row, shard)
                row += shard.size

    def matmul_shapes(self) -> list[tuple[int, int]]:
        """Return the shape of each matrix that `forward` multiplies by."""
        out_features, in_features = self.weight.shape
        shapes = [(out_features, in_features)]
        if self.lora_scale is not None:
            shapes += [(len(self.lora_a), in_features), (out_features, len(self.lora_a))]
        return shapes

    def forward(self, x: Tensor, fp8_x: Quantized | None = None) -> Tensor:
        """Project x [T, in_features]. `fp8_x` is x in FP8, if it has been quantised already."""
        return self.with_adapters(self._project(x, fp8_x, gathers=False), x)

    def between_gathers(self, x: Tensor, fp8_x: Quantized | None = None) -> Tensor:
        """Project all TP ranks' columns of x, and return all their outputs.

        Unlike two gathers around `forward`, this gathers nothing in the backward pass.
        """
        tp = self.group
        if self.lora_scale is not None:
            return tp.all_gather_columns(self(tp.all_gather_columns(x), fp8_x))
        return self._project(x, fp8_x, gathers=tp.size > 1)

    def with_adapters(self, out: Tensor, x: Tensor) -> Tensor:
        """Return `out`, which is the weight's output for x, plus that of any adapters."""
        if self.lora_scale is None:
            return out
        whole = ColumnShards.even(RankGroup(), len(self.lora_a))
        low_rank = _Matmul.apply(x, self.lora_a, None, self, whole, None, False) * self.lora_scale
        lora_b = cast_weight(self.lora_b, x.dtype)
        adapters = iter(lora_b.split(list(compress(self.adapter_rows, self.has_adapter))))
        blocks = [
            next(adapters) if has_adapter else lora_b.new_empty(num_rows, 0)
            for num_rows, has_adapter in zip(self.adapter_rows, self.has_adapter, strict=True)
        ]
        lora_b = torch.block_diag(*blocks)
        return out + _Matmul.apply(low_rank, lora_b, None, self, self.outputs, None, False)

    def _project(self, x: Tensor, fp8_x: Quantized | None, gathers: bool) -> Tensor:
        fp8 = (self.fp8["weight"], fp8_x) if self.fp8 else None
        return _Matmul.apply(x, self.weight, self.bias, self, self.outputs, fp8, gathers)

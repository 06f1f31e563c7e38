"""Add a layer's output to the fp32 residual stream, and RMS-normalise the sum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.ordered import ordered_sum
from rlmesh.kernels.quantize import reserve, store_quantized

_BACKWARD_ROWS = 16


@triton.jit
def _add_norm_kernel(
    update_ptr, residual_ptr, weight_ptr, normed_ptr, total_ptr, values_ptr, scales_ptr, eps,
    D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < D
    row = tl.program_id(0).to(tl.int64)
    offsets = row * D + columns
    total = tl.load(residual_ptr + offsets, inside, 0.0)
    total += tl.load(update_ptr + offsets, inside, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    tl.store(total_ptr + offsets, total, inside)
    normed = total * tl.rsqrt(tl.sum(total * total) / D + eps) * weight
    normed = normed.to(normed_ptr.dtype.element_ty)
    tl.store(normed_ptr + offsets, normed, inside)
    if values_ptr is not None:
        store_quantized(normed, values_ptr, scales_ptr, row, 0, D, BLOCK)


@triton.jit(do_not_specialize=["T"])
def _add_norm_backward_kernel(
    d_normed_ptr, d_total_ptr, total_ptr, weight_ptr, d_update_ptr, d_residual_ptr, d_weight_ptr,
    T, eps, D: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    weight = tl.load(weight_ptr + columns, columns < D, 0.0).to(tl.float32)
    d_weight = tl.zeros((BLOCK,), tl.float32)
    for i in range(ROWS):
        row = program * ROWS + i
        offsets, inside = row * D + columns, (columns < D) & (row < T)
        total = tl.load(total_ptr + offsets, inside, 0.0)
        d_normed = tl.load(d_normed_ptr + offsets, inside, 0.0).to(tl.float32)
        d_total = tl.load(d_total_ptr + offsets, inside, 0.0)
        scale = tl.rsqrt(tl.sum(total * total) / D + eps)
        unit, d_unit = total * scale, d_normed * weight
        d_weight += d_normed * unit
        d_total += scale * (d_unit - unit * (tl.sum(d_unit * unit) / D))
        tl.store(d_update_ptr + offsets, d_total, inside)
        tl.store(d_residual_ptr + offsets, d_total, inside)
    tl.store(d_weight_ptr + program * D + columns, d_weight, columns < D)


def _row_launch(D: int) -> dict[str, int]:
    block = triton.next_power_of_2(D)
    return {"D": D, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, update: Tensor, residual: Tensor, weight: Tensor, eps: float, fp8: bool
    ) -> tuple[Tensor, Tensor]:
        T, D = update.shape
        normed, total = torch.empty_like(update), torch.empty_like(residual)
        _add_norm_kernel[(T,)](
            update, residual, weight, normed, total, *reserve(normed, fp8), eps, **_row_launch(D)
        )
        ctx.save_for_backward(total, weight)
        ctx.eps = eps
        return normed, total

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor, d_total: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        T, D = total.shape
        d_update, d_residual = d_normed.new_empty(T, D), torch.empty_like(total)
        d_weights = total.new_empty(triton.cdiv(T, _BACKWARD_ROWS), D)
        _add_norm_backward_kernel[(len(d_weights),)](
            d_normed.contiguous(), d_total.contiguous(), total, weight,
            d_update, d_residual, d_weights, T, ctx.eps, ROWS=_BACKWARD_ROWS, **_row_launch(D),
        )  # fmt: skip
        return d_update, d_residual, d_weights.sum(0), None, None


def add_rms_norm(
    update: Tensor, residual: Tensor, weight: Tensor, eps: float, fp8: bool = False
) -> tuple[Tensor, Tensor]:
    """The normalised sum of update and residual [T, D], in update's dtype, and that sum in fp32."""
    return _AddNorm.apply(update.contiguous(), residual.contiguous(), weight, eps, fp8)


def add_rms_norm_torch(
    update: Tensor, residual: Tensor, weight: Tensor, eps: float, wide: torch.dtype
) -> tuple[Tensor, Tensor]:
    total = residual + update
    return rms_norm_torch(total.to(wide), weight, eps).to(update.dtype), total


def rms_norm_torch(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(ordered_sum(x * x) / x.shape[-1] + eps) * weight

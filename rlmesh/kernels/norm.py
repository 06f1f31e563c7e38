"""Fused add and RMS norm: add a block's output to the fp32 residual stream, and normalise it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.ordered import ordered_sum
from rlmesh.kernels.quantize import Quantized, quantize_torch, store_quantized

_BACKWARD_ROWS = 16  # a backward program sums the weight's gradient over this many tokens


@triton.jit
def _add_rms_norm_kernel(
    x_ptr, residual_ptr, weight_ptr, out_ptr, new_residual_ptr, fp8_values_ptr, fp8_scales_ptr, eps,
    D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    mask = columns < D
    row = tl.program_id(0).to(tl.int64)
    offsets = row * D + columns
    residual = tl.load(residual_ptr + offsets, mask, 0.0)
    residual += tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask, 0.0).to(tl.float32)
    tl.store(new_residual_ptr + offsets, residual, mask)
    out = residual * tl.rsqrt(tl.sum(residual * residual) / D + eps) * weight
    out = out.to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + offsets, out, mask)
    if fp8_values_ptr is not None:
        store_quantized(out, fp8_values_ptr, fp8_scales_ptr, row, 0, D, BLOCK)


@triton.jit(do_not_specialize=["T"])
def _add_rms_norm_backward_kernel(
    d_out_ptr, d_new_residual_ptr, new_residual_ptr, weight_ptr,
    d_x_ptr, d_residual_ptr, d_weight_ptr, T, eps,
    D: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    weight = tl.load(weight_ptr + columns, columns < D, 0.0).to(tl.float32)
    d_weight = tl.zeros((BLOCK,), tl.float32)
    for i in range(ROWS):
        row = program * ROWS + i
        offsets = row * D + columns
        mask = (columns < D) & (row < T)
        residual = tl.load(new_residual_ptr + offsets, mask, 0.0)
        d_out = tl.load(d_out_ptr + offsets, mask, 0.0).to(tl.float32)
        d_residual = tl.load(d_new_residual_ptr + offsets, mask, 0.0)
        rstd = tl.rsqrt(tl.sum(residual * residual) / D + eps)
        normed = residual * rstd
        d_normed = d_out * weight
        d_weight += d_out * normed
        d_residual += rstd * (d_normed - normed * (tl.sum(d_normed * normed) / D))
        tl.store(d_x_ptr + offsets, d_residual, mask)
        tl.store(d_residual_ptr + offsets, d_residual, mask)
    tl.store(d_weight_ptr + program * D + columns, d_weight, columns < D)


def _launch_options(D: int) -> dict[str, int]:
    block = triton.next_power_of_2(D)
    return {"D": D, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


class _AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float, fp8_out: Quantized | None
    ) -> tuple[Tensor, Tensor]:
        T, D = x.shape
        out = torch.empty_like(x)
        new_residual = torch.empty_like(residual)
        fp8_values, fp8_scales = fp8_out or (None, None)
        _add_rms_norm_kernel[(T,)](
            x, residual, weight, out, new_residual, fp8_values, fp8_scales, eps,
            **_launch_options(D),
        )  # fmt: skip
        ctx.save_for_backward(new_residual, weight)
        ctx.eps = eps
        return out, new_residual

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_new_residual: Tensor) -> tuple[Tensor | None, ...]:
        new_residual, weight = ctx.saved_tensors
        T, D = new_residual.shape
        num_programs = triton.cdiv(T, _BACKWARD_ROWS)
        d_x = d_out.new_empty(T, D)
        d_residual = torch.empty_like(new_residual)
        partial_d_weights = new_residual.new_empty(num_programs, D)
        _add_rms_norm_backward_kernel[(num_programs,)](
            d_out.contiguous(), d_new_residual.contiguous(), new_residual, weight,
            d_x, d_residual, partial_d_weights, T, ctx.eps,
            ROWS=_BACKWARD_ROWS, **_launch_options(D),
        )  # fmt: skip
        return d_x, d_residual, partial_d_weights.sum(0), None, None


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, fp8_out: Quantized | None = None
) -> tuple[Tensor, Tensor]:
    """Return rms_norm(residual + x) [T, D] in x's dtype, and the new residual, that sum, in fp32.

    If `fp8_out` is given, the first result is also quantised into it.
    """
    return _AddRMSNorm.apply(x.contiguous(), residual.contiguous(), weight, eps, fp8_out)


def add_rms_norm_torch(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    fp8_out: Quantized | None = None,
    *,
    compute_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Compute `add_rms_norm` in torch."""
    residual = residual + x
    out = rms_norm_torch(residual.to(compute_dtype), weight, eps).to(x.dtype)
    if fp8_out is not None:
        fp8_out.copy_(quantize_torch(out.detach()))
    return out, residual


def rms_norm_torch(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS-normalise the last dimension, with a sum whose order does not depend on the batch."""
    return x * torch.rsqrt(ordered_sum(x * x) / x.shape[-1] + eps) * weight

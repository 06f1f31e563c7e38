"""RMS norm, alone or fused with the addition of a block's output to the fp32 residual stream.

A norm multiplies by offset + weight, summed in fp32. The offset is 1 in Gemma 3 and Qwen3.5.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.ordered import broadcast, ordered_sum
from rlmesh.kernels.quantize import Quantized, quantize_torch, store_quantized
from rlmesh.kernels.rounding import cast_weight, rounded
from rlmesh.kernels.sizes import cdiv, next_power_of_2

_BACKWARD_ROWS = 16  # a backward program sums the weight's gradient over this many tokens
_TILE_SIZE = 1024  # a program of `rms_norm` takes as many short rows as fill this


@triton.jit
def add_offset(weight, OFFSET: tl.constexpr):
    """Return the factor for which a norm's stored weight stands."""
    if OFFSET != 0:
        weight += OFFSET
    return weight


@triton.jit
def _add_rms_norm_kernel(
    x_ptr, residual_ptr, weight_ptr, out_ptr, new_residual_ptr, fp8_values_ptr, fp8_scales_ptr, eps,
    OFFSET: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    mask = columns < D
    row = tl.program_id(0).to(tl.int64)
    offsets = row * D + columns
    residual = tl.load(residual_ptr + offsets, mask, 0.0)
    residual += tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    weight = add_offset(tl.load(weight_ptr + columns, mask, 0.0).to(tl.float32), OFFSET)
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
    OFFSET: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    weight = add_offset(tl.load(weight_ptr + columns, columns < D, 0.0).to(tl.float32), OFFSET)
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


@triton.jit(do_not_specialize=["T"])
def _rms_norm_kernel(
    x_ptr, weight_ptr, out_ptr, T, x_stride, eps,
    OFFSET: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, TILE_ROWS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    mask = (rows < T) & (columns < D)
    x = tl.load(x_ptr + rows * x_stride + columns, mask, 0.0).to(tl.float32)
    out = x * tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
    if weight_ptr is not None:
        out *= add_offset(tl.load(weight_ptr + columns, columns < D, 0.0).to(tl.float32), OFFSET)
    tl.store(out_ptr + rows * D + columns, out, mask)


@triton.jit(do_not_specialize=["T"])
def _rms_norm_backward_kernel(
    d_out_ptr, x_ptr, weight_ptr, d_x_ptr, d_weight_ptr, T, x_stride, eps,
    OFFSET: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, TILE_ROWS: tl.constexpr,
    TILES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    weight = 1.0
    if weight_ptr is not None:
        weight = add_offset(tl.load(weight_ptr + columns, columns < D, 0.0).to(tl.float32), OFFSET)
    d_weight = tl.zeros((TILE_ROWS, BLOCK), tl.float32)
    for i in range(TILES):
        rows = ((program * TILES + i) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
        mask = (rows < T) & (columns < D)
        x = tl.load(x_ptr + rows * x_stride + columns, mask, 0.0).to(tl.float32)
        d_out = tl.load(d_out_ptr + rows * D + columns, mask, 0.0).to(tl.float32)
        rstd = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
        normed = x * rstd
        d_normed = d_out * weight
        d_weight += d_out * normed
        d_x = rstd * (d_normed - normed * (tl.sum(d_normed * normed, 1) / D)[:, None])
        tl.store(d_x_ptr + rows * D + columns, d_x, mask)
    if weight_ptr is not None:
        tl.store(d_weight_ptr + program * D + columns, tl.sum(d_weight, 0)[None, :], columns < D)


def _launch_options(D: int) -> dict[str, int]:
    block = next_power_of_2(D)
    return {"D": D, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


class _AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float,
        fp8_out: Quantized | None, offset: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        T, D = x.shape
        weight = rounded(weight, x.dtype)
        out = torch.empty_like(x)
        new_residual = torch.empty_like(residual)
        fp8_values, fp8_scales = fp8_out or (None, None)
        _add_rms_norm_kernel[(T,)](
            x, residual, weight, out, new_residual, fp8_values, fp8_scales, eps, offset,
            **_launch_options(D),
        )  # fmt: skip
        ctx.save_for_backward(new_residual, weight)
        ctx.eps = eps
        ctx.offset = offset
        return out, new_residual

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_new_residual: Tensor) -> tuple[Tensor | None, ...]:
        new_residual, weight = ctx.saved_tensors
        T, D = new_residual.shape
        num_programs = cdiv(T, _BACKWARD_ROWS)
        d_x = d_out.new_empty(T, D)
        d_residual = torch.empty_like(new_residual)
        partial_d_weights = new_residual.new_empty(num_programs, D)
        _add_rms_norm_backward_kernel[(num_programs,)](
            d_out.contiguous(), d_new_residual.contiguous(), new_residual, weight,
            d_x, d_residual, partial_d_weights, T, ctx.eps, ctx.offset,
            ROWS=_BACKWARD_ROWS, **_launch_options(D),
        )  # fmt: skip
        return d_x, d_residual, partial_d_weights.sum(0), None, None, None


def _tile_options(D: int) -> dict[str, int]:
    tile_rows = max(_TILE_SIZE // next_power_of_2(D), 1)
    options = _launch_options(D)
    return options | {"TILE_ROWS": tile_rows, "num_warps": max(options["num_warps"], 4)}


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
        T, D = x.shape
        # Triton lays a row out over its threads, and so orders the sum, by the row's alignment.
        # Columns of a wider tensor are read in place only if they are aligned as a copy would be.
        is_aligned = D % 16 == 0 and x.stride(0) % 16 == 0 and x.stride(1) == 1
        if x.data_ptr() % 16 or not (is_aligned or x.stride() == (D, 1)):
            x = x.clone(memory_format=torch.contiguous_format)
        out = x.new_empty(T, D)
        options = _tile_options(D)
        grid = (cdiv(T, options["TILE_ROWS"]),)
        _rms_norm_kernel[grid](x, weight, out, T, x.stride(0), eps, offset, **options)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        ctx.offset = offset
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        T, D = x.shape
        options = _tile_options(D)
        num_programs = cdiv(T, _BACKWARD_ROWS * options["TILE_ROWS"])
        d_x = x.new_empty(T, D)
        partial_d_weights = x.new_empty(num_programs, D, dtype=torch.float32)
        _rms_norm_backward_kernel[(num_programs,)](
            d_out.contiguous(), x, weight, d_x, partial_d_weights, T, x.stride(0), ctx.eps,
            ctx.offset, TILES=_BACKWARD_ROWS, **options,
        )  # fmt: skip
        return d_x, None if weight is None else partial_d_weights.sum(0), None, None


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    fp8_out: Quantized | None = None,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Return rms_norm(residual + x) [T, D] in x's dtype, and the new residual, that sum, in fp32.

    The weight may be an fp32 master, which is first rounded to x's dtype. If `fp8_out` is given,
    the first result is also quantised into it.
    """
    return _AddRMSNorm.apply(x.contiguous(), residual.contiguous(), weight, eps, fp8_out, offset)


def add_rms_norm_torch(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    fp8_out: Quantized | None = None,
    offset: float = 0.0,
    *,
    compute_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Compute `add_rms_norm` in torch."""
    residual = residual + x
    out = rms_norm_torch(
        residual.to(compute_dtype),
        cast_weight(weight, x.dtype),
        eps,
        offset,
        compute_dtype=compute_dtype,
    ).to(x.dtype)
    if fp8_out is not None:
        fp8_out.copy_(quantize_torch(out.detach()))
    return out, residual


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    """RMS-normalise the last dimension of x, and multiply by offset + weight if there is a weight.

    The result is computed in fp32 and rounded once, to x's dtype.
    """
    return _RMSNorm.apply(x.flatten(0, -2), weight, eps, offset).view(x.shape)


def rms_norm_torch(
    x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0, *, compute_dtype: torch.dtype
) -> Tensor:
    """Compute `rms_norm` in torch, with a sum whose order does not depend on the batch."""
    out = x.to(compute_dtype)
    out = out * torch.rsqrt(ordered_sum(out * out) / x.shape[-1] + eps)
    if weight is not None:
        weight = weight.to(compute_dtype)
        out = out * broadcast(weight + offset if offset else weight, out.shape)
    return out.to(x.dtype)

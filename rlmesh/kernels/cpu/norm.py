"""The RMS norm that adds to the residual stream."""

from typing import Any

import torch
from torch import Tensor

from rlmesh.kernels.ordered import ordered_sum, sum_over
from rlmesh.kernels.quantize import Quantized, quantize_torch
from rlmesh.kernels.rounding import cast_weight


def sum_of_squares(x: Tensor) -> Tensor:
    """Sum the squares of the last dimension, keeping it, in an order that depends on it alone."""
    # Unlike `sum`, the 2-norm of contiguous rows has a kernel that takes one row at a time.
    return torch.linalg.vector_norm(x.contiguous(), dim=-1, keepdim=True).square_()


def row_squares(x: Tensor) -> Tensor:
    """Compute `sums.row_squares` on a CPU."""
    return sum_of_squares(x)[:, 0]


class _AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        factor = weight.float() + offset if offset else weight.float()
        new_residual = x.to(torch.float32, copy=True).add_(residual)
        rstd = sum_of_squares(new_residual).div_(x.shape[1]).add_(eps).rsqrt_()
        ctx.save_for_backward(new_residual, rstd, factor)
        return (new_residual * rstd).mul_(factor).to(x.dtype), new_residual

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_new_residual: Tensor) -> tuple[Tensor | None, ...]:
        new_residual, rstd, factor = ctx.saved_tensors
        d_scaled = d_out.to(torch.float32, copy=True).mul_(rstd)
        products = d_scaled * new_residual
        d_weight = sum_over(products, 0)[0].clone()
        projection = ordered_sum(products.mul_(factor)) * rstd.square() / len(factor)
        d_residual = d_scaled.mul_(factor).add_(d_new_residual)
        d_residual -= torch.mul(new_residual, projection, out=products)
        return d_residual.to(d_out.dtype), d_residual, d_weight, None, None


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    fp8_out: Quantized | None = None,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Compute `norm.add_rms_norm` on a CPU."""
    out, new_residual = _AddRMSNorm.apply(x, residual, cast_weight(weight, x.dtype), eps, offset)
    if fp8_out is not None:
        fp8_out.copy_(quantize_torch(out.detach()))
    return out, new_residual

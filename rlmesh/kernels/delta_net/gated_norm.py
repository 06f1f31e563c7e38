"""The RMS norm of each value head's readout, times the SiLU of its gate z."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.delta_net.types import DeltaNetHeads
from rlmesh.kernels.ordered import broadcast, ordered_sum, sigmoid
from rlmesh.kernels.quantize import Quantized, store_quantized
from rlmesh.kernels.sizes import cdiv
from rlmesh.kernels.sums import column_sums

_COLUMNS = 1024  # of one program, which has whole heads
_BACKWARD_ROWS = 16  # a backward program sums the weight's gradient over this many tokens


@triton.jit
def _load_heads(ptrs, mask, V: tl.constexpr):
    return tl.load(ptrs, mask, 0.0).to(tl.float32).reshape(ptrs.shape[0] // V, V)


@triton.jit(do_not_specialize=["HK"])
def _gated_norm_kernel(
    readouts_ptr, qkvz_ptr, weight_ptr, out_ptr, fp8_values_ptr, fp8_scales_ptr, eps, HK,
    G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    first_column = tl.program_id(1) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    v_size = HK * G * V
    C = 2 * HK * K + v_size
    mask = columns < v_size
    x = _load_heads(readouts_ptr + row * 2 * v_size + columns, mask, V)
    z = _load_heads(qkvz_ptr + row * (C + v_size) + C + columns, mask, V)
    weight = tl.load(weight_ptr + tl.arange(0, V)).to(tl.float32)[None, :]
    out = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / V + eps) * weight * (z * tl.sigmoid(z))
    out = out.reshape(COLUMNS).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * v_size + columns, out, mask)
    if fp8_values_ptr is not None:
        store_quantized(out, fp8_values_ptr, fp8_scales_ptr, row, first_column, v_size, COLUMNS)


@triton.jit(do_not_specialize=["T", "HK"])
def _gated_norm_backward_kernel(
    d_out_ptr, readouts_ptr, qkvz_ptr, weight_ptr, d_readouts_ptr, d_qkvz_ptr, d_weight_ptr,
    T, eps, HK,
    G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    v_size = HK * G * V
    C = 2 * HK * K + v_size
    weight = tl.load(weight_ptr + tl.arange(0, V)).to(tl.float32)[None, :]
    d_weight = tl.zeros((COLUMNS // V, V), tl.float32)
    for i in range(ROWS):
        row = tl.program_id(0).to(tl.int64) * ROWS + i
        mask = (columns < v_size) & (row < T)
        z_offsets = row * (C + v_size) + C + columns
        x = _load_heads(readouts_ptr + row * 2 * v_size + columns, mask, V)
        z = _load_heads(qkvz_ptr + z_offsets, mask, V)
        d_out = _load_heads(d_out_ptr + row * v_size + columns, mask, V)
        rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / V + eps)
        normed = x * rstd
        sigmoid = tl.sigmoid(z)
        d_gated = d_out * z * sigmoid
        d_weight += d_gated * normed
        d_normed = d_gated * weight
        d_x = rstd * (d_normed - normed * (tl.sum(d_normed * normed, 1, keep_dims=True) / V))
        d_z = d_out * normed * weight * sigmoid * (1 + z * (1 - sigmoid))
        tl.store(d_readouts_ptr + row * v_size + columns, d_x.reshape(COLUMNS), mask)
        tl.store(d_qkvz_ptr + z_offsets, d_z.reshape(COLUMNS), mask)
    d_weight_ptrs = d_weight_ptr + tl.program_id(0) * v_size + columns
    tl.store(d_weight_ptrs, d_weight.reshape(COLUMNS), columns < v_size)


def gated_norm(
    readouts: Tensor,
    qkvz: Tensor,
    weight: Tensor,
    eps: float,
    heads: DeltaNetHeads,
    fp8_out: Quantized | None,
) -> Tensor:
    """Return the layer's output [T, HV V]. `readouts` is a view of what `delta_rule` has stored."""
    out = qkvz.new_empty(len(qkvz), heads.value_size)
    fp8_values, fp8_scales = fp8_out or (None, None)
    _gated_norm_kernel[(len(out), cdiv(heads.value_size, _COLUMNS))](
        readouts, qkvz, weight, out, fp8_values, fp8_scales, eps,
        **heads.kernel_sizes(), COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out


def gated_norm_backward(
    d_out: Tensor,
    readouts: Tensor,
    qkvz: Tensor,
    weight: Tensor,
    eps: float,
    heads: DeltaNetHeads,
    d_qkvz: Tensor,
) -> tuple[Tensor, Tensor]:
    """Fill z's columns of `d_qkvz`. Return the gradients of the readouts and each head's weight."""
    T = len(d_out)
    grid = (cdiv(T, _BACKWARD_ROWS), cdiv(heads.value_size, _COLUMNS))
    d_readouts = torch.empty_like(d_out)
    partial_d_weights = d_out.new_empty(grid[0], heads.value_size, dtype=torch.float32)
    _gated_norm_backward_kernel[grid](
        d_out, readouts, qkvz, weight, d_readouts, d_qkvz, partial_d_weights, T, eps,
        **heads.kernel_sizes(), COLUMNS=_COLUMNS, ROWS=_BACKWARD_ROWS,
    )  # fmt: skip
    return d_readouts, column_sums(partial_d_weights).view(-1, heads.value_dim)


def gated_norm_torch(
    readouts: Tensor,
    qkvz: Tensor,
    weight: Tensor,
    eps: float,
    heads: DeltaNetHeads,
    compute_dtype: torch.dtype,
) -> Tensor:
    """Compute `gated_norm` in torch."""
    x = readouts.to(compute_dtype).unflatten(1, (-1, heads.value_dim))
    normed = x * torch.rsqrt(ordered_sum(x * x) / heads.value_dim + eps)
    normed = normed * broadcast(weight, x.shape)
    z = qkvz[:, heads.conv_size :].to(compute_dtype)
    return (normed.flatten(1) * (z * sigmoid(z))).to(qkvz.dtype)

"""The SwiGLU activation, silu(gate) * up, on the two halves of one fused projection."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.quantize import Quantized, quantize_torch, store_quantized

_BLOCK = 1024


@triton.jit
def _swiglu_kernel(gate_up_ptr, out_ptr, fp8_values_ptr, fp8_scales_ptr, F, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = row * 2 * F + columns
    mask = columns < F
    gate = tl.load(gate_up_ptr + offsets, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + offsets + F, mask, 0.0).to(tl.float32)
    out = (gate * tl.sigmoid(gate) * up).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * F + columns, out, mask)
    if fp8_values_ptr is not None:
        store_quantized(
            out, fp8_values_ptr, fp8_scales_ptr, row, tl.program_id(1) * BLOCK, F, BLOCK
        )


@triton.jit
def _swiglu_backward_kernel(gate_up_ptr, d_out_ptr, d_gate_up_ptr, F, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = row * 2 * F + columns
    mask = columns < F
    gate = tl.load(gate_up_ptr + offsets, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + offsets + F, mask, 0.0).to(tl.float32)
    d_out = tl.load(d_out_ptr + row * F + columns, mask, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(d_gate_up_ptr + offsets, d_out * up * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(d_gate_up_ptr + offsets + F, d_out * gate * sigmoid, mask)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, fp8_out: Quantized | None) -> Tensor:
        T = len(gate_up)
        F = gate_up.shape[1] // 2
        out = gate_up.new_empty(T, F)
        fp8_values, fp8_scales = fp8_out or (None, None)
        grid = (T, triton.cdiv(F, _BLOCK))
        _swiglu_kernel[grid](gate_up, out, fp8_values, fp8_scales, F, _BLOCK)
        ctx.save_for_backward(gate_up)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        T, F = d_out.shape
        d_gate_up = torch.empty_like(gate_up)
        grid = (T, triton.cdiv(F, _BLOCK))
        _swiglu_backward_kernel[grid](gate_up, d_out.contiguous(), d_gate_up, F, _BLOCK)
        return d_gate_up, None


def swiglu(gate_up: Tensor, fp8_out: Quantized | None = None) -> Tensor:
    """Return silu(gate) * up [T, F] for gate_up [T, 2F], computed in fp32 and rounded once.

    If `fp8_out` is given, the result is also quantised into it.
    """
    return _SwiGLU.apply(gate_up.contiguous(), fp8_out)


def swiglu_torch(
    gate_up: Tensor, fp8_out: Quantized | None = None, *, compute_dtype: torch.dtype
) -> Tensor:
    """Compute `swiglu` in torch."""
    gate, up = gate_up.to(compute_dtype).chunk(2, dim=-1)
    # On a CPU, F.silu's rounding depends on an element's index, and exp's does not. The clamp
    # keeps exp finite, and with it the gradient.
    out = (gate / (1 + torch.exp((-gate).clamp(max=80))) * up).to(gate_up.dtype)
    if fp8_out is not None:
        fp8_out.copy_(quantize_torch(out.detach()))
    return out

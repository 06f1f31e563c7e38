"""silu(gate) * up, on the two halves of one fused projection."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.quantize import reserve, store_quantized

_BLOCK = 1024


@triton.jit
def _swiglu_kernel(gate_up_ptr, out_ptr, values_ptr, scales_ptr, F, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, inside = row * 2 * F + columns, columns < F
    gate = tl.load(gate_up_ptr + gates, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + gates + F, inside, 0.0).to(tl.float32)
    out = (gate * tl.sigmoid(gate) * up).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * F + columns, out, inside)
    if values_ptr is not None:
        store_quantized(out, values_ptr, scales_ptr, row, tl.program_id(1) * BLOCK, F, BLOCK)


@triton.jit
def _swiglu_backward_kernel(gate_up_ptr, d_out_ptr, d_gate_up_ptr, F, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, inside = row * 2 * F + columns, columns < F
    gate = tl.load(gate_up_ptr + gates, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + gates + F, inside, 0.0).to(tl.float32)
    d_out = tl.load(d_out_ptr + row * F + columns, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(d_gate_up_ptr + gates, d_out * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(d_gate_up_ptr + gates + F, d_out * gate * sigmoid, inside)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, fp8: bool) -> Tensor:
        T, F = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(T, F)
        _swiglu_kernel[(T, triton.cdiv(F, _BLOCK))](gate_up, out, *reserve(out, fp8), F, _BLOCK)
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


def swiglu(gate_up: Tensor, fp8: bool = False) -> Tensor:
    """[T, 2F] to [T, F], computed in fp32 and rounded once."""
    return _SwiGLU.apply(gate_up.contiguous(), fp8)


def swiglu_torch(gate_up: Tensor, wide: torch.dtype) -> Tensor:
    gate, up = gate_up.to(wide).chunk(2, dim=-1)
    # On a CPU, F.silu rounds an element by its place in the vector; exp does not. The bound keeps
    # exp finite, and with it the gradient.
    return (gate / (1 + torch.exp((-gate).clamp(max=80))) * up).to(gate_up.dtype)

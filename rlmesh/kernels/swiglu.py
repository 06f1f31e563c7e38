"""SwiGLU, silu(gate) * up, and the other gated activations, on one fused projection."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.quantize import Quantized, quantize_torch, store_quantized
from rlmesh.kernels.sizes import cdiv

_BLOCK = 1024
# GELU's tanh form equals x * sigmoid(a x + b x^3), as tanh(y) = 2 sigmoid(2 y) - 1.
_GELU_A = tl.constexpr(2 * math.sqrt(2 / math.pi))
_GELU_B = tl.constexpr(0.044715 * _GELU_A.value)


@dataclass(frozen=True)
class Activation:
    """The function of the gate by which `up` is multiplied.

    "clamped" is gpt-oss's: gate * sigmoid(alpha * gate) * (up + 1), with the gate at most `limit`
    and up within +-`limit`. Its gate and up are alternate columns, and not the two halves.
    """

    kind: Literal["silu", "gelu_tanh", "sigmoid", "clamped"]
    alpha: float = 1.0
    limit: float = 0.0


SILU = Activation("silu")
GELU_TANH = Activation("gelu_tanh")
SIGMOID = Activation("sigmoid")


@triton.jit
def _load_gate_up(row_ptr, F, KIND: tl.constexpr, BLOCK: tl.constexpr):
    if KIND == "clamped":
        columns = tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
        pairs = tl.load(row_ptr + columns, columns < 2 * F, 0.0)
        gate, up = tl.split(tl.reshape(pairs, (BLOCK, 2)))
    else:
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        gate = tl.load(row_ptr + columns, columns < F, 0.0)
        up = tl.load(row_ptr + columns + F, columns < F, 0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _clamp(gate, up, LIMIT: tl.constexpr):
    gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
    return gate, tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1


@triton.jit
def _sigmoid(gate, KIND: tl.constexpr, ALPHA: tl.constexpr):
    """Return the activation's sigmoid, and the derivative of its argument by the gate."""
    if KIND == "gelu_tanh":
        squared = gate * gate
        return tl.sigmoid(gate * (_GELU_A + _GELU_B * squared)), _GELU_A + 3 * _GELU_B * squared
    else:
        return tl.sigmoid(gate * ALPHA), ALPHA


@triton.jit
def _swiglu_kernel(
    gate_up_ptr, out_ptr, fp8_values_ptr, fp8_scales_ptr, F,
    KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate, up = _load_gate_up(gate_up_ptr + row * 2 * F, F, KIND, BLOCK)
    if KIND == "clamped":
        gate, up = _clamp(gate, up, LIMIT)
    sigmoid, _ = _sigmoid(gate, KIND, ALPHA)
    out = sigmoid * up if KIND == "sigmoid" else gate * sigmoid * up
    out = out.to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * F + columns, out, columns < F)
    if fp8_values_ptr is not None:
        store_quantized(
            out, fp8_values_ptr, fp8_scales_ptr, row, tl.program_id(1) * BLOCK, F, BLOCK
        )


@triton.jit
def _swiglu_backward_kernel(
    gate_up_ptr, d_out_ptr, d_gate_up_ptr, F,
    KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < F
    gate, up = _load_gate_up(gate_up_ptr + row * 2 * F, F, KIND, BLOCK)
    d_out = tl.load(d_out_ptr + row * F + columns, mask, 0.0).to(tl.float32)
    if KIND == "clamped":
        gate_is_free = gate <= LIMIT
        up_is_free = tl.abs(up) <= LIMIT
        gate, up = _clamp(gate, up, LIMIT)
    sigmoid, slope = _sigmoid(gate, KIND, ALPHA)
    if KIND == "sigmoid":
        d_gate = d_out * up * sigmoid * (1 - sigmoid)
        d_up = d_out * sigmoid
    else:
        d_gate = d_out * up * sigmoid * (1 + gate * slope * (1 - sigmoid))
        d_up = d_out * gate * sigmoid
    d_row_ptr = d_gate_up_ptr + row * 2 * F
    if KIND == "clamped":
        pairs = tl.interleave(tl.where(gate_is_free, d_gate, 0.0), tl.where(up_is_free, d_up, 0.0))
        pair_columns = tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
        tl.store(d_row_ptr + pair_columns, pairs, pair_columns < 2 * F)
    else:
        tl.store(d_row_ptr + columns, d_gate, mask)
        tl.store(d_row_ptr + columns + F, d_up, mask)


def _launch_options(activation: Activation) -> dict[str, Any]:
    return {
        "KIND": activation.kind,
        "ALPHA": float(activation.alpha),
        "LIMIT": float(activation.limit),
        "BLOCK": _BLOCK,
    }


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate_up: Tensor, fp8_out: Quantized | None, activation: Activation
    ) -> Tensor:
        T = len(gate_up)
        F = gate_up.shape[1] // 2
        out = gate_up.new_empty(T, F)
        fp8_values, fp8_scales = fp8_out or (None, None)
        ctx.options = _launch_options(activation)
        grid = (T, cdiv(F, _BLOCK))
        # The compiler might fuse other products with sums for a shard of another width.
        _swiglu_kernel[grid](
            gate_up, out, fp8_values, fp8_scales, F, **ctx.options, enable_fp_fusion=False
        )
        ctx.save_for_backward(gate_up)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        (gate_up,) = ctx.saved_tensors
        T, F = d_out.shape
        d_gate_up = torch.empty_like(gate_up)
        grid = (T, cdiv(F, _BLOCK))
        _swiglu_backward_kernel[grid](gate_up, d_out.contiguous(), d_gate_up, F, **ctx.options)
        return d_gate_up, None, None


def swiglu(
    gate_up: Tensor, fp8_out: Quantized | None = None, activation: Activation = SILU
) -> Tensor:
    """Return activation(gate) * up [T, F] for gate_up [T, 2F], computed in fp32 and rounded once.

    If `fp8_out` is given, the result is also quantised into it.
    """
    return _SwiGLU.apply(gate_up.contiguous(), fp8_out, activation)


def swiglu_torch(
    gate_up: Tensor,
    fp8_out: Quantized | None = None,
    activation: Activation = SILU,
    *,
    compute_dtype: torch.dtype,
) -> Tensor:
    """Compute `swiglu` in torch."""
    wide = gate_up.to(compute_dtype)
    if activation.kind == "clamped":
        gate = wide[:, 0::2].clamp(max=activation.limit)
        up = wide[:, 1::2].clamp(-activation.limit, activation.limit) + 1
        argument = gate * activation.alpha
    else:
        gate, up = wide.chunk(2, dim=-1)
        argument = gate
    if activation.kind == "gelu_tanh":
        argument = gate * (_GELU_A.value + _GELU_B.value * (gate * gate))
    # On a CPU, the rounding of F.silu and of sigmoid depends on an element's index, and exp's does
    # not. The clamp keeps exp finite, and with it the gradient.
    denominator = 1 + torch.exp((-argument).clamp(max=80))
    out = up / denominator if activation.kind == "sigmoid" else gate / denominator * up
    out = out.to(gate_up.dtype)
    if fp8_out is not None:
        fp8_out.copy_(quantize_torch(out.detach()))
    return out

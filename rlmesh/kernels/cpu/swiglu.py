"""SwiGLU. The other gated activations keep their portable form."""

from typing import Any

import torch
from torch import Tensor

from rlmesh.kernels.cpu.chunks import row_chunks
from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.swiglu import SILU, Activation, swiglu_torch


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        for inputs, outputs in row_chunks(gate_up, out):
            gate, up = inputs.float().chunk(2, 1)
            # The rounding of F.silu depends on an element's index, and that of exp does not.
            denominator = gate.neg().exp_().add_(1)
            outputs.copy_(torch.div(gate, denominator, out=denominator).mul_(up))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        d_gate_up = torch.empty_like(gate_up)
        for inputs, d_outputs, d_inputs in row_chunks(gate_up, d_out, d_gate_up):
            gate, up = inputs.to(torch.float32, copy=True).chunk(2, 1)
            d_gate, d_up = d_inputs.chunk(2, 1)
            sigmoid = gate.neg().exp_().add_(1).reciprocal_()
            d_sigmoid = d_outputs.to(torch.float32, copy=True).mul_(sigmoid)
            up.mul_(d_sigmoid)
            d_up.copy_(d_sigmoid.mul_(gate))
            # up * d_out * sigmoid * (1 + gate * (1 - sigmoid)), without a fused multiply-add
            d_gate.copy_(up.mul_(gate.mul_(sigmoid.neg_().add_(1)).add_(1)))
        return d_gate_up


def swiglu(
    gate_up: Tensor, fp8_out: Quantized | None = None, activation: Activation = SILU
) -> Tensor:
    """Compute `swiglu.swiglu` on a CPU."""
    if activation == SILU and fp8_out is None:
        return _SwiGLU.apply(gate_up)
    return swiglu_torch(gate_up, fp8_out, activation, compute_dtype=torch.float32)

"""Gemma's soft cap on logits, cap * tanh(logits / cap), and its gradient. Both work in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.sizes import cdiv

_BLOCK = 2048


@triton.jit
def _softcap_kernel(logits_ptr, V, cap, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ptrs = logits_ptr + tl.program_id(0).to(tl.int64) * V + columns
    logits = tl.load(ptrs, columns < V, 0.0).to(tl.float32)
    tl.store(ptrs, cap * (1 - 2 / (tl.exp(logits * (2 / cap)) + 1)), columns < V)


@triton.jit
def _softcap_backward_kernel(d_logits_ptr, capped_ptr, V, cap, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * V + columns
    tanh = tl.load(capped_ptr + offsets, columns < V, 0.0).to(tl.float32) / cap
    d_capped = tl.load(d_logits_ptr + offsets, columns < V, 0.0).to(tl.float32)
    tl.store(d_logits_ptr + offsets, d_capped * tl.maximum(1 - tanh * tanh, 0.0), columns < V)


def softcap_(logits: Tensor, cap: float) -> None:
    """Cap contiguous logits [rows, V], computing in fp32 and rounding once."""
    num_rows, V = logits.shape
    grid = (num_rows, cdiv(V, _BLOCK))
    _softcap_kernel[grid](logits, V, float(cap), _BLOCK, enable_fp_fusion=False)


def softcap_torch_(logits: Tensor, cap: float, *, compute_dtype: torch.dtype) -> None:
    """Compute `softcap_` in torch, from exp, whose rounding does not depend on the index."""
    exps = torch.exp(logits.to(compute_dtype) * (2 / cap))
    logits.copy_(cap * (1 - 2 / (exps + 1)))


def softcap_backward_(d_logits: Tensor, capped: Tensor, cap: float) -> None:
    """Turn the gradient of the `capped` logits into that of the logits before the cap.

    A logit that has since been masked with -inf gets no gradient.
    """
    num_rows, V = capped.shape
    grid = (num_rows, cdiv(V, _BLOCK))
    _softcap_backward_kernel[grid](d_logits, capped, V, float(cap), _BLOCK)


def softcap_backward_torch_(
    d_logits: Tensor, capped: Tensor, cap: float, *, compute_dtype: torch.dtype
) -> None:
    """Compute `softcap_backward_` in torch."""
    tanh = capped.to(compute_dtype) / cap
    d_logits.mul_((1 - tanh * tanh).clamp(min=0))

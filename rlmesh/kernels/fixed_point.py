"""Probability mass in fixed point: as integers, whose sum is the same in any order."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

UNIT_MASS = 2.0**40  # the likeliest token's mass; 2**23 such tokens still fit an int64
KERNEL_UNIT_MASS = tl.constexpr(UNIT_MASS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter has no libdevice


@triton.jit
def exact_exp(x):
    """Return exp(x) with the bits of torch's `exp`, which `tl.exp` does not have."""
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


@triton.jit
def to_integer_mass(relative):
    """Compute `integer_mass` in a kernel."""
    return (relative * KERNEL_UNIT_MASS).to(tl.int64)


def relative_mass(scaled_logits: Tensor, max_logit: Tensor, compute_dtype: torch.dtype) -> Tensor:
    """Return exp(scaled_logits - max_logit) in fp32: probabilities relative to the largest."""
    return torch.exp((scaled_logits - max_logit).to(compute_dtype)).float()


def integer_mass(relative: Tensor) -> Tensor:
    """Convert probabilities that are relative to the likeliest token's to int64."""
    return (relative * UNIT_MASS).long()

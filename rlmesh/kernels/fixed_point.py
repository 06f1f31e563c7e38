"""Probability mass in fixed point: as integers, whose sum is the same in any order."""

import torch
from torch import Tensor

UNIT_MASS = 2.0**40  # the likeliest token's mass; 2**23 such tokens still fit an int64


def relative_mass(scaled_logits: Tensor, max_logit: Tensor, compute_dtype: torch.dtype) -> Tensor:
    """Return exp(scaled_logits - max_logit) in fp32: probabilities relative to the largest."""
    return torch.exp((scaled_logits - max_logit).to(compute_dtype)).float()


def integer_mass(relative: Tensor) -> Tensor:
    """Convert probabilities that are relative to the likeliest token's to int64."""
    return (relative * UNIT_MASS).long()

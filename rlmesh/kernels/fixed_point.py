"""Probabilities as integers, whose sum is the same in any order."""

import torch
from torch import Tensor

UNIT_MASS = 2.0**40  # that of the likeliest token; 2**23 tokens of it still fit an int64


def relative_mass(scaled_logits: Tensor, peak: Tensor, wide: torch.dtype) -> Tensor:
    return torch.exp((scaled_logits - peak).to(wide)).float()


def integer_mass(relative: Tensor) -> Tensor:
    """Probabilities, relative to the likeliest token's, in fixed point."""
    return (relative * UNIT_MASS).long()

"""A sum whose order is fixed by the row's width, for the portable kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _OrderedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        width = ctx.width = x.shape[-1]
        half = 1 << (width - 1).bit_length()
        if half != width:
            x = F.pad(x, (0, half - width))
        while half := half // 2:
            x = torch.add(*x.chunk(2, -1))
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.expand(*grad.shape[:-1], ctx.width)


def ordered_sum(x: Tensor) -> Tensor:
    """Sum the last dimension, keeping it, by adding its halves until one column is left.

    `torch.sum` picks its order from the whole tensor's shape; elementwise adds leave no choice.
    """
    return _OrderedSum.apply(x)

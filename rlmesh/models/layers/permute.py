"""Copy tokens into their experts' order and add them up again, with deterministic gradients.

Shapes: T tokens, and k experts for each token.
"""

from typing import Any

import torch
from torch import Tensor

from rlmesh.kernels.registry import Kernels


class Permute(torch.autograd.Function):
    """Returns x[source_tokens], in which token t's copies are the rows token_rows[t].

    The backward pass adds those rows in a fixed order. Any other row is padding, and is ignored.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, source_tokens: Tensor, token_rows: Tensor, kernels: Kernels
    ) -> Tensor:
        ctx.token_rows = token_rows
        ctx.kernels = kernels
        return x.index_select(0, source_tokens)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        kernels = ctx.kernels
        ones = torch.ones_like(ctx.token_rows, dtype=kernels.compute_dtype)
        return kernels.combine(d_out, ctx.token_rows, ones), None, None, None


class Combine(torch.autograd.Function):
    """Adds up each token's rows of the experts' outputs, times its routing weights [T, k]."""

    @staticmethod
    def forward(
        ctx: Any, outputs: Tensor, token_rows: Tensor, weights: Tensor, kernels: Kernels
    ) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(outputs, token_rows, weights)
        return kernels.combine(outputs, token_rows, weights)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        d_outputs, d_weights = ctx.kernels.combine_backward(d_out, *ctx.saved_tensors)
        return d_outputs, None, d_weights, None

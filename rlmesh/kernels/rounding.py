"""Round fp32 master weights for a forward pass, once for many micro-batches, as autocast does."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

_copies: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("copies", default=None)


@contextmanager
def keeping_rounded_weights() -> Iterator[None]:
    """Let `rounded` keep its copy of each parameter. None of them may change in this context."""
    token = _copies.set({})
    try:
        yield
    finally:
        _copies.reset(token)


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weight as `dtype`, within an autograd function, which supplies its gradient."""
    copies = _copies.get()
    if copies is None or not isinstance(weight, nn.Parameter) or weight.dtype == dtype:
        return weight.to(dtype)
    if weight not in copies:
        copies[weight] = weight.to(dtype)
    return copies[weight]


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a small weight as `dtype`, in which its gradient is then rounded too.

    `weight.to(dtype)` would round the gradient of a master, and not that of FSDP's gathered copy.
    """
    return weight.to(dtype, copy=weight.requires_grad and torch.is_grad_enabled())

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

"""Cut a series of elementwise operations into chunks of rows, whose temporaries stay in cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

_ELEMENTS_PER_THREAD = 1 << 18


def row_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield the same rows of each tensor. The first one's width decides how many."""
    first = tensors[0]
    max_elements = _ELEMENTS_PER_THREAD * torch.get_num_threads()
    if first.numel() <= max_elements:
        return iter([tensors])
    num_chunks = min(-(-first.numel() // max_elements), len(first))
    return zip(*(tensor.tensor_split(num_chunks) for tensor in tensors), strict=True)

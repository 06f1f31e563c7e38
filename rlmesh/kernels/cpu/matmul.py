"""The bf16 matmuls on a processor with AMX. Anywhere else they keep their portable form.

MKL defines the forward result. torch's own matmul is faster for many rows, and is used instead at
exactly those shapes at which a check at run time shows that it gives the same bits.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmesh.kernels.cpu import amx
from rlmesh.kernels.gradient_matmul import library_mm
from rlmesh.kernels.matmul import (
    PORTABLE_COLUMNS,
    cancelling_operands,
    matmul_torch,
    shows_order,
)

_CHUNK_ROWS = 512
_ROW_MULTIPLE = 64  # torch's matmul gets rows padded to this, so that there are few shapes to check


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `matmul.matmul` in chunks, which keeps the fp32 results small."""
    if not amx.supports(x, weight):
        return matmul_torch(x, weight, bias, torch.bfloat16)
    out = x.new_empty(len(x), len(weight))
    for first_column in range(0, len(weight), PORTABLE_COLUMNS):
        columns = slice(first_column, first_column + PORTABLE_COLUMNS)
        for first_row in range(0, len(x), _CHUNK_ROWS):
            rows = slice(first_row, first_row + _CHUNK_ROWS)
            own_bias = None if bias is None else bias[columns]
            _matmul_chunk(x[rows], weight[columns], own_bias, out[rows, columns])
    return out


def _matmul_chunk(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    M = len(x)
    padding = -M % _ROW_MULTIPLE
    if M <= _ROW_MULTIPLE:  # with few rows, MKL is a quarter faster at the transposed product
        result = amx.mm(weight, x.T).T
    elif bias is None and _torch_agrees(M + padding, *weight.shape, torch.get_num_threads()):
        x = F.pad(x, (0, 0, 0, padding)) if padding else x
        operands = (x.contiguous(), weight.contiguous().T)  # as they were in the check
        if not padding and out.is_contiguous():
            torch.mm(*operands, out=out)
            return
        result = torch.mm(*operands)[:M]
    else:
        result = amx.mm(x, weight.T)
    out.copy_(result if bias is None else result.add_(bias))


@cache
def _torch_agrees(M: int, N: int, K: int, num_threads: int) -> bool:
    """Tell whether torch gives MKL's bits at this shape. `num_threads` only keys the cache."""
    if not shows_order(M, N, K):
        return False
    # Drawing all rows would take longer than the products.
    x, weight = cancelling_operands(61, 59, K, torch.bfloat16, torch.device("cpu"))
    x = x.index_select(0, torch.arange(M) % len(x))
    weight = weight.index_select(0, torch.arange(N) % len(weight))
    return torch.equal(torch.mm(x, weight.T), amx.mm(x, weight.T).bfloat16())


def gradient_mm(a: Tensor, b: Tensor) -> Tensor:
    """Compute `gradient_matmul.library_mm` for bf16 operands, with AMX unrounded."""
    return amx.mm(a, b) if amx.supports(a, b) else library_mm(a, b, torch.bfloat16)

"""The backward pass's matmuls, in which an element's bits depend on its row and its column alone.

So neither the sharding of a weight nor the number of threads changes a gradient. As in the forward
pass, a plain form defines the result, and the library is used at exactly those shapes at which a
check at run time shows that it gives the same bits. Either operand may be a transposed view.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.matmul import (
    PORTABLE_COLUMNS,
    Tile,
    cancelling_operands,
    device_limits,
    shows_order,
)
from rlmesh.kernels.sizes import cdiv

# Computes a @ b into `out`, or with True adds the finished product to it.
_Product = Callable[[Tensor, Tensor, Tensor, bool], None]
_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a matrix's shape and its strides

_TILES = (Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 4), Tile(64, 64, 64, 4, 4))
_ALIGNMENT = 16  # bytes; cuBLAS chooses another kernel for operands that are less aligned
_PORTABLE_TILE = 128
_PORTABLE_MULTIPLE = 64  # the portable form pads to this, so that there are few shapes to check
_CHECKED_ROWS = 61  # a check repeats so many rows and columns, as drawing all would take long
_CHECKED_COLUMNS = 59
_COMPARED_REPEATS = 64  # of those rows, at a time


@triton.jit(do_not_specialize=["M"])
def _gradient_matmul_kernel(
    a_ptr, b_ptr, out_ptr, M, N, K, stride_am, stride_ak, stride_bk, stride_bn,
    ACCUMULATE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the output, in a single pass over K."""
    grid_n = tl.cdiv(N, BLOCK_N)
    program = tl.program_id(0)
    row_tile, column_tile = tl.swizzle2d(
        program // grid_n, program % grid_n, tl.cdiv(M, BLOCK_M), grid_n, 8
    )
    rows = (row_tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    columns = (column_tile * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    ks = tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + rows * stride_am + ks[None, :] * stride_ak
    b_ptrs = b_ptr + ks[:, None] * stride_bk + columns * stride_bn
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):
        a = tl.load(a_ptrs, (rows < M) & (ks[None, :] < K - k), 0.0)
        b = tl.load(b_ptrs, (ks[:, None] < K - k) & (columns < N), 0.0)
        acc = tl.dot(a, b, acc)
        a_ptrs += BLOCK_K * stride_ak
        b_ptrs += BLOCK_K * stride_bk
    out_ptrs = out_ptr + rows * N + columns
    mask = (rows < M) & (columns < N)
    if ACCUMULATE:
        # With a plain sum and K = 1, the compiler would begin the dot with the earlier total.
        acc = tl.fma(acc, 1.0, tl.load(out_ptrs, mask, 0.0))
    tl.store(out_ptrs, acc, mask)


def gradient_matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a [M, K] @ b [K, N] as `dtype`."""
    out = a.new_empty(a.shape[0], b.shape[1], dtype=dtype)
    _on_tensor_cores(a, b, out, False)
    return out


def accumulate_matmul(acc: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `gradient_matmul`'s fp32 result to `acc` in place, without storing it first."""
    _on_tensor_cores(a, b, acc, True)


def _on_tensor_cores(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    # The first test is all that most calls need, and in a small micro-batch the host's time counts.
    if not _suits_cublas(a, b, out, accumulate):
        a = _dense(a)
        b = _dense(b)
        if not _suits_cublas(a, b, out, accumulate):
            return _triton(a, b, out, accumulate)
    return _cublas(a, b, out, accumulate)


def _suits_cublas(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> bool:
    is_aligned = (a.data_ptr() | b.data_ptr() | out.data_ptr()) % _ALIGNMENT == 0
    return a.is_cuda and is_aligned and _agrees(_cublas, _triton, *_case(a, b, out), accumulate)


def _triton(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    M, N = out.shape
    min_programs = 0.7 * device_limits(a.device).num_sms
    sizes = [(tile, cdiv(M, tile.block_m) * cdiv(N, tile.block_n)) for tile in _TILES]
    tile, num_programs = next((pair for pair in sizes if pair[1] >= min_programs), sizes[-1])
    if num_programs:
        _gradient_matmul_kernel[(num_programs,)](
            a, b, out, M, N, a.shape[1], *a.stride(), *b.stride(), accumulate,
            tile.block_m, tile.block_n, tile.block_k,
            num_warps=tile.num_warps, num_stages=tile.num_stages,
        )  # fmt: skip


def _cublas(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    if accumulate:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    elif out.dtype == a.dtype:
        torch.mm(a, b, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)


def gradient_matmul_torch(
    a: Tensor, b: Tensor, dtype: torch.dtype, mm: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Compute `gradient_matmul` with `mm`, in chunks that keep the upcast copies small."""
    out = a.new_empty(a.shape[0], b.shape[1], dtype=dtype)
    for rows, result in _row_chunks(a, b, mm):
        out[rows] = result
    return out


def accumulate_matmul_torch(
    acc: Tensor, a: Tensor, b: Tensor, mm: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Compute `accumulate_matmul` with `mm`."""
    for rows, result in _row_chunks(a, b, mm):
        acc[rows].add_(result.float())


def _row_chunks(
    a: Tensor, b: Tensor, mm: Callable[[Tensor, Tensor], Tensor]
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the product's rows in chunks. A long sum is made of parts at fixed places."""
    for start in range(0, len(a), PORTABLE_COLUMNS):
        rows = slice(start, start + PORTABLE_COLUMNS)
        parts = zip(a[rows].split(PORTABLE_COLUMNS, 1), b.split(PORTABLE_COLUMNS), strict=True)
        total = mm(*next(parts))
        for left, right in parts:
            total = total.to(torch.promote_types(total.dtype, torch.float32)).add_(mm(left, right))
        yield rows, total


def library_mm(a: Tensor, b: Tensor, operand_dtype: torch.dtype) -> Tensor:
    """Return a @ b in `operand_dtype`, as the library computes it in tiles of one shape."""
    M, K = a.shape
    N = b.shape[1]
    a = _padded(a, -M % _PORTABLE_MULTIPLE, -K % _PORTABLE_MULTIPLE, operand_dtype)
    b = _padded(b, -K % _PORTABLE_MULTIPLE, -N % 16, operand_dtype)
    out = a.new_empty(len(a), b.shape[1])
    case = (*_case(a, b, out), False, torch.get_num_threads())
    (_whole if _agrees(_whole, _in_tiles, *case) else _in_tiles)(a, b, out, False)
    return out[:M, :N]


def _whole(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    torch.mm(a, b, out=out)


def _in_tiles(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    size = _PORTABLE_TILE
    lefts = [F.pad(part, (0, 0, 0, size - len(part))).contiguous() for part in a.split(size)]
    rights = [F.pad(part, (0, size - part.shape[1])).contiguous() for part in b.split(size, 1)]
    with _on_one_thread():
        for (row, left), (column, right) in product(enumerate(lefts), enumerate(rights)):
            tile = out[row * size : (row + 1) * size, column * size : (column + 1) * size]
            tile.copy_(torch.mm(left, right)[: tile.shape[0], : tile.shape[1]])


@contextmanager
def _on_one_thread() -> Iterator[None]:
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)


def _padded(x: Tensor, num_rows: int, num_columns: int, dtype: torch.dtype) -> Tensor:
    """Return x as a dense `dtype`, with so many more rows and columns, and still transposed."""
    if _is_transposed(x):
        return _padded(x.T, num_columns, num_rows, dtype).T
    if num_rows or num_columns:
        x = F.pad(x, (0, num_columns, 0, num_rows))
    return x.to(dtype).contiguous()


def _is_transposed(x: Tensor) -> bool:
    return x.stride(0) == 1 and x.stride(1) > 1


def _dense(x: Tensor) -> Tensor:
    if not _is_transposed(x):
        return x.contiguous()
    return x if x.stride(1) == x.shape[0] else x.T.contiguous().T


def _case(
    a: Tensor, b: Tensor, out: Tensor
) -> tuple[_Layout, _Layout, torch.dtype, torch.dtype, torch.device]:
    """Return all that the library chooses its kernel by."""
    return (a.shape, a.stride()), (b.shape, b.stride()), a.dtype, out.dtype, a.device


def _rows_like(like: Tensor, x: Tensor, rows: Tensor) -> Tensor:
    """Return x[rows] with the strides of `like`, which is dense."""
    chosen = x.T.contiguous()[:, rows].contiguous().T if _is_transposed(like) else x[rows]
    # The stride of a single row or column moves no element, but it decides the library's kernel.
    return chosen.as_strided(like.shape, like.stride())


@cache
def _agrees(
    library: _Product, definition: _Product, a_layout: _Layout, b_layout: _Layout,
    dtype: torch.dtype, out_dtype: torch.dtype, device: torch.device, accumulate: bool,
    num_threads: int = 0,
) -> bool:  # fmt: skip
    """Tell whether the operands are dense, and the library gives the definition's bits for them.

    `num_threads` only keys the cache.
    """
    like_a, like_b = (torch.empty_strided(*each, device="meta") for each in (a_layout, b_layout))
    if _dense(like_a) is not like_a or _dense(like_b) is not like_b:
        return False
    (M, K), N = like_a.shape, like_b.shape[1]
    if not shows_order(M, N, K):
        return False
    x, weight = cancelling_operands(_CHECKED_ROWS, _CHECKED_COLUMNS, K, torch.bfloat16, device)
    x = x.to(dtype)
    weight = weight.to(dtype)
    # Much smaller than the terms, so that it would be lost if their sum began with it.
    initial = 2.0**-20 / 3
    expected = x.new_full((len(x), len(weight)), initial, dtype=out_dtype)
    definition(x, weight.T, expected, accumulate)

    rows = torch.arange(M, device=device) % len(x)
    columns = torch.arange(N, device=device) % len(weight)
    a = _rows_like(like_a, x, rows)
    b = _rows_like(like_b.T, weight, columns).T
    found = x.new_full((M, N), initial, dtype=out_dtype)
    library(a, b, found, accumulate)
    some_rows = expected[:, columns].repeat(_COMPARED_REPEATS, 1)
    return all(torch.equal(part, some_rows[: len(part)]) for part in found.split(len(some_rows)))

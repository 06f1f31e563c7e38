"""x @ weight.T in one pass over K, so that a row's bits do not depend on the other rows.

On a GPU the Triton kernel defines the result. cuBLAS is faster, and stands in for it at exactly
those shapes at which it has been seen to give the same bits.
"""

import os
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

# The only row counts that the portable form hands to the library, so all of them can be checked.
PORTABLE_ROWS = (16, 32, 64, 128, 256)
# Wider weights are taken in pieces of this many rows, which keeps an upcast copy small.
PORTABLE_COLUMNS = 4096

# On Intel's processors, only MKL's strict mode keeps the order of a long K whatever the rows and
# threads. MKL reads this at its first call. Other makers' processors have no such mode.
if "Intel" in torch.cpu.get_capabilities().get("cpu_name", ""):
    os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")

_ALIGNMENT = 256  # bytes; cuBLAS may choose another kernel for operands that have less


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    num_warps: int
    num_stages: int


# Largest first. Every tile adds K in the same order, so the choice affects speed alone.
_TILES = (
    _Tile(128, 128, 64, 8, 3),
    _Tile(64, 128, 128, 4, 4),
    _Tile(64, 64, 128, 4, 6),
    _Tile(64, 64, 128, 4, 3),  # for cards with less shared memory
    _Tile(64, 32, 128, 4, 4),
    _Tile(16, 64, 128, 4, 4),
    _Tile(16, 32, 128, 4, 8),
    _Tile(16, 16, 512, 2, 4),
)


@triton.jit(do_not_specialize=["M"])
def _matmul_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, M, N, K,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Programs walk the output in bands of eight row tiles, which share weight tiles in L2.
    band_size = 8 * tl.cdiv(N, COLUMNS)
    band, within = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    band_height = tl.minimum(tl.cdiv(M, ROWS) - band * 8, 8)
    rows = (band * 8 + within % band_height) * ROWS + tl.arange(0, ROWS)
    columns = within // band_height * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEPTH)

    # Rows and columns past the edge repeat the last one, and are not stored.
    x_ptrs = x_ptr + tl.minimum(rows, M - 1).to(tl.int64)[:, None] * K + depth[None, :]
    weight_ptrs = weight_ptr + tl.minimum(columns, N - 1).to(tl.int64)[None, :] * K + depth[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, K, DEPTH):
        x = tl.load(x_ptrs + k, depth[None, :] < K - k, 0.0)
        weight = tl.load(weight_ptrs + k, depth[:, None] < K - k, 0.0)
        total = tl.dot(x, weight, total)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns, columns < N, 0.0).to(tl.float32)[None, :]
    inside = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(out_ptr + rows.to(tl.int64)[:, None] * N + columns[None, :], total, inside)


@cache
def device_limits(device: torch.device) -> tuple[int, int]:
    """Multiprocessors, and bytes of shared memory a program may use."""
    if device.type != "cuda":  # Triton's interpreter
        return 1, 1 << 20
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_block_optin


@cache
def _choose_tile(M: int, N: int, limits: tuple[int, int]) -> _Tile:
    """The largest tile that fits the card and still gives most multiprocessors a program."""
    multiprocessors, shared_bytes = limits
    usable = [
        tile
        for tile in _TILES
        if (tile.rows + tile.columns) * tile.depth * 2 * tile.num_stages <= shared_bytes
        and (tile.rows == 16 if M <= 32 else 16 < tile.rows <= max(M, 64))
    ]
    for tile in usable:
        if triton.cdiv(M, tile.rows) * triton.cdiv(N, tile.columns) >= 0.7 * multiprocessors:
            return tile
    return usable[-1]


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [M, K] @ weight [N, K].T + bias [N], added in fp32 and rounded once."""
    x, M, done = x.contiguous(), len(x), 0
    out = x.new_empty(M, len(weight))
    if x.is_cuda and bias is None and not (x.data_ptr() | weight.data_ptr()) % _ALIGNMENT:
        rows = M - M % (64 if M <= 1024 else 256)  # so that there are few shapes to check
        if rows and _library_agrees(rows, *weight.shape, x.dtype, x.device):
            torch.mm(x[:rows], weight.T, out=out[:rows])
            done = rows
    if done < M:
        _one_pass(x[done:], weight, bias, out[done:])
    return out


def _one_pass(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    (M, K), N = x.shape, len(weight)
    tile = _choose_tile(triton.cdiv(M, 16) * 16, N, device_limits(x.device))
    _matmul_kernel[(triton.cdiv(M, tile.rows) * triton.cdiv(N, tile.columns),)](
        x, weight, bias, out, M, N, K, tile.rows, tile.columns, tile.depth,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    return out


@cache
def _library_agrees(M: int, N: int, K: int, dtype: torch.dtype, device: torch.device) -> bool:
    x, weight = cancelling_operands(M, N, K, dtype, device)
    return torch.equal(torch.mm(x, weight.T), _one_pass(x, weight, None, x.new_empty(M, N)))


def cancelling_operands(
    M: int, N: int, K: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """x and weight in which each product meets its own negative.

    Their matmul is nothing but rounding error, in which any change of order shows. On ordinary
    values, rounding the result to bf16 would hide most.
    """
    rng, half = torch.Generator(device).manual_seed(0), (K + 1) // 2
    order = torch.randperm(K, generator=rng, device=device)
    x, weight = (torch.randn(n, half, generator=rng, dtype=dtype, device=device) for n in (M, N))
    x *= 2.0 ** torch.randint(-6, 6, (half,), generator=rng, device=device)
    signs = torch.where(order < half, 1, -1) * (
        order != half - 1 if K % 2 else 1
    )  # the odd one out
    return x.index_select(1, order % half), weight.index_select(1, order % half).mul_(signs)


def matmul_torch(x: Tensor, weight: Tensor, bias: Tensor | None, operands: torch.dtype) -> Tensor:
    """The same through the device's own library, which gets its operands as `operands`."""
    # An accelerator's library has a kernel for every shape, so it is given one shape for each K.
    heights, width = (PORTABLE_ROWS, 16) if x.is_cpu else (PORTABLE_ROWS[-1:], PORTABLE_COLUMNS)
    (M, _), N = x.shape, weight.shape[0]
    out, pieces = x.new_empty(M, N), []
    for rows, height in _pieces(M, heights):
        piece = x.new_zeros(height, x.shape[1], dtype=operands)
        piece[: rows.stop - rows.start] = x[rows]
        pieces.append((rows, piece))
    for start in range(0, N, PORTABLE_COLUMNS):
        columns = slice(start, end := min(start + PORTABLE_COLUMNS, N))
        weight_piece = weight[columns].to(operands)
        if spare := (start - end) % width:  # libraries have other code for a few columns too
            weight_piece = F.pad(weight_piece, (0, 0, 0, spare))
        for rows, piece in pieces:
            result = _library_product(piece, weight_piece)[: rows.stop - rows.start, : end - start]
            out[rows, columns] = result if bias is None else result + bias[columns]
    return out


def _library_product(x: Tensor, weight: Tensor) -> Tensor:
    """With few rows, a CPU's library is up to a quarter faster at the transposed product."""
    is_few = x.is_cpu and x.dtype == torch.float32 and len(x) <= 64
    if is_few and _transposed_agrees(len(x), *weight.shape, torch.get_num_threads()):
        return F.linear(weight, x).T
    return F.linear(x, weight)


@cache
def _transposed_agrees(M: int, N: int, K: int, num_threads: int) -> bool:
    operands = cancelling_operands(M, N, K, torch.bfloat16, torch.device("cpu"))
    x, weight = (operand.float() for operand in operands)
    return torch.equal(F.linear(weight, x).T, F.linear(x, weight))


@lru_cache(1024)
def _pieces(M: int, heights: tuple[int, ...]) -> list[tuple[slice, int]]:
    """Each one's rows, and its padded height. A further piece costs about 32 rows of padding."""
    pieces, done = [], 0
    while heights[0] < M - done and not any(0 <= rows - M + done <= 32 for rows in heights):
        height = max(rows for rows in heights if rows < M - done)
        pieces.append((slice(done, done := done + height), height))
    return [*pieces, (slice(done, M), next(rows for rows in heights if rows >= M - done))]


def backward_matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """a @ b as `dtype`. Gradients have to repeat, not to match across batches: any order does."""
    return torch.mm(a, b) if a.dtype == dtype else torch.mm(a, b, out_dtype=dtype)


def accumulate_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a gradient a @ b to an fp32 total, without storing it first."""
    torch.addmm(total, a, b, out_dtype=total.dtype, out=total)


def accumulate_matmul_torch(total: Tensor, a: Tensor, b: Tensor, operands: torch.dtype) -> None:
    b = b.to(operands)
    for part, rows in zip(total.split(PORTABLE_COLUMNS), a.split(PORTABLE_COLUMNS), strict=True):
        part += torch.mm(rows.to(operands), b).to(total.dtype)


def backward_matmul_torch(
    a: Tensor, b: Tensor, dtype: torch.dtype, operands: torch.dtype
) -> Tensor:
    if operands.itemsize < 4:  # too coarse for partial sums, and nothing is upcast
        return torch.mm(a.to(operands), b.to(operands)).to(dtype)
    pieces = zip(a.split(PORTABLE_COLUMNS, 1), b.split(PORTABLE_COLUMNS), strict=True)
    products = (torch.mm(left.to(operands), right.to(operands)) for left, right in pieces)
    return reduce(Tensor.add_, products).to(dtype)

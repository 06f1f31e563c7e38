"""x @ weight.T without split-K, so that a row's bits do not depend on the other rows.

On a GPU the Triton kernel defines the result. cuBLAS is faster, and is used instead at exactly
those shapes at which a check at run time shows that it gives the same bits.
"""

import os
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.sizes import cdiv

# The only values of M that the portable form passes to the library, so all of them can be checked.
PORTABLE_ROWS = (16, 32, 64, 128, 256)
# The portable form takes N in chunks of this size, which keeps the weight's upcast copy small.
PORTABLE_COLUMNS = 4096
# On a CPU, torch leaves bf16 products to oneDNN only above 16 x 16 x 16 terms, and sums smaller
# ones in another order. So a short K, such as an adapter's rank, is padded to this.
_MIN_CPU_BF16_K = 32

# On Intel's processors, only MKL's strict mode keeps the order of a long K whatever the rows and
# threads. MKL reads this at its first call. Other makers' processors have no such mode.
if "Intel" in torch.cpu.get_capabilities().get("cpu_name", ""):
    os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")

_ALIGNMENT = 256  # bytes; cuBLAS may choose another kernel for operands that are less aligned
# For fewer rows than this, cuBLAS splits a long K. With these it does not, and for a weight whose
# reading takes all the time it is then a fifth faster than the Triton kernel.
_PADDED_ROWS = 128
_LARGE_WEIGHT = 1 << 25


class DeviceLimits(NamedTuple):
    num_sms: int
    shared_memory_bytes: int  # the most that one program may use


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


# Largest first. Every tile adds K in the same order, so the choice affects speed alone.
_TILES = (
    Tile(128, 128, 64, 8, 3),
    Tile(64, 128, 128, 4, 4),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 64, 128, 4, 3),  # for GPUs with less shared memory
    Tile(64, 32, 128, 4, 4),
    Tile(32, 32, 256, 4, 4),
    Tile(16, 64, 128, 4, 4),
    Tile(16, 32, 128, 4, 8),
    Tile(16, 16, 512, 2, 4),
)


@triton.jit(do_not_specialize=["M"])
def _matmul_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the output, in a single pass over K."""
    # Programs are ordered in groups of eight row tiles, which share weight tiles in the L2 cache.
    group_size = 8 * tl.cdiv(N, BLOCK_N)
    group = tl.program_id(0) // group_size
    in_group = tl.program_id(0) % group_size
    group_height = tl.minimum(tl.cdiv(M, BLOCK_M) - group * 8, 8)
    rows = (group * 8 + in_group % group_height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = in_group // group_height * BLOCK_N + tl.arange(0, BLOCK_N)
    ks = tl.arange(0, BLOCK_K)

    # Rows and columns past the edge repeat the last one, and are not stored.
    x_ptrs = x_ptr + tl.minimum(rows, M - 1).to(tl.int64)[:, None] * K + ks[None, :]
    weight_ptrs = weight_ptr + tl.minimum(columns, N - 1).to(tl.int64)[None, :] * K + ks[:, None]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):
        x = tl.load(x_ptrs + k, ks[None, :] < K - k, 0.0)
        weight = tl.load(weight_ptrs + k, ks[:, None] < K - k, 0.0)
        acc = tl.dot(x, weight, acc)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + columns, columns < N, 0.0).to(tl.float32)[None, :]
    mask = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(out_ptr + rows.to(tl.int64)[:, None] * N + columns[None, :], acc, mask)


@cache
def device_limits(device: torch.device) -> DeviceLimits:
    """Return the limits by which the launchers choose their tiles."""
    if device.type != "cuda":  # Triton's interpreter
        return DeviceLimits(1, 227 << 10)  # an H100's shared memory, and so its tiles
    properties: Any = torch.cuda.get_device_properties(device)
    return DeviceLimits(properties.multi_processor_count, properties.shared_memory_per_block_optin)


@cache
def _choose_tile(M: int, N: int, limits: DeviceLimits) -> Tile:
    """Return the largest tile that fits in shared memory and still gives most SMs a program."""
    heights = {64, 128} if M >= 128 else {64}
    if M <= 16 or (M <= 64 and N <= 1024):
        heights = {16}
    elif M <= 32:
        heights = {16, 32} if N >= 4096 else {16}
    # With one row of tall tiles, each further program reads all of x again.
    min_programs = (0.45 if 32 < M <= 64 and heights == {64} else 0.7) * limits.num_sms
    usable = []
    for tile in _TILES:
        shared_bytes = (tile.block_m + tile.block_n) * tile.block_k * 2 * tile.num_stages
        if tile.block_m in heights and shared_bytes <= limits.shared_memory_bytes:
            usable.append(tile)
    for tile in usable:
        if cdiv(M, tile.block_m) * cdiv(N, tile.block_n) >= min_programs:
            return tile
    return usable[-1]


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return x [M, K] @ weight [N, K].T + bias [N], accumulated in fp32 and rounded once."""
    x = x.contiguous()
    M = x.shape[0]
    # Decoding's batches go whole. The Triton kernel is faster for few rows of a narrow weight.
    goes_whole = M <= 256 and M % 8 == 0 and (M > 32 or weight.shape[0] > 4096)
    rows = M if goes_whole else M - M % row_multiple(M)
    is_aligned = (x.data_ptr() | weight.data_ptr()) % _ALIGNMENT == 0
    suits_cublas = rows and x.is_cuda and bias is None and is_aligned
    if not (suits_cublas and _cublas_agrees(rows, *weight.shape, x.dtype, x.device)):
        pays_to_pad = suits_cublas and 32 < M < _PADDED_ROWS and weight.numel() >= _LARGE_WEIGHT
        if pays_to_pad and _cublas_agrees(_PADDED_ROWS, *weight.shape, x.dtype, x.device):
            padded = x.new_empty(_PADDED_ROWS, x.shape[1])  # the other rows' results are dropped
            padded[:M] = x
            return torch.mm(padded, weight.T)[:M]
        return _triton_matmul(x, weight, bias, x.new_empty(M, weight.shape[0]))
    if rows == M:
        return torch.mm(x, weight.T)
    out = x.new_empty(M, weight.shape[0])
    torch.mm(x[:rows], weight.T, out=out[:rows])
    _triton_matmul(x[rows:], weight, None, out[rows:])
    return out


def row_multiple(M: int) -> int:
    """Return the multiple in which cuBLAS is given M rows, so that there are few shapes to check.

    Any other rows cost `matmul` a second launch.
    """
    return 64 if M <= 1024 else 256


def unrounded_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the result of `matmul` in fp32, for a narrow weight such as a router's."""
    out = x.new_empty(len(x), len(weight), dtype=torch.float32)
    return _triton_matmul(x.contiguous(), weight, bias, out)


def _triton_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    M, K = x.shape
    N = len(weight)
    tile = _choose_tile(cdiv(M, 16) * 16, N, device_limits(x.device))
    _matmul_kernel[(cdiv(M, tile.block_m) * cdiv(N, tile.block_n),)](
        x, weight, bias, out, M, N, K, tile.block_m, tile.block_n, tile.block_k,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    return out


@cache
def _cublas_agrees(M: int, N: int, K: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Tell whether cuBLAS gives the Triton kernel's bits at this shape."""
    if not shows_order(M, N, K):
        return False
    x, weight = cancelling_operands(M, N, K, dtype, device)
    return torch.equal(torch.mm(x, weight.T), _triton_matmul(x, weight, None, x.new_empty(M, N)))


def shows_order(M: int, N: int, K: int) -> bool:
    """Tell whether a check of this shape could fail. A few short sums may cancel in any order."""
    return K >= 64 and M * N >= 64


def cancelling_operands(
    M: int, N: int, K: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return x [M, K] and weight [N, K] such that each term of their matmul has its own negative.

    The matmul is then nothing but rounding error, in which any change of order shows. On ordinary
    values, rounding the result to bf16 would hide most such changes.
    """
    rng = torch.Generator(device).manual_seed(0)
    half = (K + 1) // 2
    order = torch.randperm(K, generator=rng, device=device)
    x = torch.randn(M, half, generator=rng, dtype=dtype, device=device)
    weight = torch.randn(N, half, generator=rng, dtype=dtype, device=device)
    x *= 2.0 ** torch.randint(-6, 6, (half,), generator=rng, device=device)
    signs = torch.where(order < half, 1, -1)
    if K % 2:  # one term has no partner, and is left out
        signs *= order != half - 1
    return x.index_select(1, order % half), weight.index_select(1, order % half).mul_(signs)


def matmul_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, operand_dtype: torch.dtype
) -> Tensor:
    """Compute `matmul` with the device's own library, on chunks padded to a few fixed shapes."""
    if x.is_cpu and operand_dtype == torch.bfloat16 and x.shape[1] < _MIN_CPU_BF16_K:
        x, weight = (F.pad(each, (0, _MIN_CPU_BF16_K - x.shape[1])) for each in (x, weight))
    M, K = x.shape
    N = weight.shape[0]
    # An accelerator's library has a kernel for every shape, so it is given one shape for each K.
    allowed_rows = PORTABLE_ROWS if x.is_cpu else PORTABLE_ROWS[-1:]
    column_multiple = 16 if x.is_cpu else PORTABLE_COLUMNS
    out = x.new_empty(M, N)
    x_chunks = []
    for rows, padded_rows in _row_chunks(M, allowed_rows):
        x_chunk = x.new_zeros(padded_rows, K, dtype=operand_dtype)
        x_chunk[: rows.stop - rows.start] = x[rows]
        x_chunks.append((rows, x_chunk))
    for start in range(0, N, PORTABLE_COLUMNS):
        num_columns = min(PORTABLE_COLUMNS, N - start)
        columns = slice(start, start + num_columns)
        weight_chunk = weight[columns].to(operand_dtype)
        padding = -num_columns % column_multiple
        if padding:  # libraries have other code for a few leftover columns too
            weight_chunk = F.pad(weight_chunk, (0, 0, 0, padding))
        for rows, x_chunk in x_chunks:
            result = _library_matmul(x_chunk, weight_chunk)[: rows.stop - rows.start, :num_columns]
            out[rows, columns] = result if bias is None else result + bias[columns]
    return out


def _library_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight.T from the device's library."""
    # With few rows, a CPU's library is up to a quarter faster at the transposed product.
    prefers_transposed = x.is_cpu and x.dtype == torch.float32 and len(x) <= 64
    if prefers_transposed and _transposed_agrees(len(x), *weight.shape, torch.get_num_threads()):
        return F.linear(weight, x).T
    return F.linear(x, weight)


@cache
def _transposed_agrees(M: int, N: int, K: int, num_threads: int) -> bool:
    """Tell whether the transposed product has the same bits. `num_threads` only keys the cache."""
    if not shows_order(M, N, K):
        return False
    x, weight = cancelling_operands(M, N, K, torch.bfloat16, torch.device("cpu"))
    x = x.float()
    weight = weight.float()
    return torch.equal(F.linear(weight, x).T, F.linear(x, weight))


@lru_cache(1024)
def _row_chunks(M: int, allowed_rows: tuple[int, ...]) -> list[tuple[slice, int]]:
    """Split M rows into chunks, and return each chunk's rows and the size that it is padded to."""
    chunks: list[tuple[slice, int]] = []
    start = 0
    while True:
        remaining = M - start
        # A further chunk costs about as much as 32 rows of padding.
        is_cheap_to_pad = any(0 <= rows - remaining <= 32 for rows in allowed_rows)
        if remaining <= allowed_rows[0] or is_cheap_to_pad:
            padded_rows = min(rows for rows in allowed_rows if rows >= remaining)
            return [*chunks, (slice(start, M), padded_rows)]
        num_rows = max(rows for rows in allowed_rows if rows < remaining)
        chunks.append((slice(start, start + num_rows), num_rows))
        start += num_rows

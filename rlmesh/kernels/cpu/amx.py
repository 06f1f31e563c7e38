"""bf16 matmuls with fp32 results on Intel's AMX units, from the MKL that torch contains.

torch's own bf16 matmul is oneDNN's, which splits a long K by the rows and the threads, and only
returns bf16. MKL's, in its strict mode, makes one pass over K whatever the shape. torch has no
operator for it, so it is called through ctypes.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

# CBLAS's constants.
_ROW_MAJOR = 101
_NO_TRANSPOSE = 111
_TRANSPOSE = 112


@cache
def _gemm() -> Callable[..., None] | None:
    """Return MKL's cblas_gemm_bf16bf16f32, or None without AMX or in a torch that lacks it."""
    library = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    if not (torch.cpu.get_capabilities().get("amx_bf16") and library.exists()):
        return None
    gemm = getattr(ctypes.CDLL(str(library)), "cblas_gemm_bf16bf16f32", None)
    if gemm is not None:
        matrix = [ctypes.c_void_p, ctypes.c_int]  # its address and its leading dimension
        scalar = ctypes.c_float
        gemm.argtypes = [*[ctypes.c_int] * 6, scalar, *matrix, *matrix, scalar, *matrix]
        gemm.restype = None
    return gemm


def supports(a: Tensor, b: Tensor) -> bool:
    """Tell whether `mm` can multiply these two matrices on this processor."""
    is_bf16 = a.dtype == b.dtype == torch.bfloat16
    return a.is_cpu and is_bf16 and a.numel() > 0 and b.numel() > 0 and _gemm() is not None


def mm(a: Tensor, b: Tensor) -> Tensor:
    """Return a [M, K] @ b [K, N] in fp32. Its bits depend on neither M, N nor the threads."""
    M = len(a)
    N = b.shape[1]
    if M == 1 or N == 1:  # MKL multiplies a vector in another order
        return mm(a.expand(max(M, 2), -1), b.expand(-1, max(N, 2)))[:M, :N]
    out = a.new_empty(M, N, dtype=torch.float32)
    _run(out, a, b)
    return out


def _run(out: Tensor, a: Tensor, b: Tensor) -> None:
    gemm = _gemm()
    M, N = out.shape
    K = len(b)
    # MKL gets bare addresses, so nothing else would catch a mistake.
    assert gemm is not None
    assert (a.shape, b.shape, out.dtype) == ((M, K), (K, N), torch.float32)
    assert out.is_contiguous()
    a, a_form, a_stride = _as_blas_matrix(a)
    b, b_form, b_stride = _as_blas_matrix(b)
    gemm(
        _ROW_MAJOR, a_form, b_form, M, N, K,
        1.0, a.data_ptr(), a_stride, b.data_ptr(), b_stride, 0.0, out.data_ptr(), N,
    )  # fmt: skip


def _as_blas_matrix(x: Tensor) -> tuple[Tensor, int, int]:
    """Return x, or a copy if BLAS cannot read it, with its transposition and leading dimension."""
    num_rows, num_columns = x.shape
    row_stride, column_stride = x.stride()
    if column_stride == 1 and row_stride >= num_columns:
        return x, _NO_TRANSPOSE, row_stride
    if row_stride == 1 and column_stride >= num_rows:
        return x, _TRANSPOSE, column_stride
    return x.contiguous(), _NO_TRANSPOSE, num_columns

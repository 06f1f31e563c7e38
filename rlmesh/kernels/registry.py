"""The kernel sets a model can run on, and which of them a device gets."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlmesh.kernels import (
    adamw,
    attention,
    fp8,
    grouped,
    long_decode,
    matmul,
    norm,
    rope,
    routing,
    softmax,
    swiglu,
    truncation,
    xformers,
)
from rlmesh.kernels.metadata import AttentionMetadata
from rlmesh.kernels.quantize import Quantized


@dataclass(frozen=True)
class Kernels:
    """One form of every operation. Two sets round differently, so all roles of a run share one."""

    matmul: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    backward_matmul: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    accumulate_matmul: Callable[[Tensor, Tensor, Tensor], None]
    grouped_matmul: Callable[[Tensor, Tensor, Tensor], Tensor]
    grouped_weight_grad: Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor]
    fp8_matmul: Callable[[Tensor, Quantized, Tensor | None], Tensor]
    fp8_grouped_matmul: Callable[[Tensor, Quantized, Tensor], Tensor]
    sort: Callable[[Tensor, int], routing.Sorted]
    combine: Callable[[Tensor, Tensor, Tensor], Tensor]
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]]
    rope: Callable[..., tuple[Tensor, Tensor, Tensor]]
    attention: Callable[..., Tensor]
    swiglu: Callable[..., Tensor]
    block_sums: Callable[[Tensor, Tensor, truncation.Cutoff | None], tuple[Tensor, Tensor, Tensor]]
    weighted_softmax: Callable[[Tensor, float, Sequence[softmax.SoftmaxTerm]], Tensor]
    entropy: Callable[[Tensor, float, Tensor], Tensor]
    find_cutoff: Callable[[Tensor, Tensor, Tensor, Tensor], truncation.Cutoff]
    adamw: Callable[[Tensor, Tensor, Tensor, Tensor, int, float], None]
    tile_rows: int  # of an attention tile, where a span has many tokens
    capturable: bool  # nothing waits for the device, so a CUDA graph can hold a forward pass
    fused: bool  # an operation keeps nothing but its inputs and outputs for the backward pass
    fp8_tensor_cores: bool = False  # the model is in FP8, and its matmuls run on these
    operand_dtype: torch.dtype = torch.bfloat16  # what the device's own matmul is given
    compute_dtype: torch.dtype = torch.float32  # of the arithmetic between two roundings
    dtype: torch.dtype = torch.bfloat16  # of weights and activations
    prepare_attention: Callable[[AttentionMetadata], Any] = lambda layout: (
        layout
    )  # as `attention` wants it, once a pass

    @property
    def quantizing(self) -> dict[str, bool]:
        """Options for `add_rms_norm` and `swiglu`, where an FP8 matmul reads their very result."""
        return {"fp8": True} if self.fp8_tensor_cores else {}


def _portable(operands: torch.dtype) -> Kernels:
    wide = torch.promote_types(operands, torch.float32)
    product = partial(matmul.matmul_torch, operands=operands)
    grouped_product = partial(grouped.grouped_matmul_torch, matmul=product)
    return Kernels(
        matmul=product,
        backward_matmul=partial(matmul.backward_matmul_torch, operands=operands),
        accumulate_matmul=partial(matmul.accumulate_matmul_torch, operands=operands),
        grouped_matmul=grouped_product,
        grouped_weight_grad=partial(grouped.grouped_weight_grad_torch, operands=operands),
        fp8_matmul=partial(fp8.emulated, product=product),
        fp8_grouped_matmul=partial(fp8.emulated, product=grouped_product),
        sort=routing.sort_torch,
        combine=routing.combine_torch,
        add_rms_norm=partial(norm.add_rms_norm_torch, wide=wide),
        rope=partial(rope.rope_torch, wide=wide),
        attention=partial(attention.attention_torch, operands=wide),
        swiglu=partial(swiglu.swiglu_torch, wide=wide),
        block_sums=partial(softmax.block_sums_torch, wide=wide),
        weighted_softmax=partial(softmax.weighted_softmax_torch, wide=wide),
        entropy=softmax.entropy_torch,
        find_cutoff=partial(truncation.find_cutoff_torch, wide=wide),
        adamw=adamw.adamw_torch if operands == torch.float64 else adamw.adamw,
        tile_rows=attention.SMALL_TILE_ROWS,
        capturable=False,
        fused=False,
        operand_dtype=operands,
        compute_dtype=wide,
    )


KERNELS = {
    "triton": Kernels(
        matmul=matmul.matmul,
        backward_matmul=matmul.backward_matmul,
        accumulate_matmul=matmul.accumulate_matmul,
        grouped_matmul=grouped.grouped_matmul,
        grouped_weight_grad=grouped.grouped_weight_grad,
        fp8_matmul=partial(fp8.emulated, product=matmul.matmul),
        fp8_grouped_matmul=partial(fp8.emulated, product=grouped.grouped_matmul),
        sort=routing.sort,
        combine=routing.combine,
        add_rms_norm=norm.add_rms_norm,
        rope=rope.rope,
        attention=long_decode.attention,
        swiglu=swiglu.swiglu,
        block_sums=softmax.block_sums,
        weighted_softmax=softmax.weighted_softmax,
        entropy=softmax.entropy,
        find_cutoff=truncation.find_cutoff,
        adamw=adamw.adamw,
        tile_rows=128,
        capturable=True,
        fused=True,
    ),
    "torch-bf16": _portable(torch.bfloat16),
    "torch-fp32": _portable(torch.float32),
    "torch-fp64": _portable(torch.float64),
}


def get_kernels(name: str, attention_backend: str = "varlen", in_fp8: bool = False) -> Kernels:
    """For the current device."""
    kernels = KERNELS[name]
    if in_fp8 and kernels.fused and fp8.has_tensor_cores():
        kernels = replace(
            kernels,
            fp8_matmul=fp8.matmul,
            fp8_grouped_matmul=fp8.grouped_matmul,
            fp8_tensor_cores=True,
        )
    if attention_backend == "varlen":
        return kernels
    if attention_backend == "xformers":
        return replace(
            kernels, attention=xformers.attention, prepare_attention=xformers.Sequences.of
        )
    from rlmesh.kernels import flex  # it imports torch's compiler, which takes seconds

    attend = (
        flex.flex if kernels.fused else partial(flex.flex_torch, operands=kernels.compute_dtype)
    )
    return replace(kernels, attention=attend, prepare_attention=flex.Blocks.of, capturable=False)


def choose_cpu_kernels(weight_shapes: Collection[tuple[int, int]]) -> str:
    """The fastest portable set that keeps its bits for these matmuls on this processor.

    Speed is judged by the instructions there are, not by a clock: a busy machine must not change
    a run's arithmetic.
    """
    for name in ("torch-bf16", "torch-fp32") if _cpu_has_bf16() else ("torch-fp32",):
        if all(
            is_batch_invariant(KERNELS[name], shape, torch.device("cpu")) for shape in weight_shapes
        ):
            return name
    return "torch-fp64"


def _cpu_has_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return native and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def is_batch_invariant(
    kernels: Kernels, weight_shape: tuple[int, int], device: torch.device
) -> bool:
    """Whether the matmul gives an element the same bits in any batch, shard and thread count."""
    N, K = weight_shape
    if N > 2 * matmul.PORTABLE_COLUMNS:  # further whole pieces only repeat the first
        N = matmul.PORTABLE_COLUMNS + N % matmul.PORTABLE_COLUMNS
    x, weight = matmul.cancelling_operands(matmul.PORTABLE_ROWS[-1], N, K, kernels.dtype, device)
    together = kernels.matmul(x, weight, None)

    def agrees(rows: int, columns: int) -> bool:
        alone = kernels.matmul(x[5 : 5 + rows], weight[:columns], None)
        return torch.equal(alone, together[5 : 5 + rows, :columns])

    # Every shard is held against its own first column, which all shards compute alike.
    cases, threads = (
        [(1, 1), *((rows, N) for rows in matmul.PORTABLE_ROWS)],
        torch.get_num_threads(),
    )
    try:
        for count in {threads, 1}:
            torch.set_num_threads(count)
            if not all(agrees(*case) for case in cases):
                return False
        return True
    finally:
        torch.set_num_threads(threads)

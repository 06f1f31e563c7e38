"""The sets of kernels that a model can run on, and the choice of one for a device."""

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
    gradient_matmul,
    grouped,
    latent,
    long_decode,
    matmul,
    norm,
    rope,
    router,
    routing,
    sampling,
    softcap,
    softmax,
    suffix_match,
    sums,
    swiglu,
    truncation,
    xformers,
)
from rlmesh.kernels.adamw import AdamWStep, AdamWTensors
from rlmesh.kernels.cpu import attention as cpu_attention
from rlmesh.kernels.cpu import matmul as cpu_matmul
from rlmesh.kernels.cpu import norm as cpu_norm
from rlmesh.kernels.cpu import rope as cpu_rope
from rlmesh.kernels.cpu import softmax as cpu_softmax
from rlmesh.kernels.cpu import swiglu as cpu_swiglu
from rlmesh.kernels.delta_net import mixer
from rlmesh.kernels.metadata import AttentionMetadata
from rlmesh.kernels.quantize import Quantized, dequantize, dequantize_fused

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _unchanged(metadata: AttentionMetadata) -> AttentionMetadata:
    return metadata


@dataclass(frozen=True)
class Kernels:
    """One implementation of every operation. Each is documented at its Triton launcher.

    Two sets round differently, so all roles of a run use the same one.
    """

    matmul: Matmul
    gradient_matmul: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    accumulate_matmul: Callable[[Tensor, Tensor, Tensor], None]
    grouped_matmul: Callable[..., Tensor]
    grouped_weight_grad: Callable[..., Tensor]
    fp8_matmul: Callable[..., Tensor]
    fp8_grouped_matmul: Callable[..., Tensor]
    unrounded_matmul: Matmul
    route: Callable[..., tuple[Tensor, Tensor]]
    sort: Callable[[Tensor, int], routing.SortResult]
    combine: Callable[[Tensor, Tensor, Tensor], Tensor]
    combine_backward: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]]
    rms_norm: Callable[..., Tensor]
    rope: Callable[..., tuple[Tensor, Tensor, Tensor]]
    attention: Callable[..., Tensor]
    absorb: Callable[..., tuple[Tensor, Tensor]]
    head_matmul: Callable[[Tensor, Tensor], Tensor]
    gated_delta_net: Callable[..., Tensor]
    swiglu: Callable[..., Tensor]
    softcap_: Callable[[Tensor, float], None]
    softcap_backward_: Callable[[Tensor, Tensor, float], None]
    block_sums: Callable[[Tensor, Tensor, truncation.Cutoff | None], tuple[Tensor, Tensor, Tensor]]
    normalize: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
    draw_block: Callable[..., tuple[Tensor, Tensor]]
    draw_token: Callable[..., tuple[Tensor, Tensor]]
    weighted_softmax: Callable[[Tensor, float, Sequence[softmax.SoftmaxTerm]], Tensor]
    entropy: Callable[[Tensor, float, Tensor], Tensor]
    find_cutoff: Callable[[Tensor, Tensor, Tensor, Tensor], truncation.Cutoff]
    find_drafts: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
    column_sums: Callable[[Tensor], Tensor]
    row_squares: Callable[[Tensor], Tensor]
    adamw: Callable[[Sequence[AdamWTensors], AdamWStep], None]
    tile_rows: int  # of an attention tile in prefill and training
    capturable: bool  # nothing syncs with the host, so a CUDA graph can hold a forward pass
    fused: bool  # an operation keeps nothing but its inputs and outputs for the backward pass
    fp8_tensor_cores: bool = False  # the model is in FP8, and its matmuls are not emulated
    operand_dtype: torch.dtype = torch.bfloat16  # in which the device's own matmul gets its inputs
    compute_dtype: torch.dtype = torch.float32  # of the arithmetic between two roundings to `dtype`
    dtype: torch.dtype = torch.bfloat16  # of weights and activations
    dequantize: Callable[[Quantized, torch.dtype], Tensor] = dequantize
    row_multiple: Callable[[int], int] = lambda num_rows: 1
    # Converts the metadata to the form that `attention` takes, once for each forward pass.
    prepare_attention: Callable[[AttentionMetadata], Any] = _unchanged

    def fp8_buffer(self, num_tokens: int, size: int, device: torch.device) -> Quantized | None:
        """Allocate an `fp8_out` for `add_rms_norm` or `swiglu`, to pass on to an FP8 matmul.

        That saves the matmul a kernel launch. Returns None if matmuls are in bf16 or emulated.
        """
        return Quantized.empty((num_tokens, size), device) if self.fp8_tensor_cores else None


def _by_device(on_a_cpu: Callable[..., Any], elsewhere: Callable[..., Any]) -> Callable[..., Any]:
    """Return the operation that takes one of two forms, by the device of its first argument."""

    def operation(first: Tensor | AttentionMetadata, *others: Any, **options: Any) -> Any:
        tensor = first if isinstance(first, Tensor) else first.positions
        return (on_a_cpu if tensor.is_cpu else elsewhere)(first, *others, **options)

    return operation


def _fast_portable_kernels(operand_dtype: torch.dtype) -> Kernels:
    """Return a set that computes in fp32, in forms whose bits depend on the processor."""
    plain = _portable_kernels(operand_dtype)
    if operand_dtype == torch.bfloat16:
        plain = _portable_kernels(operand_dtype, cpu_matmul.matmul, cpu_matmul.gradient_mm)
    return replace(
        plain,
        add_rms_norm=_by_device(cpu_norm.add_rms_norm, plain.add_rms_norm),
        rope=_by_device(cpu_rope.rope, plain.rope),
        attention=_by_device(cpu_attention.attention, plain.attention),
        prepare_attention=_by_device(cpu_attention.TiledMetadata, plain.prepare_attention),
        swiglu=_by_device(cpu_swiglu.swiglu, plain.swiglu),
        block_sums=_by_device(cpu_softmax.block_sums, plain.block_sums),
        weighted_softmax=_by_device(cpu_softmax.weighted_softmax, plain.weighted_softmax),
        entropy=_by_device(cpu_softmax.entropy, plain.entropy),
        row_squares=_by_device(cpu_norm.row_squares, plain.row_squares),
        adamw=adamw.adamw,
    )


def _portable_kernels(
    operand_dtype: torch.dtype,
    dense_matmul: Matmul | None = None,
    gradient_mm: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Kernels:
    compute_dtype = torch.promote_types(operand_dtype, torch.float32)
    dense_matmul = dense_matmul or partial(matmul.matmul_torch, operand_dtype=operand_dtype)
    gradient_mm = gradient_mm or partial(gradient_matmul.library_mm, operand_dtype=operand_dtype)
    accumulate_matmul = partial(gradient_matmul.accumulate_matmul_torch, mm=gradient_mm)
    grouped_matmul = partial(grouped.grouped_matmul_torch, matmul=dense_matmul)
    return Kernels(
        matmul=dense_matmul,
        gradient_matmul=partial(gradient_matmul.gradient_matmul_torch, mm=gradient_mm),
        accumulate_matmul=accumulate_matmul,
        grouped_matmul=grouped_matmul,
        grouped_weight_grad=partial(
            grouped.grouped_weight_grad_torch, accumulate_matmul=accumulate_matmul
        ),
        fp8_matmul=partial(fp8.emulated, bf16_matmul=dense_matmul),
        fp8_grouped_matmul=partial(fp8.emulated, bf16_matmul=grouped_matmul),
        unrounded_matmul=partial(router.unrounded_matmul_torch, compute_dtype=compute_dtype),
        route=partial(router.route_torch, compute_dtype=compute_dtype),
        sort=routing.sort_torch,
        combine=routing.combine_torch,
        combine_backward=routing.combine_backward_torch,
        add_rms_norm=partial(norm.add_rms_norm_torch, compute_dtype=compute_dtype),
        rms_norm=partial(norm.rms_norm_torch, compute_dtype=compute_dtype),
        rope=partial(rope.rope_torch, compute_dtype=compute_dtype),
        attention=partial(attention.attention_torch, operand_dtype=compute_dtype),
        absorb=partial(latent.absorb_torch, matmul=dense_matmul, compute_dtype=compute_dtype),
        head_matmul=partial(latent.head_matmul_torch, matmul=dense_matmul),
        gated_delta_net=partial(mixer.gated_delta_net_torch, compute_dtype=compute_dtype),
        swiglu=partial(swiglu.swiglu_torch, compute_dtype=compute_dtype),
        softcap_=partial(softcap.softcap_torch_, compute_dtype=compute_dtype),
        softcap_backward_=partial(softcap.softcap_backward_torch_, compute_dtype=compute_dtype),
        block_sums=partial(softmax.block_sums_torch, compute_dtype=compute_dtype),
        normalize=partial(sampling.normalize_torch, compute_dtype=compute_dtype),
        draw_block=sampling.draw_block_torch,
        draw_token=partial(sampling.draw_token_torch, compute_dtype=compute_dtype),
        weighted_softmax=partial(softmax.weighted_softmax_torch, compute_dtype=compute_dtype),
        entropy=softmax.entropy_torch,
        find_cutoff=partial(truncation.find_cutoff_torch, compute_dtype=compute_dtype),
        column_sums=partial(sums.column_sums_torch, compute_dtype=compute_dtype),
        row_squares=partial(sums.row_squares_torch, compute_dtype=compute_dtype),
        adamw=adamw.adamw_torch,
        find_drafts=suffix_match.find_drafts_torch,
        tile_rows=attention.SMALL_TILE_ROWS,
        capturable=False,
        fused=False,
        operand_dtype=operand_dtype,
        compute_dtype=compute_dtype,
    )


KERNELS = {
    "triton": Kernels(
        matmul=matmul.matmul,
        gradient_matmul=gradient_matmul.gradient_matmul,
        accumulate_matmul=gradient_matmul.accumulate_matmul,
        grouped_matmul=grouped.grouped_matmul,
        grouped_weight_grad=grouped.grouped_weight_grad,
        fp8_matmul=partial(fp8.emulated, bf16_matmul=matmul.matmul),
        fp8_grouped_matmul=partial(fp8.emulated, bf16_matmul=grouped.grouped_matmul),
        unrounded_matmul=matmul.unrounded_matmul,
        route=router.route,
        sort=routing.sort,
        combine=routing.combine,
        combine_backward=routing.combine_backward,
        add_rms_norm=norm.add_rms_norm,
        rms_norm=norm.rms_norm,
        rope=rope.rope,
        attention=long_decode.attention,
        absorb=latent.absorb,
        head_matmul=latent.head_matmul,
        gated_delta_net=mixer.gated_delta_net,
        swiglu=swiglu.swiglu,
        softcap_=softcap.softcap_,
        softcap_backward_=softcap.softcap_backward_,
        block_sums=softmax.block_sums,
        normalize=sampling.normalize,
        draw_block=sampling.draw_block,
        draw_token=sampling.draw_token,
        weighted_softmax=softmax.weighted_softmax,
        entropy=softmax.entropy,
        find_cutoff=truncation.find_cutoff,
        find_drafts=suffix_match.find_drafts,
        column_sums=sums.column_sums,
        row_squares=sums.row_squares,
        adamw=adamw.adamw,
        row_multiple=matmul.row_multiple,
        tile_rows=128,
        capturable=True,
        fused=True,
    ),
    "torch-bf16": _fast_portable_kernels(torch.bfloat16),
    "torch-fp32": _fast_portable_kernels(torch.float32),
    "torch-fp64": _portable_kernels(torch.float64),
}


def get_kernels(name: str, attention_backend: str = "varlen", in_fp8: bool = False) -> Kernels:
    """Return the named set for the current device, with this attention backend and precision."""
    kernels = KERNELS[name]
    if in_fp8 and kernels.fused and fp8.has_tensor_cores():
        kernels = replace(
            kernels,
            fp8_matmul=fp8.matmul,
            fp8_grouped_matmul=fp8.grouped_matmul,
            dequantize=dequantize_fused,
            fp8_tensor_cores=True,
        )
    if attention_backend == "varlen":
        return kernels
    if attention_backend == "xformers":
        return replace(
            kernels, attention=xformers.attention, prepare_attention=xformers.XformersMetadata.of
        )
    from rlmesh.kernels import flex  # it imports torch's compiler, which takes seconds

    portable_flex = partial(flex.flex_torch, operand_dtype=kernels.compute_dtype)
    return replace(
        kernels,
        attention=flex.flex if kernels.fused else portable_flex,
        prepare_attention=flex.FlexMetadata.of,
        capturable=False,
    )


def choose_cpu_kernels(weight_shapes: Collection[tuple[int, int]]) -> str:
    """Name the fastest portable set that is batch-invariant for these weights on this processor.

    Speed is judged by the processor's instructions, not by a clock: a busy machine must not change
    a run's arithmetic.
    """
    cpu = torch.device("cpu")
    candidates = ["torch-bf16", "torch-fp32"] if _cpu_has_bf16() else ["torch-fp32"]
    for name in candidates:
        if all(is_batch_invariant(KERNELS[name], shape, cpu) for shape in weight_shapes):
            return name
    return "torch-fp64"


def _cpu_has_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return native and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def is_batch_invariant(
    kernels: Kernels, weight_shape: tuple[int, int], device: torch.device
) -> bool:
    """Tell whether the matmul gives the same bits in any batch, shard and thread count."""
    N, K = weight_shape
    if N > 2 * matmul.PORTABLE_COLUMNS:  # further whole chunks only repeat the first
        N = matmul.PORTABLE_COLUMNS + N % matmul.PORTABLE_COLUMNS
    x, weight = matmul.cancelling_operands(matmul.PORTABLE_ROWS[-1], N, K, kernels.dtype, device)
    expected = kernels.matmul(x, weight, None)

    def agrees(num_rows: int, num_columns: int) -> bool:
        rows = slice(5, 5 + num_rows)
        actual = kernels.matmul(x[rows], weight[:num_columns], None)
        return torch.equal(actual, expected[rows, :num_columns])

    # Every shard is compared with its own first column alone, which all shards compute alike.
    cases = [(1, 1), *((num_rows, N) for num_rows in (3, *matmul.PORTABLE_ROWS))]
    original_threads = torch.get_num_threads()
    try:
        for num_threads in {original_threads, 1}:
            torch.set_num_threads(num_threads)
            if not all(agrees(*case) for case in cases):
                return False
        return True
    finally:
        torch.set_num_threads(original_threads)

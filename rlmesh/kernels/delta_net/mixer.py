"""All of a Gated DeltaNet layer that lies between its projections, as one operation."""

from typing import Any

import torch
from torch import Tensor

from rlmesh.kernels.delta_net import chunked, conv, gated_norm, recurrence
from rlmesh.kernels.delta_net.types import DeltaNetHeads, DeltaNetState, DeltaNetWeights
from rlmesh.kernels.quantize import Quantized, quantize_torch
from rlmesh.kernels.state_metadata import StateMetadata, StateSpans
from rlmesh.kernels.state_tree import StateTree

TRITON_HEAD_DIMS = (16, 32, 64, 128, 256)  # the portable form takes heads of any size


def state_shapes(heads: DeltaNetHeads, conv_taps: int) -> tuple[tuple[int, ...], ...]:
    """Return the shape of one slot of each tensor in a `DeltaNetState`."""
    window = (conv_taps - 1, heads.conv_size)
    matrix = (heads.num_value_heads, heads.key_dim, heads.value_dim)
    return window, matrix, recurrence.pending_shape(heads)


def gated_delta_net(
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaNetWeights,
    eps: float,
    heads: DeltaNetHeads,
    metadata: StateMetadata | StateTree,
    state: DeltaNetState | None = None,
    fp8_out: Quantized | None = None,
) -> Tensor:
    """Return the input of the layer's last projection, [T, HV V].

    `qkvz` [T, C + HV V] and `ba` [T, 2 HV] are the fused input projections. The generator passes a
    `StateMetadata` and the `state`, which is updated. The trainer passes a `StateTree`, and only
    that form has a gradient. If `fp8_out` is given, the result is also quantised into it.
    """
    inputs = (qkvz.contiguous(), ba.contiguous(), *(weight.contiguous() for weight in weights))
    return _GatedDeltaNet.apply(eps, heads, metadata, state, fp8_out, *inputs)


def gated_delta_net_torch(
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaNetWeights,
    eps: float,
    heads: DeltaNetHeads,
    metadata: StateMetadata | StateTree,
    state: DeltaNetState | None = None,
    fp8_out: Quantized | None = None,
    *,
    compute_dtype: torch.dtype,
) -> Tensor:
    """Compute `gated_delta_net` in torch."""
    out = _GatedDeltaNetTorch.apply(eps, heads, metadata, state, compute_dtype, qkvz, ba, *weights)
    if fp8_out is not None:
        fp8_out.copy_(quantize_torch(out.detach()))
    return out


def _schedule(
    qkvz: Tensor,
    conv_weight: Tensor,
    heads: DeltaNetHeads,
    metadata: StateMetadata | StateTree,
    state: DeltaNetState | None,
) -> tuple[DeltaNetState, StateSpans, list[StateSpans]]:
    """Return the state, the convolution's spans, and the spans of each launch of the delta rule."""
    if isinstance(metadata, StateMetadata):
        assert state is not None
        assert all(tensor.is_contiguous() for tensor in state)
        spans = metadata.spans
        return state, spans, [spans]
    windows, spans = conv.tree_windows(qkvz, conv_weight, metadata)
    _, matrix_shape, pending_shape = state_shapes(heads, conv_taps=conv_weight.shape[1])
    matrices = qkvz.new_empty(metadata.num_forks, *matrix_shape, dtype=torch.float32)
    pending = qkvz.new_empty(metadata.num_forks, *pending_shape, dtype=torch.float32)
    return DeltaNetState(windows, matrices, pending), spans, metadata.level_spans()


class _GatedDeltaNet(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        eps: float,
        heads: DeltaNetHeads,
        metadata: StateMetadata | StateTree,
        state: DeltaNetState | None,
        fp8_out: Quantized | None,
        *inputs: Tensor,
    ) -> Tensor:
        qkvz, ba, conv_weight, a_log, dt_bias, norm_weight = inputs
        state, spans, levels = _schedule(qkvz, conv_weight, heads, metadata, state)
        qkv = conv.short_conv(
            qkvz, conv_weight, state.window, spans, heads, metadata.max_span_tokens, torch.float32
        )
        gates = recurrence.gates(ba, a_log, dt_bias)
        readouts_and_errors = qkvz.new_empty(len(qkvz), 2, heads.value_size)
        for level in levels:
            recurrence.delta_rule(qkv, gates, state, level, heads, readouts_and_errors)
        ctx.save_for_backward(readouts_and_errors, *inputs)
        ctx.settings = (eps, heads, metadata)
        readouts = readouts_and_errors[:, 0]
        return gated_norm.gated_norm(readouts, qkvz, norm_weight, eps, heads, fp8_out)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        readouts_and_errors, qkvz, ba, conv_weight, a_log, dt_bias, norm_weight = ctx.saved_tensors
        eps, heads, tree = ctx.settings
        readouts, errors = readouts_and_errors.unbind(1)
        windows, spans = conv.tree_windows(qkvz, conv_weight, tree)
        qkv = conv.short_conv(
            qkvz, conv_weight, windows, spans, heads, tree.max_span_tokens, qkvz.dtype
        )
        ba, a_log, dt_bias = (x.detach().requires_grad_() for x in (ba, a_log, dt_bias))
        with torch.enable_grad():
            log_decay, beta = recurrence.log_gates_torch(ba, a_log, dt_bias, torch.float32)

        d_qkvz = torch.empty_like(qkvz)
        d_readouts, d_norm_weight = gated_norm.gated_norm_backward(
            d_out.contiguous(), readouts, qkvz, norm_weight, eps, heads, d_qkvz
        )
        d_qk, d_v, d_log_decay, d_beta = chunked.delta_rule_backward(
            d_readouts, qkv, errors, log_decay.contiguous(), beta.contiguous(), tree, heads
        )
        d_conv_weight = conv.short_conv_backward(
            d_qk, d_v, qkvz, conv_weight, windows, tree, heads, d_qkvz
        )
        d_ba, d_a_log, d_dt_bias = torch.autograd.grad(
            (log_decay, beta), (ba, a_log, dt_bias), (d_log_decay, d_beta)
        )
        return *[None] * 5, d_qkvz, d_ba, d_conv_weight, d_a_log, d_dt_bias, d_norm_weight


class _GatedDeltaNetTorch(torch.autograd.Function):
    """The backward pass computes the layer again in its chunked form, and takes that back."""

    @staticmethod
    def forward(
        ctx: Any,
        eps: float,
        heads: DeltaNetHeads,
        metadata: StateMetadata | StateTree,
        state: DeltaNetState | None,
        compute_dtype: torch.dtype,
        *inputs: Tensor,
    ) -> Tensor:
        qkvz, ba, conv_weight, a_log, dt_bias, norm_weight = inputs
        state, spans, levels = _schedule(qkvz, conv_weight, heads, metadata, state)
        qkv = conv.short_conv_torch(qkvz, conv_weight, state.window, spans, heads, compute_dtype)
        log_decay, beta = recurrence.log_gates_torch(ba, a_log, dt_bias, compute_dtype)
        gates = torch.stack([log_decay.exp(), beta], dim=-1).float()
        readouts = qkv.new_empty(len(qkv), heads.value_size)
        for level in levels:
            recurrence.delta_rule_torch(qkv, gates, state.matrix, level, heads, readouts)
        ctx.save_for_backward(*inputs)
        ctx.settings = (eps, heads, metadata, compute_dtype)
        return gated_norm.gated_norm_torch(readouts, qkvz, norm_weight, eps, heads, compute_dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        eps, heads, tree, compute_dtype = ctx.settings
        inputs = [x.detach().float().requires_grad_() for x in ctx.saved_tensors]
        qkvz, ba, conv_weight, a_log, dt_bias, norm_weight = inputs
        with torch.enable_grad():
            windows, spans = conv.tree_windows(qkvz, conv_weight, tree)
            qkv = conv.short_conv_torch(qkvz, conv_weight, windows, spans, heads, compute_dtype)
            log_decay, beta = recurrence.log_gates_torch(ba, a_log, dt_bias, compute_dtype)
            qkv = qkv.to(compute_dtype)
            readouts = chunked.chunked_delta_rule_torch(qkv, log_decay, beta, tree, heads)
            out = gated_norm.gated_norm_torch(
                readouts, qkvz, norm_weight, eps, heads, compute_dtype
            )
        return *[None] * 5, *torch.autograd.grad(out, inputs, d_out.float())

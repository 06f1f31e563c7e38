"""The short causal convolution over q, k and v, with its SiLU and the L2 norms of q and k."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.delta_net.types import DeltaNetHeads
from rlmesh.kernels.ordered import broadcast, gather_rows, ordered_sum, sigmoid, sum_into_rows
from rlmesh.kernels.sizes import cdiv, next_power_of_2
from rlmesh.kernels.state_metadata import NO_SLOT, StateSpans
from rlmesh.kernels.state_tree import CHUNK_TOKENS, NO_ROW, StateTree
from rlmesh.kernels.sums import column_sums

_L2_EPS = tl.constexpr(1e-6)
_CHANNELS = 512  # of one program, which has whole heads
_ROWS = 32  # a forward program takes at least this many of a span's tokens


@triton.jit
def _load_weights(weight_ptr, channels, C, W: tl.constexpr, TAPS: tl.constexpr):
    taps = tl.arange(0, TAPS)[:, None]
    mask = (taps < W) & (channels < C)[None, :]
    return tl.load(weight_ptr + channels[None, :] * W + taps, mask, 0.0).to(tl.float32)


@triton.jit
def _load_taps(
    x_ptr, window_ptr, row, start, source, channels, C, x_stride,
    W: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """Return the inputs [TAPS, channels] of a row, in a span that begins at `start`."""
    taps = tl.arange(0, TAPS)[:, None]
    rows = row - (W - 1) + taps
    mask = (taps < W) & (channels < C)[None, :]
    in_span = rows >= start
    own = tl.load(x_ptr + rows.to(tl.int64) * x_stride + channels[None, :], mask & in_span, 0.0)
    entries = source.to(tl.int64) * (W - 1) + rows - start + W - 1
    in_window = mask & (rows < start) & (source >= 0)
    earlier = tl.load(window_ptr + entries * C + channels[None, :], in_window, 0.0)
    return tl.where(in_span, own, earlier)


@triton.jit
def _head_sums(x, K: tl.constexpr):
    """Return, for each channel, the sum of x over that channel's key head."""
    heads = tl.reshape(x, (x.shape[0] // K, K))
    return tl.reshape(tl.broadcast_to(tl.sum(heads, 1, keep_dims=True), heads.shape), x.shape)


@triton.jit(
    do_not_specialize=["HK"],
    do_not_specialize_on_alignment=["starts_ptr", "ends_ptr", "sources_ptr", "destinations_ptr"],
)
def _conv_kernel(
    x_ptr, weight_ptr, window_ptr, out_ptr, starts_ptr, ends_ptr, sources_ptr, destinations_ptr, HK,
    G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, W: tl.constexpr, TAPS: tl.constexpr,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Convolve some channels of one piece of a span. Only the first piece touches the window."""
    span = tl.program_id(0)
    piece = tl.program_id(2)
    C = HK * (2 * K + G * V)
    x_stride = C + HK * G * V
    start = tl.load(starts_ptr + span)
    end = tl.load(ends_ptr + span)
    source = tl.load(sources_ptr + span)
    destination = tl.load(destinations_ptr + span)
    piece_rows = tl.maximum(tl.cdiv(end - start, tl.num_programs(2)), max(ROWS, W))
    first_row = start + piece * piece_rows
    if first_row >= end:
        return
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    weights = _load_weights(weight_ptr, channels, C, W, TAPS)
    for row in range(first_row, tl.minimum(first_row + piece_rows, end)):
        x = _load_taps(x_ptr, window_ptr, row, start, source, channels, C, x_stride, W, TAPS)
        out = tl.sum(x.to(tl.float32) * weights, 0)
        out *= tl.sigmoid(out)
        normed = out * tl.rsqrt(_head_sums(out * out, K) + _L2_EPS)
        out = tl.where(channels < 2 * HK * K, normed, out)
        tl.store(out_ptr + tl.cast(row, tl.int64) * C + channels, out, channels < C)
    if piece == 0 and destination >= 0:
        last = _load_taps(x_ptr, window_ptr, end - 1, start, source, channels, C, x_stride, W, TAPS)
        tl.debug_barrier()  # the destination may be the source
        taps = tl.arange(0, TAPS)[:, None]
        entries = destination.to(tl.int64) * (W - 1) + taps - 1
        mask = (taps >= 1) & (taps < W) & (channels < C)[None, :]
        tl.store(window_ptr + entries * C + channels[None, :], last, mask)


@triton.jit(do_not_specialize=["HK"])
def _activation_backward_kernel(
    x_ptr, weight_ptr, window_ptr, d_qk_ptr, d_v_ptr, d_conv_ptr, d_weight_ptr,
    starts_ptr, ends_ptr, chunk_segments_ptr, chunk_starts_ptr, HK,
    G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, W: tl.constexpr, TAPS: tl.constexpr,
    CHANNELS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Take a chunk's gradients back through the norm and SiLU, and sum the weight's over it."""
    chunk = tl.program_id(0).to(tl.int64)
    qk_size = 2 * HK * K
    v_size = HK * G * V
    C = qk_size + v_size
    segment = tl.load(chunk_segments_ptr + chunk)
    start = tl.load(starts_ptr + segment)
    first_row = tl.load(chunk_starts_ptr + chunk)
    end_row = tl.minimum(first_row + CHUNK, tl.load(ends_ptr + segment))
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    is_qk = channels < qk_size
    is_v = (channels >= qk_size) & (channels < C)
    weights = _load_weights(weight_ptr, channels, C, W, TAPS)
    d_weights = tl.zeros((TAPS, CHANNELS), tl.float32)
    for row in range(first_row, end_row):
        token = tl.cast(row, tl.int64)
        x = _load_taps(x_ptr, window_ptr, row, start, segment, channels, C, C + v_size, W, TAPS)
        x = x.to(tl.float32)
        d_out = tl.load(d_v_ptr + token * v_size + channels - qk_size, is_v, 0.0).to(tl.float32)
        for value_head in tl.static_range(G):
            offsets = (token * G + value_head) * qk_size + channels
            d_out += tl.load(d_qk_ptr + offsets, is_qk, 0.0).to(tl.float32)
        conv = tl.sum(x * weights, 0)
        sigmoid = tl.sigmoid(conv)
        out = conv * sigmoid
        inverse_norm = tl.rsqrt(_head_sums(out * out, K) + _L2_EPS)
        normed = out * inverse_norm
        d_unnormed = inverse_norm * (d_out - normed * _head_sums(d_out * normed, K))
        d_conv = tl.where(is_qk, d_unnormed, d_out) * sigmoid * (1 + conv * (1 - sigmoid))
        d_weights += x * d_conv[None, :]
        tl.store(d_conv_ptr + token * C + channels, d_conv, channels < C)
    taps = tl.arange(0, TAPS)[:, None]
    mask = (taps < W) & (channels < C)[None, :]
    tl.store(d_weight_ptr + (chunk * W + taps) * C + channels[None, :], d_weights, mask)


@triton.jit
def _conv_backward_kernel(
    d_conv_ptr, weight_ptr, d_x_ptr, ends_ptr, chunk_segments_ptr, chunk_starts_ptr, C, x_stride,
    W: tl.constexpr, CHANNELS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Give each input of a chunk its gradient from the rows of its own segment that read it."""
    chunk = tl.program_id(0)
    end = tl.load(ends_ptr + tl.load(chunk_segments_ptr + chunk))
    rows = (tl.load(chunk_starts_ptr + chunk) + tl.arange(0, CHUNK)).to(tl.int64)[:, None]
    channels = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    d_x = tl.zeros((CHUNK, CHANNELS), tl.float32)
    for tap in tl.static_range(W):
        readers = rows + W - 1 - tap
        d_conv = tl.load(d_conv_ptr + readers * C + channels, (readers < end) & (channels < C), 0.0)
        weight = tl.load(weight_ptr + channels * W + tap, channels < C, 0.0)
        d_x += d_conv.to(tl.float32) * weight.to(tl.float32)
    tl.store(d_x_ptr + rows * x_stride + channels, d_x, (rows < end) & (channels < C))


def _launch_options(weight: Tensor, heads: DeltaNetHeads) -> dict[str, int]:
    W = weight.shape[1]
    sizes = {"W": W, "TAPS": next_power_of_2(W), "CHANNELS": _CHANNELS}
    return {**heads.kernel_sizes(), **sizes, "num_warps": 2}


def tree_windows(qkvz: Tensor, weight: Tensor, tree: StateTree) -> tuple[Tensor, StateSpans]:
    """Return the window before each segment [segments, W - 1, C], and spans that start from it."""
    C, W = weight.shape
    rows = tree.window_rows(W - 1)
    windows = gather_rows(qkvz, rows.clamp(min=0))[..., :C]
    windows = windows.masked_fill((rows == NO_ROW)[..., None], 0).contiguous()
    slots = torch.arange(tree.num_segments, dtype=torch.int32, device=qkvz.device)
    spans = tree.segments._replace(sources=slots, destinations=torch.full_like(slots, NO_SLOT))
    return windows, spans


def short_conv(
    qkvz: Tensor,
    weight: Tensor,
    windows: Tensor,
    spans: StateSpans,
    heads: DeltaNetHeads,
    max_span_tokens: int,
    dtype: torch.dtype,
) -> Tensor:
    """Return q, k and v [T, C] in `dtype`, from the first C columns of `qkvz`.

    Each span goes on from its source in `windows`, and leaves its last inputs in its destination.
    """
    C = heads.conv_size
    out = qkvz.new_empty(len(qkvz), C, dtype=dtype)
    grid = (len(spans.starts), cdiv(C, _CHANNELS), cdiv(max_span_tokens, _ROWS))
    options = _launch_options(weight, heads)
    _conv_kernel[grid](qkvz, weight, windows, out, *spans, ROWS=_ROWS, **options)
    return out


def short_conv_backward(
    d_qk: Tensor,
    d_v: Tensor,
    qkvz: Tensor,
    weight: Tensor,
    windows: Tensor,
    tree: StateTree,
    heads: DeltaNetHeads,
    d_qkvz: Tensor,
) -> Tensor:
    """Fill the first C columns of `d_qkvz`, and return the weight's gradient.

    `d_qk` [T, G, 2 HK K] has the gradients of q and k from each of the value heads that they serve.
    """
    C, W = weight.shape
    num_chunks = len(tree.chunk_starts)
    d_conv = qkvz.new_empty(len(qkvz), C)
    partial_d_weights = qkvz.new_empty(num_chunks, W, C, dtype=torch.float32)
    chunks = (tree.segments.ends, tree.chunk_segments, tree.chunk_starts)
    _activation_backward_kernel[(num_chunks, cdiv(C, _CHANNELS))](
        qkvz, weight, windows, d_qk, d_v, d_conv, partial_d_weights, tree.segments.starts, *chunks,
        CHUNK=CHUNK_TOKENS, **_launch_options(weight, heads),
    )  # fmt: skip
    _conv_backward_kernel[(num_chunks, cdiv(C, 128))](
        d_conv, weight, d_qkvz, *chunks, C, d_qkvz.stride(0), W, 128, CHUNK_TOKENS
    )
    reads = tree.window_reads(W - 1)
    if len(reads.rows):
        d_reads = d_conv[reads.readers].float() * weight.T[reads.taps]
        d_rows = sum_into_rows(d_reads, reads.targets, len(reads.rows))
        d_qkvz[reads.rows, :C] = (d_qkvz[reads.rows, :C] + d_rows).to(d_qkvz.dtype)
    return column_sums(partial_d_weights).T


def short_conv_torch(
    qkvz: Tensor,
    weight: Tensor,
    windows: Tensor,
    spans: StateSpans,
    heads: DeltaNetHeads,
    compute_dtype: torch.dtype,
) -> Tensor:
    """Compute `short_conv` in torch, with the result in fp32."""
    C, W = weight.shape
    starts, ends, sources, destinations = (column.cpu().numpy() for column in spans)
    # The inputs are each span's window, and then the batch's rows.
    initial = windows[np.maximum(sources, 0)]
    initial = initial.masked_fill((spans.sources == NO_SLOT)[:, None, None], 0)
    inputs = torch.cat([initial.flatten(0, 1), qkvz[:, :C]]).to(compute_dtype)
    tap_rows = np.empty((len(qkvz), W), np.int64)
    for span, (start, end) in enumerate(zip(starts, ends, strict=True)):
        window_rows = np.arange(span * (W - 1), (span + 1) * (W - 1))
        rows = np.concatenate([window_rows, len(starts) * (W - 1) + np.arange(start, end)])
        tap_rows[start:end] = np.lib.stride_tricks.sliding_window_view(rows, W)
    is_kept = destinations != NO_SLOT
    if is_kept.any():
        windows[destinations[is_kept]] = inputs[tap_rows[ends[is_kept] - 1, 1:]].to(windows.dtype)

    out = inputs.new_zeros(len(qkvz), C)
    for tap, rows_of_tap in enumerate(torch.from_numpy(tap_rows.T).to(qkvz.device)):
        out = out + gather_rows(inputs, rows_of_tap) * broadcast(weight[:, tap], out.shape)
    qk, v = (out * sigmoid(out)).split([2 * heads.key_size, heads.value_size], dim=1)
    qk = qk.unflatten(1, (-1, heads.key_dim))
    qk = qk * torch.rsqrt(ordered_sum(qk * qk) + _L2_EPS.value)
    return torch.cat([qk.flatten(1), v], dim=1).float()

"""The gated delta rule, token by token, which is the forward pass of every role.

With a head's state S [K, V], each token does

    S = decay * S;  error = v - k S;  S = S + outer(k, beta * error);  readout = q S / sqrt(K).

Decoding spends its time on reading and writing S. So the Triton kernel writes S only at every
fourth step. In between it keeps the steps' updates, and applies them again after reading S, with
the same two roundings for each element.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.delta_net.types import DeltaNetHeads, DeltaNetState
from rlmesh.kernels.ordered import broadcast, ordered_sum, sigmoid
from rlmesh.kernels.sizes import cdiv
from rlmesh.kernels.state_metadata import NO_SLOT, StateSpans

_LINEAR_SOFTPLUS = tl.constexpr(20.0)  # from here on, softplus(x) is x
_GATES_PER_PROGRAM = 128
_WARP_COLUMNS = 16  # of a head's state
_MAX_PENDING = tl.constexpr(3)
_SCALAR_SIZE = tl.constexpr(4)  # a lone number is padded to this many, to keep what follows aligned


@triton.jit(
    do_not_specialize=["num_gates", "HV"],
    do_not_specialize_on_alignment=["a_log_ptr", "dt_bias_ptr"],
)
def _gates_kernel(ba_ptr, a_log_ptr, dt_bias_ptr, gates_ptr, num_gates, HV, BLOCK: tl.constexpr):
    gates = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = gates < num_gates
    heads = gates % HV
    b_ptrs = ba_ptr + gates // HV * 2 * HV + heads
    b = tl.load(b_ptrs, mask, 0.0).to(tl.float32)
    a = tl.load(b_ptrs + HV, mask, 0.0).to(tl.float32) + tl.load(dt_bias_ptr + heads).to(tl.float32)
    exp_a = tl.exp(tl.minimum(a, _LINEAR_SOFTPLUS))
    # 1 + exp_a would round away most of a small term, so that takes log1p's series.
    softplus = tl.where(exp_a < 0.01, exp_a * (1 - exp_a * (0.5 - exp_a / 3)), tl.log(1 + exp_a))
    softplus = tl.where(a > _LINEAR_SOFTPLUS, a, softplus)
    decay = tl.exp(-tl.exp(tl.load(a_log_ptr + heads).to(tl.float32)) * softplus)
    tl.store(gates_ptr + 2 * gates, decay, mask)
    tl.store(gates_ptr + 2 * gates + 1, tl.sigmoid(b), mask)


@triton.jit
def _load_key(key_ptr, K: tl.constexpr, LANES: tl.constexpr):
    """Load a query or key in the shape of the state's tile. Each lane gets runs of 4 elements."""
    key = tl.load(key_ptr + tl.arange(0, K)).reshape(K // LANES // 4, LANES, 4)
    return key.permute(1, 0, 2).reshape(LANES, 1, K // LANES, 1)


@triton.jit
def _load_columns(ptr, WARPS: tl.constexpr, WARP_COLUMNS: tl.constexpr):
    """Load a value for each column of the state's tile."""
    # Each is loaded twice, so that every thread has one. Otherwise one thread would load them all.
    twice = tl.load(ptr + tl.arange(0, 2 * WARPS * WARP_COLUMNS) % (WARPS * WARP_COLUMNS))
    once, _ = twice.reshape(2, WARPS, WARP_COLUMNS).permute(1, 2, 0).split()
    return once


@triton.jit
def _read(state, key):
    """Return key @ state, summed within each lane first and then across the lanes."""
    return tl.sum(tl.sum(state * key, 2), 0)


@triton.jit(
    do_not_specialize=["HK"],
    do_not_specialize_on_alignment=["starts_ptr", "ends_ptr", "sources_ptr", "destinations_ptr"],
)
def _delta_rule_kernel(
    qkv_ptr, gates_ptr, state_ptr, pending_ptr, out_ptr,
    starts_ptr, ends_ptr, sources_ptr, destinations_ptr, HK,
    G: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    LANES: tl.constexpr, WARPS: tl.constexpr, WARP_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Take some columns of one head's state through a span, in registers.

    The tile's shape, and its order in memory, make Triton give a thread K / LANES rows of 4
    columns. So a sum over K is mostly within a thread, and never crosses warps.
    """
    COLUMNS: tl.constexpr = WARPS * WARP_COLUMNS
    HV = HK * G
    C = HK * (2 * K + G * V)
    num_blocks = HV * (V // COLUMNS)
    span = tl.program_id(0) // num_blocks
    block = tl.program_id(0) % num_blocks
    head = block // (V // COLUMNS)
    start = tl.load(starts_ptr + span)
    num_tokens = tl.load(ends_ptr + span) - start
    source = tl.load(sources_ptr + span).to(tl.int64)
    destination = tl.load(destinations_ptr + span).to(tl.int64)

    lanes = tl.arange(0, LANES)[:, None, None, None]
    warps = tl.arange(0, WARPS)[None, :, None, None]
    rows = tl.arange(0, K // LANES)[None, None, :, None]
    columns = tl.arange(0, WARP_COLUMNS)[None, None, None, :]
    tile = block * COLUMNS * K + ((rows * WARPS + warps) * LANES + lanes) * WARP_COLUMNS + columns
    state = tl.load(state_ptr + source * HV * K * V + tile, source >= 0, 0.0)

    # A program's pending updates are their count, and then each one's decay, key and delta.
    UPDATE_SIZE: tl.constexpr = _SCALAR_SIZE + K + COLUMNS
    PENDING_SIZE: tl.constexpr = _SCALAR_SIZE + _MAX_PENDING * UPDATE_SIZE
    count_ptr = pending_ptr + (source * num_blocks + block) * PENDING_SIZE
    num_pending = tl.load(count_ptr, source >= 0, 0.0).to(tl.int32)
    update_ptr = count_ptr + _SCALAR_SIZE
    for _ in tl.range(0, num_pending, num_stages=4):
        pending_k = _load_key(update_ptr + _SCALAR_SIZE, K, LANES)
        pending_delta = _load_columns(update_ptr + _SCALAR_SIZE + K, WARPS, WARP_COLUMNS)
        state = tl.fma(pending_k, pending_delta[None, :, None, :], state * tl.load(update_ptr))
        update_ptr += UPDATE_SIZE

    first_row = start.to(tl.int64)
    q_ptr = qkv_ptr + first_row * C + head // G * K
    v_ptr = qkv_ptr + first_row * C + 2 * HK * K + block * COLUMNS
    gates_ptr += (first_row * HV + head) * 2
    out_ptr += first_row * 2 * HV * V + block * COLUMNS
    out_offsets = tl.arange(0, COLUMNS)[:, None] + tl.arange(0, 2)[None, :] * HV * V
    delta = tl.zeros((WARPS, WARP_COLUMNS), tl.float32)
    for _ in tl.range(0, num_tokens, num_stages=4):
        q = _load_key(q_ptr, K, LANES)
        k = _load_key(q_ptr + HK * K, K, LANES)
        v = _load_columns(v_ptr, WARPS, WARP_COLUMNS)
        decay, beta = tl.load(gates_ptr + tl.arange(0, 2)).split()
        state *= decay
        error = v - _read(state, k)
        delta = error * beta
        state = tl.fma(k, delta[None, :, None, :], state)
        readout = _read(state, q) * K**-0.5
        tl.store(out_ptr + out_offsets, tl.join(readout, error).reshape(COLUMNS, 2))
        q_ptr += C
        v_ptr += C
        gates_ptr += 2 * HV
        out_ptr += 2 * HV * V

    if destination >= 0:
        tl.debug_barrier()  # every thread has read the count
        if (num_tokens == 1) & (destination == source) & (num_pending < _MAX_PENDING):
            keys = tl.arange(0, K)
            tl.store(count_ptr, num_pending + 1.0)
            tl.store(update_ptr, tl.load(gates_ptr - 2 * HV))
            tl.store(update_ptr + _SCALAR_SIZE + keys, tl.load(q_ptr - C + HK * K + keys))
            tl.store(update_ptr + _SCALAR_SIZE + K + tl.arange(0, COLUMNS), delta.reshape(COLUMNS))
        else:
            tl.store(pending_ptr + (destination * num_blocks + block) * PENDING_SIZE, 0.0)
            tl.store(state_ptr + destination * HV * K * V + tile, state)


def gates(ba: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    """Return each value head's decay and beta, fp32 [T, HV, 2], from the projections b and a."""
    out = ba.new_empty(len(ba), len(a_log), 2, dtype=torch.float32)
    num_gates = len(ba) * len(a_log)
    grid = (cdiv(num_gates, _GATES_PER_PROGRAM),)
    _gates_kernel[grid](ba, a_log, dt_bias, out, num_gates, len(a_log), _GATES_PER_PROGRAM)
    return out


def log_gates_torch(
    ba: Tensor, a_log: Tensor, dt_bias: Tensor, compute_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the logarithm of the decay, and beta, each [T, HV], in torch."""
    b, a = ba.to(compute_dtype).chunk(2, dim=1)
    a = a + broadcast(dt_bias.to(compute_dtype), a.shape)
    limit = _LINEAR_SOFTPLUS.value
    softplus = torch.where(a > limit, a, a.clamp(max=limit).exp().log1p())
    return broadcast(-a_log.to(compute_dtype).exp(), a.shape) * softplus, sigmoid(b)


def _program_columns(heads: DeltaNetHeads) -> int:
    return min(heads.value_dim, 4 * _WARP_COLUMNS)


def pending_shape(heads: DeltaNetHeads) -> tuple[int, int]:
    """Return the shape of a slot's pending updates, which only the Triton kernel uses."""
    columns = _program_columns(heads)
    update_size = _SCALAR_SIZE.value + heads.key_dim + columns
    return heads.value_size // columns, _SCALAR_SIZE.value + _MAX_PENDING.value * update_size


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    state: DeltaNetState,
    spans: StateSpans,
    heads: DeltaNetHeads,
    out: Tensor,
) -> None:
    """Take each span from its source in `state` to its destination. `qkv` [T, C] is fp32.

    The spans' rows of `out` [T, 2, HV V] get the readouts, and the errors for the backward pass.
    """
    num_warps = _program_columns(heads) // _WARP_COLUMNS
    grid = (len(spans.starts) * heads.value_size // _program_columns(heads),)
    _delta_rule_kernel[grid](
        qkv, gates, state.matrix, state.pending, out, *spans, **heads.kernel_sizes(),
        LANES=min(heads.key_dim // 4, 8), WARPS=num_warps, WARP_COLUMNS=_WARP_COLUMNS,
        num_warps=num_warps,
    )  # fmt: skip


def split_heads(qkv: Tensor, heads: DeltaNetHeads) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of q and k, each [T, HK, 1, K], and of v [T, HK, G, V]."""
    q, k, v = qkv.split([heads.key_size, heads.key_size, heads.value_size], dim=1)
    key_shape = (heads.num_key_heads, 1, heads.key_dim)
    value_shape = (heads.num_key_heads, heads.values_per_key, heads.value_dim)
    return q.unflatten(1, key_shape), k.unflatten(1, key_shape), v.unflatten(1, value_shape)


def delta_rule_torch(
    qkv: Tensor,
    gates: Tensor,
    matrices: Tensor,
    spans: StateSpans,
    heads: DeltaNetHeads,
    readouts: Tensor,
) -> None:
    """Compute `delta_rule` in torch, for all spans in step, into `readouts` [T, HV V].

    Every operation is one rounded fp32 sum or product, so no element depends on its place.
    """
    starts, ends, sources, destinations = (column.cpu().numpy() for column in spans)
    order = np.argsort(starts - ends)  # longest first, so those that go on are always the first
    lengths = (ends - starts)[order]
    steps = np.arange(lengths[0])[:, None]
    is_running = steps < lengths
    rows = torch.from_numpy((starts[order] + steps)[is_running]).to(qkv.device)  # step by step
    q, k, v = split_heads(qkv[rows], heads)
    decay, beta = gates[rows].view(*v.shape[:3], 2).unbind(-1)
    results = torch.empty_like(v)

    states = qkv.new_zeros(len(order), *matrices.shape[1:])
    has_source = sources[order] != NO_SLOT
    states[has_source] = matrices[sources[order][has_source]]
    grouped_states = states.unflatten(1, v.shape[1:3])  # [spans, HK, G, K, V]
    scratch = torch.empty_like(grouped_states)
    inputs = (q[..., None], k[..., None], v, decay[..., None, None], beta[..., None], results)
    batch_sizes = is_running.sum(1).tolist()
    steps_inputs = zip(*(x.split(batch_sizes) for x in inputs), strict=True)
    for step_q, step_k, step_v, step_decay, step_beta, step_result in steps_inputs:
        state = grouped_states[: len(step_q)]
        products = scratch[: len(step_q)]
        state *= step_decay
        error = step_v - _sum_over_keys(torch.mul(state, step_k, out=products))
        state += torch.mul(step_k, (error * step_beta)[..., None, :], out=products)
        step_result.copy_(_sum_over_keys(torch.mul(state, step_q, out=products)))

    readouts[rows] = (results.flatten(1) * heads.key_dim**-0.5).to(readouts.dtype)
    is_kept = destinations[order] != NO_SLOT
    matrices[destinations[order][is_kept]] = states[is_kept]


def _sum_over_keys(products: Tensor) -> Tensor:
    return ordered_sum(products.mT)[..., 0]

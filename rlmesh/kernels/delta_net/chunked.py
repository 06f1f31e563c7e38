"""The gated delta rule in chunks, as matmuls, which gives its gradient.

Within a chunk, let gamma be the running sum of log(decay), and D[i, j] = exp(gamma[i] - gamma[j]).
The tokens' updates, delta = beta * error, solve a triangular system in the chunk's first state S:

    (I + L) delta = beta * (v - exp(gamma) * k S),  L = beta * D * k k^T below the diagonal,
    readout = (exp(gamma) * q S + P delta) / sqrt(K),  P = D * q k^T on and below the diagonal,
    next S = exp(gamma[-1]) * S + (D[-1] * k)^T delta.

The backward pass need not be batch-invariant, but each of its sums has a fixed order. No product
here has 64 rows, so none uses Hopper's wgmma, with which Triton 3.4 to 3.7.0 is known to miscompile
kernels of this kind. The kernels hold states transposed, as [V, K].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.delta_net.recurrence import split_heads
from rlmesh.kernels.delta_net.types import DeltaNetHeads
from rlmesh.kernels.state_metadata import NO_SLOT
from rlmesh.kernels.state_tree import CHUNK_TOKENS, StateTree

_CHUNK = tl.constexpr(CHUNK_TOKENS)
_CHUNK_LEVELS = tl.constexpr(CHUNK_TOKENS.bit_length() - 1)
_STATE_COLUMNS = 32
_SMALL_SCRATCH_BYTES = 2**27  # no memory plan is tighter than this


@triton.jit
def _load_rows(ptr, first_row, end, stride, COLUMNS: tl.constexpr):
    """Load a chunk's rows [CHUNK, COLUMNS], with zeros past the segment's end."""
    rows = tl.arange(0, _CHUNK)[:, None]
    ptr += tl.cast(first_row, tl.int64) * stride
    return tl.load(
        ptr + rows * stride + tl.arange(0, COLUMNS)[None, :], rows < end - first_row, 0.0
    )


@triton.jit
def _store_rows(ptr, first_row, end, stride, x):
    rows = tl.arange(0, _CHUNK)[:, None]
    ptr += tl.cast(first_row, tl.int64) * stride
    tl.store(ptr + rows * stride + tl.arange(0, x.shape[1])[None, :], x, rows < end - first_row)


@triton.jit
def _tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _scratch_index(index):
    """Return where a chunk or segment has this program's head, in a buffer of one pass's heads."""
    return tl.cast(index, tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _load_gates(gates_ptr, chunk):
    """Return a chunk's gamma, its last gamma, and its beta."""
    gates_ptr += _scratch_index(chunk) * 2 * _CHUNK
    tokens = tl.arange(0, _CHUNK)
    gamma = tl.load(gates_ptr + tokens)
    return gamma, tl.load(gates_ptr + _CHUNK - 1), tl.load(gates_ptr + _CHUNK + tokens)


@triton.jit
def _invert(lower):
    """Return (I + lower)^-1, by inverting diagonal blocks of twice the size in each round."""
    i = tl.arange(0, _CHUNK)[:, None]
    j = tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where(i // 2 == j // 2, lower, 0.0)
    for level in tl.static_range(1, _CHUNK_LEVELS):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)  # no entry is far above 1, and fp16 has more bits than bf16
        inverse -= tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks)
    return inverse


@triton.jit(do_not_specialize=["first_head", "HK"])
def _solve_kernel(
    qkv_ptr, log_decay_ptr, beta_ptr, gates_ptr, solved_ptr,
    ends_ptr, chunk_segments_ptr, chunk_starts_ptr, first_head, HK,
    G: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """Store a chunk's gates, and the two matrices that take later gradients to its deltas."""
    chunk = tl.program_id(0)
    head = first_head + tl.program_id(1)
    C = HK * (2 * K + G * V)
    first_row = tl.load(chunk_starts_ptr + chunk)
    end = tl.load(ends_ptr + tl.load(chunk_segments_ptr + chunk))
    tokens = tl.arange(0, _CHUNK)
    offsets = (first_row + tokens) * HK * G + head
    log_decay = tl.load(log_decay_ptr + offsets, first_row + tokens < end, 0.0)
    beta = tl.load(beta_ptr + offsets, first_row + tokens < end, 0.0)
    gamma = tl.cumsum(log_decay, 0)
    last_gamma = tl.sum(tl.where(tokens == _CHUNK - 1, gamma, 0.0))
    gates_ptr += _scratch_index(chunk) * 2 * _CHUNK
    tl.store(gates_ptr + tokens, gamma)
    tl.store(gates_ptr + _CHUNK + tokens, beta)

    q = _load_rows(qkv_ptr + head // G * K, first_row, end, C, K)
    k = _load_rows(qkv_ptr + (HK + head // G) * K, first_row, end, C, K)
    decays = tl.exp(tl.minimum(gamma[:, None] - gamma[None, :], 0.0))
    lower = tl.dot(k, tl.trans(k)) * decays * beta[:, None]
    inverse = _invert(tl.where(tokens[:, None] > tokens[None, :], lower, 0.0))
    scores = tl.where(tokens[:, None] >= tokens[None, :], tl.dot(q, tl.trans(k)) * decays, 0.0)
    from_readouts = tl.dot(scores.to(tl.float16), inverse.to(tl.float16)) * K**-0.5
    from_state = tl.exp(last_gamma - gamma)[:, None] * inverse
    solved_ptrs = solved_ptr + _scratch_index(chunk) * 2 * _CHUNK * _CHUNK + _tile(_CHUNK, _CHUNK)
    tl.store(solved_ptrs, from_readouts)
    tl.store(solved_ptrs + _CHUNK * _CHUNK, from_state)


@triton.jit(do_not_specialize=["first_segment", "first_head", "HK"])
def _states_kernel(
    qkv_ptr, errors_ptr, gates_ptr, states_ptr, carried_ptr,
    starts_ptr, ends_ptr, parents_ptr, destinations_ptr, first_chunks_ptr,
    first_segment, first_head, HK,
    G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Store the state before each chunk of a segment, from the errors of the forward pass."""
    segment = first_segment + tl.program_id(0)
    head = first_head + tl.program_id(1)
    first_column = tl.program_id(2) * COLUMNS
    C = HK * (2 * K + G * V)
    start = tl.load(starts_ptr + segment)
    end = tl.load(ends_ptr + segment)
    parent = tl.load(parents_ptr + segment)
    first_chunk = tl.load(first_chunks_ptr + segment)
    tile = first_column * K + _tile(COLUMNS, K)
    state = tl.load(carried_ptr + _scratch_index(parent) * V * K + tile, parent >= 0, 0.0)
    errors_ptr += head * V + first_column
    for index in range(tl.cdiv(end - start, _CHUNK)):
        chunk = first_chunk + index
        first_row = start + index * _CHUNK
        tl.store(states_ptr + _scratch_index(chunk) * V * K + tile, state)
        gamma, last_gamma, beta = _load_gates(gates_ptr, chunk)
        k = _load_rows(qkv_ptr + (HK + head // G) * K, first_row, end, C, K)
        errors = tl.trans(_load_rows(errors_ptr, first_row, end, 2 * HK * G * V, COLUMNS))
        deltas = errors * (beta * tl.exp(last_gamma - gamma))[None, :]
        state = tl.dot(deltas.to(k.dtype), k, state * tl.exp(last_gamma))
    destination = tl.load(destinations_ptr + segment)
    tl.store(carried_ptr + _scratch_index(destination) * V * K + tile, state, destination >= 0)


@triton.jit(do_not_specialize=["first_segment", "first_head", "HK"])
def _state_gradients_kernel(
    qkv_ptr, d_readouts_ptr, gates_ptr, solved_ptr, d_deltas_ptr, d_states_ptr, carried_ptr,
    starts_ptr, ends_ptr, children_ptr, child_starts_ptr, first_chunks_ptr,
    first_segment, first_head, HK,
    G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Go back through a segment, and store the gradients of each chunk's deltas and last state."""
    segment = first_segment + tl.program_id(0)
    head = first_head + tl.program_id(1)
    first_column = tl.program_id(2) * COLUMNS
    C = HK * (2 * K + G * V)
    v_size = HK * G * V
    start = tl.load(starts_ptr + segment)
    end = tl.load(ends_ptr + segment)
    first_chunk = tl.load(first_chunks_ptr + segment)
    tile = first_column * K + _tile(COLUMNS, K)
    d_state = tl.zeros((COLUMNS, K), tl.float32)
    first_child = tl.load(child_starts_ptr + segment)
    for child in range(first_child, tl.load(child_starts_ptr + segment + 1)):
        d_state += tl.load(
            carried_ptr + _scratch_index(tl.load(children_ptr + child)) * V * K + tile
        )
    d_readouts_ptr += head * V + first_column
    d_deltas_ptr += head * V + first_column
    num_chunks = tl.cdiv(end - start, _CHUNK)
    for step in range(num_chunks):
        index = num_chunks - 1 - step
        chunk = first_chunk + index
        first_row = start + index * _CHUNK
        gamma, last_gamma, beta = _load_gates(gates_ptr, chunk)
        q = _load_rows(qkv_ptr + head // G * K, first_row, end, C, K)
        k = _load_rows(qkv_ptr + (HK + head // G) * K, first_row, end, C, K)
        d_readouts = tl.trans(_load_rows(d_readouts_ptr, first_row, end, v_size, COLUMNS))
        solved = solved_ptr + _scratch_index(chunk) * 2 * _CHUNK * _CHUNK + _tile(_CHUNK, _CHUNK)
        from_readouts = tl.load(solved)
        from_state = tl.load(solved + _CHUNK * _CHUNK)

        rounded = d_state.to(k.dtype)
        tl.store(d_states_ptr + _scratch_index(chunk) * V * K + tile, rounded)
        d_deltas = tl.dot(d_readouts, from_readouts)  # [COLUMNS, CHUNK]
        d_deltas = tl.dot(tl.dot(rounded, tl.trans(k)).to(k.dtype), from_state, d_deltas)
        _store_rows(d_deltas_ptr, first_row, end, v_size, tl.trans(d_deltas.to(k.dtype)))
        decay = tl.exp(gamma)[None, :]
        d_state *= tl.exp(last_gamma)
        d_state = tl.dot((d_readouts * (decay * K**-0.5)).to(k.dtype), q, d_state)
        d_state = tl.dot((d_deltas * -(decay * beta[None, :])).to(k.dtype), k, d_state)
    tl.store(carried_ptr + _scratch_index(segment) * V * K + tile, d_state)


@triton.jit(do_not_specialize=["first_head", "HK"])
def _input_gradients_kernel(
    qkv_ptr, errors_ptr, d_readouts_ptr, d_deltas_ptr, gates_ptr, states_ptr, d_states_ptr,
    d_qk_ptr, d_v_ptr, d_log_decay_ptr, d_beta_ptr,
    ends_ptr, chunk_segments_ptr, chunk_starts_ptr, first_head, HK,
    G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Store the gradients of a chunk's inputs, for one value head."""
    chunk = tl.program_id(0)
    head = first_head + tl.program_id(1)
    C = HK * (2 * K + G * V)
    v_size = HK * G * V
    first_row = tl.load(chunk_starts_ptr + chunk)
    end = tl.load(ends_ptr + tl.load(chunk_segments_ptr + chunk))
    gamma, last_gamma, beta = _load_gates(gates_ptr, chunk)
    dtype = qkv_ptr.dtype.element_ty
    tokens = tl.arange(0, _CHUNK)
    gate_offsets = (first_row + tokens) * HK * G + head
    errors = _load_rows(errors_ptr + head * V, first_row, end, 2 * v_size, V)
    d_readouts = _load_rows(d_readouts_ptr + head * V, first_row, end, v_size, V)
    d_deltas = _load_rows(d_deltas_ptr + head * V, first_row, end, v_size, V)
    _store_rows(d_v_ptr + head * V, first_row, end, v_size, d_deltas * beta[:, None])
    d_beta = tl.sum(d_deltas.to(tl.float32) * errors.to(tl.float32), 1)
    tl.store(d_beta_ptr + gate_offsets, d_beta, first_row + tokens < end)

    # The gradients of q k^T and of k k^T.
    i = tokens[:, None]
    j = tokens[None, :]
    decays = tl.exp(tl.minimum(gamma[:, None] - gamma[None, :], 0.0)) * beta[None, :]
    d_qk = tl.where(i >= j, tl.dot(d_readouts, tl.trans(errors)) * decays * K**-0.5, 0.0)
    d_kk = tl.where(i > j, tl.dot(d_deltas, tl.trans(errors)) * decays * -beta[:, None], 0.0)
    d_kk_symmetric = (d_kk + tl.trans(d_kk)).to(dtype)

    # A token's decay scales all that is written before it and read from it on. So its gradient
    # has a term for each pair of tokens, each read of the first state and each write to the last.
    q_ptr = qkv_ptr + head // G * K
    k_ptr = q_ptr + HK * K
    q = _load_rows(q_ptr, first_row, end, C, K)
    k = _load_rows(k_ptr, first_row, end, C, K)
    pairs = tl.where(i > j, d_qk * tl.dot(q, tl.trans(k)) + d_kk * tl.dot(k, tl.trans(k)), 0.0)
    reads = tl.sum(pairs, 1) - tl.sum(pairs, 0)
    writes = tl.zeros((_CHUNK,), tl.float32)
    carried = tl.zeros((V,), tl.float32)  # the first state's own way to the last

    d_qk_ptr += (head % G * 2 * HK + head // G) * K
    tile = tl.arange(0, V)[:, None] * K + tl.arange(0, KEYS)[None, :]
    for first_key in range(0, K, KEYS):
        state = tl.load(states_ptr + _scratch_index(chunk) * V * K + first_key + tile)
        d_state = tl.load(d_states_ptr + _scratch_index(chunk) * V * K + first_key + tile)
        some_q = _load_rows(q_ptr + first_key, first_row, end, C, KEYS)
        some_k = _load_rows(k_ptr + first_key, first_row, end, C, KEYS)
        d_q = tl.dot(d_readouts, state) * (tl.exp(gamma) * K**-0.5)[:, None]
        d_k_read = tl.dot(d_deltas, state) * (tl.exp(gamma) * -beta)[:, None]
        d_k_write = tl.dot(errors, d_state) * (tl.exp(last_gamma - gamma) * beta)[:, None]
        reads += tl.sum(d_q * some_q + d_k_read * some_k, 1)
        writes += tl.sum(d_k_write * some_k, 1)
        carried += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
        d_q = tl.dot(d_qk.to(dtype), some_k, d_q)
        d_k = tl.dot(tl.trans(d_qk.to(dtype)), some_q, d_k_read + d_k_write)
        d_k = tl.dot(d_kk_symmetric, some_k, d_k)
        _store_rows(d_qk_ptr + first_key, first_row, end, G * 2 * HK * K, d_q)
        _store_rows(d_qk_ptr + HK * K + first_key, first_row, end, G * 2 * HK * K, d_k)
    d_log_decay = tl.sum(tl.where(j >= i, reads[None, :], writes[None, :]), 1)
    d_log_decay += tl.exp(last_gamma) * tl.sum(carried)
    tl.store(d_log_decay_ptr + gate_offsets, d_log_decay, first_row + tokens < end)


def _heads_per_pass(num_tokens: int, tree: StateTree, heads: DeltaNetHeads) -> int:
    """Return how many value heads the backward pass takes at a time.

    Short segments have many states for their tokens. With fewer heads at a time, those take at most
    half as much again as one long sequence's would.
    """
    _, HV, K, V = heads
    state_bytes = 4 * K * V  # of a chunk's state and its gradient in bf16, or a segment's in fp32
    limit = max(3 * num_tokens * HV * state_bytes // (2 * CHUNK_TOKENS), _SMALL_SCRATCH_BYTES)
    head_bytes = (len(tree.chunk_starts) + tree.num_segments) * state_bytes
    return min(max(limit // head_bytes, 1), HV)


def delta_rule_backward(
    d_readouts: Tensor,
    qkv: Tensor,
    errors: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    tree: StateTree,
    heads: DeltaNetHeads,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q and k [T, G, 2 HK K], of v, of log(decay) and of beta.

    `errors` [T, HV V] is a view of what `delta_rule` has stored. q and k get a gradient from each
    of the value heads that they serve.
    """
    _, HV, K, V = heads
    d_qk = qkv.new_empty(len(qkv), heads.values_per_key, 2 * heads.key_size)
    d_v = torch.empty_like(d_readouts)
    d_deltas = torch.empty_like(d_readouts)
    d_log_decay = torch.empty_like(log_decay)
    d_beta = torch.empty_like(beta)

    num_chunks = len(tree.chunk_starts)
    heads_per_pass = _heads_per_pass(len(qkv), tree, heads)
    gates = log_decay.new_empty(num_chunks, heads_per_pass, 2, CHUNK_TOKENS)
    solved = qkv.new_empty(num_chunks, heads_per_pass, 2, CHUNK_TOKENS, CHUNK_TOKENS)
    states = qkv.new_empty(num_chunks, heads_per_pass, V, K)
    d_states = torch.empty_like(states)
    # What passes between segments: first their last states, then their first states' gradients.
    carried = log_decay.new_empty(tree.num_segments, heads_per_pass, V, K)

    starts, ends, _, _ = tree.segments
    chunks = (ends, tree.chunk_segments, tree.chunk_starts)
    sizes = heads.kernel_sizes()
    columns = min(V, _STATE_COLUMNS)
    for first_head in range(0, HV, heads_per_pass):
        num_heads = min(heads_per_pass, HV - first_head)
        _solve_kernel[(num_chunks, num_heads)](
            qkv, log_decay, beta, gates, solved, *chunks, first_head, **sizes, num_warps=2
        )
        for level in tree.levels:
            _states_kernel[(level.stop - level.start, num_heads, V // columns)](
                qkv, errors, gates, states, carried, *tree.segments, tree.first_chunks,
                level.start, first_head, **sizes, COLUMNS=columns, num_warps=2,
            )  # fmt: skip
        for level in reversed(tree.levels):
            _state_gradients_kernel[(level.stop - level.start, num_heads, V // columns)](
                qkv, d_readouts, gates, solved, d_deltas, d_states, carried,
                starts, ends, tree.children, tree.child_starts, tree.first_chunks,
                level.start, first_head, **sizes, COLUMNS=columns, num_warps=2, num_stages=2,
            )  # fmt: skip
        _input_gradients_kernel[(num_chunks, num_heads)](
            qkv, errors, d_readouts, d_deltas, gates, states, d_states,
            d_qk, d_v, d_log_decay, d_beta, *chunks, first_head, **sizes, KEYS=16,
            num_warps=2, num_stages=2,
        )  # fmt: skip
    return d_qk, d_v, d_log_decay, d_beta


def chunked_delta_rule_torch(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, tree: StateTree, heads: DeltaNetHeads
) -> Tensor:
    """Return the readouts [T, HV V], to rounding, in a form that autograd can take back.

    Autograd keeps one state for each chunk.
    """
    q, k, v = split_heads(qkv, heads)
    gate_shape = (*v.shape[:3], 1)
    inputs = (q, k, v, log_decay.reshape(gate_shape), beta.reshape(gate_shape))
    starts, ends, parents, _ = (column.tolist() for column in tree.segments)
    boundaries = sorted(tree.chunk_starts.tolist())
    # One split, unlike a slice for each chunk, costs the backward pass one tensor in all.
    sizes = torch.tensor([*boundaries, len(qkv)]).diff().tolist()
    pieces = zip(*(x.movedim(0, 2).split(sizes, dim=2) for x in inputs), strict=True)
    chunks = dict(zip(boundaries, pieces, strict=True))  # by first row

    readouts = {}
    last_states: list[Tensor] = []
    zero_state = qkv.new_zeros(*v.shape[1:3], heads.key_dim, heads.value_dim)
    for start, end, parent in zip(starts, ends, parents, strict=True):
        state = zero_state if parent == NO_SLOT else last_states[parent]
        for first_row in range(start, end, CHUNK_TOKENS):
            readouts[first_row], state = _chunk_torch(state, *chunks[first_row])
        last_states.append(state)
    out = torch.cat([readouts[first_row] for first_row in boundaries], dim=2)
    return out.movedim(2, 0).flatten(1) * heads.key_dim**-0.5


def _chunk_torch(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a chunk's unscaled readouts and its last state. Inputs are [HK, G or 1, tokens, ·]."""
    num_tokens = v.shape[2]
    decay = log_decay.cumsum(2).exp()
    # Summing each pair's own terms, not subtracting two running sums, loses no small gradient.
    decays = log_decay.expand(-1, -1, -1, num_tokens).tril(-1).cumsum(2).exp().tril()
    deltas = torch.linalg.solve_triangular(
        beta * decays * (k @ k.mT),
        beta * (v - decay * (k @ state)),
        upper=False,
        unitriangular=True,
    )
    readouts = decay * (q @ state) + (decays * (q @ k.mT)) @ deltas
    return readouts, decay[:, :, -1:] * state + (k.mT * decays[:, :, -1:]) @ deltas

"""Top-k and top-p without a sort, by a search for the cutoff logit of each row.

Tokens are ranked by logit, and equal logits by id. Top-k keeps the first k of them. Top-p then
keeps the fewest whose mass is at least p of what top-k left. Masses are integers, so their sums
do not depend on order, and every method of search finds the same cutoff.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.fixed_point import (
    KERNEL_UNIT_MASS,
    exact_exp,
    integer_mass,
    relative_mass,
    to_integer_mass,
)

PORTABLE_LOGITS = 1 << 25  # the portable search takes this many logits at a time
_SEARCH_BLOCK = 4096
_SEARCH_WARPS = 16
_SEARCH_REGISTERS = 64  # for each thread, so that two programs fit an SM

_INF = tl.constexpr(float("inf"))
_ESTIMATE_STEPS = tl.constexpr(14)
_NEWTON_PASSES = tl.constexpr(8)  # after these, every other pass bisects


class Cutoff(NamedTuple):
    """Where top-k and top-p truncate each row of logits.

    A row keeps its logits above `logit`, and those equal to it up to `last_column`. It also keeps
    `keep_column`, if there is one, and any NaN.
    """

    logit: Tensor  # [R], fp32
    last_column: Tensor  # [R], int32
    keep_column: Tensor | None = None  # [R], int32


NO_CUTOFF = (None, None, None)  # what `apply_cutoff` takes in place of a `Cutoff`'s tensors


@triton.jit
def apply_cutoff(logits, row, columns, cutoff_logits_ptr, last_columns_ptr, keep_columns_ptr):
    """Return these fp32 logits of one row, with -inf for those that a `Cutoff`, if any, drops."""
    if cutoff_logits_ptr is not None:
        logit = tl.load(cutoff_logits_ptr + row)
        is_past_last = columns > tl.load(last_columns_ptr + row)
        dropped = tl.where(is_past_last, logits <= logit, logits < logit)
        if keep_columns_ptr is not None:
            dropped &= columns != tl.load(keep_columns_ptr + row)
        logits = tl.where(dropped, -_INF, logits)
    return logits


def apply_cutoff_torch(
    logits: Tensor, cutoff: Cutoff | None, columns: Tensor | None = None
) -> Tensor:
    """Return logits [R, n] with -inf for those that `cutoff` drops.

    `columns` [R, n] says which columns these logits are. By default they are whole rows.
    """
    if cutoff is None:
        return logits
    if columns is None:
        columns = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    logit = cutoff.logit[:, None].to(logits.dtype)
    dropped = torch.where(columns > cutoff.last_column[:, None], logits <= logit, logits < logit)
    if cutoff.keep_column is not None:
        dropped &= columns != cutoff.keep_column[:, None]
    return logits.masked_fill(dropped, -torch.inf)


@triton.jit
def _load_logits(row_ptr, start, V, BLOCK: tl.constexpr):
    """Load BLOCK logits from `start` on as fp32, with -inf past the end of the row."""
    ids = start + tl.arange(0, BLOCK)
    return tl.load(row_ptr + ids, ids < V, -_INF).to(tl.float32)


@triton.jit
def _mass(logits, scale, row_max):
    return to_integer_mass(exact_exp(logits * scale - row_max * scale))


@triton.jit
def _estimate_cutoff(maxima, maxima_weights, sample, sample_weights, target):
    """Estimate the highest logit such that the weights at or above it add up to `target`."""
    high = tl.max(maxima)
    low = tl.min(tl.where(sample > -_INF, sample, tl.where(maxima > -_INF, maxima, high)))
    for _ in range(_ESTIMATE_STEPS):
        middle = (low + high) * 0.5
        weights = tl.where(maxima > middle, maxima_weights, 0.0)
        weights += tl.where(sample > middle, sample_weights, 0.0)
        is_enough = tl.sum(weights) >= target
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle)
    below = tl.maximum(
        tl.where(maxima <= high, maxima, -_INF), tl.where(sample <= high, sample, -_INF)
    )
    return tl.max(below)


@triton.jit
def _probe_stats(row_ptr, V, scale, row_max, probe, BLOCK: tl.constexpr):
    """Read the row once, and return its statistics around the logit `probe`.

    They are the total mass, the mass and the number of the logits above `probe`, the number equal
    to it, and the nearest logits above and below it.
    """
    # A thread loads 8 logits together, and has one set of running results for them.
    shape: tl.constexpr = (BLOCK // 8, 8)
    total = tl.zeros(shape[:1], tl.int64)
    mass_above = tl.zeros(shape[:1], tl.int64)
    num_above = tl.zeros(shape[:1], tl.int32)
    num_ties = tl.zeros(shape[:1], tl.int32)
    next_above = tl.full(shape[:1], _INF, tl.float32)
    next_below = tl.full(shape[:1], -_INF, tl.float32)
    for start in tl.range(0, V, BLOCK, num_stages=3):
        logits = _load_logits(row_ptr, start, V, BLOCK).reshape(shape)
        masses = _mass(logits, scale, row_max)
        is_above = logits > probe
        total += tl.sum(masses, 1)
        mass_above += tl.sum(tl.where(is_above, masses, 0), 1)
        num_above += tl.sum(is_above.to(tl.int32), 1)
        num_ties += tl.sum((logits == probe).to(tl.int32), 1)
        next_above = tl.minimum(next_above, tl.min(tl.where(is_above, logits, _INF), 1))
        next_below = tl.maximum(next_below, tl.max(tl.where(logits < probe, logits, -_INF), 1))
    return (
        tl.sum(total), tl.sum(mass_above), tl.sum(num_above), tl.sum(num_ties),
        tl.min(next_above), tl.max(next_below),
    )  # fmt: skip


@triton.jit
def _search(
    row_ptr, V, scale, row_max, probe, top_k, top_p, top_k_mass,
    BY_MASS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Find top-p's cutoff if BY_MASS, or else top-k's, starting at the logit `probe`.

    Returns the cutoff logit, how many tokens have it, how many of those are kept, and the mass
    that is kept. A `top_k_mass` of 0 stands for the whole row's. The probes only decide how many
    passes this takes: it ends where exact sums show that the cutoff is.
    """
    low = tl.full((), -_INF, tl.float32)
    high = row_max
    logit = low  # not `probe`: Triton carries a variable only if the first pass changes it
    num_ties = 0
    num_kept = tl.zeros((), tl.int64)
    kept_mass = tl.zeros((), tl.int64)
    num_passes = 0
    searching = True
    while searching:
        logit = probe
        total, mass_above, num_above, num_ties, next_above, next_below = _probe_stats(
            row_ptr, V, scale, row_max, logit, BLOCK
        )
        mass = _mass(logit, scale, row_max)
        if BY_MASS:
            total_mass = tl.where(top_k_mass > 0, top_k_mass, total)
            missing = tl.ceil(total_mass.to(top_p.dtype) * top_p).to(tl.int64) - mass_above
            weight = mass
        else:
            missing = top_k - num_above
            weight = 1
        num_kept = tl.cdiv(missing, tl.maximum(weight, 1))
        kept_mass = mass_above + num_kept * mass
        move_up = missing <= 0
        move_down = missing > num_ties * weight
        # The bounds also end the search in a row with NaN, whose sums mean nothing.
        searching = tl.where(move_up, logit < high, move_down & (logit > low))
        low = tl.where(move_up, next_above, low)
        high = tl.where(move_up, high, next_below)

        # Newton's step takes the next logits to be as far apart, and as often tied, as this one.
        neighbour = tl.where(move_up, next_above, next_below)
        distance = tl.where(move_up, 1 - missing, missing - num_ties * weight).to(tl.float32)
        stride = tl.maximum(num_ties, 1).to(tl.float32)
        if BY_MASS:
            stride *= _mass(neighbour, scale, row_max).to(tl.float32)
        probe = neighbour + (neighbour - logit) * (tl.ceil(distance / stride) - 1)
        num_passes += 1
        use_newton = (num_passes < _NEWTON_PASSES) | (num_passes % 2 == 1)
        probe = tl.where(use_newton & (low <= probe) & (probe <= high), probe, low / 2 + high / 2)
        probe = probe.to(row_ptr.dtype.element_ty).to(tl.float32)
        probe = tl.minimum(tl.maximum(probe, low), high)
    return logit, num_ties, num_kept, kept_mass


@triton.jit
def _column_of_tie(row_ptr, V, logit, n, BLOCK: tl.constexpr):
    """Return the column of the nth token that has this logit, counting from 1."""
    start = 0
    in_block = tl.sum((_load_logits(row_ptr, 0, V, BLOCK) == logit).to(tl.int32))
    next_block = _load_logits(row_ptr, BLOCK, V, BLOCK)
    while (in_block < n) & (start < V):
        n -= in_block
        start += BLOCK
        is_tie = next_block == logit
        next_block = _load_logits(row_ptr, start + BLOCK, V, BLOCK)
        in_block = tl.sum(is_tie.to(tl.int32))
    seen = tl.cumsum((_load_logits(row_ptr, start, V, BLOCK) == logit).to(tl.int32))
    return start + tl.sum((seen < n).to(tl.int32))


@triton.jit
def _find_cutoff_kernel(
    logits_ptr, scales_ptr, top_k_ptr, top_p_ptr, cutoff_logits_ptr, last_columns_ptr,
    V, BLOCK: tl.constexpr,
):  # fmt: skip
    """Find the cutoff of one row."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * V
    scale = tl.load(scales_ptr + row)
    top_k = tl.load(top_k_ptr + row)
    top_p = tl.load(top_p_ptr + row)

    # The first probe comes from a summary of the row, seen as a matrix of BLOCK columns. Each
    # column's maximum stands for itself, and one sample from the column for all the rest of it.
    maxima = tl.full((BLOCK,), -_INF, tl.float32)
    for start in tl.range(0, V, BLOCK, num_stages=4):
        maxima = tl.maximum(maxima, _load_logits(row_ptr, start, V, BLOCK))
    row_max = tl.max(maxima)
    sample = _load_logits(row_ptr, V // BLOCK // 2 * BLOCK, V, BLOCK)
    sample_counts = tl.where(sample < maxima, V / BLOCK, 0.0)
    maxima_masses = tl.exp((maxima - row_max) * scale)
    sample_masses = tl.exp((sample - row_max) * scale) * sample_counts

    logit = tl.full((), -_INF, tl.float32)
    num_ties = 0
    num_kept = tl.zeros((), tl.int64)
    top_k_mass = tl.zeros((), tl.int64)
    has_top_k = (top_k > 0) & (top_k < V)
    if has_top_k:
        probe = _estimate_cutoff(maxima, 1.0, sample, sample_counts, top_k.to(tl.float32))
        logit, num_ties, num_kept, top_k_mass = _search(
            row_ptr, V, scale, row_max, probe, top_k, top_p, top_k_mass, False, BLOCK
        )
    if top_p < 1:
        total_mass = tl.where(
            has_top_k,
            top_k_mass.to(tl.float32) / KERNEL_UNIT_MASS,
            tl.sum(maxima_masses + sample_masses),
        )
        probe = _estimate_cutoff(
            maxima, maxima_masses, sample, sample_masses, total_mass * top_p.to(tl.float32)
        )
        logit, num_ties, num_kept, _ = _search(
            row_ptr, V, scale, row_max, probe, top_k, top_p, top_k_mass, True, BLOCK
        )
    last_column = V
    if num_kept < num_ties:
        last_column = _column_of_tie(row_ptr, V, logit, num_kept.to(tl.int32), BLOCK)
    tl.store(cutoff_logits_ptr + row, logit)
    tl.store(last_columns_ptr + row, last_column)


def find_cutoff(logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor) -> Cutoff:
    """Find where top-k, and then top-p, truncates each row of softmax(logits [R, V] * scales [R]).

    top_k [R] is int64, where 0 keeps all. top_p [R] is a float, where 1 keeps all.
    """
    cutoff = Cutoff(torch.empty_like(scales), torch.empty_like(scales, dtype=torch.int32))
    _find_cutoff_kernel[(len(logits),)](
        logits.contiguous(), scales.contiguous(), top_k.contiguous(), top_p.contiguous(),
        cutoff.logit, cutoff.last_column, logits.shape[1], _SEARCH_BLOCK,
        num_warps=_SEARCH_WARPS, maxnreg=_SEARCH_REGISTERS, enable_fp_fusion=False,
    )  # fmt: skip
    return cutoff


def find_cutoff_torch(
    logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor, compute_dtype: torch.dtype
) -> Cutoff:
    """Compute `find_cutoff` in torch, a chunk of rows at a time."""
    num_rows = max(PORTABLE_LOGITS // logits.shape[1], 1)
    cutoffs = []
    for start in range(0, len(logits), num_rows):
        rows = slice(start, start + num_rows)
        cutoffs.append(
            _cutoff_from_histogram(
                logits[rows], scales[rows], top_k[rows], top_p[rows], compute_dtype
            )
        )
    return Cutoff(
        torch.cat([c.logit for c in cutoffs]), torch.cat([c.last_column for c in cutoffs])
    )


def _cutoff_from_histogram(
    logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor, compute_dtype: torch.dtype
) -> Cutoff:
    """Find the cutoff in a histogram of each row, which is far shorter than a real vocabulary."""
    levels, counts = _histogram(logits)
    limit = torch.where(top_k > 0, top_k, logits.shape[1])[:, None]
    cumulative_counts = counts.cumsum(1).clamp_(max=limit)
    # Count only the tokens that top-k leaves.
    counts = cumulative_counts.diff(dim=1, prepend=torch.zeros_like(limit))

    scales = scales[:, None]
    row_max = logits.amax(1, keepdim=True).float() * scales
    masses = integer_mass(relative_mass(levels * scales, row_max, compute_dtype))
    # Top-p keeps the fewest tokens that weigh enough. Without it, each weighs 1 and all are needed.
    has_top_p = top_p[:, None] < 1
    weights = masses.masked_fill_(~has_top_p, 1)
    cumulative = (weights * counts).cumsum_(1)
    needed = (cumulative[:, -1:] * top_p[:, None]).ceil().long()
    level = (cumulative[:, :-1] < needed).sum(1, keepdim=True)
    surplus = cumulative.gather(1, level) - needed
    num_kept = cumulative_counts.gather(1, level) - surplus // weights.gather(1, level).clamp(min=1)

    logit = levels.expand_as(counts).gather(1, level).to(logits.dtype)
    ties_kept = num_kept.int() - (logits > logit).sum(1, keepdim=True, dtype=torch.int32)
    ties_so_far = (logits == logit).cumsum(1, dtype=torch.int32)
    return Cutoff(logit[:, 0].float(), (ties_so_far < ties_kept).sum(1, dtype=torch.int32))


def _histogram(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return descending fp32 levels [1 or R, n], and their counts in each row [R, n]."""
    ones = logits.new_ones((), dtype=torch.int64).expand(logits.shape)
    if logits.dtype.itemsize > 2:  # too many values for a bin each: a level for each logit
        return logits.sort(dim=1, descending=True).values.float(), ones
    bits = logits.view(torch.int16).int()
    # Floats are ordered as sign and magnitude, and both zeros get one bin.
    bins = torch.where(bits < 0, bits + (1 << 16), (1 << 15) - bits).flatten()
    used = bins.bincount().nonzero()[:, 0]
    column_of_bin = used.new_empty(1 << 16)
    column_of_bin[used] = torch.arange(len(used), device=logits.device)
    columns = column_of_bin.index_select(0, bins).view(logits.shape)
    used_bits = torch.where(used > 1 << 15, used - (1 << 16), (1 << 15) - used)
    levels = used_bits.to(torch.int16).view(logits.dtype).float()
    return levels[None], ones.new_zeros(len(logits), len(used)).scatter_add_(1, columns, ones)

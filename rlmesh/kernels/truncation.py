"""Top-k and top-p without a sort: a search for the logit at which each row is cut.

Tokens are ranked by logit, and equal logits by id. Top-k keeps the first k of them. Top-p then
keeps the fewest whose mass is at least p of what top-k left. Masses are integers, so their sums
have no order, and any way to find the cut finds the same one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from rlmesh.kernels.fixed_point import UNIT_MASS, integer_mass, relative_mass

PORTABLE_LOGITS = 1 << 25  # the portable search takes this many logits at a time
_SEARCH_BLOCK = 4096
_SEARCH_WARPS = 16
_SEARCH_REGISTERS = 64  # for each thread, so that two programs fit a multiprocessor

_INF = tl.constexpr(float("inf"))
_UNIT_MASS = tl.constexpr(UNIT_MASS)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_GUESS_STEPS = tl.constexpr(14)
_NEWTON_PASSES = tl.constexpr(8)  # after these, every other pass bisects


class Cutoff(NamedTuple):
    """Each row keeps its logits above `logit`, and those equal to it up to `last_column`.

    It also keeps `keep_column`, if there is one, and any NaN.
    """

    logit: Tensor  # [R], fp32
    last_column: Tensor  # [R], int32
    keep_column: Tensor | None = None  # [R], int32


@triton.jit
def mask(logits, row, columns, cut_logits_ptr, last_columns_ptr, spared_columns_ptr):
    """Return these fp32 logits of one row, with -inf for those that a `Cutoff`, if any, drops."""
    if cut_logits_ptr is not None:
        logit = tl.load(cut_logits_ptr + row)
        is_late = columns > tl.load(last_columns_ptr + row)
        dropped = tl.where(is_late, logits <= logit, logits < logit)
        if spared_columns_ptr is not None:
            dropped &= columns != tl.load(spared_columns_ptr + row)
        logits = tl.where(dropped, -_INF, logits)
    return logits


def mask_torch(logits: Tensor, cut: Cutoff | None, columns: Tensor | None = None) -> Tensor:
    """Return logits [R, n] with -inf for those that `cut` drops. By default they are whole rows."""
    if cut is None:
        return logits
    if columns is None:
        columns = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    logit = cut.logit[:, None].to(logits.dtype)
    dropped = torch.where(columns > cut.last_column[:, None], logits <= logit, logits < logit)
    if cut.keep_column is not None:
        dropped &= columns != cut.keep_column[:, None]
    return logits.masked_fill(dropped, -torch.inf)


@triton.jit
def _load(row_ptr, start, V, BLOCK: tl.constexpr):
    ids = start + tl.arange(0, BLOCK)
    return tl.load(row_ptr + ids, ids < V, -_INF).to(tl.float32)


@triton.jit
def _mass(logits, scale, peak):
    """Return the integer masses with the bits of torch's `exp`, which `tl.exp` does not have."""
    shifted = logits * scale - peak * scale
    relative = tl.exp(shifted) if _INTERPRETED else libdevice.exp(shifted)
    return (relative * _UNIT_MASS).to(tl.int64)


@triton.jit
def _guess(maxima, maxima_weights, sample, sample_weights, need):
    """Return about the highest logit from which upwards the weights add up to `need`."""
    high = tl.max(maxima)
    low = tl.min(tl.where(sample > -_INF, sample, tl.where(maxima > -_INF, maxima, high)))
    for _ in range(_GUESS_STEPS):
        middle = (low + high) * 0.5
        weights = tl.where(maxima > middle, maxima_weights, 0.0)
        weights += tl.where(sample > middle, sample_weights, 0.0)
        is_enough = tl.sum(weights) >= need
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle)
    below = tl.maximum(
        tl.where(maxima <= high, maxima, -_INF), tl.where(sample <= high, sample, -_INF)
    )
    return tl.max(below)


@triton.jit
def _tally(row_ptr, V, scale, peak, probe, BLOCK: tl.constexpr):
    """Read the row once, and return its mass and how it lies around the logit `probe`."""
    # A thread loads 8 logits together, and has one set of running results for them.
    shape: tl.constexpr = (BLOCK // 8, 8)
    total = tl.zeros(shape[:1], tl.int64)
    mass_above = tl.zeros(shape[:1], tl.int64)
    num_above = tl.zeros(shape[:1], tl.int32)
    num_ties = tl.zeros(shape[:1], tl.int32)
    higher = tl.full(shape[:1], _INF, tl.float32)
    lower = tl.full(shape[:1], -_INF, tl.float32)
    for start in tl.range(0, V, BLOCK, num_stages=3):
        logits = _load(row_ptr, start, V, BLOCK).reshape(shape)
        masses = _mass(logits, scale, peak)
        is_above = logits > probe
        total += tl.sum(masses, 1)
        mass_above += tl.sum(tl.where(is_above, masses, 0), 1)
        num_above += tl.sum(is_above.to(tl.int32), 1)
        num_ties += tl.sum((logits == probe).to(tl.int32), 1)
        higher = tl.minimum(higher, tl.min(tl.where(is_above, logits, _INF), 1))
        lower = tl.maximum(lower, tl.max(tl.where(logits < probe, logits, -_INF), 1))
    return (
        tl.sum(total), tl.sum(mass_above), tl.sum(num_above), tl.sum(num_ties),
        tl.min(higher), tl.max(lower),
    )  # fmt: skip


@triton.jit
def _search(
    row_ptr, V, scale, peak, probe, top_k, top_p, top_k_mass,
    BY_MASS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Find the cut of top-p if BY_MASS, or else that of top-k, starting at the logit `probe`.

    Returns the cut's logit, how many tokens have it, how many of those stay, and the mass that
    stays. A `top_k_mass` of 0 stands for the whole row's. The probes only decide how many passes
    this takes: it ends where exact sums show that the cut is.
    """
    low = tl.full((), -_INF, tl.float32)
    high = peak
    logit = low  # not `probe`: Triton carries a variable only if the first pass changes it
    num_ties = 0
    num_kept = tl.zeros((), tl.int64)
    kept_mass = tl.zeros((), tl.int64)
    num_passes = 0
    goes_on = True
    while goes_on:
        logit = probe
        total, mass_above, num_above, num_ties, higher, lower = _tally(
            row_ptr, V, scale, peak, logit, BLOCK
        )
        mass = _mass(logit, scale, peak)
        if BY_MASS:
            whole = tl.where(top_k_mass > 0, top_k_mass, total)
            missing = tl.ceil(whole.to(top_p.dtype) * top_p).to(tl.int64) - mass_above
            weight = mass
        else:
            missing = top_k - num_above
            weight = 1
        num_kept = tl.cdiv(missing, tl.maximum(weight, 1))
        kept_mass = mass_above + num_kept * mass
        goes_up = missing <= 0
        goes_down = missing > num_ties * weight
        # The bounds also end the search in a row with NaN, whose sums mean nothing.
        goes_on = tl.where(goes_up, logit < high, goes_down & (logit > low))
        low = tl.where(goes_up, higher, low)
        high = tl.where(goes_up, high, lower)

        # Newton's step takes the next logits to be as far apart, and as often tied, as this one.
        neighbour = tl.where(goes_up, higher, lower)
        distance = tl.where(goes_up, 1 - missing, missing - num_ties * weight).to(tl.float32)
        stride = tl.maximum(num_ties, 1).to(tl.float32)
        if BY_MASS:
            stride *= _mass(neighbour, scale, peak).to(tl.float32)
        probe = neighbour + (neighbour - logit) * (tl.ceil(distance / stride) - 1)
        num_passes += 1
        is_trusted = (num_passes < _NEWTON_PASSES) | (num_passes % 2 == 1)
        probe = tl.where(is_trusted & (low <= probe) & (probe <= high), probe, low / 2 + high / 2)
        probe = probe.to(row_ptr.dtype.element_ty).to(tl.float32)
        probe = tl.minimum(tl.maximum(probe, low), high)
    return logit, num_ties, num_kept, kept_mass


@triton.jit
def _column_of_tie(row_ptr, V, logit, number, BLOCK: tl.constexpr):
    """Return the column of the `number`th token that has this logit, counting from 1."""
    start = 0
    in_block = tl.sum((_load(row_ptr, 0, V, BLOCK) == logit).to(tl.int32))
    following = _load(row_ptr, BLOCK, V, BLOCK)
    while (in_block < number) & (start < V):
        number -= in_block
        start += BLOCK
        is_tie = following == logit
        following = _load(row_ptr, start + BLOCK, V, BLOCK)
        in_block = tl.sum(is_tie.to(tl.int32))
    seen = tl.cumsum((_load(row_ptr, start, V, BLOCK) == logit).to(tl.int32))
    return start + tl.sum((seen < number).to(tl.int32))


@triton.jit
def _find_cut_kernel(
    logits_ptr, scales_ptr, top_k_ptr, top_p_ptr, cut_logits_ptr, last_columns_ptr, V,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * V
    scale = tl.load(scales_ptr + row)
    top_k = tl.load(top_k_ptr + row)
    top_p = tl.load(top_p_ptr + row)

    # First guesses come from a summary of the row, seen as a matrix of BLOCK columns: each
    # column's maximum stands for itself, and one sample from the column for all the rest of it.
    maxima = tl.full((BLOCK,), -_INF, tl.float32)
    for start in tl.range(0, V, BLOCK, num_stages=4):
        maxima = tl.maximum(maxima, _load(row_ptr, start, V, BLOCK))
    peak = tl.max(maxima)
    sample = _load(row_ptr, V // BLOCK // 2 * BLOCK, V, BLOCK)
    copies = tl.where(sample < maxima, V / BLOCK, 0.0)
    maxima_masses = tl.exp((maxima - peak) * scale)
    sample_masses = tl.exp((sample - peak) * scale) * copies

    logit = tl.full((), -_INF, tl.float32)
    num_ties = 0
    num_kept = tl.zeros((), tl.int64)
    top_k_mass = tl.zeros((), tl.int64)
    has_top_k = (top_k > 0) & (top_k < V)
    if has_top_k:
        probe = _guess(maxima, 1.0, sample, copies, top_k.to(tl.float32))
        logit, num_ties, num_kept, top_k_mass = _search(
            row_ptr, V, scale, peak, probe, top_k, top_p, top_k_mass, False, BLOCK
        )
    if top_p < 1:
        whole = tl.where(
            has_top_k, top_k_mass.to(tl.float32) / _UNIT_MASS, tl.sum(maxima_masses + sample_masses)
        )
        probe = _guess(maxima, maxima_masses, sample, sample_masses, whole * top_p.to(tl.float32))
        logit, num_ties, num_kept, _ = _search(
            row_ptr, V, scale, peak, probe, top_k, top_p, top_k_mass, True, BLOCK
        )
    last_column = V
    if num_kept < num_ties:
        last_column = _column_of_tie(row_ptr, V, logit, num_kept.to(tl.int32), BLOCK)
    tl.store(cut_logits_ptr + row, logit)
    tl.store(last_columns_ptr + row, last_column)


def find_cutoff(logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor) -> Cutoff:
    """Find where top-k, and then top-p, cuts each row of softmax(logits [R, V] * scales [R]).

    top_k [R] is int64, where 0 keeps all. top_p [R] is a float, where 1 keeps all.
    """
    cut = Cutoff(torch.empty_like(scales), torch.empty_like(scales, dtype=torch.int32))
    _find_cut_kernel[(len(logits),)](
        logits.contiguous(), scales.contiguous(), top_k.contiguous(), top_p.contiguous(),
        cut.logit, cut.last_column, logits.shape[1], _SEARCH_BLOCK,
        num_warps=_SEARCH_WARPS, maxnreg=_SEARCH_REGISTERS, enable_fp_fusion=False,
    )  # fmt: skip
    return cut


def find_cutoff_torch(
    logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor, wide: torch.dtype
) -> Cutoff:
    num_rows = max(PORTABLE_LOGITS // logits.shape[1], 1)
    cuts = []
    for start in range(0, len(logits), num_rows):
        rows = slice(start, start + num_rows)
        cuts.append(_cut_by_counts(logits[rows], scales[rows], top_k[rows], top_p[rows], wide))
    return Cutoff(torch.cat([c.logit for c in cuts]), torch.cat([c.last_column for c in cuts]))


def _cut_by_counts(
    logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor, wide: torch.dtype
) -> Cutoff:
    """Find the cut in a histogram of each row, which is far shorter than a real vocabulary."""
    levels, counts = _histogram(logits)
    limit = torch.where(top_k > 0, top_k, logits.shape[1])[:, None]
    ranks = counts.cumsum(1).clamp_(max=limit)
    counts = ranks.diff(dim=1, prepend=torch.zeros_like(limit))  # those that top-k leaves

    scales = scales[:, None]
    peak = logits.amax(1, keepdim=True).float() * scales
    masses = integer_mass(relative_mass(levels * scales, peak, wide))
    # Top-p keeps the fewest tokens that weigh enough. Without it, each weighs 1 and all are needed.
    has_top_p = top_p[:, None] < 1
    weights = masses.masked_fill_(~has_top_p, 1)
    running = (weights * counts).cumsum_(1)
    enough = (running[:, -1:] * top_p[:, None]).ceil().long()
    level = (running[:, :-1] < enough).sum(1, keepdim=True)
    surplus = running.gather(1, level) - enough
    num_kept = ranks.gather(1, level) - surplus // weights.gather(1, level).clamp(min=1)

    logit = levels.expand_as(counts).gather(1, level).to(logits.dtype)
    ties_kept = num_kept.int() - (logits > logit).sum(1, keepdim=True, dtype=torch.int32)
    ties_so_far = (logits == logit).cumsum(1, dtype=torch.int32)
    return Cutoff(logit[:, 0].float(), (ties_so_far < ties_kept).sum(1, dtype=torch.int32))


def _histogram(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return falling fp32 levels [1 or R, n], and how many logits of each row have each [R, n]."""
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

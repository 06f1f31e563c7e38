"""From logits to the distribution that is sampled. Generator and trainer both call this.

Probability mass is summed as integers, so no order of summation can change a result.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlmesh.kernels.sets import Kernels
from rlmesh.models.collectives import Group

_UNIT_MASS = 2.0**40  # that of the likeliest token; 2**23 tokens of it still fit an int64
SORTED_LOGITS = 1 << 25  # truncation sorts this many logits at a time


def relative_mass(scaled_logits: Tensor, peak: Tensor, kernels: Kernels) -> Tensor:
    return torch.exp((scaled_logits - peak).to(kernels.wide)).float()


def integer_mass(relative: Tensor) -> Tensor:
    """Probabilities, relative to the likeliest token's, in fixed point."""
    return (relative * _UNIT_MASS).long()


@dataclass(frozen=True)
class Softmax:
    """softmax(logits * scales [R]), of which each rank of `tp` has some whole blocks of columns."""

    logits: Tensor  # [R, V / tp]
    scales: Tensor  # 1 / temperature, fp32
    tp: Group
    block_peaks: Tensor  # [R, all blocks]: the largest scaled logit of each
    block_masses: Tensor  # [R, all blocks], int64
    peak: Tensor  # [R]
    log_total: Tensor  # [R]: log(sum(exp(scaled logit - peak)))

    @staticmethod
    def of(logits: Tensor, scales: Tensor, kernels: Kernels, tp: Group) -> "Softmax":
        both = tp.join_columns(torch.stack(kernels.block_sums(logits, scales)).flatten(0, 1))
        block_peaks, sums = both.chunk(2)
        peak = block_peaks.amax(1)
        masses = integer_mass(sums * relative_mass(block_peaks, peak[:, None], kernels))
        log_total = torch.log(masses.sum(1).to(kernels.wide) * (1 / _UNIT_MASS)).float()
        return Softmax(logits, scales, tp, block_peaks, masses, peak, log_total)

    def local(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The columns of `ids` in this rank's logits, and whether each is really there."""
        columns = ids - self.tp.rank * self.logits.shape[1]
        nearest = columns.clamp(0, self.logits.shape[1] - 1)
        return nearest, nearest == columns

    def scaled(self, ids: Tensor) -> Tensor:
        """The scaled logits of ids [R, n], from whichever ranks have them."""
        columns, here = self.local(ids)
        found = self.logits.gather(1, columns).masked_fill(~here, 0)
        return self.tp.merge(found.float()) * self.scales[:, None]

    def logprobs(self, tokens: Tensor) -> Tensor:
        return self.scaled(tokens[:, None])[:, 0] - self.peak - self.log_total


def truncate(
    logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor, kernels: Kernels, tp: Group,
    spared: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Set to -inf what each row's top-k, and then its top-p, leaves out, but never `spared` [R].

    top_k [R] is int64, where 0 keeps all; top_p [R] is a float, where 1 keeps all. Ties keep the
    lower id. Unlike the softmax, this has to gather whole rows.
    """
    num_rows, parts = max(SORTED_LOGITS // (logits.shape[1] * tp.size), 1), []
    for start in range(0, len(logits), num_rows):
        rows = slice(start, start + num_rows)
        dropped = _dropped(
            tp.join_columns(logits[rows]), scales[rows], top_k[rows], top_p[rows], kernels
        )
        if spared is not None:
            dropped.scatter_(1, spared[rows, None], False)
        parts.append(logits[rows].masked_fill(dropped.chunk(tp.size, 1)[tp.rank], -torch.inf))
    return torch.cat(parts)


def _dropped(
    logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor, kernels: Kernels
) -> Tensor:
    # Adding 0.0 turns -0.0 into 0.0, which a radix sort could tell apart.
    ranked, order = (logits + 0.0).sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    dropped = (ranks >= top_k[:, None]) & (top_k > 0)[:, None]
    scaled = ranked.float() * scales[:, None]
    masses = integer_mass(relative_mass(scaled, scaled[:, :1], kernels)).masked_fill_(dropped, 0)
    running = masses.cumsum(1)
    enough = (running[:, -1] * top_p).ceil().long()
    dropped |= (running - masses >= enough[:, None]) & (top_p < 1)[:, None]
    return torch.empty_like(dropped).scatter_(1, order, dropped)

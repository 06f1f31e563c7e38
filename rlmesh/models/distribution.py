"""From logits to the distribution that is sampled. Generator and trainer both call this.

Probability mass is summed as integers, so no order of summation can change a result.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlmesh.kernels.fixed_point import UNIT_MASS, integer_mass, relative_mass
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.truncation import Cutoff, mask_torch
from rlmesh.parallel.collectives import RankGroup


def local_columns(ids: Tensor, width: int, tp: RankGroup) -> tuple[Tensor, Tensor]:
    """Return the nearest of this rank's `width` columns to each id, and whether it is that id's."""
    columns = ids - tp.rank * width
    nearest = columns.clamp(0, width - 1)
    return nearest, nearest == columns


@dataclass(frozen=True)
class Softmax:
    """softmax(logits * scales [R]), of which each rank of `tp` has some whole blocks of columns."""

    logits: Tensor  # [R, V / tp]
    scales: Tensor  # 1 / temperature, fp32
    cut: Cutoff | None  # of top-k and top-p, in this rank's columns
    tp: RankGroup
    block_peaks: Tensor  # [R, all blocks]: the largest scaled logit of each
    block_masses: Tensor  # [R, all blocks], int64
    block_checksums: Tensor  # [R, all blocks], of the logits themselves
    peak: Tensor  # [R]
    log_total: Tensor  # [R]: log(sum(exp(scaled logit - peak)))

    @staticmethod
    def of(
        logits: Tensor, scales: Tensor, kernels: Kernels, tp: RankGroup, cut: Cutoff | None = None
    ) -> "Softmax":
        gathered = tp.all_gather_columns(
            torch.stack(kernels.block_sums(logits, scales, cut)).flatten(0, 1)
        )
        block_peaks, sums, checksums = gathered.chunk(3)
        peak = block_peaks.amax(1)
        masses = integer_mass(
            sums * relative_mass(block_peaks, peak[:, None], kernels.compute_dtype)
        )
        log_total = torch.log(masses.sum(1).to(kernels.compute_dtype) * (1 / UNIT_MASS)).float()
        return Softmax(logits, scales, cut, tp, block_peaks, masses, checksums, peak, log_total)

    def scaled(self, ids: Tensor) -> Tensor:
        """The scaled logits of ids [R, n], from whichever ranks have them."""
        columns, here = local_columns(ids, self.logits.shape[1], self.tp)
        found = mask_torch(self.logits.gather(1, columns), self.cut, columns).masked_fill(~here, 0)
        return self.tp.all_reduce(found.float()) * self.scales[:, None]

    def logit_checksums(self) -> Tensor:
        """Return an int32 [R] that changes with any logit, whatever the scale and the cut."""
        return self.block_checksums.sum(1, dtype=torch.int32)

    def logprobs(self, tokens: Tensor) -> Tensor:
        return self.scaled(tokens[:, None])[:, 0] - self.peak - self.log_total


def find_cutoff(
    logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor, kernels: Kernels, tp: RankGroup,
    spared: Tensor | None = None,
) -> Cutoff:  # fmt: skip
    """Find where top-k, and then top-p, cuts each row of logits [R, V / tp].

    top_k [R] is int64, where 0 keeps all; top_p [R] is a float, where 1 keeps all. Ties keep the
    lower id, and each row's id in `spared` [R] is kept too. The cut is in this rank's columns.
    """
    if tp.size == 1:
        cut = kernels.find_cutoff(logits, scales, top_k, top_p)
    else:
        cut = _find_cut_across_ranks(logits, scales, top_k, top_p, kernels, tp)
    first_id = tp.rank * logits.shape[1]
    keep_column = None if spared is None else spared.int() - first_id
    return Cutoff(cut.logit, cut.last_column - first_id, keep_column)


def _find_cut_across_ranks(
    logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor, kernels: Kernels, tp: RankGroup
) -> Cutoff:
    """The ranks trade columns for rows, so that each searches its share of the rows, whole."""
    shares = [len(share) for share in logits.tensor_split(tp.size)]
    start = sum(shares[: tp.rank])
    num_rows = shares[tp.rank]
    rows = slice(start, start + num_rows)
    pieces = tp.all_to_all(logits, shares, [num_rows] * tp.size)
    cut = Cutoff(torch.zeros_like(scales), torch.zeros_like(scales, dtype=torch.int32))
    if num_rows:
        whole_rows = torch.cat(pieces.split(num_rows), dim=1)
        found = kernels.find_cutoff(whole_rows, scales[rows], top_k[rows], top_p[rows])
        cut.logit[rows] = found.logit
        cut.last_column[rows] = found.last_column
    return Cutoff(tp.all_reduce(cut.logit), tp.all_reduce(cut.last_column))

"""Turn vocabulary-parallel logits into the distribution that is sampled.

The generator and the trainer both use this. Probability mass is summed as integers, so no order of
summation can change a result. R is the number of rows, and V the padded vocabulary.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.truncation import Cutoff, apply_cutoff_torch
from rlmesh.parallel.collectives import RankGroup


def local_columns(ids: Tensor, num_columns: int, tp: RankGroup) -> tuple[Tensor, Tensor]:
    """Return each id's column among this rank's logits, clamped, and whether the rank has it."""
    columns = ids - tp.rank * num_columns
    clamped = columns.clamp(0, num_columns - 1)
    return clamped, clamped == columns


@dataclass(frozen=True)
class Softmax:
    """softmax(logits * scales), where each TP rank has some whole blocks of the vocabulary."""

    logits: Tensor  # [R, V / tp]
    scales: Tensor  # [R], fp32: 1 / temperature
    cutoff: Cutoff | None  # of top-k and top-p, in this rank's columns
    tp: RankGroup
    block_max: Tensor  # [R, all blocks]: the largest scaled logit of each block
    block_masses: Tensor  # [R, all blocks], int64
    block_checksums: Tensor  # [R, all blocks], of the unscaled logits
    row_max: Tensor  # [R]: the largest scaled logit
    log_sum: Tensor  # [R]: log(sum(exp(scaled logit - row_max)))

    @staticmethod
    def of(
        logits: Tensor,
        scales: Tensor,
        kernels: Kernels,
        tp: RankGroup,
        cutoff: Cutoff | None = None,
    ) -> "Softmax":
        """Normalise the logits. All TP ranks call this together."""
        local_stats = torch.stack(kernels.block_sums(logits, scales, cutoff)).flatten(0, 1)
        block_max, sums, checksums = tp.all_gather_columns(local_stats).chunk(3)
        masses, row_max, log_sum = kernels.normalize(block_max, sums)
        return Softmax(logits, scales, cutoff, tp, block_max, masses, checksums, row_max, log_sum)

    def logit_checksums(self) -> Tensor:
        """Return an int32 [R] that changes with any logit, whatever the scale and the cutoff."""
        return self.block_checksums.sum(1, dtype=torch.int32)

    def logprobs(self, tokens: Tensor) -> Tensor:
        """Return the log-prob of each row's token in `tokens` [R], whichever rank has it."""
        columns, is_local = local_columns(tokens[:, None], self.logits.shape[1], self.tp)
        logits = apply_cutoff_torch(self.logits.gather(1, columns), self.cutoff, columns)
        logits = self.tp.all_reduce(logits.masked_fill(~is_local, 0).float())
        return self.logprobs_of_scaled(logits[:, 0] * self.scales)

    def logprobs_of_scaled(self, scaled_logits: Tensor) -> Tensor:
        """Return the log-probs of the tokens that have these scaled logits [R]."""
        return scaled_logits - self.row_max - self.log_sum


def find_cutoff(
    logits: Tensor,
    scales: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    kernels: Kernels,
    tp: RankGroup,
    keep_ids: Tensor | None = None,
) -> Cutoff:
    """Find where top-k, and then top-p, truncates each row of logits [R, V / tp].

    top_k [R] is int64, where 0 keeps all; top_p [R] is a float, where 1 keeps all. Ties keep the
    lower id, and a row also keeps its id in `keep_ids` [R]. The cutoff is in this rank's columns.
    """
    if tp.size == 1:
        cutoff = kernels.find_cutoff(logits, scales, top_k, top_p)
    else:
        cutoff = _find_cutoff_across_ranks(logits, scales, top_k, top_p, kernels, tp)
    first_id = tp.rank * logits.shape[1]
    keep_column = None if keep_ids is None else keep_ids.int() - first_id
    return Cutoff(cutoff.logit, cutoff.last_column - first_id, keep_column)


def _find_cutoff_across_ranks(
    logits: Tensor, scales: Tensor, top_k: Tensor, top_p: Tensor, kernels: Kernels, tp: RankGroup
) -> Cutoff:
    """Reshard the logits from columns to rows, so that each rank searches some whole rows."""
    rows_per_rank = [len(rows) for rows in logits.tensor_split(tp.size)]
    start = sum(rows_per_rank[: tp.rank])
    num_rows = rows_per_rank[tp.rank]
    rows = slice(start, start + num_rows)
    received = tp.all_to_all(logits, rows_per_rank, [num_rows] * tp.size)
    cutoff = Cutoff(torch.zeros_like(scales), torch.zeros_like(scales, dtype=torch.int32))
    if num_rows:
        whole_rows = torch.cat(received.split(num_rows), dim=1)  # [num_rows, V]
        local = kernels.find_cutoff(whole_rows, scales[rows], top_k[rows], top_p[rows])
        cutoff.logit[rows] = local.logit
        cutoff.last_column[rows] = local.last_column
    return Cutoff(tp.all_reduce(cutoff.logit), tp.all_reduce(cutoff.last_column))

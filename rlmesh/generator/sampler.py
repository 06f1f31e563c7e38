"""Sample tokens by inverse CDF, in two levels: first a vocabulary block, then a token in it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmesh.kernels.devices import widest_float
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.softmax import VOCAB_BLOCK
from rlmesh.models.distribution import Softmax, find_cutoff
from rlmesh.parallel.collectives import RankGroup
from rlmesh.types import Sampling


def noise(key: tuple[int, ...], num_tokens: int) -> np.ndarray:
    """Return uniform random numbers [num_tokens, 2], whose row i depends only on `key` and i."""
    # A spawn key is hashed word by word, so the seed may be of any size without overlapping it.
    seeds = np.random.SeedSequence(key[0], spawn_key=key[1:])
    return np.random.Generator(np.random.Philox(seeds)).random((num_tokens, 2))


class SamplingTensors(NamedTuple):
    """The sampling parameters of a batch, as tensors with one value for each row."""

    scales: Tensor  # fp32: 1 / temperature
    greedy: Tensor  # bool
    top_k: Tensor  # int64
    top_p: Tensor  # in the device's widest float

    @staticmethod
    def of(samplings: list[Sampling], device: torch.device) -> "SamplingTensors":
        return SamplingTensors(
            torch.tensor([s.scale for s in samplings], dtype=torch.float32, device=device),
            torch.tensor([s.temperature == 0 for s in samplings], dtype=torch.bool, device=device),
            torch.tensor([s.top_k for s in samplings], dtype=torch.int64, device=device),
            torch.tensor([s.top_p for s in samplings], dtype=widest_float(device), device=device),
        )


def sample(
    logits: Tensor,  # [R, V / tp]
    params: SamplingTensors,
    uniforms: Tensor,  # [R, 2]
    truncates: bool,
    kernels: Kernels,
    tp: RankGroup,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample one token for each row. Return the tokens, their log-probs and the logits' checksums.

    `truncates` says whether any row uses top-k or top-p. A greedy token's log-prob is the one at
    temperature 1.
    """
    cutoff = None
    if truncates:
        cutoff = find_cutoff(logits, params.scales, params.top_k, params.top_p, kernels, tp)
    softmax = Softmax.of(logits, params.scales, kernels, tp, cutoff)
    first_block = tp.rank * logits.shape[1] // VOCAB_BLOCK
    choice = (uniforms, params.greedy)
    blocks, own_logits = kernels.draw_block(
        logits, cutoff, first_block, softmax.block_max, softmax.block_masses, *choice
    )
    tokens, scaled = kernels.draw_token(tp.all_reduce(own_logits), blocks, params.scales, *choice)
    return tokens, softmax.logprobs_of_scaled(scaled), softmax.logit_checksums()

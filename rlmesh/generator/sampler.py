"""Sample tokens by inverse CDF, in two levels: first a vocabulary block, then a token in it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmesh.kernels.devices import widest_float
from rlmesh.kernels.fixed_point import integer_mass, relative_mass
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
    sampled_block = _inverse_cdf(softmax.block_masses, uniforms[:, 0])
    block = torch.where(params.greedy, softmax.block_max.argmax(1), sampled_block)

    block_token_ids = block[:, None] * VOCAB_BLOCK + torch.arange(VOCAB_BLOCK, device=logits.device)
    block_logits = softmax.scaled(block_token_ids)
    max_logit, greedy_offset = block_logits.max(1, keepdim=True)
    masses = integer_mass(relative_mass(block_logits, max_logit, kernels.compute_dtype))
    sampled_offset = _inverse_cdf(masses, uniforms[:, 1])
    tokens = block * VOCAB_BLOCK + torch.where(params.greedy, greedy_offset[:, 0], sampled_offset)
    return tokens, softmax.logprobs(tokens), softmax.logit_checksums()


def _inverse_cdf(masses: Tensor, uniforms: Tensor) -> Tensor:
    """Return the column at which each row's cumulative mass exceeds `uniform * total mass`."""
    cumulative = masses.cumsum(1)
    total = cumulative[:, -1]
    target = torch.minimum((total * uniforms).long(), total - 1)
    # The last column is not compared, so that even masses made from NaN give a valid index.
    return (cumulative[:, :-1] <= target[:, None]).sum(1)

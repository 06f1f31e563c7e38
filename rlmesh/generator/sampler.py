"""Draw tokens by inverting the distribution: first a vocabulary block, then a token in it."""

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
    """[num_tokens, 2] uniform numbers. Row i depends on nothing but the key and i."""
    # A spawn key is hashed word by word, so the seed may be of any size without overlapping it.
    seeds = np.random.SeedSequence(key[0], spawn_key=key[1:])
    return np.random.Generator(np.random.Philox(seeds)).random((num_tokens, 2))


class SamplingTensors(NamedTuple):
    """Each row's `Sampling`, on the device."""

    scales: Tensor  # fp32
    greedy: Tensor  # bool
    top_k: Tensor  # int64
    top_p: Tensor  # the device's widest float

    @staticmethod
    def of(samplings: list[Sampling], device: torch.device) -> "SamplingTensors":
        return SamplingTensors(
            torch.tensor([s.scale for s in samplings], dtype=torch.float32, device=device),
            torch.tensor([s.temperature == 0 for s in samplings], dtype=torch.bool, device=device),
            torch.tensor([s.top_k for s in samplings], dtype=torch.int64, device=device),
            torch.tensor([s.top_p for s in samplings], dtype=widest_float(device), device=device),
        )


def sample(
    logits: Tensor,
    settings: SamplingTensors,
    uniforms: Tensor,
    truncates: bool,
    kernels: Kernels,
    tp: RankGroup,
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw a token for each row of logits [R, V / tp] and uniforms [R, 2].

    Returns the tokens, their log-probs (for a greedy one at temperature 1), and the checksums of
    the logits.
    """
    cut = None
    if truncates:
        cut = find_cutoff(logits, settings.scales, settings.top_k, settings.top_p, kernels, tp)
    softmax = Softmax.of(logits, settings.scales, kernels, tp, cut)
    drawn_block = _invert(softmax.block_masses, uniforms[:, 0])
    block = torch.where(settings.greedy, softmax.block_peaks.argmax(1), drawn_block)

    ids = block[:, None] * VOCAB_BLOCK + torch.arange(VOCAB_BLOCK, device=logits.device)
    scaled = softmax.scaled(ids)
    peak, likeliest = scaled.max(1, keepdim=True)
    drawn = _invert(
        integer_mass(relative_mass(scaled, peak, kernels.compute_dtype)), uniforms[:, 1]
    )
    tokens = block * VOCAB_BLOCK + torch.where(settings.greedy, likeliest[:, 0], drawn)
    return tokens, softmax.logprobs(tokens), softmax.logit_checksums()


def _invert(masses: Tensor, uniforms: Tensor) -> Tensor:
    """The column in which each row's running mass passes its uniform's share of the whole."""
    running = masses.cumsum(1)
    whole = running[:, -1]
    target = torch.minimum((whole * uniforms).long(), whole - 1)
    # The last column is not compared, so that even masses made of NaN give a valid index.
    return (running[:, :-1] <= target[:, None]).sum(1)

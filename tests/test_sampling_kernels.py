"""The sampler's Triton kernels against their portable forms."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from rlmesh.generator.sampler import SamplingTensors, sample
from rlmesh.kernels import sampling
from rlmesh.kernels.registry import KERNELS
from rlmesh.kernels.truncation import Cutoff
from rlmesh.parallel.collectives import RankGroup
from rlmesh.types import Sampling

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TRITON = KERNELS["triton"]
IN_TORCH = replace(
    TRITON,
    normalize=partial(sampling.normalize_torch, compute_dtype=torch.float32),
    draw_block=sampling.draw_block_torch,
    draw_token=partial(sampling.draw_token_torch, compute_dtype=torch.float32),
)
SAMPLINGS = [
    Sampling(),
    Sampling(0.0),
    Sampling(0.6, top_k=20, top_p=0.9),
    Sampling(2.0, top_p=0.6),
]
ROWS = 4096 if DEVICE.type == "cuda" else 12
BLOCKS = 5


def random_rows():
    """Logits with many ties and a block of padding, and uniforms that include both extremes."""
    torch.manual_seed(0)
    logits = (torch.randn(ROWS, BLOCKS * 1024, device=DEVICE) * 8).round() / 4
    logits[:, 3500:] = -torch.inf
    uniforms = torch.rand(ROWS, 2, dtype=torch.float64, device=DEVICE)
    uniforms[:4] = 0
    uniforms[4:8] = 1 - 2**-53
    return logits.half(), SamplingTensors.of(SAMPLINGS * (ROWS // 4), DEVICE), uniforms


@pytest.mark.parametrize("truncates", [False, True])
def test_the_kernels_draw_the_tokens_that_torch_draws(truncates):
    (tokens, logprobs, _), (expected_tokens, expected_logprobs, _) = (
        sample(*random_rows(), truncates, kernels, RankGroup()) for kernels in (TRITON, IN_TORCH)
    )
    assert torch.equal(tokens, expected_tokens)
    assert tokens.max() < 3500
    if DEVICE.type == "cuda":
        assert torch.equal(logprobs, expected_logprobs)
    else:  # the interpreter has NumPy's exp and log
        torch.testing.assert_close(logprobs, expected_logprobs)


@pytest.mark.parametrize("kernels", [TRITON, IN_TORCH], ids=["triton", "torch"])
def test_the_shards_logits_of_a_drawn_block_add_up_to_the_whole_rows(kernels):
    logits, settings, uniforms = random_rows()
    cutoff = Cutoff(torch.ones_like(settings.scales), settings.top_k.int() + 2100)
    block_max, sums, _ = kernels.block_sums(logits, settings.scales, cutoff)
    rest = (block_max, kernels.normalize(block_max, sums)[0], uniforms, settings.greedy)
    blocks, whole = kernels.draw_block(logits, cutoff, 0, *rest)
    _, first = kernels.draw_block(logits[:, :2048], cutoff, 0, *rest)
    shifted = cutoff._replace(last_column=cutoff.last_column - 2048)
    _, second = kernels.draw_block(logits[:, 2048:], shifted, 2, *rest)
    assert blocks.min() < 2 <= blocks.max()
    assert torch.equal(first + second, whole)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("columns", [[7], [7, 2000], slice(None)], ids=["one", "two", "all"])
def test_a_logit_that_is_not_finite_gives_such_a_logprob_and_a_token_in_range(value, columns):
    logits, settings, uniforms = random_rows()
    logits[:, columns] = value
    tokens, logprobs, _ = sample(logits, settings, uniforms, False, TRITON, RankGroup())
    assert not logprobs.isfinite().any()
    assert 0 <= tokens.min() <= tokens.max() < logits.shape[1]

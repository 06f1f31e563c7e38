"""Top-k and top-p keep exactly the tokens that a stable sort of the whole row would keep."""

import itertools

import pytest
import torch

from rlmesh.generator.sampler import SamplingTensors
from rlmesh.kernels.registry import KERNELS
from rlmesh.kernels.softmax import SoftmaxTerm
from rlmesh.kernels.truncation import apply_cutoff_torch
from rlmesh.models.distribution import Softmax, find_cutoff
from rlmesh.parallel.collectives import RankGroup
from rlmesh.types import Sampling
from tests import distributed
from tests.distributed import DEVICE

# Unlike a card, the interpreter warns of arithmetic on infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

ON_GPU = DEVICE.type == "cuda"
SAMPLINGS = [
    Sampling(1.0, top_p=0.95),
    Sampling(0.6, top_k=20, top_p=0.95),
    Sampling(1.7, top_p=0.5),
    Sampling(0.05, top_k=900),
    Sampling(1.0, top_k=3000, top_p=0.75),
    Sampling(0.9, top_p=1 - 2**-53),
    Sampling(1.0, top_p=1e-30),
    Sampling(1.0, top_k=1),
    Sampling(1.0, top_k=2**40),
    Sampling(0.0),
]
# Triton's interpreter has no bf16.
FORMS = [
    ("triton", torch.bfloat16 if ON_GPU else torch.float16),
    ("torch-fp32", torch.bfloat16),
    ("torch-fp64", torch.bfloat16),
    ("torch-fp32", torch.float32),
]


def truncate_by_sorting(logits, settings, compute_dtype, keep_ids=None):
    ranked, order = (logits + 0.0).sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    kept = (ranks < settings.top_k[:, None]) | (settings.top_k == 0)[:, None]
    scaled = ranked.float() * settings.scales[:, None]
    masses = ((scaled - scaled[:, :1]).to(compute_dtype).exp().float() * 2.0**40).long() * kept
    enough = (masses.sum(1) * settings.top_p).ceil().long()
    kept &= (masses.cumsum(1) - masses < enough[:, None]) | (settings.top_p == 1)[:, None]
    kept = torch.empty_like(kept).scatter_(1, order, kept)
    if keep_ids is not None:
        kept.scatter_(1, keep_ids[:, None], True)
    return logits.where(kept, -torch.inf)


def truncate_by_search(logits, settings, kernels, tp, keep_ids=None):
    cutoff = find_cutoff(
        logits, settings.scales, settings.top_k, settings.top_p, kernels, tp, keep_ids
    )
    return apply_cutoff_torch(logits, cutoff)


def awkward_rows(width, dtype):
    rng = torch.Generator().manual_seed(width)
    noise = torch.randn(width, generator=rng)
    ids = torch.arange(width)
    rows = [
        noise * 0.6,  # flat, as a random model's
        noise * 3 + 20 * (ids % 701 == 5),  # a few tokens have nearly all the mass
        noise * 40,  # most masses are 0
        noise.round(),  # long runs of ties, among them 0.0 and -0.0
        torch.full((width,), -2.5),
        noise.where((ids % 997 == 3) | (ids == 0), -torch.inf),  # fewer tokens than top-k
        noise.sort().values - 30,
        noise + 9 * (ids % 4096 == 1),  # the likeliest share a column of the kernel's summary
        noise.sign() * torch.finfo(dtype).tiny * 2 ** (4 * noise.flip(0)),  # some are subnormal
    ]
    return torch.stack(rows).to(DEVICE, dtype)


def every_pair(rows, samplings):
    settings = SamplingTensors.of([sampling for sampling in samplings for _ in rows], DEVICE)
    return rows.repeat(len(samplings), 1), settings


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    differs = actual.contiguous().view(torch.uint8) != expected.contiguous().view(torch.uint8)
    assert differs.any(1).nonzero().flatten().tolist() == []


@pytest.mark.parametrize(("name", "dtype"), FORMS)
@pytest.mark.parametrize("width", [7, 9001, pytest.param(152_576, marks=pytest.mark.gpu)])
def test_the_search_keeps_what_a_sort_keeps(name, dtype, width):
    kernels = KERNELS[name]
    logits, settings = every_pair(awkward_rows(width, dtype), SAMPLINGS)
    actual = truncate_by_search(logits, settings, kernels, RankGroup())
    assert_same_bits(actual, truncate_by_sorting(logits, settings, kernels.compute_dtype))


@pytest.mark.parametrize(("name", "dtype"), FORMS)
def test_a_tie_that_reaches_top_p_exactly_is_the_last_one_kept(name, dtype):
    logits = torch.zeros(3, 8192, dtype=dtype, device=DEVICE)
    shares = [0.5 - 2**-53, 0.5, 0.5 + 2**-53]  # half is also the end of the kernel's first block
    settings = SamplingTensors.of([Sampling(top_p=share) for share in shares], DEVICE)
    kept = truncate_by_search(logits, settings, KERNELS[name], RankGroup()).isfinite()
    assert kept.tolist() == [[i < count for i in range(8192)] for count in (4096, 4096, 4097)]


@pytest.mark.gpu
@pytest.mark.parametrize("temperature", [0.3, 0.7, 1.0, 1.9])
def test_the_kernels_masses_have_the_last_bit_of_torchs(temperature):
    """Each row's top-p is half a unit of mass to one side of dropping its second token."""
    seconds = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.bfloat16)
    for peak, side in itertools.product([0.0, 3.140625, 21.5], [-0.5, 0.5]):
        logits = torch.stack([torch.full_like(seconds, peak), seconds], 1)[seconds < peak]
        settings = SamplingTensors.of([Sampling(temperature)] * len(logits), DEVICE)
        scaled = logits.float() * settings.scales[:, None]
        total = ((scaled - scaled[:, :1]).exp() * 2.0**40).long().sum(1)
        settings = settings._replace(top_p=((2.0**40 + side) / total.double()).clamp(max=1))
        kept = truncate_by_search(logits, settings, KERNELS["triton"], RankGroup())
        assert_same_bits(kept, truncate_by_sorting(logits, settings, torch.float32))


@pytest.mark.parametrize(("name", "dtype"), FORMS)
def test_a_row_that_is_not_finite_stays_so_and_leaves_the_others_alone(name, dtype):
    rows = awkward_rows(300, dtype)[:5]
    rows[1, 17] = torch.nan
    rows[2] = torch.nan
    rows[3, 40] = torch.inf
    rows[4] = -torch.inf
    logits, settings = every_pair(rows, SAMPLINGS[:3])
    actual = truncate_by_search(logits, settings, KERNELS[name], RankGroup())
    assert actual.float().logsumexp(1).isfinite().tolist() == [True, False, False, False, False] * 3
    assert_same_bits(
        actual[::5], truncate_by_sorting(logits, settings, KERNELS[name].compute_dtype)[::5]
    )


@pytest.mark.parametrize(("name", "dtype"), FORMS[:2])
@pytest.mark.parametrize("rows", [slice(0, 5), slice(3, 4)], ids=["uneven", "fewer_than_ranks"])
def test_shards_have_the_softmax_and_gradient_of_whole_rows_cut_by_a_sort(name, dtype, rows):
    kernels = KERNELS[name]
    tp = distributed.WORLD
    logits, settings = every_pair(awkward_rows(3072, dtype)[rows], SAMPLINGS[:2])
    scales = settings.scales
    keep_ids = logits.argmin(1)
    masked = truncate_by_sorting(logits, settings, kernels.compute_dtype, keep_ids)
    expected = Softmax.of(masked, scales, kernels, RankGroup())

    def shard(whole_rows):
        return whole_rows.chunk(tp.size, 1)[tp.rank].contiguous()

    cutoff = find_cutoff(
        shard(logits), scales, settings.top_k, settings.top_p, kernels, tp, keep_ids
    )
    actual = Softmax.of(shard(logits), scales, kernels, tp, cutoff)
    assert torch.equal(apply_cutoff_torch(shard(logits), cutoff), shard(masked))
    assert torch.equal(actual.block_masses, expected.block_masses)
    assert torch.equal(actual.logprobs(keep_ids), expected.logprobs(keep_ids))

    whole = SoftmaxTerm((logits.float() * 0.7).logsumexp(1), scales)
    kept = SoftmaxTerm((masked.float() * 0.7).logsumexp(1), -3 * scales)
    both = kernels.weighted_softmax(logits, 0.7, [whole]) + kernels.weighted_softmax(
        masked, 0.7, [kept]
    )
    fused = kernels.weighted_softmax(shard(logits), 0.7, [whole, kept._replace(cutoff=cutoff)])
    assert_same_bits(fused, shard(both))


@pytest.mark.processes
def test_three_ranks_truncate_as_one_does():
    distributed.torchrun(3, __file__, "-k", "test_shards_have")

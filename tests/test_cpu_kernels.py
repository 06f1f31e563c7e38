"""The faster forms that a CPU takes, against the fp64 kernels and against themselves in parts."""

import numpy as np
import pytest
import torch

from rlmesh.kernels.cpu import amx, chunks
from rlmesh.kernels.cpu import attention as cpu_attention
from rlmesh.kernels.cpu.norm import sum_of_squares
from rlmesh.kernels.matmul import cancelling_operands
from rlmesh.kernels.metadata import AttentionMetadata, Span
from rlmesh.kernels.registry import KERNELS, choose_cpu_kernels
from rlmesh.kernels.rope import Rotation
from rlmesh.kernels.softmax import SoftmaxTerm
from rlmesh.models.batch_invariance import check_batch_invariance
from tests.tiny import CPU

FAST = KERNELS["torch-bf16"]
ORACLE = KERNELS["torch-fp64"]
needs_amx = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("amx_bf16"), reason="the processor has no AMX"
)


@pytest.fixture(autouse=True)
def _seed_and_restore_threads():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def randn(*shape):
    return torch.randn(shape).bfloat16()


def assert_matches_the_oracle(operation, *inputs):
    results = []
    for kernels in (FAST, ORACLE):
        leaves = [x.clone().requires_grad_() for x in inputs]
        outputs = operation(kernels, *leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        upstream = [torch.randn(output.shape).to(output.dtype) for output in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    for actual, expected in zip(*results, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        error = (actual.double() - expected.double()).norm()
        assert error <= 2**-8 * expected.double().norm()


@needs_amx
@pytest.mark.parametrize("K", [7, 576, 1536, 4100])
def test_a_product_on_amx_has_the_same_bits_in_any_batch_and_shard_and_on_any_threads(K):
    x, weight = cancelling_operands(700, 200, K, torch.bfloat16, CPU)
    expected = FAST.matmul(x, weight, None)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        for M, N in [(1, 1), (1, 200), (2, 33), (31, 200), (130, 1), (256, 64), (699, 200)]:
            assert torch.equal(FAST.matmul(x[-M:], weight[-N:], None), expected[-M:, -N:])


@pytest.mark.parametrize("rank", [4, 8, 12, 16])
def test_an_adapters_short_sums_have_the_same_bits_in_any_batch_and_shard(rank):
    if choose_cpu_kernels([(64, 96)]) != "torch-bf16":
        pytest.skip("the processor does not multiply in bf16")
    x, weight = cancelling_operands(256, 256, rank, torch.bfloat16, CPU)
    expected = FAST.matmul(x, weight, None)
    shards = [FAST.matmul(rows, part, None) for rows in x.split(16) for part in weight.split(16)]
    tiles = [tile for rows in expected.split(16) for tile in rows.split(16, 1)]
    assert torch.equal(torch.stack(shards), torch.stack(tiles))
    assert {choose_cpu_kernels([(N, rank)]) for N in (16, 32, 48, 64)} == {"torch-bf16"}


@needs_amx
def test_torchs_own_product_is_not_used_where_it_has_other_bits(monkeypatch):
    x, weight = cancelling_operands(128, 88, 96, torch.bfloat16, CPU)
    mm = torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out=None: mm(a.flip(1), b.flip(0), out=out))
    assert not torch.equal(torch.mm(x, weight.T)[:3], FAST.matmul(x[:3], weight, None))
    assert torch.equal(FAST.matmul(x, weight, None)[:3], FAST.matmul(x[:3], weight, None))


@needs_amx
def test_a_processor_with_amx_gets_bf16_for_long_sums_too():
    assert choose_cpu_kernels([(64, 1536), (64, 4096)]) == "torch-bf16"


@needs_amx
@pytest.mark.parametrize(("M", "K", "N"), [(5, 9, 7), (1, 9, 7), (5, 1, 7), (5, 9, 1)])
def test_amx_reads_matrices_of_any_strides(M, K, N):
    def layouts(rows, columns):
        wide = torch.randint(9, (2 * rows, 2 * columns)).bfloat16()
        tall = wide.T.contiguous().T
        repeated = wide[:1, :columns].expand(rows, -1)
        return wide[:rows, :columns], tall[rows:, columns:], wide[::2, ::2], repeated

    for a in layouts(M, K):
        for b in layouts(K, N):
            total = torch.ones(M, N)
            amx.addmm_(total, a, b)
            assert torch.equal(amx.mm(a, b), a.float() @ b.float())
            assert torch.equal(total, 1 + a.float() @ b.float())


@pytest.mark.parametrize(("H", "KV", "window"), [(6, 2, 0), (1, 1, 0), (3, 1, 40), (2, 2, 530)])
def test_attention_over_a_shared_prefix_matches_the_oracle(H, KV, window):
    prefix = np.arange(500)
    spans = [
        Span(0, 570, np.arange(570)),
        Span(500, 1, np.append(prefix, 570)),
        Span(500, 29, np.append(prefix, np.arange(571, 600))),
    ]
    metadata = AttentionMetadata.of(spans, 1, H // KV, 16, CPU)

    def attend(kernels, q, k, v, sinks=None):
        return kernels.attention(q, k, v, kernels.prepare_attention(metadata), 0.2, window, sinks)

    sinks = [randn(H)] if window else []
    assert_matches_the_oracle(attend, randn(600, H, 24), *randn(2, 600, KV, 24), *sinks)


@pytest.mark.parametrize("trusts_short_tiles", [True, False])
@pytest.mark.parametrize(("head_dim", "window"), [(24, 0), (64, 0), (128, 300)])
def test_attention_has_the_same_bits_in_any_chunk(
    head_dim, window, trusts_short_tiles, monkeypatch
):
    q = torch.randn(1100, 6, head_dim)  # in fp32, so that no rounding hides a difference
    k, v = torch.randn(2, 1104, 2, head_dim)
    sinks = torch.randn(6) if window else None

    def attend(start, num_tokens, KV):
        metadata = AttentionMetadata.of([Span(start, num_tokens, np.arange(69))], 16, 3, 16, CPU)
        keys = k[:, :KV].clone()
        keys[start + num_tokens :] = torch.nan
        keys[: max(start - window + 1, 0) if window else 0] = torch.nan
        queries = q[start : start + num_tokens, : 3 * KV]
        own_sinks = None if sinks is None else sinks[: 3 * KV]
        return FAST.attention(queries, keys, v[:, :KV], metadata, 0.1, window, own_sinks)

    whole = attend(0, 1100, 2)
    if not trusts_short_tiles:
        monkeypatch.setattr(cpu_attention, "_agrees", lambda *_: False)
    for start in [*range(0, 1050, 37), 511, 512, 1023, 1024]:
        for num_tokens, KV, threads in [(1, 2, 1), (1, 1, 2), (2, 2, 2), (5, 1, 1), (50, 2, 3)]:
            torch.set_num_threads(threads)
            expected = whole[start : start + num_tokens, : 3 * KV]
            assert torch.equal(attend(start, num_tokens, KV), expected), (start, num_tokens)


def test_the_fused_attention_is_not_used_where_it_rounds_a_row_by_its_place(monkeypatch):
    flash = cpu_attention._flash

    def nudges_the_last_row(*inputs, **options):
        out, lse = flash(*inputs, **options)
        out[:, :, -1] *= 1 + 2**-20
        return out, lse

    monkeypatch.setattr(cpu_attention, "_flash", nudges_the_last_row)
    q, k, v = torch.randn(3, 64, 1, 44)  # a head size for which no other test caches the check

    def attend(start):
        metadata = AttentionMetadata.of([Span(start, 32, np.arange(64))], 1, 1, 16, CPU)
        return FAST.attention(q[start : start + 32], k, v, metadata, 0.1)

    assert torch.equal(attend(0)[1:], attend(1)[:-1])


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_ELEMENTS_PER_THREAD", 700)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_the_norm_matches_the_oracle(offset):
    def norm(kernels, *inputs):
        return kernels.add_rms_norm(*inputs, 1e-6, None, offset)

    assert_matches_the_oracle(norm, randn(37, 100), 3 * torch.randn(37, 100), randn(100))


def test_swiglu_matches_the_oracle_even_where_exp_overflows(small_chunks):
    gate_up = 3 * randn(37, 202)
    gate_up[0, :2] = torch.tensor([-200, 100])
    assert_matches_the_oracle(lambda kernels, x: kernels.swiglu(x), gate_up)


@pytest.mark.parametrize("KV", [0, 2])
def test_rope_matches_the_oracle(KV, small_chunks):
    angles = torch.randn(37, 12)
    rotation = Rotation(angles.cos(), angles.sin())
    qkv = randn(37, 4 + 2 * KV, 24)
    assert_matches_the_oracle(lambda kernels, x: kernels.rope(x, 4, rotation, None, None), qkv)


@pytest.mark.parametrize("scale", [1.0, 1.7])
def test_the_softmax_passes_match_the_oracle(scale, small_chunks):
    logits = 4 * randn(7, 3072)
    logits[:, 2000:] = -torch.inf
    scales = torch.full((7,), scale)
    cutoff = ORACLE.find_cutoff(logits, scales, torch.full((7,), 5), torch.ones(7).double())
    lse = (logits.float() * scale).logsumexp(1)
    terms = [SoftmaxTerm(lse, torch.rand(7)), SoftmaxTerm(lse, torch.rand(7), cutoff)]

    def passes(kernels):
        return (
            kernels.block_sums(logits, scales, None),
            kernels.block_sums(logits, scales, cutoff),
            kernels.weighted_softmax(logits, scale, terms),
            kernels.entropy(logits, scale, lse),
        )

    torch.testing.assert_close(passes(FAST), passes(ORACLE))


@pytest.mark.parametrize("width", [3, 100, 1024, 40_001])
def test_a_sum_of_squares_has_the_same_bits_in_any_batch_and_on_any_threads(width):
    x = torch.randn(67, width)
    whole = sum_of_squares(x)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        for rows in (slice(0, 1), slice(5, 6), slice(1, 4), slice(2, 67)):
            assert torch.equal(sum_of_squares(x[rows].clone()), whole[rows])


@pytest.mark.parametrize("threads", [1, 3])
def test_every_operation_passes_the_doctors_check(threads):
    torch.set_num_threads(threads)
    problems = check_batch_invariance(KERNELS[choose_cpu_kernels([(64, 96)])], [(64, 96)], CPU)
    assert not any(problems.values()), problems

"""Each Triton kernel against its portable form, on awkward sizes: values and gradients.

On a GPU they run compiled, in bf16. Otherwise they run in Triton's interpreter, in fp16.
"""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rlmesh.generator.shared_prefix import shared_keys
from rlmesh.kernels import attention_backward, gradient_matmul, long_decode, matmul
from rlmesh.kernels.metadata import AttentionMetadata, SharedPrefix, Span
from rlmesh.kernels.ordered import ordered_sum, sum_into_rows
from rlmesh.kernels.registry import KERNELS, choose_cpu_kernels, get_kernels, is_batch_invariant
from rlmesh.kernels.rope import CacheWrite, QKNorm, Rotation
from rlmesh.kernels.softmax import SoftmaxTerm
from rlmesh.kernels.swiglu import GELU_TANH, SIGMOID, SILU, Activation
from rlmesh.models.layers.block import AttentionKind
from tests.tiny import CPU

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float16
TRITON = KERNELS["triton"]
ORACLE = KERNELS["torch-fp64"]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randn(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_equal_to_rounding(actual, expected):
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert error < max(torch.finfo(DTYPE).eps, torch.finfo(actual.dtype).eps)


def assert_forms_agree(operation, *inputs):
    results = []
    for kernels in (TRITON, ORACLE):
        leaves = [x.clone().requires_grad_() for x in inputs]
        outputs = operation(kernels, *leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        upstream = [randn(*output.shape, dtype=output.dtype) for output in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    for actual, expected in zip(*results, strict=True):
        assert_equal_to_rounding(actual.detach(), expected.detach())


@pytest.mark.parametrize(
    ("M", "N", "K"), [(1, 40, 24), (17, 100, 300), (70, 33, 96), (1100, 300, 70)]
)
@pytest.mark.parametrize("biased", [False, True])
def test_matmul_matches_torch(M, N, K, biased):
    for kernels in KERNELS.values():
        dtype = DTYPE if kernels is TRITON else torch.bfloat16
        x, weight, bias = (randn(*shape, dtype=dtype) for shape in [(M, K), (N, K), (N,)])
        expected = x.double() @ weight.double().T + bias * biased
        assert_equal_to_rounding(kernels.matmul(x, weight, bias if biased else None), expected)


def test_portable_matmul_covers_weights_wider_than_one_piece():
    x = randn(3, 8)
    weight = randn(9000, 8)
    bias = randn(9000)
    assert_equal_to_rounding(ORACLE.matmul(x, weight, bias), x.double() @ weight.double().T + bias)


def test_portable_gradients_cover_operands_longer_than_one_piece():
    a = randn(9000, 3).cpu()
    b = randn(9000, 8).cpu()
    total = torch.ones(9000, 8)
    kernels = KERNELS["torch-fp32"]
    found = kernels.gradient_matmul(a.T, b, torch.float32)
    torch.testing.assert_close(found, a.T.float() @ b.float(), atol=0.01, rtol=0)
    kernels.accumulate_matmul(total, a, b[:3])
    torch.testing.assert_close(total, 1 + a.float() @ b[:3].float())


@pytest.mark.parametrize("name", ["triton", "torch-fp32"])
def test_a_gradient_has_the_same_bits_in_any_shard_and_any_view(name):
    kernels = KERNELS[name]
    device = DEVICE if kernels is TRITON else CPU
    a, b = (randn(*shape).to(device) for shape in [(144, 256), (256, 160)])
    # The interpreter multiplies tiles with NumPy, whose bits depend on the place in the tile.
    columns = slice(64 if kernels is TRITON and device == CPU else 32, 112)
    whole = kernels.gradient_matmul(a, b, torch.float32)
    assert_equal_to_rounding(whole, a.double() @ b.double())
    for left, right in product([a, a.T.contiguous().T], [b, b.T.contiguous().T]):
        assert torch.equal(kernels.gradient_matmul(left, right, torch.float32), whole)
        shard = kernels.gradient_matmul(left[64:], right[:, columns], torch.float32)
        assert torch.equal(shard, whole[64:, columns])
        total = torch.ones_like(shard)
        kernels.accumulate_matmul(total, left[64:], right[:, columns])
        assert torch.equal(total, 1 + shard)


def test_the_library_is_trusted_only_with_operands_like_those_it_was_checked_on():
    def agrees(a, b):
        case = gradient_matmul._case(a, b, a)
        return gradient_matmul._agrees(*[gradient_matmul._whole] * 2, *case, False)

    x = torch.zeros(64, 64)
    assert agrees(x, x)
    assert agrees(x.T, x.T)
    assert not agrees(x[:, :32], x[:32])
    assert not agrees(x, x[:, :32])
    assert not agrees(x[:, :32].T, x)


def test_the_library_is_checked_with_the_very_strides_that_it_will_get():
    """cuBLAS has another kernel for a row [1, K] if that is a transposed column."""
    seen = []

    def library(a, b, out, accumulate):
        seen.append(gradient_matmul._case(a, b, out))
        gradient_matmul._whole(a, b, out, accumulate)

    row, column, x = torch.zeros(1, 64), torch.zeros(64, 1), torch.zeros(64, 64)
    for a, b in [(row, x), (column.T, x), (x.T, column), (x, row.T), (x.T, x.T)]:
        case = gradient_matmul._case(a, b, a)
        gradient_matmul._agrees(library, gradient_matmul._whole, *case, False)
        assert seen.pop() == case


@pytest.mark.parametrize("shape", [(96, 96, 4), (1, 1, 64)])
def test_the_library_is_not_trusted_where_its_check_could_hardly_fail(shape):
    M, N, K = shape
    a = torch.zeros(M, K)
    case = gradient_matmul._case(a, torch.zeros(K, N), a)
    assert not gradient_matmul._agrees(*[gradient_matmul._whole] * 2, *case, False)
    assert not matmul._transposed_agrees(*shape, 1)
    assert not matmul._cublas_agrees(*shape, DTYPE, DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [1, 4, 256])
@pytest.mark.parametrize("num_outputs", [1, 4, 96])
def test_a_small_gradient_is_the_same_added_in_place_or_afterwards(num_outputs, num_rows):
    d_out, x = randn(num_rows, num_outputs), randn(num_rows, 96)
    total = randn(num_outputs, 96).float()
    expected = total + TRITON.gradient_matmul(d_out.T, x, torch.float32)
    TRITON.accumulate_matmul(total, d_out.T, x)
    assert torch.equal(total, expected)


@pytest.mark.gpu
def test_many_values_are_summed_into_few_rows_in_one_order():
    values = randn(8192, 32, dtype=torch.float32)
    rows = torch.randint(4, (8192,), device=DEVICE)
    expected = sum_into_rows(values, rows, 8192)[:4]  # at this size torch never uses atomics
    assert all(torch.equal(sum_into_rows(values, rows, 4), expected) for _ in range(5))


def test_the_transposed_product_is_not_used_where_it_has_other_bits(monkeypatch):
    x, weight = matmul.cancelling_operands(256, 80, 96, torch.bfloat16, CPU)
    multiply = KERNELS["torch-fp32"].matmul
    linear = matmul.F.linear

    def backwards_if_transposed(a, b):
        return linear(a.flip(1), b.flip(1)) if len(a) == 80 else linear(a, b)

    expected = linear(x[:16].float(), weight.float()).bfloat16()
    monkeypatch.setattr(matmul.F, "linear", backwards_if_transposed)
    assert torch.equal(multiply(x[:16], weight, None), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(960, 576), (1024, 3072), (6144, 1024), (100, 300)])
def test_every_matmul_tile_gives_the_same_bits(shape, monkeypatch):
    x, weight = matmul.cancelling_operands(300, *shape, DTYPE, DEVICE)
    expected = TRITON.matmul(x, weight, None)  # cuBLAS, where it agrees
    assert is_batch_invariant(TRITON, shape, DEVICE)
    for tile in matmul._TILES:
        monkeypatch.setattr(matmul, "_choose_tile", lambda *_, tile=tile: tile)
        assert torch.equal(matmul._triton_matmul(x, weight, None, expected * 0), expected), tile


@pytest.mark.gpu
def test_cublas_is_not_used_where_it_splits_k():
    shapes = [(M, N, K) for M in (64, 256) for N in (128, 1024) for K in (1024, 12288)]
    assert len({matmul._cublas_agrees(*shape, DTYPE, DEVICE) for shape in shapes}) == 2
    for M, N, K in [*shapes, (40, 4096, 12288)]:  # the last one is padded for cuBLAS
        x = randn(M, K)
        weight = randn(N, K)
        expected = matmul._triton_matmul(x, weight, None, randn(M, N))
        assert torch.equal(TRITON.matmul(x, weight, None), expected)


@pytest.mark.parametrize("count", [0, 5, 2100])
def test_sort_matches_torch(count):
    keys = torch.randint(8, (count,), device=DEVICE)
    for actual, expected in zip(TRITON.sort(keys, 7), ORACLE.sort(keys, 7), strict=True):
        assert torch.equal(actual, expected)


def test_combine_matches_torch():
    inputs = randn(12, 1100), torch.randperm(12, device=DEVICE).view(4, 3), randn(4, 3).float()
    assert_equal_to_rounding(TRITON.combine(*inputs), ORACLE.combine(*inputs))


@pytest.mark.parametrize("counts", [[0, 3, 0, 17, 1], [150, 0, 129], [0, 0]])
def test_grouped_matmul_is_each_experts_own_matmul(counts):
    ends = torch.tensor(counts, dtype=torch.int32, device=DEVICE).cumsum(0, dtype=torch.int32)
    M = sum(counts)
    owners = np.repeat(range(len(counts)), counts)
    x = randn(M + 2, 72)
    grad = randn(M + 2, 140)
    weights = randn(len(counts), 140, 72)
    for kernels in (TRITON, ORACLE):
        out = kernels.grouped_matmul(x, weights, ends)
        d_x = kernels.grouped_matmul(grad, weights.mT, ends)
        d_weights = kernels.grouped_weight_grad(grad, x, ends)
        for expert, weight in enumerate(weights):
            rows = np.flatnonzero(owners == expert)
            if not len(rows):
                assert not d_weights[expert].any()
                continue
            if DEVICE.type == "cuda" or kernels is ORACLE:  # the interpreter adds in its own order
                assert torch.equal(out[rows], kernels.matmul(x[rows], weight, None))
            assert_equal_to_rounding(out[rows], x[rows].double() @ weight.double().T)
            assert_equal_to_rounding(d_x[rows], grad[rows].double() @ weight.double())
            assert_equal_to_rounding(d_weights[expert], grad[rows].double().T @ x[rows].double())


@pytest.mark.parametrize(("T", "D"), [(1, 24), (19, 576)])
def test_add_norm_matches_torch(T, D):
    inputs = randn(T, D), randn(T, D, dtype=torch.float32), randn(D)
    assert_forms_agree(lambda kernels, *x: kernels.add_rms_norm(*x, 1e-5), *inputs)
    assert_forms_agree(lambda kernels, *x: kernels.add_rms_norm(*x, 1e-5, offset=1.0), *inputs)


@pytest.mark.parametrize("shape", [(1, 24), (50, 3, 128), (19, 1100)])
def test_rms_norm_matches_torch(shape):
    x = randn(*shape)
    weight = randn(shape[-1])
    assert_forms_agree(lambda kernels, *x: kernels.rms_norm(*x, 1e-5, 1.0), x, weight)
    assert_forms_agree(lambda kernels, x: kernels.rms_norm(x[..., 8:], None, 1e-5), x)
    expected = F.rms_norm(x.double(), shape[-1:], 1 + weight.double(), 1e-5)
    assert_equal_to_rounding(ORACLE.rms_norm(x, weight, 1e-5, 1.0), expected)


@pytest.mark.parametrize("kernels", [TRITON, KERNELS["torch-fp32"]])
@pytest.mark.parametrize(("start", "size"), [(0, 128), (3, 128), (16, 512), (16, 24)])
def test_a_rows_norm_depends_on_neither_its_batch_nor_its_alignment(kernels, start, size):
    x = randn(11, 640, dtype=torch.float32)[:, start : start + size]
    expected = kernels.rms_norm(x.contiguous(), None, 1e-6)
    assert torch.equal(kernels.rms_norm(x, None, 1e-6), expected)
    assert torch.equal(kernels.rms_norm(x[9:10], None, 1e-6), expected[9:10])


def clamped_activation(x):
    gate = x[:, 0::2].clamp(max=4)
    return gate * torch.sigmoid(1.7 * gate) * (x[:, 1::2].clamp(-4, 4) + 1)


ACTIVATIONS = {
    SILU: lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
    GELU_TANH: lambda x: F.gelu(x.chunk(2, 1)[0], approximate="tanh") * x.chunk(2, 1)[1],
    SIGMOID: lambda x: F.sigmoid(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
    Activation("clamped", alpha=1.7, limit=4.0): clamped_activation,
}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
@pytest.mark.parametrize(("T", "size"), [(1, 7), (5, 1536)])
def test_swiglu_matches_torch(T, size, activation):
    gate_up = randn(T, 2 * size) * 3
    gate_up[0, 0] = -200  # where exp(-gate) is past fp32
    assert_forms_agree(lambda kernels, x: kernels.swiglu(x, None, activation), gate_up)
    expected = ACTIVATIONS[activation](gate_up.double())
    assert_equal_to_rounding(ORACLE.swiglu(gate_up, None, activation), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
def test_an_activation_does_not_depend_on_the_elements_place(activation):
    pairs = randn(37, 2, dtype=torch.float32) * 3
    in_one_row = (pairs if activation.kind == "clamped" else pairs.T).reshape(1, -1)
    for kernels in (TRITON, KERNELS["torch-fp32"]):
        alone = torch.cat([kernels.swiglu(pair[None], None, activation) for pair in pairs[:8]], 1)
        assert torch.equal(kernels.swiglu(in_one_row, None, activation)[:, :8], alone)


@pytest.mark.parametrize("kernels", [TRITON, ORACLE])
def test_the_soft_cap_is_a_scaled_tanh_and_masked_logits_get_no_gradient(kernels):
    logits = randn(3, 2100) * 20
    logits[0, 0] = 6e4  # where the exponential is past fp32
    wide = logits.double().requires_grad_()
    expected = 30 * torch.tanh(wide / 30)
    kernels.softcap_(logits, 30.0)
    assert_equal_to_rounding(logits, expected)

    gradient = randn(3, 2100)
    expected[:, :2000].backward(gradient[:, :2000].double())
    logits[:, 2000:] = -torch.inf
    kernels.softcap_backward_(gradient, logits, 30.0)
    assert_equal_to_rounding(gradient, wide.grad)


def rotation(T, dim):
    angles = randn(T, dim // 2, dtype=torch.float32)
    return Rotation(angles.cos(), angles.sin())


@pytest.mark.parametrize(("H", "KV", "dim"), [(9, 3, 64), (2, 2, 24), (16, 8, 128)])
def test_rope_matches_torch(H, KV, dim):
    qkv = randn(19, H + 2 * KV, dim)
    rope_angles = rotation(19, dim)
    assert_forms_agree(lambda kernels, x: kernels.rope(x, H, rope_angles, None, None), qkv)
    assert_forms_agree(
        lambda kernels, x, weight: kernels.rope(x, H, rope_angles, QKNorm(weight, 1e-6), None),
        qkv,
        randn(2, dim),
    )


@pytest.mark.parametrize(
    ("KV", "dim", "rotated", "values"),
    [(2, 256, 64, False), (1, 24, 18, True), (2, 16, 0, False), (0, 512, 512, True)],
)
def test_rope_may_rotate_a_part_of_the_head_or_none_of_it(KV, dim, rotated, values):
    qkv = randn(3, 5 + 2 * KV, dim)
    angles = rotation(3, rotated) if rotated else None

    def normalised(kernels, x, weight):
        heads = kernels.rope(x, 5, angles, QKNorm(weight, 1e-6, 1.0, values), None)
        return torch.cat(heads, 1)

    assert_forms_agree(normalised, qkv, randn(2, dim))
    for kernels in (TRITON, ORACLE):
        heads = torch.cat(kernels.rope(qkv, 5, angles, None, None), 1)
        assert torch.equal(heads[..., rotated:], qkv[..., rotated:])


@pytest.mark.parametrize("kernels", [TRITON, ORACLE])
def test_rope_writes_the_same_keys_to_their_slots_and_nowhere_else(kernels):
    qkv = randn(3, 8, 16)
    rope_angles = rotation(3, 16)
    slots = torch.tensor([7, 0, 4], device=DEVICE)
    cache = torch.zeros(2, 9, 2, 16, dtype=DTYPE, device=DEVICE)
    expected = cache.clone()
    _, expected[0, slots], expected[1, slots] = kernels.rope(qkv, 4, rope_angles, None, None)
    kernels.rope(qkv, 4, rope_angles, None, CacheWrite(cache[0], cache[1], slots))
    assert torch.equal(cache, expected)


def branching_metadata(group, tile_rows):
    """A prompt of 70 with samples of 75 and 3, then a sequence of 5."""
    prompt = np.arange(70)
    spans = [
        Span(0, 70, prompt),
        Span(70, 75, np.arange(145)),
        Span(70, 3, np.concatenate([prompt, np.arange(145, 148)])),
        Span(0, 5, np.arange(148, 153)),
    ]
    ends = torch.tensor([148] * 70 + [145] * 75 + [148] * 3 + [153] * 5, dtype=torch.int32)
    return replace(
        AttentionMetadata.of(spans, 1, group, tile_rows, DEVICE), readers_end=ends.to(DEVICE)
    )


@pytest.mark.parametrize(("H", "KV", "dim"), [(3, 1, 64), (2, 2, 24), (4, 2, 128), (20, 1, 16)])
def test_attention_matches_torch_and_plain_masked_softmax(H, KV, dim):
    def attend(kernels, *qkv):
        return kernels.attention(*qkv, branching_metadata(H // KV, kernels.tile_rows), dim**-0.5)

    qkv = randn(153, H, dim), randn(153, KV, dim), randn(153, KV, dim)
    assert_forms_agree(attend, *qkv)
    rows = torch.arange(153, device=DEVICE)
    ends = branching_metadata(1, 16).readers_end
    mask = (rows[:, None] >= rows) & (rows[:, None] < ends)
    heads_first = [x.double().transpose(0, 1) for x in qkv]
    plain = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
    assert_equal_to_rounding(attend(ORACLE, *qkv), plain.transpose(0, 1))


@pytest.mark.parametrize("common_prefix_len", [1, 70, 153])
def test_the_gradient_of_common_keys_may_be_summed_in_parts(common_prefix_len, monkeypatch):
    monkeypatch.setattr(attention_backward, "_QUERIES_PER_SPLIT", 50)

    def attend(kernels, *qkv):
        metadata = replace(
            branching_metadata(2, kernels.tile_rows), common_prefix_len=common_prefix_len
        )
        return kernels.attention(*qkv, metadata, 0.1)

    assert_forms_agree(attend, randn(153, 4, 24), randn(153, 2, 24), randn(153, 2, 24))


@pytest.mark.parametrize("name", ["torch-fp32", pytest.param("triton", marks=pytest.mark.gpu)])
def test_flex_matches_varlen(name):
    def attend(kernels, *qkv):
        kernels = get_kernels(name, "flex") if kernels is TRITON else kernels
        return kernels.attention(
            *qkv, kernels.prepare_attention(branching_metadata(2, kernels.tile_rows)), 0.1
        )

    assert_forms_agree(attend, randn(153, 4, 128), randn(153, 2, 128), randn(153, 2, 128))


def test_the_block_mask_of_flex_shows_each_token_exactly_its_own_past():
    metadata = branching_metadata(1, 16)
    blocks = get_kernels("triton", "flex").prepare_attention(metadata)
    queries = blocks.token_queries[:, None]
    keys = torch.arange(len(blocks.key_rows), device=DEVICE)
    listed = blocks.mask.to_dense()[0, 0][queries // 128, keys // 128]
    visible = listed * blocks.mask.mask_mod(0, 0, queries, keys)
    seen = visible.new_zeros(153, 153).index_add_(1, blocks.key_rows, visible)
    rows = torch.arange(153, device=DEVICE)
    assert torch.equal(
        seen, ((rows[:, None] >= rows) & (rows[:, None] < metadata.readers_end)).int()
    )


@pytest.mark.parametrize("kernels", [TRITON, ORACLE])
def test_attention_reads_pages_and_never_an_unwritten_slot(kernels):
    q = randn(70, 4, 32)
    k = randn(70, 2, 32)
    v = randn(70, 2, 32)
    whole = AttentionMetadata.of([Span(0, 70, np.arange(70))], 1, 2, kernels.tile_rows, DEVICE)
    pages = [5, 1, 6, 3, 2]
    slots = (torch.tensor(pages)[:, None] * 16 + torch.arange(16)).flatten()[:70]
    cache = torch.full((2, 7 * 16, 2, 32), torch.nan, dtype=DTYPE, device=DEVICE)
    cache[0, slots] = k
    cache[1, slots] = v
    last = AttentionMetadata.of([Span(69, 1, pages)], 16, 2, 16, DEVICE)
    expected = kernels.attention(q, k, v, whole, 0.2)[-1:]
    assert_equal_to_rounding(kernels.attention(q[-1:], *cache, last, 0.2), expected)


@pytest.mark.parametrize("group", [1, 2, 8, 20])
def test_reading_shared_keys_once_changes_no_bit(group):
    """Two groups after one system prompt, a sequence with nothing in common, and a spare row."""
    system = [1, 2]
    prompts = [[3, 4, 5], [6, 7, 8, 9]]
    rows = [[*system, *prompts[n > 2], 10 + n, 20 + n] for n in range(6)] + [[30, 31, 32]]
    table = np.array([row + [0] * (8 - len(row)) for row in [*rows, []]])
    positions = [32 * len(row) - 1 - 9 * n for n, row in enumerate(rows)] + [0]
    spans = [Span(position, 1, row) for position, row in zip(positions, table, strict=True)]
    metadata = AttentionMetadata.of(spans, 32, group, 16, DEVICE)
    tiles, num_blocks = shared_keys(table[:7], np.array(positions[:7]), 8, 32, AttentionKind(group))
    assert num_blocks.tolist() == [2, 2, 2, 3, 3, 3, 0, 0]
    shared = SharedPrefix(*(torch.from_numpy(x).to(DEVICE) for x in (tiles, num_blocks)))
    qkv = randn(8, 2 * group, 128), randn(33 * 32, 2, 128), randn(33 * 32, 2, 128)
    once, apart = (
        TRITON.attention(*qkv, x, 0.1) for x in (replace(metadata, shared_prefix=shared), metadata)
    )
    assert_equal_to_rounding(once, ORACLE.attention(*qkv, metadata, 0.1))
    assert DEVICE.type == "cpu" or torch.equal(once, apart)  # the interpreter has its own order


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "dim"), [(32, 64), (256, 64), (32, 128), (256, 128)])
def test_a_decoding_batch_with_more_programs_than_multiprocessors_changes_no_bit(count, dim):
    spans = [Span(40 + n % 200, 1, np.arange(n, n + 16)) for n in range(count)]
    q, k, v = randn(count, 24, dim), *randn(2, 16 * (count + 16), 8, dim)

    def attend(rows):
        return TRITON.attention(
            q[rows], k, v, AttentionMetadata.of(spans[rows], 16, 3, 16, DEVICE), 0.1
        )

    in_fours = [attend(slice(start, start + 4)) for start in range(0, count, 4)]
    assert torch.equal(attend(slice(None)), torch.cat(in_fours))


@pytest.mark.parametrize(("group", "dim", "longest"), [(2, 128, 200), (20, 24, 64), (1, 64, 4200)])
def test_spreading_a_few_sequences_over_the_card_changes_no_bit(group, dim, longest, monkeypatch):
    monkeypatch.setattr(long_decode, "device_limits", lambda _: matmul.DeviceLimits(1000, 0))
    pages = np.random.default_rng(0).permutation(longest // 16 + 1)
    metadata = AttentionMetadata.of(
        [Span(n, 1, pages) for n in (0, longest, 63)], 16, group, 16, DEVICE
    )
    qkv = randn(3, group, dim) * 3, *randn(2, 16 * len(pages), 1, dim)
    spread = TRITON.attention(*qkv, replace(metadata, max_seq_len=4201), 0.1)
    assert_equal_to_rounding(spread, ORACLE.attention(*qkv, metadata, 0.1))
    assert DEVICE.type == "cpu" or torch.equal(spread, TRITON.attention(*qkv, metadata, 0.1))


def test_softmax_passes_match_torch():
    logits = randn(3, 3072) * 4
    scales = torch.tensor([1.0, 0.5, 1.7], device=DEVICE)
    logits[:, 1500:] = -torch.inf
    logits = logits.bfloat16().to(logits.dtype)
    (peaks, sums, checksums), (expected_peaks, expected_sums, expected_checksums) = (
        k.block_sums(logits, scales, None) for k in (TRITON, ORACLE)
    )
    assert torch.equal(peaks, expected_peaks)
    assert torch.equal(checksums, expected_checksums)
    assert checksums[:, :2].all()
    assert not checksums[:, 2].any()  # so that a shard's padding adds nothing
    torch.testing.assert_close(sums, expected_sums)
    lse = (logits.float() * 0.5).logsumexp(1)
    expected = (logits.double() * 0.5).softmax(1) * scales[:, None]
    for kernels in (TRITON, ORACLE):
        assert_equal_to_rounding(
            kernels.weighted_softmax(logits, 0.5, [SoftmaxTerm(lse, scales)]), expected
        )
        entropy = torch.distributions.Categorical(logits=logits.float() * 0.5).entropy()
        by_block = kernels.entropy(logits, 0.5, lse)
        torch.testing.assert_close(by_block.sum(1), entropy, rtol=1e-4, atol=0)


@pytest.mark.parametrize("width", [1, 2, 5, 576])
def test_ordered_sum_is_a_sum(width):
    x = torch.randint(100, (3, width)).float()
    assert torch.equal(ordered_sum(x), x.sum(1, keepdim=True))


def split_k_at_few_rows(x, weight, bias):
    """What libraries do: another order of summation for a small batch."""
    parts = 2 if len(x) <= 32 else 1
    chunks = zip(x.chunk(parts, 1), weight.chunk(parts, 1), strict=True)
    return sum(matmul.matmul_torch(a.float(), b, None, torch.float32) for a, b in chunks).bfloat16()


def test_a_matmul_whose_order_depends_on_the_batch_is_never_chosen(monkeypatch):
    for name in ("torch-bf16", "torch-fp32"):
        monkeypatch.setitem(KERNELS, name, replace(KERNELS[name], matmul=split_k_at_few_rows))
    assert choose_cpu_kernels([(64, 96)]) == "torch-fp64"
    assert is_batch_invariant(ORACLE, (64, 96), CPU)


@pytest.mark.parametrize(("capability", "count"), [(86, 47), (90, 54)])
def test_the_kernels_compile_for_a_card_within_its_shared_memory(capability, count):
    result = subprocess.run(
        [sys.executable, "-m", "tests.compile_kernels", str(capability)],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert len({line.split()[0] for line in result.stdout.splitlines()}) == count

"""Attention with windows, sinks, wide heads and a latent cache, in both forms of the kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rlmesh.errors import ConfigError
from rlmesh.generator.shared_prefix import shared_keys
from rlmesh.kernels import attention, attention_backward, long_decode
from rlmesh.kernels.latent import LatentNorm, LatentWrite
from rlmesh.kernels.matmul import DeviceLimits, cancelling_operands
from rlmesh.kernels.metadata import AttentionMetadata, SharedPrefix, Span
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.batch_invariance import check_batch_invariance
from rlmesh.models.layers.block import AttentionKind
from rlmesh.placement.kernel_choice import check_attention_backend
from tests import tiny
from tests.test_kernels import (
    DEVICE,
    DTYPE,
    ORACLE,
    TRITON,
    assert_equal_to_rounding,
    assert_forms_agree,
    branching_metadata,
    randn,
    rotation,
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def on_a_card(*case):
    """The interpreter would take seconds, and add nothing to a neighbouring case."""
    return pytest.param(*case, marks=pytest.mark.gpu)


def assert_same_bits(actual, expected, kernels=TRITON):
    assert_equal_to_rounding(actual, expected)
    if DEVICE.type == "cuda" or kernels is ORACLE:  # the interpreter adds in its own order
        assert torch.equal(actual, expected)


def keys_and_values(num_rows, KV, dim, rope_dim):
    """With `rope_dim` they are latents, whose first columns are the values."""
    k = randn(num_rows, KV, dim + rope_dim)
    return k, k[..., :dim] if rope_dim else randn(num_rows, KV, dim)


def plain_attention(q, k, v, sinks, window, scale):
    """One masked softmax in fp64 over the tree of `branching_metadata`."""
    metadata = branching_metadata(1, 16)
    rows = torch.arange(len(q), device=DEVICE)
    visible = (rows[:, None] >= rows) & (rows[:, None] < metadata.readers_end)
    if window:
        visible &= metadata.positions[:, None] - metadata.positions < window
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    scores = scores.masked_fill(~visible, -torch.inf)
    sink_column = sinks.double()[:, None, None].expand(-1, len(q), 1)
    probs = torch.cat([scores, sink_column], 2).softmax(2)[..., :-1]
    return torch.einsum("hqk,khd->qhd", probs, v)


@pytest.mark.parametrize("window", [0, 1, 5, 64, 65, 100])
def test_portable_windows_and_sinks_match_a_plain_softmax(window):
    inputs = randn(153, 6, 24), randn(153, 2, 24), randn(153, 2, 24), randn(6)
    q, k, v, sinks = leaves = [x.requires_grad_() for x in inputs]
    actual = ORACLE.attention(q, k, v, branching_metadata(3, 16), 0.2, window, sinks)
    expected = plain_attention(q, k, v, sinks, window, 0.2)
    assert_equal_to_rounding(actual, expected)
    d_out = randn(*actual.shape)
    gradients = [torch.autograd.grad(out, leaves, d_out) for out in (actual, expected)]
    for gradient, expected_gradient in zip(*gradients, strict=True):
        assert_equal_to_rounding(gradient, expected_gradient)


@pytest.mark.parametrize("kernels", [TRITON, ORACLE])
@pytest.mark.parametrize(("start", "num_tokens"), [(199, 1), (167, 1), (150, 50)])
def test_a_window_reads_no_freed_page_and_keeps_its_bits(kernels, start, num_tokens):
    window = 40
    q, k, v = randn(208, 2, 32), randn(208, 1, 32), randn(208, 1, 32)
    whole = AttentionMetadata.of([Span(0, 208, np.arange(13))], 16, 2, kernels.tile_rows, DEVICE)
    rows = slice(start, start + num_tokens)
    expected = kernels.attention(q, k, v, whole, 0.2, window)[rows]
    pages = np.arange(13)
    pages[: (start - window + 1) // 16] = 0
    k[:16] = torch.nan
    v[:16] = torch.nan
    chunk = AttentionMetadata.of([Span(start, num_tokens, pages)], 16, 2, 16, DEVICE)
    actual = kernels.attention(q[rows], k, v, chunk, 0.2, window)
    assert_same_bits(actual, expected, kernels)


@pytest.mark.parametrize(
    ("H", "KV", "dim", "window"),
    [
        on_a_card(8, 1, 64, 5),
        (3, 1, 24, 65),
        on_a_card(4, 4, 256, 0),
        (1, 1, 256, 40),
        on_a_card(8, 2, 512, 0),
        on_a_card(2, 1, 512, 40),
    ],
)
def test_windows_sinks_and_wide_heads_match_torch(H, KV, dim, window, monkeypatch):
    monkeypatch.setattr(attention_backward, "_QUERIES_PER_SPLIT", 70)

    def attend(kernels, q, k, v, sinks):
        # The metadata's tiles are cut for another layer's heads.
        metadata = replace(branching_metadata(4, kernels.tile_rows), common_prefix_len=70)
        return kernels.attention(q, k, v, metadata, dim**-0.5, window, sinks)

    qkv = randn(153, H, dim), randn(153, KV, dim), randn(153, KV, dim)
    assert_forms_agree(attend, *qkv, randn(H))


@pytest.mark.gpu
@pytest.mark.parametrize("num_splits", [4, 16, 63, attention_backward._MAX_SPLIT_PROGRAMS])
@pytest.mark.parametrize(("rows", "dim"), [(16, 16), (64, 128)])
def test_the_splits_of_common_keys_are_summed_alike_for_any_number_of_heads(num_splits, rows, dim):
    def total(splits):
        d_kv = torch.cat([splits.flatten(1, 2), splits[:, 0, :5]], 1)  # with rows of other keys
        attention_backward._sum_splits_(d_kv, num_splits, rows)
        return d_kv[:, -5 - rows : -5]

    splits = randn(2, num_splits, rows, 8, dim)
    splits[:, :2] = randn(2, 1, rows, 8, dim) * 2**20  # these cancel, so that the order shows
    splits[:, 1] *= -1
    whole = total(splits)
    assert any(not torch.equal(total(splits.roll(n, 1)), whole) for n in range(1, num_splits))
    for heads in (1, 2, 4):
        assert torch.equal(total(splits[..., :heads, :]), whole[..., :heads, :])


# Query heads to a KV head, a value's width, a latent's further columns, and the window.
LAYERS = [
    (8, 64, 0, 70),
    on_a_card(4, 256, 0, 0),
    on_a_card(2, 256, 0, 70),
    on_a_card(8, 512, 0, 0),
    (20, 512, 64, 0),
    on_a_card(3, 24, 8, 0),
]


@torch.no_grad()
@pytest.mark.parametrize(("G", "dim", "rope_dim", "window"), LAYERS)
def test_every_way_to_decode_has_the_bits_of_prefill(G, dim, rope_dim, window, monkeypatch):
    """Four samples share 128 keys, and stand at the edges of a page, a block and the window."""
    positions = [128, 143, 197, 191]
    table = np.array([[*range(1, 9), *range(9 + 5 * n, 14 + 5 * n)] for n in range(4)])
    k, v = keys_and_values(29 * 16, 1, dim, rope_dim)
    k[:16] = torch.nan
    v[:16] = torch.nan
    q = randn(4, G, dim + rope_dim)
    sinks = randn(G) if window else None
    if window:
        table[:, :3] = 0

    def attend(kernels, q, metadata):
        return kernels.attention(q, k, v, metadata, dim**-0.5, window, sinks)

    chunks = [Span(position - 1, 2, row) for position, row in zip(positions, table, strict=True)]
    prefill = AttentionMetadata.of(chunks, 16, G, TRITON.tile_rows, DEVICE)
    expected = attend(TRITON, q.repeat_interleave(2, 0), prefill)[1::2]
    tokens = [Span(position, 1, row) for position, row in zip(positions, table, strict=True)]
    decode = AttentionMetadata.of(tokens, 16, 2, 16, DEVICE)
    assert_equal_to_rounding(expected, attend(ORACLE, q, decode))
    assert_same_bits(attend(TRITON, q, decode), expected)

    monkeypatch.setattr(attention, "_sharing_pays", lambda *_: True)
    found = shared_keys(table, np.array(positions), 4, 16, AttentionKind(2))
    shared = SharedPrefix(*(torch.from_numpy(x).to(DEVICE) for x in found))
    assert shared.num_blocks.tolist() == [2] * 4
    assert_same_bits(attend(TRITON, q, replace(decode, shared_prefix=shared)), expected)

    monkeypatch.setattr(long_decode, "_MIN_SEQ_LEN", 1)
    monkeypatch.setattr(long_decode, "_OUTPUT_COLUMNS", 32 if DEVICE.type == "cuda" else 512)
    monkeypatch.setattr(long_decode, "device_limits", lambda _: DeviceLimits(1000, 0))
    assert_same_bits(attend(TRITON, q, replace(decode, max_seq_len=208)), expected)


@pytest.mark.parametrize(
    ("T", "H", "N", "C", "R", "interleaved"),
    [(1, 33, 24, 40, 6, False), (3, 2, 72, 80, 8, True), on_a_card(600, 20, 192, 512, 64, True)],
)
def test_absorbing_matches_torch_and_writes_only_its_slots(T, H, N, C, R, interleaved):
    q = randn(T, H, N + R)
    compressed = randn(T, 16 + C + R)[:, 16:]
    key_weights, value_weights = randn(H, N + 20, C).split([N, 20], dim=1)
    arguments = (key_weights, LatentNorm(randn(C), 1e-6), rotation(T, R), interleaved)
    absorbed, latents = TRITON.absorb(q, compressed, *arguments, None)
    expected_absorbed, expected_latents = ORACLE.absorb(q, compressed, *arguments, None)
    for actual, expected in [(absorbed, expected_absorbed), (latents, expected_latents)]:
        assert_equal_to_rounding(actual[..., :C], expected[..., :C])
        assert_equal_to_rounding(actual[..., C:], expected[..., C:])
    out = TRITON.head_matmul(absorbed[..., :C], value_weights)
    exact = torch.einsum("thc,hnc->thn", absorbed[..., :C].double(), value_weights.double())
    assert_equal_to_rounding(out, exact)

    cache = LatentWrite(randn(2 * T, 1, C + R), torch.randperm(2 * T, device=DEVICE)[:T])
    expected_cache = cache.latents.index_copy(0, cache.slots, latents)
    assert torch.equal(TRITON.absorb(q, compressed, *arguments, cache)[1], expected_cache)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_every_tile_of_the_head_matmul_gives_the_same_bits(transposed):
    x, weight = cancelling_operands(700, 256, 512, DTYPE, DEVICE)
    weights = (weight.T.contiguous().T if transposed else weight)[None]
    expected = TRITON.matmul(x, weight, None)
    for T in (1, 100, 700):
        assert torch.equal(TRITON.head_matmul(x[:T, None], weights)[:, 0], expected[:T])


def test_the_check_of_a_latent_model_covers_its_own_kernels(model_folder):
    spec = tiny.spec_of(model_folder("deepseek-v3"))
    portable = KERNELS["torch-fp32"]

    def off_in_a_small_batch(x, weights):
        return portable.head_matmul(x, weights) * (1.01 if len(x) < 100 else 1)

    kernels = replace(portable, head_matmul=off_in_a_small_batch)
    problems = check_batch_invariance(
        kernels, [], tiny.CPU, spec.attention_shapes, spec.kernel_checks
    )
    assert [name for name, problem in problems.items() if problem] == ["latent's matmul"]


@pytest.mark.parametrize(
    ("backend", "changes", "feature"),
    [
        ("flex", {"window": 8}, "sliding windows"),
        ("xformers", {"window": 8, "sinks": True}, "attention sinks"),
        ("flex", {"head_dim": 512}, "heads wider than 256"),
        ("xformers", None, "latent attention"),
    ],
)
def test_other_backends_refuse_by_name_what_they_lack(model_folder, backend, changes, feature):
    spec = tiny.spec_of(model_folder("qwen3" if changes else "deepseek-v3"))
    if changes:
        layer = spec.layers[0]
        spec = replace(spec, layers=(replace(layer, mixer=replace(layer.mixer, **changes)),))
    check_attention_backend("varlen", spec)
    with pytest.raises(ConfigError, match=f"{backend}' does not support this model's {feature};"):
        check_attention_backend(backend, spec)

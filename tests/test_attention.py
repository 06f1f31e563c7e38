"""Attention with windows, sinks, wide heads and a latent cache, in both forms of the kernels."""

import numpy as np
import pytest
import torch

from rlmesh.kernels.metadata import AttentionMetadata, Span
from tests.test_kernels import (
    DEVICE,
    ORACLE,
    assert_equal_to_rounding,
    branching_metadata,
    randn,
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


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


@pytest.mark.parametrize("kernels", [ORACLE])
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
    assert_equal_to_rounding(actual, expected)
    if DEVICE.type == "cuda" or kernels is ORACLE:  # the interpreter adds in its own order
        assert torch.equal(actual, expected)

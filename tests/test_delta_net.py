"""Gated DeltaNet's kernels: against the rule written out, and bit for bit however a batch is cut.

On a GPU the Triton form runs compiled, in bf16 and with Qwen3.5's heads. Otherwise it runs in
Triton's interpreter, in fp16 and on few tokens.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rlmesh.kernels.delta_net import chunked
from rlmesh.kernels.delta_net.mixer import state_shapes
from rlmesh.kernels.delta_net.types import DeltaNetHeads, DeltaNetState, DeltaNetWeights
from rlmesh.kernels.metadata import Span
from rlmesh.kernels.quantize import Quantized, quantize_torch
from rlmesh.kernels.registry import KERNELS
from rlmesh.kernels.state_metadata import NO_SLOT, StateMetadata
from rlmesh.kernels.state_tree import StateTree

EPS = 1e-6
# For each sequence: the tokens that it shares with the one before, and those that it adds.
FORKS = [(0, 37), (34, 2), (35, 3), (38, 1), (39, 0), (1, 2), (0, 2)]
LONG_FORKS = [(0, 300), (130, 64), (131, 33), (131, 1), (132, 95), (2, 32), (0, 31)]
# The kernels, the device, the dtype, the heads, the convolution's taps, and the batch.
CASES = [
    pytest.param("torch-fp32", "cpu", torch.float32, (2, 6, 12, 20), 4, LONG_FORKS, id="portable"),
    pytest.param("torch-fp64", "cpu", torch.float32, (2, 2, 8, 8), 2, FORKS, id="portable-fp64"),
]
if torch.cuda.is_available():
    CASES += [
        pytest.param(name, "cuda", torch.bfloat16, heads, taps, LONG_FORKS, marks=pytest.mark.gpu)
        for name, heads, taps in [
            ("triton", (3, 6, 128, 128), 4),
            ("triton", (2, 6, 32, 16), 3),
            ("torch-fp32", (2, 4, 32, 16), 4),
        ]
    ]
else:
    CASES.append(
        pytest.param("triton", "cpu", torch.float16, (1, 3, 32, 16), 4, FORKS, id="triton")
    )
for_all_cases = pytest.mark.parametrize(
    ("name", "device_type", "dtype", "sizes", "taps", "forks"), CASES
)


class Batch:
    """Random inputs for sequences with shared prefixes, packed as the trainer packs them."""

    def __init__(self, name, device_type, dtype, sizes, taps, forks):
        self.mix = KERNELS[name].gated_delta_net
        self.device = torch.device(device_type)
        self.heads = heads = DeltaNetHeads(*sizes)
        self.spans = []
        rows = np.arange(0)
        T = 0
        for shared, added in forks:
            rows = np.concatenate([rows[:shared], np.arange(T, T + added)])
            self.spans.append(Span(shared, added, rows))
            T += added
        self.tree = StateTree(self.spans, self.device)
        torch.manual_seed(0)
        HV = heads.num_value_heads
        inputs = [
            torch.randn(T, heads.conv_size + heads.value_size),
            torch.randn(T, 2 * HV) * 2,
            torch.randn(heads.conv_size, taps) / 2,
            torch.linspace(-4, 2, HV),  # from a long memory to hardly any
            torch.randn(HV),
            torch.randn(heads.value_dim),
        ]
        self.inputs = [x.to(self.device, dtype) for x in inputs]

    def train(self, inputs):
        qkvz, ba, *weights = inputs
        return self.mix(qkvz, ba, DeltaNetWeights(*weights), EPS, self.heads, self.tree)


def written_out(heads, qkvz, ba, conv, a_log, dt_bias, norm):
    """The layer for one sequence, with a state for every token."""
    T = len(qkvz)
    qkv, z = qkvz.split([heads.conv_size, heads.value_size], 1)
    qkv = F.silu((F.pad(qkv.T, (conv.shape[1] - 1, 0)).unfold(1, T, 1) * conv[..., None]).sum(1).T)
    q, k, v = qkv.split([heads.key_size, heads.key_size, heads.value_size], 1)

    def for_each_value_head(x):
        x = x.view(T, -1, 1, heads.key_dim).repeat_interleave(heads.values_per_key, 1)
        return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()

    b, a = ba.chunk(2, 1)
    decays = torch.exp(-a_log.exp() * F.softplus(a + dt_bias))
    tokens = zip(
        for_each_value_head(q),
        for_each_value_head(k),
        v.view(T, -1, 1, heads.value_dim),
        decays[..., None, None],
        b.sigmoid()[..., None, None],
        strict=True,
    )
    state = qkvz.new_zeros(heads.num_value_heads, heads.key_dim, heads.value_dim)
    readouts = []
    for query, key, value, decay, beta in tokens:
        state = decay * state
        state = state + key.mT @ (beta * (value - key @ state))
        readouts.append(query @ state / heads.key_dim**0.5)
    return F.rms_norm(torch.stack(readouts), norm.shape, norm, EPS).flatten(1) * F.silu(z)


@for_all_cases
def test_values_and_gradients_of_a_tree_are_those_of_its_sequences(
    name, device_type, dtype, sizes, taps, forks, monkeypatch
):
    batch = Batch(name, device_type, dtype, sizes, taps, forks)
    monkeypatch.setattr(chunked, "_heads_per_pass", lambda *_: batch.heads.num_value_heads - 1)
    leaves = [x.clone().requires_grad_() for x in batch.inputs]
    out = batch.train(leaves)
    d_out = torch.randn_like(out)
    gradients = torch.autograd.grad(out, leaves, d_out, retain_graph=True)

    exact_leaves = [x.double().requires_grad_() for x in batch.inputs]
    qkvz, ba, *weights = exact_leaves
    exact = torch.cat(
        [
            written_out(batch.heads, qkvz[rows], ba[rows], *weights)[start:]
            for start, _, rows in batch.spans
        ]
    )
    exact_gradients = torch.autograd.grad(exact, exact_leaves, d_out.double())
    names = ["out", "qkvz", "ba", *DeltaNetWeights._fields]
    pairs = zip(names, [out, *gradients], [exact, *exact_gradients], strict=True)
    errors = {key: ((a - b).norm() / b.norm()).item() for key, a, b in pairs}
    assert all(error < max(3 * torch.finfo(dtype).eps, 1e-5) for error in errors.values()), errors

    if (name, device_type) != ("triton", "cpu"):  # the interpreter is slow, and has but one order
        monkeypatch.undo()
        assert all(map(torch.equal, torch.autograd.grad(out, leaves, d_out), gradients))


@for_all_cases
def test_prefill_in_pieces_and_decoding_give_the_trainers_bits(
    name, device_type, dtype, sizes, taps, forks
):
    if forks is FORKS:
        forks = [(0, 13), (11, 2)]
    batch = Batch(name, device_type, dtype, sizes, taps, forks[:2])
    heads = batch.heads
    qkvz, ba, *weights = batch.inputs
    expected = batch.train(batch.inputs)
    window, *others = (
        torch.full((3, *shape), torch.nan, device=batch.device)
        for shape in state_shapes(heads, taps)
    )
    state = DeltaNetState(window.to(dtype), *others)

    def generate(*spans):
        """Each span is its rows, its source and its destination."""
        rows_of_spans, sources, destinations = zip(*spans, strict=True)
        lengths = [len(rows) for rows in rows_of_spans]
        metadata = StateMetadata.of(lengths, sources, destinations, batch.device)
        rows = np.concatenate(rows_of_spans)
        fp8_out = Quantized.empty((len(rows), heads.value_size), batch.device)
        out = batch.mix(
            qkvz[rows], ba[rows], DeltaNetWeights(*weights), EPS, heads, metadata, state, fp8_out
        )
        assert torch.equal(out, expected[rows])
        assert torch.equal(fp8_out.values.float(), quantize_torch(out).values.float())

    first = batch.spans[0].pages
    fork, _, second = batch.spans[1]
    generate((first[:1], NO_SLOT, 1))
    generate((first[1:2], 1, 1), (first[:1], NO_SLOT, NO_SLOT))
    generate((first[2 : fork - 6], 1, 1))
    for position in range(fork - 6, fork):  # the fork is at a state with pending updates
        generate((first[position : position + 1], 1, 1))
    generate((first[fork : fork + 1], 1, 0), (second[fork : fork + 1], 1, 2))
    generate((second[fork + 1 : fork + 2], 2, 2), (first[fork + 1 :], 0, NO_SLOT))


@pytest.mark.parametrize("name", ["triton", "torch-fp32"])
def test_a_head_has_the_same_bits_alone_as_among_others(name):
    on_gpu = torch.cuda.is_available()
    sizes = (16, 32, 128, 128) if on_gpu else (3, 6, 16, 16)
    dtype = torch.bfloat16 if on_gpu else torch.float16 if name == "triton" else torch.float32
    forks = LONG_FORKS if on_gpu else [(0, 5)]
    batch = Batch(name, "cuda" if on_gpu else "cpu", dtype, sizes, 4, forks)
    heads = batch.heads
    expected = batch.train(batch.inputs)

    def last_key_head(x, widths, dim):
        parts = x.split(widths, dim)
        return torch.cat([part.chunk(heads.num_key_heads, dim)[-1] for part in parts], dim)

    qkvz, ba, conv, a_log, dt_bias, norm = batch.inputs
    widths = [heads.key_size, heads.key_size, heads.value_size]
    batch.heads = heads._replace(num_key_heads=1, num_value_heads=2)
    inputs = [
        last_key_head(qkvz, [*widths, heads.value_size], 1),
        last_key_head(ba, heads.num_value_heads, 1),
        last_key_head(conv, widths, 0),
        a_log[-2:],
        dt_bias[-2:],
        norm,
    ]
    assert torch.equal(batch.train(inputs), expected[:, -2 * heads.value_dim :])

"""The backward matmuls in FP8: near the exact products, and with the same bits on any layout."""

from dataclasses import replace

import pytest
import torch

from rlmesh.kernels import fp8, fp8_backward
from rlmesh.kernels.registry import get_kernels
from rlmesh.models.fp8 import quantize_weight
from rlmesh.models.layers.linear import Linear
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.columns import ColumnShards
from rlmesh.parallel.sharded_tensor import ShardSpec
from tests import distributed
from tests.test_kernels import DEVICE, DTYPE, randn

pytestmark = pytest.mark.skipif(not fp8.has_tensor_cores(), reason="this card has no FP8")


def on_a_gpu(*sizes):
    return pytest.param(*sizes, marks=pytest.mark.gpu)


def draw(*shape, dtype=DTYPE):
    """For the interpreter, numbers that no cast rounds, and whose sums are exact in any order."""
    x = randn(*shape, dtype=dtype)
    if x.is_cuda:
        return x
    ramp = torch.linspace(1, 1.5, shape[1])  # so that other blocks would have other scales
    return ((x.sign() + x.clamp(-2, 2) / 2) * ramp).bfloat16().to(dtype)


def output_gradient(T, N):
    """Its tokens, and its features, are of unlike sizes."""
    sizes = [2.0 ** torch.randint(-4, 1, shape, device=DEVICE) for shape in ((T, 1), (N,))]
    return (draw(T, N) * sizes[0] * sizes[1]).to(DTYPE)


@pytest.mark.gpu  # as the interpreter's own cast to FP8 rounds wrongly
@pytest.mark.parametrize(("T", "N", "K"), [(1024, 512, 1536), (700, 960, 576)])
def test_the_gradients_are_within_the_rounding_of_fp8(T, N, K):
    d_out = output_gradient(T, N) * 2.0**-24
    x = draw(T, K)
    weight = draw(N, K, dtype=torch.float32)
    gradient = fp8_backward.OutputGradient(d_out)
    found = (gradient.of_input(weight), gradient.of_weight(x))
    assert [one.dtype for one in found] == [DTYPE, torch.float32]
    exact = (d_out.float() @ weight, d_out.float().T @ x.float())
    for one, expected in zip(found, exact, strict=True):
        assert ((one - expected).norm(dim=1) / expected.norm(dim=1)).max() < 2**-4


@pytest.mark.parametrize(
    ("T", "N", "K"), [(70, 200, 300), on_a_gpu(2304, 4096, 2560), on_a_gpu(16384, 6144, 4096)]
)
def test_some_rows_or_columns_of_a_weight_have_the_whole_ones_gradients(T, N, K):
    d_out, x, weight = output_gradient(T, N), draw(T, K), draw(N, K)
    whole = fp8_backward.OutputGradient(d_out)
    d_x, d_weight = whole.of_input(weight), whole.of_weight(x)
    assert torch.cosine_similarity(d_x.float(), d_out.float() @ weight.float()).min() > 0.9
    assert torch.cosine_similarity(d_weight, d_out.float().T @ x.float()).min() > 0.9
    for part in (slice(70, 190), slice(N // 2, N)):
        shard = fp8_backward.OutputGradient(d_out[:, part])
        assert torch.equal(shard.of_weight(x), d_weight[part])
        assert torch.equal(whole.of_input(weight, part), d_x[:, part])
    assert torch.equal(whole.of_input(weight[:, 128:256]), d_x[:, 128:256])


def gradients(tp, weight, x, d_out, totals, gathers):
    """Those of the whole input and the whole weight, from a layer that is sharded over `tp`."""
    kernels = replace(get_kernels("triton", in_fp8=True), dtype=DTYPE)
    shards = [ShardSpec.split(total, tp) for total in totals]
    layer = Linear(x.shape[1], shards, False, kernels, tp)
    layer.weight = torch.nn.Parameter(layer.outputs.own(weight.T).T.contiguous())
    layer.fp8["weight"] = quantize_weight(layer.weight.detach(), shards, tp)
    x = x.clone().requires_grad_()
    if gathers:
        layer.between_gathers(ColumnShards.even(tp, x.shape[1]).own(x)).backward(d_out)
    else:
        layer(x).backward(layer.outputs.own(d_out))
    return x.grad, layer.outputs.all_rows(layer.weight.grad)


@pytest.mark.processes
def test_a_layer_on_two_ranks_has_one_ranks_gradients(monkeypatch):
    if distributed.SIZE == 1:
        name = test_a_layer_on_two_ranks_has_one_ranks_gradients.__name__
        distributed.torchrun(2, "-m", "processes", f"{__file__}::{name}")
        return
    monkeypatch.setattr(fp8_backward, "is_faster", lambda *_: True)
    torch.manual_seed(0)
    # A rank's half of 256 inputs is a block of the weight, and its half of 320 is not.
    cases = [(40, 256, [144, 48], False), (40, 320, [192], True)]
    if distributed.GPUS:
        cases += [(2304, 2560, [4096, 1024, 1024], False), (2304, 2432, [2560], True)]
    for T, K, totals, gathers in cases:
        N = sum(totals)
        inputs = (draw(N, K, dtype=torch.float32), draw(T, K), output_gradient(T, N))
        alone, sharded = (
            gradients(tp, *inputs, totals, gathers) for tp in (RankGroup(), distributed.WORLD)
        )
        assert all(map(torch.equal, alone, sharded)), (K, totals)

"""FP8: the format, the kernels, the roles' agreement, and Hugging Face's folders."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations import finegrained_fp8

import rlmesh
from rlmesh.errors import ConfigError
from rlmesh.kernels import fp8
from rlmesh.kernels.quantize import (
    Quantized,
    dequantize,
    dequantize_fused,
    quantize,
    quantize_blocks,
    quantize_torch,
)
from rlmesh.kernels.registry import KERNELS, get_kernels
from rlmesh.models.decoder import Decoder
from rlmesh.models.families import read_spec
from rlmesh.models.fp8 import inference_state_dict, quantize_weight
from rlmesh.models.hf.export import ExportOptions, export
from rlmesh.models.hf.weights import check_weights
from rlmesh.run.plan import make_plan
from rlmesh.trainer.packing import pack
from rlmesh.trainer.reference import Reference
from rlmesh.types import Sampling
from rlmesh.weights.flat_buffer import FlatIndex
from scripts.random_models import SHAPES, save_model
from scripts.small_run import shrunk
from tests import tiny
from tests.test_kernels import DEVICE, DTYPE, randn

needs_tensor_cores = pytest.mark.skipif(not fp8.has_tensor_cores(), reason="this card has no FP8")


def awkward(rows, columns, seed=0):
    """Magnitudes over E4M3's whole range and below, an outlier, and a block of zeros."""
    torch.manual_seed(seed)
    x = randn(rows, columns) * 2.0 ** torch.randint(-14, 3, (rows, columns), device=DEVICE)
    x[0, :128] = 0
    x[-1, -1] = -30_000
    return x.to(DTYPE)


def assert_same(found, expected):
    assert torch.equal(found.values.float(), expected.values.float())
    assert torch.equal(found.scales, expected.scales)


def exactly(x):
    scales = x.scales.double().repeat_interleave(128, -1)[..., : x.values.shape[-1]]
    return x.values.double() * scales


def test_a_block_is_scaled_by_its_largest_magnitude_over_448():
    weight = torch.zeros(130, 200)
    weight[5, :4] = torch.tensor([-896, 2, 34, 38])
    weight[129, 199] = 7
    values, scales = quantize_weight(weight)
    assert values[5, :4].float().tolist() == [-448, 1, 16, 20]  # 17 and 19 are ties, and go to even
    assert (scales[:128, 0] == 2).all()
    assert (scales[128:, 1] == 7 / 448).all()
    assert (scales > 0).all()
    assert values.float().count_nonzero() == 5


def test_every_finite_value_is_read_as_torch_reads_it():
    values = torch.tensor([n for n in range(256) if n % 128 != 127], dtype=torch.uint8)
    values = values.view(torch.float8_e4m3fn)[None]
    assert torch.equal(
        dequantize(Quantized(values, torch.ones(1, 2)), torch.float32), values.float()
    )


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 99))
def test_quantising_what_was_read_back_changes_nothing(rows, columns, seed):
    once = quantize_weight(awkward(rows, columns, seed))
    assert_same(quantize_weight(dequantize(once, torch.bfloat16)), once)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_stays_so(bad):
    x = torch.tensor([[1.0, bad]])
    assert not dequantize(quantize_torch(x), torch.bfloat16)[0, 1].isfinite()


@needs_tensor_cores
@pytest.mark.parametrize("K", [24, 128, 576, 1100])
def test_the_kernels_quantise_as_torch_does_alone_or_fused(K):
    x = awkward(3, K)
    assert_same(quantize(x), quantize_torch(x))
    for kernels in (KERNELS["triton"], KERNELS["torch-fp32"]):
        fp8_out = Quantized.empty(x.shape, DEVICE)
        normed, _ = kernels.add_rms_norm(x, randn(3, K).float(), randn(K), 1e-6, fp8_out)
        assert_same(fp8_out, quantize_torch(normed))
        activated = kernels.swiglu(randn(3, 2 * K), fp8_out)
        assert_same(fp8_out, quantize_torch(activated))


@needs_tensor_cores
def test_quantising_in_the_norms_and_activations_changes_no_bit_of_a_model(model_folder):
    folder = model_folder("qwen3-moe-mixed")
    # Without rows of padding, which would take the interpreter minutes.
    fused = replace(get_kernels("triton", in_fp8=True), dtype=DTYPE, row_multiple=lambda _: 1)
    separate = replace(fused, fp8_tensor_cores=False)  # the same matmuls, which now quantise
    trajectory = tiny.trajectory(tiny.random_tokens(3), [1, 2])
    outputs = []
    for kernels in (fused, separate):
        model = tiny.decoder(folder, DEVICE, kernels=kernels, fp8=True)
        batch, _ = pack([trajectory], model)
        outputs.append(model(batch))
    assert torch.equal(*outputs)


@needs_tensor_cores
def test_the_kernel_for_whole_blocks_quantises_weights_as_torch_does():
    weights = awkward(512, 200).bfloat16().view(2, 256, 200)
    quantize_blocks(weights, found := Quantized.empty(weights.shape, DEVICE))
    assert_same(found, quantize_weight(weights))


@needs_tensor_cores
@pytest.mark.parametrize(
    ("M", "N", "K"),
    [(1, 40, 24), (70, 200, 576), pytest.param(600, 150, 300, marks=pytest.mark.slow)],
)
def test_the_matmuls_give_the_product_of_the_quantised_numbers(M, N, K):
    x = awkward(M, K) / 64
    weight = quantize_weight(awkward(N, K, 1) / 1024)
    bias = randn(N)
    expected = exactly(quantize_torch(x)) @ exactly(weight).T + bias
    for product in (fp8.matmul, KERNELS["triton"].fp8_matmul, KERNELS["torch-fp64"].fp8_matmul):
        errors = (product(x, weight, bias) - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < 2 * torch.finfo(DTYPE).eps
    assert torch.equal(
        fp8.matmul(x, replace(weight, rows_per_scale=128), bias), fp8.matmul(x, weight, bias)
    )


@needs_tensor_cores
@pytest.mark.parametrize("counts", [[0, 3, 0, 17, 1], [150, 0, 129]])
def test_the_grouped_matmul_has_each_experts_own_bits(counts):
    ends = torch.tensor(counts, dtype=torch.int32, device=DEVICE).cumsum(0, dtype=torch.int32)
    x = randn(sum(counts), 200)
    weights = quantize_weight(randn(len(counts), 140, 200))
    found = fp8.grouped_matmul(x, weights, ends).split(counts)
    for expert, rows in enumerate(x.split(counts)):
        if len(rows):
            alone = fp8.matmul(rows, Quantized(*(part[expert] for part in weights)), None)
            assert torch.equal(found[expert], alone)


@pytest.mark.gpu
@needs_tensor_cores
def test_a_row_has_the_same_bits_in_any_batch_and_shard():
    x = randn(2000, 1024)
    weight = quantize_weight(randn(640, 1024))
    assert fp8._cublas_agrees(1792, 640, 1024, DTYPE, DEVICE)
    together = fp8.matmul(x, replace(weight, rows_per_scale=128), None)
    for rows, columns in [(1, 640), (17, 40), (64, 320), (300, 640)]:
        shard = Quantized(*(part[:columns] for part in weight))
        assert torch.equal(
            fp8.matmul(x[5 : 5 + rows], shard, None), together[5 : 5 + rows, :columns]
        )


@pytest.mark.parametrize("name", ["qwen3", "granite-moe"])
def test_all_roles_agree_and_the_gradient_is_near_that_of_bf16(model_folder, device, name):
    folder = model_folder(name)
    requests = tiny.group(tiny.random_tokens(70), 4, 12)
    frozen = tiny.decoder(folder, device, fp8=True)
    batch = tiny.trajectories(requests, tiny.generator(frozen).generate(requests))
    sampled = [tiny.sampled_logprobs(trajectory) for trajectory in batch]
    ours, plain = (tiny.trainer(folder, device, kl=0.1, fp8=fp8) for fp8 in (True, False))
    reference = Reference(frozen, 100).score(batch, 1.0)
    result = tiny.backward(ours, batch, reference, Sampling())
    assert tiny.same_bits(result.trainer_logprobs, sampled)
    assert result.kl == 0.0
    assert not tiny.same_bits(
        tiny.backward(plain, batch, reference, Sampling()).trainer_logprobs, sampled
    )
    first, second = (
        torch.cat([p.grad.flatten() for p in t.decoder.parameters()]) for t in (ours, plain)
    )
    assert torch.cosine_similarity(first, second, 0) > 0.9
    kinds = {
        name.split(".")[-2]: shard.tensor.dtype
        for name, shard in inference_state_dict(frozen).items()
        if name.endswith("weight")
    }
    assert {kind for kind, dtype in kinds.items() if dtype != torch.bfloat16} == {
        kind for kind in kinds if kind.endswith(("_proj", "_linear"))
    }


def test_qwen3_8b_is_held_and_sent_in_three_fifths_of_the_bytes(tmp_path):
    transformers.AutoConfig.for_model(**SHAPES["Qwen/Qwen3-8B"]).save_pretrained(tmp_path)
    spec = read_spec(tmp_path, tiny.NUM_TOKEN_IDS)
    models = (Decoder(replace(spec, fp8=fp8), KERNELS["triton"]) for fp8 in (True, False))
    small, large = (2 * FlatIndex.of(inference_state_dict(model)).size for model in models)
    assert (large, round(small / large, 3)) == (2 * 8_190_735_360, 0.589)


def exported(folder, out, in_fp8=True):
    export(tiny.decoder(folder, trainable=True), out, ExportOptions(in_fp8=in_fp8))
    return out


@pytest.mark.parametrize("name", ["qwen2", "qwen3-moe-mixed", "granite-moe", "phi3"])
def test_an_fp8_export_opens_as_the_very_weights_that_were_served(model_folder, tmp_path, name):
    folder = exported(model_folder(name), tmp_path / "fp8")
    check_weights(Decoder(tiny.spec_of(folder), KERNELS["torch-fp32"]))
    again = exported(folder, tmp_path / "bf16", in_fp8=False)
    assert "quantization_config" not in json.loads((again / "config.json").read_text())
    expected = inference_state_dict(tiny.decoder(model_folder(name), fp8=True))
    for source in (folder, again):
        for key, shard in inference_state_dict(tiny.decoder(source, fp8=True)).items():
            assert torch.equal(shard.tensor.float(), expected[key].tensor.float()), key

    # transformers' kernels read sizes that are no multiple of 128 so, which its CPU loader cannot.
    stored, plain = (load_file(f / "model.safetensors") for f in (folder, again))
    for key in (key for key in plain if f"{key}_scale_inv" in stored):
        theirs = finegrained_fp8._dequantize_fp8_weight(
            stored[key], stored[f"{key}_scale_inv"], [128, 128], torch.float32
        )
        assert torch.equal(theirs.bfloat16(), plain[key])


@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe"])
def test_transformers_loads_an_fp8_export_with_the_weights_that_rlmesh_does(tmp_path, name):
    shape = tiny.MODELS[name] | {"hidden_size": 256, "intermediate_size": 384}
    folder = exported(save_model(tmp_path / "source", shape), tmp_path / "fp8")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["dequantize"] = True  # as it does by itself without a GPU
    (folder / "config.json").write_text(json.dumps(config))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    plain = AutoModelForCausalLM.from_pretrained(exported(folder, tmp_path / "bf16", in_fp8=False))
    for key, weight in plain.state_dict().items():
        assert torch.equal(model.state_dict()[key], weight), key


def test_an_export_that_transformers_cannot_load_on_a_cpu_is_warned_of(model_folder, capsys):
    config = shrunk(rlmesh.Config(model="", task=None, export_precision="fp8"), model_folder())
    make_plan(config, dry_run=True)
    assert "160 is no multiple" in " ".join("".join(capsys.readouterr()).split())


def test_fp8_values_without_their_scales_are_refused(model_folder, tmp_path):
    file = Path(exported(model_folder(), tmp_path / "fp8"), "model.safetensors")
    tensors = load_file(file)
    tensors["model.layers.0.mlp.up_proj.weight_scale_inv"] = torch.ones(1)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file.with_name("new"))
    file.with_name("new").replace(file)
    with pytest.raises(ConfigError, match=r"up_proj.weight_scale_inv: floats \[2, 1\]"):
        check_weights(Decoder(tiny.spec_of(file.parent), KERNELS["torch-fp32"]))


@needs_tensor_cores
def test_dequantizing_in_one_launch_gives_the_same_bits():
    weight = quantize_torch(randn(40, 200))
    assert torch.equal(dequantize_fused(weight, DTYPE), dequantize(weight, DTYPE))

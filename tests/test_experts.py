"""Routers, the experts' kernels, and the forms in which a folder may store experts."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rlmesh import Config, ConfigError
from rlmesh.kernels import fp8
from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import KERNELS
from rlmesh.kernels.router import Routing
from rlmesh.models.decoder import Decoder
from rlmesh.models.families import read_spec
from rlmesh.models.fp8 import quantize_weight
from rlmesh.models.hf.export import export
from rlmesh.models.hf.weights import check_weights, fingerprint
from rlmesh.models.layers.experts import Experts, ExpertsSpec
from rlmesh.parallel.sharding import Ranks
from rlmesh.run.plan import make_plan
from rlmesh.types import Sampling
from scripts.random_models import save_model
from scripts.small_run import shrunk
from tests import family_shapes, tiny
from tests.test_kernels import DEVICE, ORACLE, TRITON, assert_equal_to_rounding, randn
from tests.test_qwen3_5 import assert_loads_and_exports_whole

SOFTMAX = Routing(experts_per_token=3)
SIGMOID = Routing(experts_per_token=3, scoring="sigmoid", scale=2.5)
IN_GROUPS = replace(SIGMOID, num_groups=5, groups_per_token=2)
ROUTINGS = [
    SOFTMAX,
    replace(SOFTMAX, normalize=False, scale=1.5),
    SIGMOID,
    IN_GROUPS,
    replace(IN_GROUPS, normalize=False),
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_fused_router_matches_torch(routing):
    logits = randn(9, 30, dtype=torch.float32)
    bias = 0.2 * randn(30, dtype=torch.float32)
    d_weights = randn(9, 3, dtype=torch.float32)
    results = []
    for kernels in (TRITON, ORACLE):
        leaf = logits.clone().requires_grad_()
        weights, expert_ids = kernels.route(leaf, routing, bias)
        [d_logits] = torch.autograd.grad(weights, leaf, d_weights.to(weights.dtype))
        results.append((weights.float(), expert_ids, d_logits))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kernels", [TRITON, KERNELS["torch-fp32"]])
@pytest.mark.parametrize("routing", ROUTINGS[1::2])
def test_a_tokens_route_does_not_depend_on_its_batch(kernels, routing):
    x = randn(37, 72)
    weight = 0.1 * randn(30, 72)
    bias = 0.2 * randn(30, dtype=torch.float32)
    logits = kernels.unrounded_matmul(x, weight, weight[:, 0].contiguous())
    expected = x.double() @ weight.double().T + weight[:, 0]
    torch.testing.assert_close(logits, expected.float())
    weights, expert_ids = kernels.route(logits, routing, bias)
    for rows in (slice(36, 37), slice(3, 8)):
        if DEVICE.type == "cuda" or kernels is not TRITON:  # the interpreter adds in its own order
            alone = kernels.unrounded_matmul(x[rows], weight, weight[:, 0].contiguous())
            assert torch.equal(alone, logits[rows])
        own_weights, own_ids = kernels.route(logits[rows].clone(), routing, bias)
        assert torch.equal(own_weights, weights[rows])
        assert torch.equal(own_ids, expert_ids[rows])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy meets NaN
@pytest.mark.parametrize("kernels", [TRITON, ORACLE])
@pytest.mark.parametrize("routing", [SOFTMAX, IN_GROUPS])
def test_ties_go_to_the_lower_expert_and_garbage_gets_distinct_ones(kernels, routing):
    values = torch.tensor([0.0, torch.nan, torch.inf, -torch.inf], device=DEVICE)
    logits = values[:, None].repeat(1, 30)
    _, expert_ids = kernels.route(logits, routing, torch.zeros(30, device=DEVICE))
    assert expert_ids.tolist() == [[0, 1, 2]] * 4


@pytest.mark.parametrize("kernels", [TRITON, ORACLE])
def test_the_bias_and_the_groups_choose_experts_but_do_not_weight_them(kernels):
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.2, 0.5, 0.4]], device=DEVICE)
    bias = torch.tensor([0, 0, 0, 0.5, 0, 0], device=DEVICE)
    routing = replace(IN_GROUPS, experts_per_token=2, num_groups=3, groups_per_token=1)
    weights, expert_ids = kernels.route(scores.logit(), routing, bias)
    assert expert_ids.tolist() == [[3, 2]]
    assert weights[0].tolist() == pytest.approx([2.5 * 0.25, 2.5 * 0.75])


def test_the_gradients_of_a_combination_match_torch():
    x = randn(17, 1100)  # two rows are padding
    token_rows = torch.randperm(17, device=DEVICE)[:15].view(5, 3)
    inputs = (randn(5, 1100), x, token_rows, randn(5, 3, dtype=torch.float32))
    pairs = zip(TRITON.combine_backward(*inputs), ORACLE.combine_backward(*inputs), strict=True)
    for actual, expected in pairs:
        assert_equal_to_rounding(actual, expected)


@pytest.mark.parametrize(
    ("counts", "N", "K"),
    [
        ([2, 0, 5], 140, 72),
        ([70, 0, 5], 140, 72),
        pytest.param([17, 0, 70], 5760, 2880, marks=pytest.mark.gpu),
        pytest.param([1100, 0, 130], 2880, 2880, marks=pytest.mark.gpu),
    ],
)
def test_each_expert_adds_its_own_bias_and_accumulates_its_own_gradient(counts, N, K):
    ends = torch.tensor(counts, device=DEVICE).cumsum(0, dtype=torch.int32)
    x = randn(sum(counts), K)
    weights = randn(3, N, K)
    biases = 10 * randn(3, N)
    quantized = quantize_weight(weights)
    outputs = TRITON.grouped_matmul(x, weights, ends, biases).split(counts)
    for expert in (0, 2):
        rows = x.split(counts)[expert]
        expected = TRITON.matmul(rows, weights[expert], biases[expert])
        assert_equal_to_rounding(outputs[expert], expected)
        if DEVICE.type == "cuda":  # the interpreter adds in its own order
            assert torch.equal(outputs[expert], expected)
        if fp8.has_tensor_cores():
            own = Quantized(quantized.values[expert], quantized.scales[expert])
            in_fp8 = fp8.grouped_matmul(x, quantized, ends, None, biases).split(counts)[expert]
            assert torch.equal(in_fp8, fp8.matmul(rows, own, biases[expert]))

    d_out = randn(len(x), N)
    total = randn(3, N, K, dtype=torch.float32)
    expected = total + TRITON.grouped_weight_grad(d_out, x, ends)
    TRITON.grouped_weight_grad(d_out, x, ends, total)
    assert torch.equal(total, expected)


def rewritten(source, folder, tensors, **config_changes):
    """A copy of a model's folder, with these tensors."""
    shutil.copytree(source, folder)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder


def checked_export(folder, target, model=None):
    check_weights(Decoder(tiny.spec_of(folder), KERNELS["torch-fp32"]))
    export(model or tiny.decoder(folder, trainable=True), target)
    return load_file(target / "model.safetensors")


def samples_of(folder, device=tiny.CPU, **options):
    requests = tiny.group(tiny.random_tokens(9), 2, 3)
    return requests, tiny.generator(tiny.decoder(folder, device, **options)).generate(requests)


def same_samples(first, second, **options):
    logprobs = [[s.logprobs for s in samples_of(f, **options)[1]] for f in (first, second)]
    return tiny.same_bits(*logprobs)


def test_stacked_experts_give_the_same_model_and_are_exported_stacked(model_folder, tmp_path):
    source = model_folder("glm4-moe")
    tensors = tiny.in_transformers(source, torch.bfloat16).state_dict()
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors
    stacked = rewritten(source, tmp_path / "stacked", tensors)
    assert same_samples(source, stacked)
    exported = checked_export(stacked, tmp_path / "model")
    assert exported.keys() == tensors.keys()
    assert all(torch.equal(exported[name], tensors[name]) for name in tensors)


def test_training_keeps_the_routers_fp32_bias_and_the_mtp_layer(model_folder, tmp_path):
    source = model_folder("glm4-moe")
    tensors = load_file(source / "model.safetensors")
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    mtp = ["model.layers.2.eh_proj.weight", "model.layers.2.mlp.experts.0.up_proj.weight"]
    tensors |= {name: torch.randn(8, 8).bfloat16() for name in mtp}
    folder = rewritten(source, tmp_path / "source", tensors)
    trainer = tiny.trainer(folder)
    tiny.backward(trainer, tiny.trajectories(*samples_of(folder)), None, Sampling())
    tiny.apply(trainer)
    exported = checked_export(folder, tmp_path / "model", trainer.decoder)
    assert exported.keys() == tensors.keys()
    assert not torch.equal(tensors[bias], tensors[bias].bfloat16())
    assert all(torch.equal(exported[name], tensors[name]) for name in [bias, *mtp])
    router = "model.layers.1.mlp.gate.weight"
    assert not torch.equal(exported[router], tensors[router])


@pytest.fixture(scope="module")
def mxfp4(model_folder, tmp_path_factory):
    """A folder with random MXFP4 experts, and its tensors as transformers unpacks them."""
    source = model_folder("gpt-oss")
    unpacked = load_file(source / "model.safetensors")
    packed = dict(unpacked)
    rng = torch.Generator().manual_seed(0)
    for name in [name for name in unpacked if name.endswith("_proj")]:
        num_experts, num_inputs, num_outputs = packed.pop(name).shape
        shape = (num_experts, num_outputs, num_inputs // 32)
        blocks = torch.randint(256, (*shape, 16), generator=rng, dtype=torch.uint8)
        scales = torch.randint(119, 124, shape, generator=rng, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(blocks, scales)
    folder = tmp_path_factory.mktemp("mxfp4") / "source"
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    rewritten(source, folder, packed, quantization_config=quantization)
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"]  # the published config has none
    (folder / "config.json").write_text(json.dumps(config))
    return folder, unpacked


def test_mxfp4_experts_load_as_transformers_unpacks_them_and_export_as_bf16(
    mxfp4, device, tmp_path
):
    folder, unpacked = mxfp4
    exported = checked_export(folder, tmp_path / "model", tiny.decoder(folder, device, True))
    assert exported.keys() == unpacked.keys()
    assert all(torch.equal(exported[name], unpacked[name]) for name in unpacked)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "model")
    assert config.dtype == torch.bfloat16
    assert not hasattr(config, "quantization_config")
    assert fingerprint(folder) != fingerprint(tmp_path / "model")
    assert same_samples(folder, tmp_path / "model", device=device, fp8=True)


def test_an_fp8_export_of_biased_experts_is_refused(model_folder):
    config = shrunk(Config(model="", task=None, export_precision="fp8"), model_folder("gpt-oss"))
    with pytest.raises(ConfigError, match="export_precision='fp8' is not supported for experts"):
        make_plan(config, dry_run=True)


def test_mxfp4_without_its_scales_is_refused_by_name(mxfp4, tmp_path):
    tensors = load_file(mxfp4[0] / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    folder = rewritten(mxfp4[0], tmp_path / "damaged", tensors)
    with pytest.raises(ConfigError, match=r"needs .*1\.mlp\.experts\.down_proj_scales: uint8"):
        check_weights(Decoder(tiny.spec_of(folder), KERNELS["torch-fp32"]))


@pytest.mark.parametrize(
    "change",
    [{"n_group": 5}, {"topk_group": 5}, {"quantization_config": {"quant_method": "mxfp4"}}],
)
def test_a_config_that_the_experts_cannot_follow_is_refused(model_folder, tmp_path, change):
    folder = rewritten(model_folder("glm4-moe"), tmp_path / "model", {}, **change)
    with pytest.raises(ConfigError, match=f"{next(iter(change))}=.* is not supported"):
        read_spec(folder, tiny.NUM_TOKEN_IDS)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(
    "change", [{"n_shared_experts": 0}, {"first_k_dense_replace": 2, "n_group": 5}]
)
def test_a_model_needs_neither_shared_experts_nor_routing_that_it_never_uses(tmp_path, change):
    folder = save_model(tmp_path / "source", family_shapes.SHAPES["glm4-moe"] | change)
    assert_loads_and_exports_whole(
        folder, tiny.in_transformers(folder, torch.float32), tmp_path / "export"
    )
    assert fingerprint(tmp_path / "export") == fingerprint(folder)


def test_the_experts_adapters_give_the_same_in_triton_and_in_torch():
    spec = ExpertsSpec(hidden_size=64, intermediate_size=48, num_experts=4)
    x = randn(9, 64)
    expert_ids = torch.tensor([[0, 3], [3, 1], [1, 0]] * 3, device=DEVICE)
    experts = Experts(spec, TRITON, Ranks())
    experts.add_adapters([3, 5], 0.5)  # ranks that fill no tile
    experts.to(DEVICE)
    for parameter in experts.parameters():
        parameter.data = randn(*parameter.shape, dtype=torch.float32) / 4
    adapters = [*experts.lora_a.values(), *experts.lora_b.values()]
    results = []
    for experts.kernels in (TRITON, KERNELS["torch-fp32"]):
        out, _ = experts(x, expert_ids)
        results.append([out, *torch.autograd.grad(out.float().square().sum(), adapters)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()

"""Qwen3.5's folders in the forms that users have them, and the configs that are refused."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlmesh import Config, Task
from rlmesh.errors import ConfigError
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.families import read_spec
from rlmesh.models.hf.export import export
from rlmesh.models.hf.weights import check_weights, fingerprint, load_weights
from rlmesh.models.parallel_sizes import possible_tp
from rlmesh.run.plan import make_plan
from rlmesh.trainer.scoring import score
from rlmesh.types import Sampling
from scripts.random_models import (
    SHAPES,
    SMALL_QWEN3_5,
    SMALL_QWEN3_5_TEXT,
    save_model,
    save_tokenizer,
)
from tests import family_shapes, tiny
from tests.test_dense_families import no_reward

FP32 = replace(KERNELS["torch-fp32"], dtype=torch.float32)
TOKENS = tiny.random_tokens(12)


@pytest.fixture(scope="module")
def with_experts(tmp_path_factory):
    text = family_shapes.SHAPES["qwen3.5-moe-text"]
    shape = SMALL_QWEN3_5 | {"model_type": "qwen3_5_moe", "text_config": text}
    return save_model(tmp_path_factory.mktemp("qwen3.5-moe"), shape)


@torch.no_grad()
def assert_loads_and_exports_whole(folder, model, out):
    check_weights(Decoder(tiny.spec_of(folder), FP32))
    decoder = tiny.decoder(folder, trainable=True, kernels=FP32)
    ours = score(decoder, [tiny.trajectory(TOKENS, range(1, 12))], Sampling()).logprobs
    logits = model.float()(input_ids=torch.tensor([TOKENS])).logits[0, :-1]
    theirs = logits[:, : decoder.spec.num_token_ids].log_softmax(1)[range(11), TOKENS[1:]]
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    export(decoder, out)
    source = load_file(folder / "model.safetensors")
    exported = load_file(out / "model.safetensors")
    assert exported.keys() == source.keys()
    assert all(torch.equal(exported[name].float(), source[name].float()) for name in source)


def test_the_published_form_has_stacked_experts_and_keeps_its_mtp_head(with_experts, tmp_path):
    folder = shutil.copytree(with_experts, tmp_path / "published")
    model = tiny.in_transformers(folder, torch.bfloat16)
    tensors = {name: weight.detach() for name, weight in model.named_parameters()}
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    tensors |= {name: x.float() for name, x in tensors.items() if name.endswith("A_log")}
    tensors["mtp.fc.weight"] = torch.randn(96, 192).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    assert_loads_and_exports_whole(folder, model, tmp_path / "export")


def test_a_text_model_that_was_taken_from_a_vision_model_loads(with_experts, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(with_experts)
    model.save_pretrained(tmp_path / "text")
    save_tokenizer(tmp_path / "text")
    assert_loads_and_exports_whole(tmp_path / "text", model, tmp_path / "export")


def test_a_vision_model_without_its_processor_takes_text_and_keeps_its_tower(
    with_experts, tmp_path
):
    folder = tmp_path / "model"
    tiny.in_transformers(with_experts, torch.bfloat16).save_pretrained(folder)
    save_tokenizer(folder)

    def plan(row):
        config = Config(model=str(folder), task=Task([row], no_reward), device="cpu")
        config.rollout.max_tokens = 8
        return make_plan(config)

    spec = plan({"prompt": "Hello"}).placement.spec
    export(load_weights(Decoder(spec, FP32).allocate(tiny.CPU, 16)), tmp_path / "export")
    assert fingerprint(tmp_path / "export") == spec.fingerprint
    with pytest.raises(ConfigError, match=r"has an image, and .* without its processor_config"):
        plan({"prompt": "What is this?", "image": "cat.png"})


def spec_of_config(folder, shape):
    transformers.AutoConfig.for_model(**shape).save_pretrained(folder)
    return read_spec(folder, 1000)


def test_the_4b_model_has_a_state_of_48_mib_and_any_tp_up_to_its_key_heads(tmp_path):
    spec = spec_of_config(tmp_path, SHAPES["Qwen/Qwen3.5-4B"])
    assert possible_tp(spec) == [1, 2, 4, 8, 16]
    caches = Decoder(replace(spec, vision=None), KERNELS["triton"]).cache_specs()
    assert [cache.shapes[:2] for cache in caches].count(((3, 8192), (32, 128, 128))) == 24


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("linear_num_key_heads", 3),
        ("linear_conv_kernel_dim", 1),
        ("linear_key_head_dim", 24),  # only the portable kernels take it
        ("layer_types", ["linear_attention", "sliding_attention"]),
        ("output_gate_type", "sigmoid"),
        ("attn_output_gate", False),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, key, value):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_QWEN3_5_TEXT | {key: value}))
    with pytest.raises(ConfigError, match=key):
        Decoder(read_spec(tmp_path, 259), KERNELS["triton"])

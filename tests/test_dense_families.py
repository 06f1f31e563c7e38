"""What is particular to the configs and folders of Mistral, Phi, OLMo and Gemma."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import rlmesh
from rlmesh import ConfigError
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.families import read_spec
from rlmesh.models.hf.export import ExportOptions, export
from rlmesh.models.hf.weights import check_weights, fingerprint, load_weights
from rlmesh.models.state_dict import sharded_state_dict
from rlmesh.run.plan import make_plan
from rlmesh.trainer.scoring import score
from rlmesh.types import Sampling
from scripts.random_models import SHAPES
from tests import test_accuracy, tiny

FP32 = replace(KERNELS["torch-fp32"], dtype=torch.float32)


def spec_with(model_folder, tmp_path, name, **changes):
    config = json.loads((model_folder(name) / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (tmp_path / "config.json").write_text(json.dumps(config))
    return read_spec(tmp_path, tiny.NUM_TOKEN_IDS)


def folder_with(source, target, tensors):
    shutil.copytree(source, target)
    save_file(tensors, target / "model.safetensors")
    check_weights(Decoder(tiny.spec_of(target), FP32))
    return target


@pytest.mark.parametrize("length", [256, 257])
def test_longrope_has_the_table_that_transformers_has_at_the_longest_context(model_folder, length):
    folder = model_folder("phi3")
    spec = tiny.spec_of(folder).for_context(length)
    assert spec.is_long_context == (length > 256)
    model = load_weights(Decoder(spec, FP32).allocate(tiny.CPU, length))
    batch = [tiny.trajectory(tiny.random_tokens(length), [5, 100, length - 1])]
    expected, _ = test_accuracy.from_transformers(
        folder, torch.float32, tiny.CPU, batch, Sampling()
    )
    actual = score(model, batch, Sampling()).logprobs
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "changes", "windows"),
    [
        ("mistral", {"sliding_window": None}, [0, 0]),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, [0, 40]),
        ("phi3", {"sliding_window": 47, "auto_map": {"AutoConfig": "a.Phi3Config"}}, [47, 47]),
        ("phi3", {"sliding_window": 262_144}, [0, 0]),  # longer than any context
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 9}, [9, 9]),
        ("qwen3", {"use_sliding_window": False, "sliding_window": 9}, [0, 0]),
    ],
)
def test_windows_are_read_as_transformers_reads_them(
    model_folder, tmp_path, name, changes, windows
):
    spec = spec_with(model_folder, tmp_path, name, **changes)
    assert [layer.mixer.window for layer in spec.layers] == windows


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mistral", "sliding_window", 0),
        ("phi3", "resid_pdrop", 0.1),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma4-moe", "hidden_activation", "relu"),
        ("gemma4-moe", "use_bidirectional_attention", "all"),
        ("gemma4-moe", "num_kv_shared_layers", 2),
        ("gemma4-shared-keys", "vocab_size_per_layer_input", 100),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(
    model_folder, tmp_path, name, key, value
):
    with pytest.raises(ConfigError, match=f"{key}={value!r} is not supported"):
        spec_with(model_folder, tmp_path, name, **{key: value})


@pytest.mark.parametrize(
    "name", ["google/gemma-3-4b-it", "google/gemma-4-E2B-it", "google/gemma-4-26B-A4B-it"]
)
def test_at_the_published_sizes_every_tensor_has_its_shape_in_transformers(name, tmp_path):
    config = transformers.AutoConfig.for_model(**SHAPES[name])
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    del theirs["lm_head.weight"]
    ours = sharded_state_dict(Decoder(read_spec(tmp_path, config.vocab_size), FP32))
    assert {name: shard.tensor.shape for name, shard in ours.items()} == {
        name: tensor.shape for name, tensor in theirs.items()
    }


def no_reward(completion):
    return 0.0


@pytest.mark.parametrize("name", ["gemma3", "gemma4-shared-keys"])
def test_gemma_takes_text_and_refuses_images_by_name(model_folder, name):
    def plan(row):
        task = rlmesh.Task([row], no_reward)
        config = rlmesh.Config(model=str(model_folder(name)), task=task, device="cpu")
        config.rollout.max_tokens = 8
        return make_plan(config)

    assert plan({"prompt": "Hello", "image": None}).placement.spec.fingerprint
    with pytest.raises(ConfigError, match=f"has an image, and .* text side of {name[:6]}"):
        plan({"prompt": "What is this?", "image": "cat.png"})


def test_gemma3_opens_under_the_names_that_it_has_in_memory(model_folder, tmp_path):
    source = model_folder("gemma3")
    tensors = tiny.in_transformers(source, torch.bfloat16).state_dict()
    del tensors["lm_head.weight"]
    folder = folder_with(source, tmp_path / "source", tensors)
    export(tiny.decoder(folder), tmp_path / "model")
    exported = load_file(tmp_path / "model/model.safetensors")
    torch.testing.assert_close(exported, dict(tensors), atol=0, rtol=0)


def test_gemma4s_unused_keys_and_its_towers_scalars_are_carried(model_folder, tmp_path):
    source = model_folder("gemma4-shared-keys")
    tensors = load_file(source / "model.safetensors")
    assert any(tensor.dim() == 0 for tensor in tensors.values())
    tensors["model.language_model.layers.2.self_attn.k_norm.weight"] = torch.arange(16.0)
    folder = folder_with(source, tmp_path / "source", tensors)
    export(tiny.decoder(folder), tmp_path / "model")
    assert fingerprint(tmp_path / "model") == fingerprint(folder) != fingerprint(source)


def test_an_fp8_export_says_that_the_carried_tower_is_not_quantised(model_folder, tmp_path):
    export(tiny.decoder(model_folder("gemma3")), tmp_path / "model", ExportOptions(in_fp8=True))
    config = json.loads((tmp_path / "model/config.json").read_text())
    unquantized = config["quantization_config"]["modules_to_not_convert"]
    assert any(name.startswith("vision_tower.") and name.endswith(".fc1") for name in unquantized)

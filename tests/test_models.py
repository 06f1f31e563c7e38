import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlmesh import ConfigError
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.families import read_spec
from rlmesh.models.hf.export import ExportOptions, export
from rlmesh.models.hf.weights import check_weights, fetch_weights, find_model
from tests import tiny
from tests.tiny import named_tensors


@pytest.fixture
def copy_of(model_folder, tmp_path):
    def copy(name="qwen3", **changes):
        folder = shutil.copytree(model_folder(name), tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    return copy


def check(folder):
    check_weights(Decoder(read_spec(folder, tiny.NUM_TOKEN_IDS), KERNELS["torch-fp32"]))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2"}, "model_type='gemma2'"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
        ({"hidden_act": "gelu"}, """hidden_act='gelu'.*; only "silu" or "swish" is"""),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1.*; only 0 is"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "auto_map.*; only null is"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "sliding_window=None"),
        ({"layer_types": ["chunked_attention", "full_attention"]}, "chunked_attention"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ({"hidden_size": "wide"}, "hidden_size"),
        (
            {"intermediate_size": 128},
            r"mlp.down_proj.weight is \[96, 160\], config.json says \[96, 128\]",
        ),
        ({"num_hidden_layers": 3, "layer_types": None}, "lacks 11 of the model's tensors"),
        ({"num_hidden_layers": 1, "layer_types": None}, "has no tensor model.layers.1"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings is set, but lm_head.weight differs"),
    ],
)
def test_what_the_decoder_would_get_wrong_is_refused_by_name(copy_of, changes, named):
    with pytest.raises(ConfigError, match=named):
        check(copy_of(**changes))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("glm4-moe-lite", "mlp_layer_types", ["dense"]),
        ("qwen3-moe", "decoder_sparse_step", 0),
        ("qwen3-next", "decoder_sparse_step", 0),
    ],
)
def test_a_config_must_say_which_layers_have_experts(copy_of, name, key, value):
    with pytest.raises(ConfigError, match=f"{key}=.* is not supported"):
        check(copy_of(name, **{key: value}))


@pytest.mark.parametrize(
    ("name", "key", "value", "hint"),
    [
        ("qwen3", "num_hidden_layers", 0, "at least 1"),
        ("qwen3", "num_key_value_heads", 0, "at least 1"),
        ("gpt-oss", "num_experts_per_tok", 99, "the number of experts"),
        ("qwen3-moe", "num_experts_per_tok", 0, "the number of experts"),
    ],
)
def test_an_impossible_size_is_refused(copy_of, name, key, value, hint):
    with pytest.raises(ConfigError, match=f"={value} is not supported; .*{hint}"):
        check(copy_of(name, **{key: value}))


def test_stacked_experts_are_found_in_weights_that_are_fetched_after_the_config(copy_of):
    folder = copy_of("qwen3-moe")
    model = tiny.in_transformers(folder, torch.bfloat16)
    (folder / "model.safetensors").unlink()
    spec = read_spec(folder, tiny.NUM_TOKEN_IDS)
    model.save_pretrained(folder, save_original_format=False)
    assert spec.layers[-1].mlp.stacked_names is None
    assert fetch_weights(spec, folder).layers[-1].mlp.stacked_names is not None


def test_a_model_has_num_hidden_layers_though_its_config_lists_more_mlps(copy_of):
    folder = copy_of("glm4-moe-lite", num_hidden_layers=1)
    theirs = tiny.in_transformers(folder, torch.float32).model.layers
    assert len(read_spec(folder, tiny.NUM_TOKEN_IDS).layers) == len(theirs) == 1


def test_a_config_in_the_older_style_gives_the_same_rotations(copy_of, model_folder):
    rope = dict(tiny.MODELS["llama3-rope"]["rope_parameters"])
    old = copy_of(
        "llama3-rope", rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope
    )
    assert tiny.spec_of(old).layers == tiny.spec_of(model_folder("llama3-rope")).layers


def test_damaged_or_missing_weight_files_are_named(copy_of):
    sharded = copy_of("qwen2")
    check(sharded)
    shard = sorted(sharded.glob("model-*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ConfigError, match=shard.name):
        check(sharded)
    pickled = copy_of("llama")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="no other format is read"):
        check(pickled)


def test_integer_weights_are_refused(copy_of):
    file = copy_of() / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(file).items()}, file)
    with pytest.raises(ConfigError, match="is I8"):
        check(file.parent)


def test_a_path_that_is_no_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(ConfigError, match="is not a folder"):
        find_model(str(tmp_path / "missing"), with_weights=False)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_transformers_loads_the_export_with_every_tensor_changed(model_folder, tmp_path, name):
    model = tiny.decoder(model_folder(name), trainable=True)
    export(model, tmp_path / "model")
    for tensor in named_tensors(model).values():
        tensor += 0.1
    export(model, tmp_path / "model", ExportOptions("{{ messages[0].content }}"))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]

    loaded, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(report.values())
    theirs = tiny.as_saved(loaded, dict(loaded.named_parameters()))
    ours = named_tensors(model)
    assert theirs.keys() == ours.keys()
    assert all(torch.equal(theirs[key], ours[key].bfloat16()) for key in ours)
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "model").chat_template
        == "{{ messages[0].content }}"
    )


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_an_export_stops_where_the_run_ended_its_turns(
    model_folder, tmp_path, has_generation_config
):
    source = shutil.copytree(model_folder(), tmp_path / "source")
    if not has_generation_config:
        (source / "generation_config.json").unlink()
    export(
        tiny.decoder(source, trainable=True),
        tmp_path / "model",
        ExportOptions(end_tokens=(257, 258)),
    )
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert loaded.generation_config.eos_token_id == [257, 258]

"""A PEFT adapter folder as `model`."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch

import rlmesh
from rlmesh import ConfigError, RunError
from rlmesh.config.schema import TrainerConfig
from rlmesh.models.hf.export import export
from rlmesh.run.identity import model_identity
from rlmesh.run.plan import make_session_plan
from tests import runs, tiny
from tests.test_lora import in_fp32, our_logprobs, their_logprobs


def save_adapter(base, folder, seed=0, **options):
    """Have PEFT save random adapters, and return its model."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 3, "init_lora_weights": False} | options)
    model = peft.get_peft_model(tiny.in_transformers(base, torch.float32), config)
    model.save_pretrained(folder)
    return model.eval()


def edit_config(folder, **options):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


def plan_of(model, **trainer):
    config = rlmesh.Config(model=model, trainer=TrainerConfig(**trainer), kernels="torch-fp32")
    return make_session_plan(config, with_reference=False)


@pytest.fixture
def adapter(model_folder, tmp_path):
    save_adapter(model_folder("llama"), tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"use_rslora": True, "lora_dropout": 0.1, "layers_to_transform": [1]}),
        ("qwen3", {"rank_pattern": {"o_proj": 8}, "alpha_pattern": {"o_proj": 6}}),
        # Here PEFT adapts the routers too, and doubles the rank of the experts' gate_up_proj.
        ("qwen3-moe-mixed", {"target_modules": "all-linear"}),
        ("gpt-oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_pefts_adapters_are_merged_or_trained_further(model_folder, tmp_path, name, options):
    folder = tmp_path / "saved"
    options = {"target_modules": ["q_proj", "v_proj", "o_proj"]} | options
    theirs = their_logprobs(save_adapter(model_folder(name), folder, **options))
    moved = np.abs(theirs - our_logprobs(in_fp32(model_folder(name)))).mean()
    further = in_fp32(folder, lora_rank=4)
    assert np.abs(our_logprobs(further) - theirs).max() < 0.01 * moved
    assert np.abs(our_logprobs(in_fp32(folder)) - theirs).mean() < 0.1 * moved

    export(further, tmp_path / "model")
    base = tiny.in_transformers(model_folder(name), torch.float32)
    again = their_logprobs(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    assert np.abs(again - theirs).mean() < 0.1 * moved


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"alpha_pattern": {"v_proj": 9}}, "alpha_pattern .* different scales"),
        (
            {"alpha_pattern": {"v_proj": 6}, "rank_pattern": {"v_proj": 8}},
            "rank_pattern .* q_proj and v_proj different ranks",
        ),
    ],
)
def test_patterns_that_lora_cannot_train_are_still_merged(
    model_folder, tmp_path, patterns, message
):
    model = save_adapter(model_folder(), tmp_path, target_modules=["q_proj", "v_proj"], **patterns)
    theirs = their_logprobs(model)
    moved = np.abs(theirs - our_logprobs(in_fp32(model_folder()))).mean()
    assert np.abs(our_logprobs(in_fp32(tmp_path)) - theirs).mean() < 0.1 * moved
    with pytest.raises(ConfigError, match=message):
        plan_of(tmp_path, lora_rank=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora=True is not supported"),
        ({"modules_to_save": ["lm_head"]}, r"modules_to_save=\['lm_head'\] is not supported"),
        ({"bias": "all"}, "bias='all' is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa' is not supported"),
        ({"peft_type": "IA3"}, "peft_type='IA3' is not supported"),
        ({"r": 0}, "has no valid r and lora_alpha"),
        ({"base_model_name_or_path": None}, "has no base_model_name_or_path"),
        ({"base_model_name_or_path": "./gone"}, "base_model_name_or_path in .* is not a folder"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(adapter, options, message):
    edit_config(adapter, **options)
    with pytest.raises(ConfigError, match=message):
        plan_of(adapter)


def test_tensors_that_do_not_fit_are_refused(model_folder, adapter, tmp_path):
    edit_config(adapter, base_model_name_or_path=str(model_folder("qwen3")))
    with pytest.raises(ConfigError, match="q_proj do not fit the base model"):
        plan_of(adapter)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(ConfigError, match=r"has no adapter_model\.safetensors"):
        plan_of(adapter)
    save_adapter(model_folder(), tmp_path / "head", target_modules=["lm_head"])
    with pytest.raises(ConfigError, match=r"has .*lm_head.*, which is not"):
        plan_of(tmp_path / "head")


def test_a_vision_towers_adapters_are_passed_over_only_if_they_add_nothing(model_folder, tmp_path):
    base = model_folder("gemma3")
    save_adapter(base, tmp_path / "zero", target_modules=["q_proj"], init_lora_weights=True)
    assert len(tiny.spec_of(tmp_path / "zero").adapter_folder.adapters) == 2
    save_adapter(base, tmp_path / "trained", target_modules=["q_proj"])
    with pytest.raises(ConfigError, match=r"has an adapter on model\.vision_tower"):
        tiny.spec_of(tmp_path / "trained")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rank": 8}, "lora_rank=8, and the adapters .* have rank 4"),
        ({"lora_alpha": 4}, "lora_alpha=4, and the adapters .* scaled as by 3"),
        ({"lora_targets": "q_proj"}, "lora_targets and the adapters .* as in layers.0.self_attn.v"),
    ],
)
def test_a_setting_that_conflicts_with_the_folder_is_refused(adapter, settings, message):
    agreeing = {"lora_rank": 4, "lora_alpha": 3, "lora_targets": ("v_proj", "q_proj")}
    assert plan_of(adapter, **agreeing).placement.spec.lora_scale == 0.75
    with pytest.raises(ConfigError, match=message):
        plan_of(adapter, **agreeing | settings)


def test_the_identity_covers_the_targets_and_the_adapters_but_not_their_path(
    model_folder, adapter, tmp_path
):
    def identity(model, **trainer):
        return model_identity(plan_of(model, **trainer))["model"]

    base = model_folder("llama")
    assert identity(base, lora_rank=4, lora_targets="all-linear") == identity(base)
    moved = shutil.copytree(adapter, tmp_path / "moved")
    assert identity(moved) == identity(adapter)
    edit_config(moved, lora_alpha=5)
    save_adapter(base, tmp_path / "other", seed=1, target_modules=["q_proj", "v_proj"])
    identities = [identity(model) for model in (base, adapter, moved, tmp_path / "other")]
    for target in ("q_proj", "0.self_attn.q_proj"):
        identities.append(identity(base, lora_rank=4, lora_targets=target))
    assert len(set(identities)) == 6


def test_adapters_that_change_under_a_run_are_noticed(model_folder, adapter):
    tiny.decoder(adapter)
    save_adapter(model_folder("llama"), adapter, seed=1, target_modules=["q_proj", "v_proj"])
    with pytest.raises(RunError, match="have changed since the run began"):
        tiny.decoder(adapter)


def test_the_adapters_chat_template_is_used_and_exported(adapter, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    (adapter / "chat_template.jinja").write_text(template)
    chat = plan_of(adapter).chat
    tokens = chat.render([{"role": "user", "content": "Hi"}], [])
    assert chat.tokenizer.decode(tokens) == "user: Hi<|end|>assistant: "
    export(tiny.decoder(adapter, lora_rank=4), tmp_path / "out/model")
    for name in ("model", "adapter"):
        assert (tmp_path / "out" / name / "chat_template.jinja").read_text() == template


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [4, 0])
def test_a_run_from_adapters_begins_with_no_kl_and_resumes_exactly(
    whole_runs, model_folder, tmp_path, lora_rank
):
    save_adapter(model_folder("qwen3-moe"), tmp_path / "start", target_modules="all-linear")
    config = runs.letters()
    config.model = tmp_path / "start"
    config.out = tmp_path / "run"
    config.checkpoint_every = 1
    config.trainer.lora_rank = lora_rank
    config.trainer.weight_decay = 0.1
    config.algorithm.entropy = 0.01
    with rlmesh.Experiment(config) as experiment:
        experiment.train()
        steps = experiment.metrics[1:]
    assert [line["logprob_gap"] for line in steps] == [0.0] * 3
    assert steps[0]["kl"] == 0.0 < steps[1]["kl"]
    weights = config.out / "model/model.safetensors"
    expected = weights.read_bytes()

    shutil.rmtree(config.out / "model")
    for step in (2, 3):
        shutil.rmtree(config.out / f"checkpoints/step-{step}")
    config.model = (tmp_path / "start").rename(tmp_path / "moved")
    with rlmesh.Experiment(config) as experiment:
        assert experiment.step == 1
        experiment.train()
    assert weights.read_bytes() == expected

    config.model = model_folder("qwen3-moe")
    with pytest.raises(ConfigError, match=r"its model is .*\+adapters:"):
        rlmesh.Experiment(config)


def test_a_teachers_adapters_are_merged_unless_they_are_the_students_own(adapter, model_folder):
    for student, rank in [(adapter, 4), (model_folder("llama"), 0)]:
        config = rlmesh.Config(model=student, kernels="torch-fp32")
        config.trainer.lora_rank, config.reference.model = 4, adapter
        teacher = make_session_plan(config, with_reference=False).placement.teacher
        assert (teacher.adapter_folder.path, teacher.before_training().lora_rank) == (adapter, rank)

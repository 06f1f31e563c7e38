"""AdamW and its schedule, against torch's and transformers'."""

import re
from itertools import chain

import pytest
import torch
import transformers

from rlmesh import Config, ConfigError
from rlmesh.algorithms.schedule import learning_rate
from rlmesh.config.flags import apply_flags
from rlmesh.config.schema import TrainerConfig
from rlmesh.config.validation import validated
from rlmesh.kernels.adamw import AdamWStep, AdamWTensors, adamw, adamw_torch
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.hf.export import export
from rlmesh.trainer import offload
from scripts.random_models import SMALL_QWEN3_VL, SMALL_SMOLVLM, save_model
from tests import family_shapes, tiny

SETTINGS = {"betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}


@pytest.mark.parametrize("kernel", [adamw, adamw_torch])
def test_a_step_is_that_of_torchs_adamw(kernel):
    torch.manual_seed(0)
    expected = torch.nn.Parameter(torch.randn(7, 5))
    optimizer = torch.optim.AdamW([expected], lr=0.1, **SETTINGS)
    weight = expected.detach().clone()
    moments = torch.zeros(2, 7, 5)
    for number in range(1, 5):
        expected.grad = torch.randn(7, 5) * 0.01
        optimizer.step()
        kernel([AdamWTensors(weight, expected.grad, *moments)], AdamWStep(number, 0.1, **SETTINGS))
    torch.testing.assert_close(weight, expected.detach())


@pytest.mark.gpu
def test_offloaded_moments_are_pinned_and_change_no_bit(monkeypatch):
    monkeypatch.setattr(offload, "_PIECE_SIZE", 1000)
    torch.manual_seed(0)
    shapes = [(300, 70), (5,), (64, 129)]
    kept = [AdamWTensors(*torch.zeros(4, *shape, device="cuda")) for shape in shapes]
    on_host = offload.zeros_on_host([(2, *shape) for shape in shapes])
    offloaded = [
        AdamWTensors(own.weight.clone(), own.grad, *moments)
        for own, moments in zip(kept, on_host, strict=True)
    ]
    for number in range(1, 4):
        for tensors in kept:
            tensors.grad.normal_()
        step = AdamWStep(number, 0.1, **SETTINGS)
        adamw(kept, step)
        offload.step_offloaded(KERNELS["triton"], offloaded, step)
    assert all(moments.is_pinned() for moments in on_host)
    for ours, expected in zip(chain(*offloaded), chain(*kept), strict=True):
        assert torch.equal(ours.cpu(), expected.cpu())


def assert_decay_as_in_transformers(trainer, folder):
    for parameter in trainer.decoder.parameters():
        parameter.data.fill_(1.0)
        parameter.grad = torch.zeros_like(parameter)
    trainer.optim_step(lr=1.0)
    export(trainer.decoder, folder)

    model = tiny.in_transformers(folder, torch.float32)
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    for name, weight in model.named_parameters():
        is_carried = trainer.decoder.vision is None and re.search("vision|multi_modal", name)
        if not is_carried:
            assert (weight == (0.5 if name in decayed else 1.0)).all(), name


@pytest.mark.parametrize("name", [*tiny.MODELS, *family_shapes.SHAPES])
def test_the_weights_that_decay_are_those_of_transformers_trainer(model_folder, tmp_path, name):
    trainer = tiny.trainer(model_folder(name), weight_decay=0.5)
    assert_decay_as_in_transformers(trainer, tmp_path / "model")


@pytest.mark.parametrize("shape", [SMALL_QWEN3_VL, SMALL_SMOLVLM])
def test_a_vision_towers_layer_norms_do_not_decay(tmp_path, shape):
    trainer = tiny.trainer(save_model(tmp_path / "base", shape), weight_decay=0.5, vision="all")
    assert_decay_as_in_transformers(trainer, tmp_path / "model")


def test_the_trainer_steps_with_its_settings(model_folder):
    trainer = tiny.trainer(model_folder(), max_grad_norm=1e9, **SETTINGS)
    weight = trainer.decoder.embed_tokens
    expected = torch.nn.Parameter(weight.detach().clone())
    optimizer = torch.optim.AdamW([expected], lr=0.1, **SETTINGS)
    torch.manual_seed(0)
    for _ in range(3):
        for parameter in trainer.decoder.parameters():
            parameter.grad = torch.randn_like(parameter) * 0.01
        expected.grad = weight.grad.clone()
        optimizer.step()
        trainer.optim_step(lr=0.1)
    torch.testing.assert_close(weight, expected)


@pytest.mark.parametrize("warmup_steps", [0, 3])
def test_the_cosine_is_transformers_but_the_warmup_starts_above_zero(warmup_steps):
    config = TrainerConfig(lr=2.0, min_lr=0.5, warmup_steps=warmup_steps, schedule="cosine")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    [factor] = transformers.get_scheduler(
        "cosine_with_min_lr", optimizer, warmup_steps, 10, {"min_lr": 0.5}
    ).lr_lambdas
    for step in range(1, 11):
        steps_done = step if step <= warmup_steps else step - 1
        assert learning_rate(config, step, last_step=10) == pytest.approx(2.0 * factor(steps_done))


@pytest.mark.parametrize("changed_lr", [0.0, 0.1])
def test_a_rate_that_was_changed_to_less_than_min_lr_does_not_rise(changed_lr):
    config = TrainerConfig(lr=changed_lr, min_lr=0.5, schedule="linear")
    assert {learning_rate(config, step, last_step=10) for step in range(1, 11)} == {changed_lr}


def test_betas_are_a_flag_of_two_numbers():
    config = apply_flags(Config(model="m"), ["--trainer.betas", "0.9", "0.95"], "train", "", [])
    assert config.trainer.betas == (0.9, 0.95)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"betas": (0.9, 1.0)}, "trainer.betas=.* below 1"),
        ({"betas": (0.9,)}, "trainer.betas="),
        ({"eps": 0}, "trainer.eps=0.0 must be"),
        ({"weight_decay": -1}, "trainer.weight_decay=-1.0 must be"),
        ({"min_lr": 1, "schedule": "cosine"}, "trainer.min_lr=1.0 must be at most lr"),
        ({"min_lr": 1e-7}, "trainer.min_lr needs a trainer.schedule"),
    ],
)
def test_a_setting_out_of_range_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        validated(Config(model="m", trainer=TrainerConfig(**settings)), with_task=False)

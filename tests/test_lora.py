"""Adapters on one rank. The parity guard has them on every layout."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from rlmesh import ConfigError
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.fp8 import inference_state_dict
from rlmesh.models.hf.export import ExportOptions, export
from rlmesh.models.state_dict import is_adapter
from rlmesh.trainer.reference import Reference
from rlmesh.trainer.scoring import score
from rlmesh.types import Sampling
from tests import tiny

FP32 = replace(KERNELS["torch-fp32"], dtype=torch.float32)
BATCH = [
    tiny.trajectory(tiny.random_tokens(25, n), range(5, 25), advantages=n - 0.5, is_sampled=False)
    for n in range(2)
]


@pytest.mark.parametrize("name", ["qwen2", "qwen3-moe"])
def test_only_adapters_learn_and_the_export_loads_in_peft_and_merged(model_folder, tmp_path, name):
    folder = model_folder(name)
    requests = tiny.group(tiny.random_tokens(20), 4, 30)
    base = tiny.decoder(folder)
    trainer = tiny.trainer(folder, lora_rank=4, lr=2e-2)
    batch = tiny.trajectories(requests, tiny.generator(base).generate(requests))
    before = [tiny.sampled_logprobs(trajectory) for trajectory in batch]
    assert tiny.same_bits(tiny.backward(trainer, batch, None, Sampling()).trainer_logprobs, before)
    tiny.apply(trainer)
    tiny.backward(trainer, batch, None, Sampling())
    assert all(
        is_adapter(n) and g.any() for n, g in tiny.named_tensors(trainer.decoder, True).items()
    )
    tiny.apply(trainer)
    trained = tiny.named_tensors(trainer.decoder)
    assert all(torch.equal(trained[n], tensor) for n, tensor in tiny.named_tensors(base).items())

    export(trainer.decoder, tmp_path / "model")
    ours = np.concatenate(Reference(trainer.decoder, 1000).score(batch, 1.0))
    moved = np.abs(ours - np.concatenate(before)).mean()
    tokens = torch.tensor(np.stack([t.tokens for t in batch]))
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for model in (
        peft.PeftModel.from_pretrained(original, tmp_path / "adapter"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32),
    ):
        logits = model(tokens).logits[:, 19:-1, : base.spec.num_token_ids].detach()
        theirs = logits.log_softmax(2).gather(2, tokens[:, 20:, None]).flatten().numpy()
        assert np.abs(ours - theirs).mean() < 0.05 * moved


def trained(folder, targets, **settings):
    """A trainer whose adapters have taken two steps, so that A has had a gradient too."""
    trainer = tiny.trainer(folder, lora_rank=4, lora_targets=targets, lr=2e-2, **settings)
    for _ in range(2):
        tiny.backward(trainer, BATCH, None, Sampling())
        gradients = {n: g.clone() for n, g in tiny.named_tensors(trainer.decoder, True).items()}
        tiny.apply(trainer)
    assert all(is_adapter(name) and gradient.any() for name, gradient in gradients.items())
    return trainer


def our_logprobs(decoder):
    return np.concatenate(Reference(decoder, 1000).score(BATCH, 1.0))


def their_logprobs(model):
    tokens = torch.tensor(np.stack([trajectory.tokens for trajectory in BATCH]))
    logits = model(input_ids=tokens).logits[:, 4:-1, : tiny.NUM_TOKEN_IDS].detach()
    return logits.log_softmax(2).gather(2, tokens[:, 5:, None]).flatten().numpy()


def in_fp32(folder, **settings):
    """Without rounding, no token changes its experts, and so any wrong adapter shows."""
    return tiny.decoder(folder, kernels=FP32, **settings)


def adapted(folder, *targets):
    decoder = tiny.decoder(folder, lora_rank=2, lora_targets=targets)
    names = [name for name in tiny.named_tensors(decoder) if name.endswith(".lora_A.weight")]
    return {name.removeprefix("model.layers.").removesuffix(".lora_A.weight") for name in names}


def same_weights(first, second):
    first, second = (inference_state_dict(decoder) for decoder in (first, second))
    return first.keys() == second.keys() and all(
        torch.equal(first[name].tensor.float(), second[name].tensor.float()) for name in first
    )


def test_targets_are_the_ends_of_names_as_in_peft(model_folder):
    folder = model_folder("qwen3-moe-mixed")  # layer 0 is dense
    attention = {f"{n}.self_attn.{m}_proj" for n in (0, 1) for m in "qkvo"}
    dense = {"0.mlp.gate_proj", "0.mlp.up_proj", "0.mlp.down_proj"}
    experts = {"1.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"}
    assert adapted(folder) == attention | dense
    assert adapted(folder, "all-linear") == attention | dense | experts
    assert adapted(folder, "gate_proj", "up_proj", "down_proj") == dense | experts
    assert adapted(folder, "experts.gate_up_proj", "experts.down_proj") == experts
    assert adapted(folder, "1.self_attn.v_proj", "gate") == {"1.self_attn.v_proj", "1.mlp.gate"}


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (
            "proj",
            "has 'proj'.* q_proj, k_proj, v_proj, o_proj, gate, experts.gate_up_proj, experts",
        ),
        ("lm_head", "has 'lm_head', and nothing of that name can have an adapter"),
        ("up_proj", "only one of the experts' gate_proj and up_proj"),
    ],
)
def test_an_unknown_target_is_refused_with_the_models_names(model_folder, target, message):
    with pytest.raises(ConfigError, match=message):
        adapted(model_folder("qwen3-moe"), "q_proj", target)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama-biases", ("q_proj", "v_proj", "up_proj")),
        ("phi3", ("qkv_proj",)),
        ("gemma3", ("k_proj",)),
        ("gemma4-shared-keys", ("all-linear",)),
        ("qwen3.5-text", ("in_proj_z", "in_proj_a")),
        ("qwen3-moe", ("experts.gate_up_proj",)),
        ("qwen3-moe-mixed", ("1.mlp.experts.down_proj",)),
        ("granite-moe", ("all-linear", "router")),
        ("gpt-oss", ("all-linear", "router")),
        ("gemma4-moe", ("all-linear", "router.proj")),
        ("qwen3.5-moe-text", ("all-linear", "gate")),
        ("qwen3-next", ("all-linear",)),
        ("glm4-moe", ("all-linear", "gate")),
        ("glm4-moe-lite", ("kv_a_proj_with_mqa", "kv_b_proj", "down_proj")),
        ("deepseek-v3", ("all-linear",)),
    ],
)
def test_named_adapters_have_no_gap_load_in_peft_and_start_another_run(
    model_folder, tmp_path, name, targets
):
    folder = model_folder(name)
    trainer = trained(folder, targets)
    export(trainer.decoder, tmp_path / "model")

    requests = tiny.group(tiny.random_tokens(20), 2, 4)
    further = tiny.decoder(tmp_path / "adapter", lora_rank=4)
    samples = tiny.generator(further).generate(requests)
    result = tiny.backward(trainer, tiny.trajectories(requests, samples), None, Sampling())
    assert tiny.same_bits(result.trainer_logprobs, [sample.logprobs for sample in samples])
    assert same_weights(tiny.decoder(tmp_path / "adapter"), tiny.decoder(tmp_path / "model"))

    ours = our_logprobs(in_fp32(tmp_path / "adapter", lora_rank=4))
    moved = np.abs(ours - our_logprobs(in_fp32(folder))).mean()
    base = tiny.in_transformers(folder, torch.float32)
    theirs = their_logprobs(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    assert np.abs(ours - theirs).max() < 0.01 * moved
    assert np.abs(ours - our_logprobs(in_fp32(tmp_path / "model"))).mean() < 0.2 * moved


def test_the_experts_adapters_have_pefts_gradient(model_folder, tmp_path):
    folder = model_folder("qwen3-moe")
    export(trained(folder, ("all-linear",)).decoder, tmp_path / "model")
    base = tiny.in_transformers(folder, torch.float32)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    tokens = torch.tensor(BATCH[0].tokens)
    logits = model(input_ids=tokens[None]).logits[0, 4:-1, : tiny.NUM_TOKEN_IDS]
    logits.log_softmax(1).gather(1, tokens[5:, None]).sum().backward()
    for parameter in model.parameters():
        parameter.data = parameter.data if parameter.grad is None else parameter.grad
    model.save_pretrained(tmp_path / "gradient")

    decoder = in_fp32(tmp_path / "adapter", lora_rank=4, trainable=True)
    score(decoder, BATCH[:1], Sampling()).logprobs.sum().backward()
    expected = tiny.named_tensors(in_fp32(tmp_path / "gradient", lora_rank=4))
    for name, gradient in tiny.named_tensors(decoder, gradients=True).items():
        assert (gradient - expected[name]).norm() < 1e-3 * expected[name].norm(), name


@pytest.mark.parametrize("name", ["qwen3-moe-mixed", "granite-moe", "phi3"])
def test_in_fp8_a_run_starts_from_adapters_or_from_an_fp8_export(model_folder, tmp_path, name):
    trainer = trained(model_folder(name), ("all-linear",), fp8=True)
    export(trainer.decoder, tmp_path / "model", ExportOptions(in_fp8=True))
    further = tiny.decoder(tmp_path / "adapter", lora_rank=4, fp8=True)
    assert tiny.same_bits([our_logprobs(further)], [our_logprobs(trainer.decoder)])

    merged = tiny.decoder(tmp_path / "adapter", fp8=True)
    assert same_weights(merged, tiny.decoder(tmp_path / "model", fp8=True))
    for start in ("adapter", "model"):
        full = tiny.trainer(tmp_path / start, fp8=True)
        assert tiny.same_bits([our_logprobs(full.decoder)], [our_logprobs(merged)])

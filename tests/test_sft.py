"""A whole SFT run, against TRL's."""

import datasets
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import rlmesh
from scripts.driver import lines, ranks
from scripts.random_models import save_model
from tests import tiny

ROWS = [
    {
        "prompt": [{"role": "user", "content": f"Count to {n}"}],
        "completion": [{"role": "assistant", "content": " ".join(map(str, range(1, n + 1)))}],
    }
    for n in (3, 9, 1, 12, 5, 2, 7, 4, 10, 6, 8, 11)
]
TRAIN = ROWS[:9]
HELD_OUT = ROWS[9:]
STEPS = 8
LR = 2e-3
WEIGHT_DECAY = 5.0  # so much that a mistake in it shows within a few steps


def trained_by_trl(folder, out):
    import trl

    settings = trl.SFTConfig(
        out,
        max_steps=STEPS,
        per_device_train_batch_size=3,
        train_sampling_strategy="sequential",
        learning_rate=LR,
        lr_scheduler_type="cosine",
        weight_decay=WEIGHT_DECAY,
        adam_beta2=0.95,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        settings,
        train_dataset=datasets.Dataset.from_list(TRAIN),
        eval_dataset=datasets.Dataset.from_list(HELD_OUT),
    )
    trainer.train()
    return trainer


def test_sft_has_trls_losses_step_for_step_and_starts_no_generator(tmp_path):
    # transformers would give a probability to any rows of the head past the tokenizer's.
    folder = save_model(
        tmp_path / "model", tiny.MODELS["llama"] | {"vocab_size": tiny.NUM_TOKEN_IDS}
    )
    task = rlmesh.Task(TRAIN, eval_data=HELD_OUT, shuffle=False)
    config = rlmesh.Config(model=folder, task=task, steps=STEPS, out=tmp_path / "run")
    config.algorithm.name = "sft"
    config.rollout.prompts = 3
    config.rollout.temperature = 0.5  # which is for sampling, and so must not matter
    config.trainer.lr = LR
    config.trainer.schedule = "cosine"
    config.trainer.weight_decay = WEIGHT_DECAY
    config.trainer.betas = (0.9, 0.95)
    config.trainer.microbatch_tokens = 80
    with rlmesh.Experiment(config) as run:
        training = run.train()
        assert ranks(run.out, "trainer")
        assert not ranks(run.out, "generator")
        with pytest.raises(rlmesh.ConfigError, match="this run has no generator"):
            run.sample("Count to 3")

    trl = trained_by_trl(folder, tmp_path / "trl")
    expected = [line for line in trl.state.log_history if "loss" in line]
    # TRL computes in fp32 here, and rlmesh rounds weights and activations to bf16.
    for ours, theirs, tolerance in [
        ("loss", "loss", 5e-3),
        ("grad_norm", "grad_norm", 3e-2),
        ("lr", "learning_rate", 1e-9),
    ]:
        found = [line[ours] for line in training.metrics]
        assert found == pytest.approx([line[theirs] for line in expected], rel=tolerance)
    before, after = training.evaluations
    assert after.loss == pytest.approx(trl.evaluate()["eval_loss"], rel=5e-3)
    assert after.loss < before.loss - 0.5
    assert after.reward is None
    for name, weight in load_file(run.out / "model" / "model.safetensors").items():
        theirs = trl.model.state_dict()[name]
        assert weight.float().norm().item() == pytest.approx(theirs.norm().item(), rel=3e-3), name

    logged = [line for line in lines(run.out / "episodes.jsonl") if line["step"] == 1]
    logprobs = [value for line in logged for value in line["logprobs"] if value is not None]
    assert [line["row"] for line in logged] == [0, 1, 2]
    assert -np.mean(logprobs) == pytest.approx(training.metrics[0]["loss"])

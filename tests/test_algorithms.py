"""Each algorithm against its paper's formula on worked numbers, and against TRL."""

import math
import sys
from dataclasses import replace

import datasets
import pytest
import torch
import trl
from hypothesis import given
from hypothesis import strategies as st

from rlmesh import RunError, SampledTokens
from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.algorithms.losses import kl_divergence
from rlmesh.algorithms.schedule import learning_rate
from rlmesh.config.schema import AlgorithmConfig, TrainerConfig
from rlmesh.types import BatchSize
from tests import tiny

NAMES = ["grpo", "dapo", "dr_grpo", "rloo", "gspo", "cispo"]


def advantages(rewards, name="grpo", **settings):
    episodes = [tiny.episode(reward=reward) for reward in rewards]
    return [
        e.advantage
        for e in Algorithm.of(AlgorithmConfig(name=name, **settings)).with_advantages(episodes)
    ]


@given(st.floats(-1e12, 1e12), st.integers(1, 20), st.sampled_from(NAMES))
def test_equal_rewards_give_zero_advantage(reward, size, name):
    assert advantages([reward] * size, name) == [0.0] * size
    assert advantages([0.2] * 8, name) == [0.0] * 8


def test_advantages_on_worked_numbers_leave_a_missing_reward_out():
    assert advantages([1, None, 0], "dr_grpo") == [0.5, None, -0.5]
    assert advantages([0.0, 2.0, None, 4.0]) == [-2 / 2.0001, 0.0, None, 2 / 2.0001]
    assert advantages([0.0, 2.0, None, 7.0], "rloo") == [0 - 4.5, 2 - 3.5, None, 7 - 1]
    assert advantages([None, None]) == [None, None]


def test_a_users_advantage_gets_the_scored_episodes_and_is_checked():
    def best_only(group):
        return [reward == max(group.rewards) for reward in group.rewards]

    assert advantages([1, None, 3], advantage=best_only) == [0.0, None, 1.0]
    for wrong in (lambda group: [0.0], lambda group: [math.nan] * 2, lambda group: None):
        with pytest.raises(RunError, match="a finite number for each of the group's 2"):
            advantages([1, 2], advantage=wrong)


def test_a_stale_token_is_weighted_by_its_drift_and_clipped_only_for_this_steps_change():
    # Sampled at 0.1. The step began at 0.3, 0.3, 0.9 and 0.01, and has since moved the second.
    began = torch.tensor([0.3, 0.3, 0.9, 0.01]).log()
    ones = torch.ones(4)
    new = torch.tensor([0.3, 0.6, 0.9, 0.01]).log().requires_grad_()
    tokens = SampledTokens(
        trainer_logprobs=new, generator_logprobs=(0.1 * ones).log(), untruncated_logprobs=new,
        reference_logprobs=new.detach() + 1, advantages=ones, sequence_lengths=[4],
        clip_low=0.2, clip_high=0.2, proximal_logprobs=began,
    )  # fmt: skip
    losses = Algorithm().token_losses(tokens)
    assert losses.tolist() == pytest.approx([-3, -3 * 1.2, -5, -0.1])
    assert torch.autograd.grad(losses.sum(), new)[0].tolist() == pytest.approx([-3, 0, -5, -0.1])
    assert (kl_divergence(tokens) / (math.e - 2)).tolist() == pytest.approx([3, 3, 5, 0.1], 1e-5)


def loss_of(
    name, new, old, values, lengths, reference=None, kl=0.0, max_tokens=4, one_episode=False
):
    algorithm = Algorithm.of(AlgorithmConfig(name=name))
    counts = torch.tensor(lengths)
    tokens = SampledTokens(
        trainer_logprobs=new, generator_logprobs=old, untruncated_logprobs=new,
        reference_logprobs=reference, advantages=torch.as_tensor(values).repeat_interleave(counts),
        sequence_lengths=lengths, clip_low=algorithm.clip_low, clip_high=algorithm.clip_high,
    )  # fmt: skip
    losses = algorithm.token_losses(tokens) + (kl and kl * kl_divergence(tokens))
    batch = [
        tiny.trajectory([0] * n, range(n), other_tokens=(sum(lengths) - n) * one_episode)
        for n in lengths
    ]
    size = BatchSize(1 if one_episode else len(lengths), sum(lengths), max_tokens)
    return algorithm.aggregate_loss(losses, batch, size)


# Two sequences: ratios 8 and 1/2 with advantage 1, and ratio 1.1 with advantage -3.
@pytest.mark.parametrize(
    ("name", "objective", "gradient"),
    [
        ("grpo", ((1.2 + 0.5) / 2 - 3.3) / 2, [0, 0.5 / 4, -3.3 / 2]),
        ("dapo", (1.28 + 0.5 - 3.3) / 3, [0, 0.5 / 3, -3.3 / 3]),
        ("dr_grpo", (1.2 + 0.5 - 3.3) / (2 * 4), [0, 0.5 / 8, -3.3 / 8]),
        ("rloo", (1.2 - 3.3) / 2, [0, 0, -3.3 / 2]),
        ("gspo", (1.0004 - 3.3) / 2, [0, 0, -3.3 / 2]),
        ("cispo", -2 * (5 + 0.5 - 3.3) / 3, [5 / 3, 0.5 / 3, -3.3 / 3]),
    ],
)
def test_each_objective_on_worked_numbers(name, objective, gradient):
    new = torch.full((3,), -2.0, requires_grad=True)
    loss = loss_of(name, new, -2 - torch.tensor([8, 0.5, 1.1]).log(), [1.0, -3.0], [2, 1])
    (-loss).backward()
    assert [-loss.item(), *new.grad.tolist()] == pytest.approx([objective, *gradient], rel=1e-5)


@pytest.mark.parametrize(("name", "weight"), [("rloo", 1 / 2), ("gspo", 1 / 4), ("grpo", 1 / 4)])
def test_on_policy_rloo_weighs_a_sequences_sum_and_the_others_its_mean(name, weight):
    new = torch.full((3,), -2.0, requires_grad=True)
    (-loss_of(name, new, new.detach(), [1.0, -3.0], [2, 1])).backward()
    assert new.grad.tolist() == [weight, weight, -1.5]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("grpo", {"loss_type": "grpo"}),
        ("dapo", {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("dr_grpo", {"loss_type": "dr_grpo"}),
        ("cispo", {"loss_type": "cispo", "epsilon_high": 5.0}),
        (
            "gspo",
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon": 3e-4,
                "epsilon_high": 4e-4,
            },
        ),
        ("rloo", {}),
    ],
)
def test_each_loss_has_trls_value(model_folder, tmp_path, monkeypatch, name, settings):
    # The generator of other tests must be the first in this process to import vLLM.
    monkeypatch.setattr(
        sys.modules["trl.import_utils"], "is_vllm_available", lambda *_, **__: False
    )
    kl = 0.0 if name == "rloo" else 0.1  # TRL's RLOO takes the KL term off the reward instead
    common = {
        "use_cpu": True,
        "bf16": False,
        "beta": kl,
        "max_completion_length": 6,
        "report_to": [],
    }
    if name == "rloo":
        kind = trl.RLOOTrainer
        config = trl.RLOOConfig(str(tmp_path), **common)
    else:
        kind = trl.GRPOTrainer
        config = trl.GRPOConfig(str(tmp_path), use_bias_correction_kl=False, **common, **settings)
    rows = datasets.Dataset.from_list([{"prompt": "a"}] * 8)
    trainer = kind(str(model_folder("llama")), len, config, rows)
    trainer.current_gradient_accumulation_steps = 1

    torch.manual_seed(0)
    ids = torch.randint(256, (4, 8))
    lengths = [5, 2, 4, 1]
    mask = torch.arange(5) < torch.tensor(lengths)[:, None]
    with torch.no_grad():
        new = trainer.model(ids).logits[:, 2:-1].log_softmax(2).gather(2, ids[:, 3:, None])[..., 0]
    old = new + torch.randn(4, 5)
    reference = new + torch.randn(4, 5)
    values = torch.randn(4)
    inputs = {
        "prompt_ids": ids[:, :3], "prompt_mask": torch.ones(4, 3).long(),
        "completion_ids": ids[:, 3:], "completion_mask": mask.long(), "advantages": values,
        "old_per_token_logps": old, "old_logps": (old * mask).sum(1),
        "ref_per_token_logps": reference, "num_items_in_batch": mask.sum(),
    }  # fmt: skip
    ours = loss_of(name, new[mask], old[mask], values, lengths, reference[mask], kl, max_tokens=6)
    assert ours.item() == pytest.approx(
        trainer._compute_loss(trainer.model, inputs).item(), rel=1e-4
    )


@pytest.mark.parametrize("name", NAMES)
def test_on_policy_an_episodes_gradient_is_the_same_in_one_sequence_or_two(name):
    def gradient(lengths):
        new = torch.full((4,), -2.0, requires_grad=True)
        loss_of(name, new, new.detach(), [1.0] * len(lengths), lengths, one_episode=True).backward()
        return new.grad.tolist()

    assert gradient([1, 3]) == pytest.approx(gradient([4]))


def kl_of(offset):
    new = torch.tensor([-2.0], requires_grad=True)
    kl = loss_of("grpo", new, new.detach(), [0.0], [1], new.detach() + offset, kl=1.0)
    kl.backward()
    return kl.item(), new.grad.item()


def test_kl_on_worked_numbers():
    assert kl_of(0.0) == (0.0, 0.0)
    assert kl_of(math.log(2)) == pytest.approx((2 - math.log(2) - 1, -1))


@pytest.mark.parametrize("offset", [100.0, -100.0])
def test_a_distant_reference_still_pulls_the_policy_towards_it(offset):
    value, gradient = kl_of(offset)
    assert math.isfinite(value)
    assert -math.inf < gradient * offset < 0


def test_the_learning_rate_warms_up_and_then_follows_its_schedule():
    def rates(schedule):
        config = replace(TrainerConfig(lr=2.0, warmup_steps=2), schedule=schedule)
        return [learning_rate(config, step, last_step=6) for step in range(1, 8)]

    assert rates("constant") == [1, 2, 2, 2, 2, 2, 2]
    assert rates("linear") == [1, 2, 2, 1.5, 1, 0.5, 0.5]
    root = 0.5**0.5
    assert rates("cosine") == pytest.approx([1, 2, 2, 1 + root, 1, 1 - root, 1 - root])

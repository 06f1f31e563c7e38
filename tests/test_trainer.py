import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from rlmesh.trainer import scoring
from rlmesh.trainer.batching import microbatches
from rlmesh.trainer.packing import pack, warm_up_batch
from rlmesh.trainer.reference import Reference
from rlmesh.types import BatchSize, Sampling
from scripts.random_models import END
from tests import tiny
from tests.tiny import named_tensors


def sequence(tokens, sampled):
    return tiny.trajectory(tokens, sampled)


def sampled_batch(folder, device, sampling):
    """Seven sequences of unequal lengths, in three groups."""
    requests = [
        replace(request, max_tokens=3 + 9 * index + draw)
        for draw, (length, size) in enumerate([(20, 3), (70, 2), (5, 2)])
        for index, request in enumerate(
            tiny.group(tiny.random_tokens(length, draw), size, 1, sampling, draw)
        )
    ]
    return tiny.trajectories(
        requests, tiny.generator(tiny.decoder(folder, device)).generate(requests)
    )


@pytest.fixture(scope="module")
def batch(model_folder, device):
    return sampled_batch(model_folder(), device, Sampling())


def flat_gradient(trainer):
    return torch.cat([parameter.grad.flatten() for parameter in trainer.decoder.parameters()])


def test_a_warm_up_leaves_no_trace_in_the_next_gradient(model_folder, device, batch):
    cold, warm = (tiny.trainer(model_folder(), device) for _ in range(2))
    warm.warm_up(warm_up_batch(64))
    for trainer in (cold, warm):
        trainer.forward_backward([batch], Sampling(), BatchSize(7, 100, 30))
    assert flat_gradient(cold).any()
    assert torch.equal(flat_gradient(warm), flat_gradient(cold))


class RowSums(TorchDispatchMode):
    """Notes for each sum into rows whether torch had been told to use no atomics."""

    def __init__(self):
        super().__init__()
        self.are_ordered = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.embedding_dense_backward.default:
            self.are_ordered.append(torch.are_deterministic_algorithms_enabled())
        return func(*args, **kwargs or {})


def test_no_gradient_of_gathered_rows_may_use_atomics(model_folder, device):
    """Gemma 4 gathers a scale for each of a token's experts, besides the embeddings."""
    trainer = tiny.trainer(model_folder("gemma4-moe"), device)
    with RowSums() as sums:
        trainer.warm_up(warm_up_batch(64))
    assert len(sums.are_ordered) > 2
    assert all(sums.are_ordered)
    assert not torch.are_deterministic_algorithms_enabled()


def test_omitting_the_sequences_without_an_advantage_keeps_the_gradient(
    model_folder, device, batch
):
    mixed = [replace(t, advantages=t.advantages * (n % 2)) for n, t in enumerate(batch)]
    whole, part = (tiny.trainer(model_folder(), device) for _ in range(2))
    tiny.backward(whole, mixed, None, Sampling())
    tiny.backward(part, mixed[1::2], None, Sampling(), BatchSize(7, 0, 0))
    assert (flat_gradient(whole) - flat_gradient(part)).norm() < 0.01 * flat_gradient(whole).norm()


@pytest.mark.parametrize("name", ["llama", "qwen3-moe-mixed"])
def test_flops_are_those_that_torch_counts_in_transformers(model_folder, name):
    model = AutoModelForCausalLM.from_pretrained(
        model_folder(name), attn_implementation="eager", experts_implementation="eager"
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([[5]]))  # one token, as eager attention also pays for masked keys
    assert tiny.spec_of(model_folder(name)).forward_flops(range(1), 1) == counter.get_total_flops()


def test_the_entropy_is_that_of_the_untruncated_distribution(model_folder, device):
    model = AutoModelForCausalLM.from_pretrained(model_folder())
    tokens = [5, 6, 7, 8]
    logits = model(torch.tensor([tokens])).logits[0, 1:-1, : tiny.NUM_TOKEN_IDS].float() / 0.3
    expected = torch.distributions.Categorical(logits=logits).entropy().mean().item()
    batch = [sequence(tokens, [2, 3])]
    sampling = Sampling(0.3, top_k=2)
    found = tiny.backward(tiny.trainer(model_folder(), device), batch, None, sampling).entropy
    assert found == pytest.approx(expected, rel=0.05)


def test_a_groups_prompt_is_packed_once(model_folder):
    group = [
        sequence([1, 2, 3, 4, 5], [2, 3, 4]),
        sequence([1, 2, 6], [2]),
        sequence([1, 2, 7, 8], [2, 3]),
    ]
    packed, targets = pack([*group, sequence([9, 10], [1])], tiny.decoder(model_folder()))
    assert packed.input_ids.tolist() == [1, 2, 3, 4, 7, 9]
    [metadata] = packed.attn_metadata.values()
    assert packed.positions.tolist() == [0, 1, 2, 3, 2, 0]
    assert metadata.readers_end.tolist() == [5, 5, 4, 4, 5, 6]
    assert packed.logits_indices.tolist() == [1, 2, 3, 1, 1, 4, 5]
    assert targets.tolist() == [3, 4, 5, 6, 7, 8, 10]
    assert metadata.common_prefix_len == 0
    [metadata] = pack(group, tiny.decoder(model_folder()))[0].attn_metadata.values()
    assert metadata.common_prefix_len == 2


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5-moe-text"])
def test_rows_that_round_a_batch_up_change_no_log_prob_or_gradient(model_folder, name):
    batch = [replace(sequence([1, 2, n, 4, 5, 6], [3, 4, 5]), advantages=n - 8) for n in (7, 9, 10)]
    plain, padded = (tiny.trainer(model_folder(name)) for _ in range(2))
    padded.decoder.kernels = replace(padded.kernels, row_multiple=lambda num_rows: 32)
    assert len(pack(batch, padded.decoder)[0].input_ids) == 32
    results = [tiny.backward(trainer, batch, None, Sampling()) for trainer in (plain, padded)]
    assert tiny.same_bits(*(result.trainer_logprobs for result in results))
    torch.testing.assert_close(flat_gradient(padded), flat_gradient(plain))


def test_only_sampled_tokens_are_targets_and_an_end_token_that_also_pads_is_one(model_folder):
    tokens = [
        1,
        END,
        2,
        3,
        4,
        5,
        END,
    ]  # a prompt, a turn, a gap that was not sampled, a turn
    _, targets = pack([sequence(tokens, [3, 6])], tiny.decoder(model_folder()))
    assert targets.tolist() == [3, END]


def test_microbatches_count_a_shared_prompt_once_and_let_a_long_sequence_go_alone():
    short = [sequence([1] * 4 + [n] * 3, [4, 5, 6]) for n in range(2, 6)]
    parts = microbatches([*short, sequence([2] * 30, [29]), short[0]], max_tokens=10)
    assert [(part.start, part.stop) for part in parts] == [(0, 2), (2, 4), (4, 5), (5, 6)]
    assert len(list(microbatches(short[:1] * 4, max_tokens=10))) == 2  # for their 12 targets


def test_any_common_beginning_is_computed_once_with_the_same_bits_and_gradient(
    model_folder, device
):
    system = tiny.random_tokens(70)
    folder = model_folder()
    ends = [[1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 5, 6], [1, 2], [7, 8, 9]]
    batch = [sequence(system + end, range(71, 70 + len(end))) for end in ends]
    batch = [replace(t, advantages=n - 1.5) for n, t in enumerate(batch)]
    assert len(pack(batch, tiny.decoder(folder))[0].input_ids) == 70 + 3 + 0 + 1 + 0 + 2
    trainers = [tiny.trainer(folder, device, microbatch_tokens=size) for size in (4096, 1)]
    shared, apart = (tiny.backward(trainer, batch, None, Sampling()) for trainer in trainers)
    assert tiny.same_bits(shared.trainer_logprobs, apart.trainer_logprobs)
    found, expected = map(flat_gradient, trainers)
    assert (found - expected).norm() < 2 * torch.finfo(torch.bfloat16).eps * expected.norm()


def test_one_two_or_seven_microbatches_give_the_same_loss_and_gradient(model_folder, device, batch):
    reference = [tiny.sampled_logprobs(trajectory) - 0.3 for trajectory in batch]
    results = []
    for count, max_tokens in [(1, 4096), (2, 130), (7, 1)]:
        assert len(list(microbatches(batch, max_tokens))) == count
        trainer = tiny.trainer(model_folder(), device, kl=0.5, microbatch_tokens=max_tokens)
        results.append(
            (tiny.backward(trainer, batch, reference, Sampling()), flat_gradient(trainer))
        )
    (first, expected), *others = results
    for result, gradient in others:
        assert (result.loss, result.kl) == pytest.approx((first.loss, first.kl), rel=1e-5)
        assert (gradient - expected).norm() < 2 * torch.finfo(torch.bfloat16).eps * expected.norm()


def test_a_gradient_repeats_exactly_with_or_without_recomputation(model_folder, device, batch):
    gradients = []
    for recompute in (False, False, True):
        trainer = tiny.trainer(model_folder(), device, recompute=recompute)
        tiny.backward(trainer, batch * 40, None, Sampling())
        gradients.append(flat_gradient(trainer))
    assert torch.equal(gradients[0], gradients[1])
    assert torch.equal(gradients[0], gradients[2])


def test_logits_exist_a_chunk_at_a_time_and_that_changes_no_logprob(
    model_folder, device, batch, monkeypatch
):
    trainer = tiny.trainer(model_folder(), device)
    tiny.backward(trainer, batch, None, Sampling())
    expected = flat_gradient(trainer)
    sizes = []
    logits = trainer.decoder.logits
    monkeypatch.setattr(scoring, "chunk_logits", lambda *_: 16 * 1024)
    trainer.decoder.logits = lambda hidden, head: sizes.append(len(hidden)) or logits(hidden, head)
    result = tiny.backward(trainer, batch, None, Sampling())
    assert max(sizes) == 16
    total = sum(len(t.sampled) for t in batch)
    total += -total % trainer.kernels.row_multiple(total)
    assert sum(sizes) == 2 * total - (total % 16 or 16)
    assert tiny.same_bits(result.trainer_logprobs, [tiny.sampled_logprobs(t) for t in batch])
    assert (flat_gradient(trainer) - expected).norm() < 1e-2 * expected.norm()


def test_top_k_2_has_kl_exactly_zero_at_first_and_a_finite_loss_on_stale_samples(
    model_folder, device
):
    sampling = Sampling(0.8, top_k=2)
    batch = sampled_batch(model_folder(), device, sampling)
    trainer = tiny.trainer(model_folder(), device, kl=0.1)
    reference = Reference(tiny.decoder(model_folder(), device), 64).score(
        batch, sampling.temperature
    )
    assert tiny.backward(trainer, batch, reference, sampling).kl == 0.0
    tiny.apply(trainer)
    stale = tiny.backward(trainer, batch, reference, sampling)
    logprobs = np.concatenate(stale.trainer_logprobs)
    assert logprobs.min() < -3  # some sampled token has left the top two
    assert np.isfinite([*logprobs, stale.loss, stale.norm]).all()
    assert stale.kl > 0


@pytest.mark.parametrize("offset", [100, -100])
def test_a_reference_far_from_the_policy_gives_a_finite_loss_and_gradient(
    model_folder, device, batch, offset
):
    reference = [tiny.sampled_logprobs(trajectory) + offset for trajectory in batch]
    result = tiny.backward(
        tiny.trainer(model_folder(), device, kl=1.0), batch, reference, Sampling()
    )
    assert 0 < result.loss < math.inf
    assert 0 < result.norm < math.inf


def test_an_update_makes_rewarded_sequences_likelier_and_the_others_less_so(
    model_folder, device, batch
):
    trainer = tiny.trainer(model_folder(), device, lr=1e-3)
    before = tiny.backward(trainer, batch, None, Sampling()).trainer_logprobs
    tiny.apply(trainer)
    after = tiny.backward(trainer, batch, None, Sampling()).trainer_logprobs
    for trajectory, old, new in zip(batch, before, after, strict=True):
        assert (new.sum() - old.sum()) * trajectory.advantages > 0


def test_updates_too_small_for_bf16_add_up_in_the_masters(model_folder, device, batch):
    trainer = tiny.trainer(model_folder(), device, lr=1e-6)
    weight = named_tensors(trainer.decoder)["model.norm.weight"]
    before = weight.clone()
    tiny.backward(trainer, batch, None, Sampling())
    tiny.apply(trainer)
    assert (weight != before).all()
    assert torch.equal(weight.bfloat16(), before.bfloat16())


def test_the_norm_is_reported_before_clipping(model_folder, device, batch):
    trainer = tiny.trainer(model_folder(), device, max_grad_norm=0.01)
    assert tiny.backward(trainer, batch, None, Sampling()).norm > 0.1
    assert float(flat_gradient(trainer).norm()) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe-mixed"])
@pytest.mark.parametrize("settings", [{}, {"fp8": True}, {"lora_rank": 2}])
def test_autograd_grad_returns_every_gradient_and_leaves_the_stored_one(
    model_folder, name, settings
):
    trainer = tiny.trainer(model_folder(name), **settings)
    model = trainer.decoder
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    batch = [tiny.trajectory(tiny.random_tokens(9), range(4, 9), advantages=1.0)]
    scoring.score(model, batch, Sampling()).logprobs.sum().backward()
    expected = [weight.grad.clone() for weight in weights]

    tiny.backward(trainer, batch, None, Sampling())
    stored = [weight.grad.clone() for weight in weights]
    gradients = torch.autograd.grad(scoring.score(model, batch, Sampling()).logprobs.sum(), weights)
    assert all(map(torch.equal, gradients, expected))
    assert all(map(torch.equal, [weight.grad for weight in weights], stored))


def test_the_trainer_adds_later_weight_gradients_without_storing_them(model_folder):
    trainer = tiny.trainer(model_folder(), microbatch_tokens=8)
    weight = trainer.decoder.get_parameter("layers.0.mlp.down_proj.weight")
    through_autograd = []
    weight.register_hook(lambda gradient: through_autograd.append(gradient is not None))
    batch = [
        tiny.trajectory(tiny.random_tokens(9, seed), range(4, 9), advantages=1.0)
        for seed in range(3)
    ]
    tiny.backward(trainer, batch, None, Sampling())
    assert through_autograd == [True, False, False]

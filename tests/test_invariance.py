"""On one rank, a token has the same bits in training and however it was generated."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rlmesh.kernels.registry import KERNELS
from rlmesh.types import Sampling
from tests import tiny
from tests.tiny import named_tensors

SAMPLINGS = [
    Sampling(),
    Sampling(0.6, top_k=20, top_p=0.9),
    Sampling(1.3, top_p=0.5),
    Sampling(top_k=2),
]


def mixed_requests(sampling):
    return [
        request
        for draw, length in enumerate([1, 63, 64, 65, 130])
        for request in tiny.group(
            tiny.random_tokens(length, draw), 3, 20, sampling, draw, end_tokens=tuple(range(12))
        )
    ]


def agree(generator, trainer, sampling=SAMPLINGS[0]):
    requests = mixed_requests(sampling)
    samples = generator.generate(requests)
    gradient = tiny.backward(trainer, tiny.trajectories(requests, samples), None, sampling)
    assert gradient.norm > 0
    return tiny.same_bits(gradient.trainer_logprobs, [sample.logprobs for sample in samples])


@pytest.mark.parametrize("name", tiny.MODELS)
def test_parity_for_every_family_at_every_sampling(model_folder, device, name):
    generator = tiny.generator(tiny.decoder(model_folder(name), device))
    trainer = tiny.trainer(model_folder(name), device)
    for sampling in SAMPLINGS:
        assert agree(generator, trainer, sampling), sampling


@pytest.mark.parametrize("name", ["torch-fp32", "torch-fp64"])
def test_parity_on_the_other_portable_kernels(model_folder, name):
    generator = tiny.generator(tiny.decoder(model_folder(), kernels=KERNELS[name]))
    assert agree(generator, tiny.trainer(model_folder(), kernels=KERNELS[name]))


def test_parity_with_recomputation_and_small_microbatches(model_folder, device):
    trainer = tiny.trainer(model_folder(), device, recompute=True, microbatch_tokens=90)
    assert agree(tiny.generator(tiny.decoder(model_folder(), device)), trainer)


def test_parity_after_updates_that_leave_masters_between_bf16_values(model_folder, device):
    generator = tiny.generator(tiny.decoder(model_folder("qwen2"), device))
    trainer = tiny.trainer(model_folder("qwen2"), device, lr=1e-3)
    for version in (1, 2, 3):
        assert agree(generator, trainer)
        tiny.apply(trainer)
        masters = named_tensors(trainer.decoder)
        for name, tensor in named_tensors(generator.decoder).items():
            tensor.copy_(masters[name])
        generator.version = version


def test_parity_fails_when_one_weight_moves_by_its_last_bit(model_folder, device):
    generator = tiny.generator(tiny.decoder(model_folder(), device))
    weight = named_tensors(generator.decoder)["model.layers.0.self_attn.v_proj.weight"]
    weight.view(torch.int16)[3, 5] += 1
    assert not agree(generator, tiny.trainer(model_folder(), device))


@pytest.mark.parametrize(
    "operation", ["matmul", "add_rms_norm", "rope", "attention", "swiglu", "block_sums"]
)
def test_parity_fails_when_one_kernel_moves_by_its_last_bit(model_folder, device, operation):
    kernels = tiny.default_kernels(model_folder(), device)

    def nudged(*args):
        result = getattr(kernels, operation)(*args)
        column = (result[0] if isinstance(result, tuple) else result)[..., 0]
        column *= 1 + torch.finfo(column.dtype).eps
        return result

    model = tiny.decoder(model_folder(), device, kernels=replace(kernels, **{operation: nudged}))
    assert not agree(tiny.generator(model), tiny.trainer(model_folder(), device))


@pytest.mark.parametrize("length", [63, 64, 65])
def test_sharing_a_prompt_changes_no_bit(model_folder, device, length):
    requests = tiny.group(tiny.random_tokens(length), 4, 70)
    samples = tiny.generator(tiny.decoder(model_folder(), device)).generate(requests)
    batch, trainer = tiny.trajectories(requests, samples), tiny.trainer(model_folder(), device)
    shared = tiny.backward(trainer, batch, None, Sampling()).trainer_logprobs
    alone = [tiny.backward(trainer, [one], None, Sampling()).trainer_logprobs[0] for one in batch]
    assert tiny.same_bits(shared, alone)
    assert tiny.same_bits(shared, [sample.logprobs for sample in samples])


@pytest.mark.usefixtures("always_sharing")
def test_a_batch_that_reads_its_prompts_once_has_the_bits_of_training(model_folder, device):
    prompts = [tiny.random_tokens(70) + tiny.random_tokens(20 * n, n) for n in range(6)]
    requests = [r for n, prompt in enumerate(prompts) for r in tiny.group(prompt, 7, 9, draw=n)]
    generator = tiny.generator(tiny.decoder(model_folder(), device))
    samples = generator.generate(requests)
    (decode_loop,) = generator.runner.decode_loops.values()
    [metadata] = decode_loop.attn_metadata.values()
    assert set(metadata.shared_prefix.num_blocks[:42].tolist()) == {1, 2}
    batch, trainer = tiny.trajectories(requests, samples), tiny.trainer(model_folder(), device)
    scored = tiny.backward(trainer, batch, None, Sampling()).trainer_logprobs
    assert tiny.same_bits(scored, [sample.logprobs for sample in samples])


def record_schedule(generator):
    """Count what vLLM's scheduler really did."""
    seen = {"preempted": 0, "chunked": 0, "cached": 0}
    scheduler = generator.engine.scheduler
    schedule = scheduler.schedule

    def recording(*args):
        output = schedule(*args)
        seen["preempted"] += len(output.preempted_req_ids)
        seen["chunked"] += sum(request.is_prefill_chunk for request in scheduler.running)
        seen["cached"] += sum(new.num_computed_tokens > 0 for new in output.scheduled_new_reqs)
        return output

    scheduler.schedule = recording
    return seen


def test_a_sequence_has_the_same_bits_however_it_is_scheduled(model_folder, device):
    model = tiny.decoder(model_folder(), device)
    plain = tiny.generator(model, decode_steps=0)
    cramped = [
        tiny.generator(model, max_step_tokens=37, cache_tokens=0, page_size=16, decode_steps=8),
        tiny.generator(model, max_step_tokens=100, cache_tokens=0, page_size=4, decode_steps=1),
    ]
    schedules = [record_schedule(generator) for generator in cramped]
    prompts = st.tuples(st.integers(1, 150), st.integers(0, 2), st.sampled_from(SAMPLINGS))

    @settings(max_examples=8)
    @example([(60, 0, SAMPLINGS[0]), (70, 1, SAMPLINGS[1]), (75, 2, SAMPLINGS[0])], 40)
    @given(st.lists(prompts, min_size=1, max_size=4), st.integers(1, 40))
    def check(groups, max_tokens):
        requests = []
        for draw, (length, text, sampling) in enumerate(groups):
            prompt = tiny.random_tokens(150, text)[:length]  # prompts of one text share a prefix
            requests += tiny.group(prompt, 2, max_tokens, sampling, draw, end_tokens=(0, 1, 2))
        alone = []
        for request in requests:
            plain.version += 1  # so that nothing is cached
            alone += plain.generate([request])
        for generator in (plain, *cramped):
            together = generator.generate(requests)
            assert tiny.tokens_of(together) == tiny.tokens_of(alone)
            assert tiny.same_bits([s.logprobs for s in together], [s.logprobs for s in alone])

    check()
    for seen in schedules:
        assert all(seen.values()), seen


def test_a_logprob_has_the_same_bits_on_one_thread(model_folder):
    requests = mixed_requests(Sampling())
    samples = tiny.generator(tiny.decoder(model_folder())).generate(requests)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        gradient = tiny.backward(
            tiny.trainer(model_folder()), tiny.trajectories(requests, samples), None, Sampling()
        )
    finally:
        torch.set_num_threads(threads)
    assert np.array_equal(
        np.concatenate(gradient.trainer_logprobs), np.concatenate([s.logprobs for s in samples])
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5-moe-text", "gpt-oss", "glm4-moe-lite"])
def test_a_gradient_has_the_same_bits_on_any_number_of_threads(model_folder, name):
    """Its tensors are large enough for torch to divide them among threads."""
    batch = [
        tiny.trajectory(tiny.random_tokens(250, n), range(5, 250), advantages=n - 1.3)
        for n in range(4)
    ]
    assert len(set(tiny.gradients_by_threads(tiny.trainer(model_folder(name)), batch))) == 1

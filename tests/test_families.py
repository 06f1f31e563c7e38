"""What must hold for every family, on a small random model that transformers has saved.

    torchrun --nproc-per-node=2 -m pytest tests/test_families.py -k layout

checks every layout of that many ranks.
"""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.hf.export import export
from rlmesh.models.hf.weights import check_weights
from rlmesh.trainer.reference import Reference
from rlmesh.types import Sampling
from tests import distributed, test_accuracy, test_bitwise_parity, tiny
from tests.family_shapes import SHAPES, WINDOW


@pytest.fixture(params=SHAPES)
def folder(request, model_folder):
    return model_folder(request.param)


def requests_at_edges():
    """Their prompts or their samples end around the edges of pages, windows and key blocks."""
    lengths = [1, 3, WINDOW - 3, WINDOW + 1, 63, 64, 64 + WINDOW - 2, 127]
    return [
        request
        for draw, length in enumerate(lengths)
        for request in tiny.group(tiny.random_tokens(length, draw), 2, 6, draw=draw)
    ]


def assert_no_gap(generator, trainer, requests):
    samples = generator.generate(requests)
    result = tiny.backward(trainer, tiny.trajectories(requests, samples), None, Sampling())
    assert tiny.same_bits(result.trainer_logprobs, [sample.logprobs for sample in samples])
    assert tiny.same_bits(result.logit_checksums, [sample.logit_checksums for sample in samples])
    assert 0 < result.norm < np.inf
    return samples


def test_there_is_no_gap_in_chunked_prefill_or_a_second_turn(folder, device):
    generator = tiny.generator(tiny.decoder(folder, device), max_step_tokens=50)
    trainer = tiny.trainer(folder, device, recompute=True)
    first = requests_at_edges()
    samples = assert_no_gap(generator, trainer, first)
    second = [
        replace(request, prompt=[*request.prompt, *sample.tokens.tolist(), 7, 8], max_tokens=3)
        for request, sample in zip(first[-6:], samples[-6:], strict=True)
    ]
    assert_no_gap(generator, trainer, second)


def test_there_is_no_gap_in_fp8(folder, device):
    generator = tiny.generator(tiny.decoder(folder, device, fp8=True))
    assert_no_gap(generator, tiny.trainer(folder, device, fp8=True), requests_at_edges()[6:8])


def test_in_fp32_logprobs_and_gradients_are_those_of_transformers(folder):
    kernels = replace(KERNELS["torch-fp32"], dtype=torch.float32)
    model = tiny.decoder(folder, trainable=True, kernels=kernels)
    batch = test_accuracy.random_batch(3)
    logprobs, gradients = test_accuracy.from_rlmesh(model, batch, Sampling())
    truth = test_accuracy.from_transformers(folder, torch.float32, tiny.CPU, batch, Sampling())
    torch.testing.assert_close(logprobs, truth[0], atol=2e-4, rtol=0)
    assert gradients.keys() == truth[1].keys()
    for name, gradient in truth[1].items():
        assert (gradients[name] - gradient).norm() <= 5e-4 * gradient.norm(), name


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_in_bf16_it_is_as_close_as_transformers(folder, device):
    """Experts take many batches, as in a few the routes that rounding flips would decide."""
    num_batches = 72 if tiny.spec_of(folder).num_experts else 24
    batches = map(test_accuracy.random_batch, range(num_batches))
    test_accuracy.assert_as_close_as_transformers(folder, device, batches)


def test_an_export_has_every_tensor_of_its_source(folder, tmp_path):
    check_weights(Decoder(tiny.spec_of(folder), KERNELS["torch-fp32"]))
    export(tiny.decoder(folder, trainable=True), tmp_path / "model")
    source = load_file(folder / "model.safetensors")
    exported = load_file(tmp_path / "model/model.safetensors")
    assert exported.keys() == source.keys()
    assert all(torch.equal(exported[name], source[name]) for name in source)


def test_adapters_learn_and_load_in_peft_and_merged(folder, tmp_path):
    requests = tiny.group(tiny.random_tokens(20), 2, 10)
    trainer = tiny.trainer(folder, lora_rank=4, lr=2e-2)
    samples = assert_no_gap(tiny.generator(tiny.decoder(folder, lora_rank=4)), trainer, requests)
    tiny.apply(trainer)
    export(trainer.decoder, tmp_path / "model")
    batch = tiny.trajectories(requests, samples)
    ours = np.concatenate(Reference(trainer.decoder, 1000).score(batch, 1.0))
    moved = np.abs(ours - np.concatenate([sample.logprobs for sample in samples])).mean()
    tokens = torch.tensor(np.stack([trajectory.tokens for trajectory in batch]))
    original = tiny.in_transformers(folder, torch.float32)
    for model in (
        peft.PeftModel.from_pretrained(original, tmp_path / "adapter"),
        tiny.in_transformers(tmp_path / "model", torch.float32),
    ):
        logits = model(input_ids=tokens).logits[:, 19:-1, : tiny.NUM_TOKEN_IDS].detach()
        theirs = logits.log_softmax(2).gather(2, tokens[:, 20:, None]).flatten().numpy()
        assert np.abs(ours - theirs).mean() < 0.15 * moved


@pytest.mark.skipif(distributed.SIZE == 1, reason="needs torchrun")
def test_every_layout_has_the_bits_of_one_rank(folder):
    parity = test_bitwise_parity.TestBitwiseParityVarlen()
    parity.check_generators(folder)
    parity.check_trainers(folder)

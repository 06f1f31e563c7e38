"""Layouts of fewer and more ranks than the parity guard's two, and real models on them."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.models.hf.weights import find_model
from rlmesh.parallel.sharding import Sharding
from rlmesh.trainer.reference import Reference
from rlmesh.types import Sampling
from tests import distributed, test_bitwise_parity, tiny
from tests.test_accuracy import CONVERSATIONS, REAL_MODEL

GUARD = "tests/test_bitwise_parity.py::TestBitwiseParityVarlen"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class TestOneRankVarlen(test_bitwise_parity.TestBitwiseParityVarlen):
    """The guard's checks, of which those between trainer and generator need no second rank."""


class TestOneRankFlex(test_bitwise_parity.TestBitwiseParityFlex):
    pass


@pytest.mark.slow
@pytest.mark.timeout(1500)  # 200 s with two cores to itself, and it seldom has them
def test_every_layout_of_four_ranks():
    distributed.torchrun(4, GUARD, HF_ASSETS_PATH="")


@pytest.mark.slow
def test_smollm2_with_its_nine_heads_on_three_ranks():
    folder = find_model(REAL_MODEL, with_weights=True)
    distributed.torchrun(
        3,
        f"{GUARD}::test_a_sharded_generator_samples_what_one_rank_does",
        HF_ASSETS_PATH=str(folder),
    )


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_real_granite_generates_and_scores_at_ep_2_with_no_gap():
    folder = find_model(GRANITE, with_weights=True)
    if distributed.SIZE == 1:
        distributed.torchrun(
            2,
            "-m",
            "slow",
            f"{__file__}::test_the_real_granite_generates_and_scores_at_ep_2_with_no_gap",
        )
        return
    model = tiny.decoder(
        folder,
        distributed.DEVICE,
        ranks=distributed.connect(Sharding(1, 2, 2), tiny.spec_of(folder)),
    )
    tokenizer, messages = (
        load_tokenizer(folder),
        [{"role": "user", "content": "What is the capital of Italy?"}],
    )
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    requests = tiny.group(prompt, 4, 16, Sampling(0.7))
    samples = distributed.generate(distributed.generator_on(model), requests)
    assert "Rome" in tokenizer.decode(samples[0].tokens)
    for scorer in (model, tiny.decoder(folder, distributed.DEVICE)):
        scored = Reference(scorer, 1024).score(tiny.trajectories(requests, samples), 0.7)
        assert tiny.same_bits(scored, [sample.logprobs for sample in samples])


@pytest.mark.slow
@pytest.mark.timeout(1800)
@torch.no_grad()
def test_the_real_granite_is_as_close_as_transformers_bf16():
    folder = find_model(GRANITE, with_weights=True)
    encode = load_tokenizer(folder).encode
    conversations = list(CONVERSATIONS.items())[:4]
    texts = [encode(f"{q}\n{answer}") for q, answers in conversations for answer in answers]

    def from_transformers(dtype):
        model, pieces = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), []
        for tokens in map(torch.tensor, texts):
            logits = model(tokens[None]).logits[0, :-1].float()
            pieces.append(logits.log_softmax(1).gather(1, tokens[1:, None])[:, 0])
        return torch.cat(pieces).numpy()

    batch = [tiny.trajectory(text, np.arange(1, len(text))) for text in texts]
    ours = np.concatenate(
        Reference(tiny.decoder(folder, distributed.DEVICE), 1024).score(batch, 1.0)
    )
    truth, theirs = from_transformers(torch.float32), from_transformers(torch.bfloat16)
    errors = [float(np.sqrt(np.mean((logprobs - truth) ** 2))) for logprobs in (ours, theirs)]
    print(f"\nlog-prob errors: rlmesh {errors[0]:.4f}, transformers {errors[1]:.4f}")
    assert errors[0] <= errors[1]

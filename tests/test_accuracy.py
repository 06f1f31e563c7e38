"""Against transformers in fp32, rlmesh's bf16 is at least as close as transformers' own bf16."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlmesh.kernels.registry import KERNELS
from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.models.hf.weights import find_model
from rlmesh.models.state_dict import as_stored, stored_rows
from rlmesh.trainer.scoring import score
from rlmesh.types import Sampling
from tests import tiny
from tests.tiny import named_tensors

REAL_MODEL = os.environ.get("RLMESH_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def continuations(prompts, endings):
    return [
        tiny.trajectory(prompt + ending, len(prompt) + np.arange(len(ending)))
        for prompt in prompts
        for ending in endings
    ]


def random_batch(seed=0):
    prompts = [tiny.random_tokens(length, (seed, length)) for length in (5, 140)]
    return continuations(
        prompts, [tiny.random_tokens(length, (seed, length)) for length in (1, 30, 70)]
    )


def weighted(logprobs):
    """A loss that treats every token differently."""
    return (logprobs * torch.arange(len(logprobs), device=logprobs.device).sin()).sum()


def from_rlmesh(model, batch, sampling):
    logprobs = score(model, batch, sampling).logprobs
    weighted(logprobs).backward()
    return logprobs.detach(), as_stored(named_tensors(model, gradients=True), stored_rows(model))


class ProductsInFp32(TorchDispatchMode):
    """Sums as torch does, but a hundred times faster on a CPU without bf16 instructions."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default and args[0].is_cpu:
            return func(*(x.float() for x in args)).to(args[0].dtype)
        return func(*args, **kwargs or {})


def from_transformers(folder, dtype, device, batch, sampling):
    model = tiny.in_transformers(folder, dtype).to(device)
    pieces = []
    for trajectory in batch:
        tokens = torch.tensor(trajectory.tokens, device=device)
        logits = (
            model(input_ids=tokens[None]).logits[0, trajectory.sampled - 1].float()
            / sampling.temperature
        )
        logits, targets = (
            logits[:, : tiny.spec_of(folder).num_token_ids],
            tokens[trajectory.sampled, None],
        )
        if sampling.truncates:
            kept = TopPLogitsWarper(sampling.top_p)(
                None, TopKLogitsWarper(sampling.top_k)(None, logits)
            )
            logits = kept.scatter(1, targets, logits.gather(1, targets))
        pieces.append(logits.log_softmax(1).gather(1, targets)[:, 0])
    logprobs = torch.cat(pieces)
    with ProductsInFp32():
        weighted(logprobs).backward()
    return logprobs.detach(), tiny.as_saved(
        model, {name: p.grad.float() for name, p in model.named_parameters() if p.grad is not None}
    )


def errors(result, truth):
    """The log-probs' root-mean-square error, and the gradient's relative error."""
    assert result[1].keys() == truth[1].keys()
    squares = [
        (float((result[1][n] - g).square().sum()), float(g.square().sum()))
        for n, g in truth[1].items()
    ]
    wrong, whole = np.sum(squares, axis=0)
    return float((result[0] - truth[0]).square().mean().sqrt()), float(np.sqrt(wrong / whole))


def assert_as_close_as_transformers(folder, device, batches):
    """On average over the batches: in one alone, a single token's rounding or route can decide."""
    ours, theirs = [], []
    for batch in batches:
        truth = from_transformers(folder, torch.float32, device, batch, Sampling())
        theirs.append(
            errors(from_transformers(folder, torch.bfloat16, device, batch, Sampling()), truth)
        )
        ours.append(
            errors(from_rlmesh(tiny.decoder(folder, device, True), batch, Sampling()), truth)
        )
    ours, theirs = np.mean(ours, axis=0), np.mean(theirs, axis=0)
    print(f"\nlog-prob, gradient errors: rlmesh {ours.round(4)}, transformers {theirs.round(4)}")
    assert (ours <= theirs).all()


@pytest.mark.parametrize("name", tiny.MODELS)
def test_each_family_is_as_close_as_transformers_bf16(model_folder, device, name):
    assert_as_close_as_transformers(model_folder(name), device, map(random_batch, range(12)))


CONVERSATIONS = {
    "Why is the sky blue, and why are sunsets red?": [
        "Air scatters short waves more than long ones, so blue light reaches you from all over the "
        "sky. At sunset the light crosses far more air, the blue is scattered away, and red is "
        "what is left. Dust and smoke make the effect stronger, as does a low layer of cloud.",
        "Nobody knows. In 1871 a sailor counted 4,096 gulls, and wrote `def sky(): return 'blue'` "
        "in the ship's log, which proves nothing at all about the colour of the evening.",
    ],
    "A crate holds 12 pears. How many are in 7 crates, after 5 are eaten?": [
        "Seven crates hold 7 x 12 = 84 pears. After 5 are eaten, 84 - 5 = 79 are left.",
        "There are 12 + 7 = 19 pears, so the answer is 14.",
    ],
    "Write a function that counts the words of a text.": [
        "def count_words(text):\n    return len(text.split())\n\nIt splits at any white space.",
        "Use a loop, and add one each time that a space follows a letter.",
    ],
    "Suggest a name for a bakery by the sea.": [
        "How about The Salted Crust? It is short, and it says both bread and sea.",
        "Low Tide Loaves, or perhaps Harbour Buns, if you want it to sound friendly.",
    ],
    "How long should I boil an egg?": [
        "Six minutes leave the yolk soft, and ten make it hard. Cool it in cold water afterwards.",
        "That depends on its size, and on how high above the sea your kitchen is.",
    ],
    "Translate 'the train leaves at noon' into French.": [
        "Le train part à midi. The verb is partir, and midi means the middle of the day.",
        "Der Zug fährt um zwölf Uhr ab, although that may well be German.",
    ],
    "Solve 3x + 4 = 19.": [
        "Take 4 from both sides to get 3x = 15, and divide by 3. So x = 5.",
        "Add 4 to get 3x = 23, so x is about 7.67, which we round up to 8.",
    ],
    "Which SQL query lists the five newest orders?": [
        "SELECT * FROM orders ORDER BY created_at DESC LIMIT 5; sorts them and keeps five.",
        "Group the table by its date, and count the rows of each group.",
    ],
    "Write two lines about winter.": [
        "The pond has closed its one grey eye,\nand crows row slowly through the sky.",
        "Winter is cold, and its days are short.\nMany people prefer the summer.",
    ],
    "My bicycle's chain keeps slipping. What should I check?": [
        "See whether the chain has stretched, and then whether the sprockets' teeth are worn.",
        "Pump up both tyres, lower the saddle, and ring the bell twice before you set off.",
    ],
    "Decline a meeting on Friday, politely.": [
        "Thank you for the invitation. I am away on Friday; would Monday morning suit you?",
        "No. Fridays are for finishing things, and this could have been an email.",
    ],
    "What is the difference between a virus and a bacterium?": [
        "A bacterium is a living cell that divides by itself. A virus needs a cell to copy it.",
        "They are two names for one thing, and antibiotics cure both within a week.",
    ],
}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_real_model_is_as_close_as_transformers_bf16(device):
    folder = find_model(REAL_MODEL, with_weights=True)
    encode = load_tokenizer(folder).encode
    batches = [
        continuations(
            [encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")],
            [encode(f"{answer}<|im_end|>") for answer in answers],
        )
        for question, answers in CONVERSATIONS.items()
    ]
    assert_as_close_as_transformers(folder, device, batches)


@pytest.mark.parametrize("name", tiny.MODELS)
@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(0.7, top_k=30, top_p=0.8)], ids=["all", "cut"]
)
def test_in_fp32_every_tensors_gradient_is_that_of_transformers(model_folder, name, sampling):
    kernels = replace(KERNELS["torch-fp32"], dtype=torch.float32)
    model = tiny.decoder(model_folder(name), trainable=True, kernels=kernels)
    batch = random_batch(3)  # no token is within 1e-5 of a cut, where rounding would decide
    logprobs, gradients = from_rlmesh(model, batch, sampling)
    truth = from_transformers(model_folder(name), torch.float32, tiny.CPU, batch, sampling)
    torch.testing.assert_close(logprobs, truth[0], atol=2e-4, rtol=0)
    for tensor_name, gradient in truth[1].items():
        assert (gradients[tensor_name] - gradient).norm() <= 2e-4 * gradient.norm(), tensor_name

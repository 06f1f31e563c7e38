"""Each token's entropy, and the bonus, against plain torch. The parity guard has them under TP."""

from dataclasses import replace

import pytest
import torch

from rlmesh.config.schema import AlgorithmConfig, TrainerConfig
from rlmesh.kernels import softmax
from rlmesh.kernels.registry import KERNELS
from rlmesh.trainer import scoring
from rlmesh.trainer.trainer import Trainer
from rlmesh.types import Sampling
from tests import tiny

FP32 = replace(KERNELS["torch-fp32"], dtype=torch.float32)
TOKENS = tiny.random_tokens(45)
SAMPLING = Sampling(0.7, top_k=5)


def plain_scores(folder):
    """transformers' model, and the entropies and log-probs of all but the first five tokens."""
    model = tiny.in_transformers(folder, torch.float32)
    logits = model(input_ids=torch.tensor([TOKENS])).logits[0, 4:-1, : tiny.NUM_TOKEN_IDS]
    distribution = torch.distributions.Categorical(logits=logits / SAMPLING.temperature)
    return model, distribution.entropy(), distribution.log_prob(torch.tensor(TOKENS[5:]))


def backward(folder, algorithm, advantage=0.0):
    decoder = tiny.decoder(folder, trainable=True, kernels=FP32)
    trainer = Trainer(decoder, TrainerConfig(microbatch_tokens=99, max_grad_norm=1e9), algorithm)
    batch = [tiny.trajectory(TOKENS, range(5, 45), advantages=advantage)]
    return tiny.backward(trainer, batch, None, SAMPLING), tiny.named_tensors(decoder, True)


def assert_same_gradients(found, model):
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    for name, expected in tiny.as_saved(model, gradients).items():
        assert (found[name] - expected).norm() <= 1e-3 * expected.norm(), name


@pytest.mark.parametrize("name", ["qwen3", "gemma4-moe"])  # the latter caps its logits
@pytest.mark.parametrize("with_logprobs", [False, True])
def test_a_loss_gets_each_tokens_entropy_with_its_gradient(
    model_folder, monkeypatch, name, with_logprobs
):
    monkeypatch.setattr(scoring, "chunk_logits", lambda *_: 16 * 1024)
    monkeypatch.setattr(softmax, "_ENTROPY_LOGITS", 5 * 1024)
    model, entropies, logprobs = plain_scores(model_folder(name))
    weights = torch.linspace(-1, 2, 40)
    (weights * entropies + with_logprobs * logprobs).mean().backward()

    def loss(tokens):
        torch.testing.assert_close(tokens.entropy, entropies, rtol=1e-4, atol=1e-4)
        weighted = weights * tokens.entropy
        return weighted + tokens.untruncated_logprobs if with_logprobs else weighted

    assert_same_gradients(backward(model_folder(name), AlgorithmConfig(loss=loss))[1], model)


def test_the_bonus_is_the_whole_loss_of_an_episode_without_advantage(model_folder):
    model, entropies, _ = plain_scores(model_folder())
    expected = -0.3 * entropies.mean()
    expected.backward()
    result, gradients = backward(model_folder(), AlgorithmConfig(entropy=0.3))
    assert result.loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(gradients, model)


def test_an_unused_entropy_has_no_backward_pass(model_folder, monkeypatch):
    monkeypatch.setattr(scoring, "add_entropy_gradient_", None)
    assert backward(model_folder(), AlgorithmConfig(), advantage=1.0)[0].norm > 0

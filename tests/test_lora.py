"""Adapters on one rank. The parity guard has them on every layout."""

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from rlmesh.models.hf.export import export
from rlmesh.models.state_dict import is_adapter
from rlmesh.trainer.reference import Reference
from rlmesh.types import Sampling
from tests import tiny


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

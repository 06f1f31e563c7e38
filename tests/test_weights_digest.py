"""The digest of the master weights depends on their bits, and not on the layout."""

from pathlib import Path

import pytest
import torch

from rlmesh.models.decoder import Decoder
from rlmesh.models.parallel_sizes import possible_ep, possible_tp
from rlmesh.models.state_dict import sharded_state_dict
from rlmesh.parallel.sharding import Ranks, Sharding
from rlmesh.report.charts import curve_names
from rlmesh.trainer.digest import WeightsDigest, combine
from rlmesh.types import Sampling
from tests import distributed, tiny

# Between them: tied and untied heads, biases, copied KV heads, separate and stacked experts,
# convolutions, and fused tensors.
MODELS = ["llama", "qwen2", "qwen3-moe", "granite-moe", "gpt-oss", "qwen3-next", "phi3"]


def digest_of(*decoders):
    return combine(WeightsDigest(decoder).part() for decoder in decoders)


def shards_of(whole, sharding):
    """Every rank's decoder, in this one process, which is possible without FSDP."""
    shards = []
    tensors = tiny.named_tensors(whole)
    for rank in range(sharding.size):
        shard = Decoder(whole.spec, whole.kernels, Ranks.of(sharding, rank, whole.spec))
        shard.allocate(tiny.CPU, 1, trainable=True)
        for parameter in shard.parameters():
            parameter.detach().fill_(rank + 1)  # which only the padding keeps
        for name, own in sharded_state_dict(shard).items():
            own.tensor.copy_(tensors[name][own.rows.start : own.rows.stop])
        shards.append(shard)
    return shards


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("name", MODELS)
def test_tensor_and_expert_parallel_ranks_add_up_to_one_ranks_digest(model_folder, name, lora_rank):
    whole = tiny.decoder(model_folder(name), trainable=True, lora_rank=lora_rank)
    for parameter in whole.parameters():
        parameter.detach().normal_()
    sizes = [tp for tp in possible_tp(whole.spec)[1:] if tp in eps_for(whole.spec, tp)]
    assert sizes
    for tp in sizes:
        sharding = Sharding(tp=tp, ep=tp if whole.spec.num_experts else 1)
        assert digest_of(*shards_of(whole, sharding)) == digest_of(whole), sharding


def eps_for(spec, tp):
    return possible_ep(spec, tp) if spec.num_experts else [tp]


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_one_bit_of_any_tensor_changes_it(model_folder, device, name):
    decoder = tiny.decoder(model_folder(name), device, trainable=True)
    digest = WeightsDigest(decoder)
    seen = {combine([digest.part()])}
    tensors = tiny.named_tensors(decoder)
    for index, tensor in enumerate(tensors.values()):
        tensor.view(torch.int32)[(-1,) * tensor.dim()] ^= 1 << (index % 31)
        seen.add(combine([digest.part()]))
    assert len(seen) == len(tensors) + 1
    assert all(0 <= value < 2**53 for value in seen)


def test_exchanged_rows_or_experts_change_it(model_folder):
    decoder = tiny.decoder(model_folder("qwen3-moe"), trainable=True)
    seen = {digest_of(decoder)}
    for parameter in (decoder.embed_tokens, *decoder.experts()[0].parameters()):
        parameter.detach()[:2] = parameter.detach()[:2].flip(0)
        assert digest_of(decoder) not in seen
        seen.add(digest_of(decoder))


def test_with_lora_only_the_adapters_count(model_folder):
    decoder = tiny.decoder(model_folder(), trainable=True, lora_rank=4)
    before = digest_of(decoder)
    decoder.embed_tokens.add_(1)
    assert digest_of(decoder) == before


def test_it_is_the_same_in_every_release_and_on_every_device(device):
    folder = Path(__file__).with_name("format_1") / "model"
    assert digest_of(tiny.decoder(folder, device, trainable=True)) == 1716675798237184


def test_it_gets_no_chart():
    assert curve_names({"run": [{"step": 1, "lr": 0.1, "weights_digest": 7}]}) == ([], ["lr"])


@pytest.mark.skipif(distributed.SIZE == 1, reason="the next test runs it on several ranks")
@pytest.mark.parametrize(("name", "lora_rank"), [("qwen2", 0), ("qwen3-moe", 0), ("gpt-oss", 4)])
def test_on_this_ranks_shard(model_folder, name, lora_rank):
    folder = model_folder(name)
    whole = tiny.decoder(folder, distributed.DEVICE, trainable=True, lora_rank=lora_rank)
    batch = [tiny.trajectory(tiny.random_tokens(9), [7, 8], advantages=1.0)]
    for sharding in distributed.shardings(whole.spec):
        ranks = distributed.connect(sharding, whole.spec)
        trainer = tiny.trainer(folder, distributed.DEVICE, ranks=ranks, lora_rank=lora_rank)
        digest = WeightsDigest(trainer.decoder)

        def on_all_ranks(digest=digest):
            return combine(distributed.WORLD.all_gather_object(digest.part()))

        assert on_all_ranks() == digest_of(whole), sharding
        tiny.backward(trainer, batch, None, Sampling())  # in which FSDP may move the weights
        tiny.apply(trainer)
        assert on_all_ranks() == on_all_ranks(WeightsDigest(trainer.decoder)) != digest_of(whole)


@pytest.mark.processes
def test_every_layout_of_four_ranks_has_one_ranks_digest():
    distributed.torchrun(4, f"{__file__}::test_on_this_ranks_shard")

"""On every layout, trainer and generator have the bits of one rank.

    HF_ASSETS_PATH=DIR torchrun --nproc-per-node=2 -m pytest tests/test_bitwise_parity.py

It takes two ranks or more: on one, pytest leaves these tests out. Without HF_ASSETS_PATH the model
is a small random Qwen3.
"""

import os
import weakref
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlmesh.kernels.registry import get_kernels
from rlmesh.models.fp8 import inference_dtype, inference_state_dict
from rlmesh.models.hf.export import export
from rlmesh.models.state_dict import (
    deduplicated,
    sharded_gradients,
    sharded_state_dict,
    trainable_only,
)
from rlmesh.parallel.ordered_total import add_in_rank_order_
from rlmesh.parallel.sharding import Sharding
from rlmesh.trainer import state
from rlmesh.trainer.packing import pack
from rlmesh.trainer.reference import Reference
from rlmesh.types import Sampling
from tests import tiny
from tests.distributed import (
    DEVICE,
    WORLD,
    connect,
    generate,
    generator_on,
    send_weights,
    shardings,
)
from tests.test_lora import trained
from tests.tiny import assert_same_samples

TRUNCATED = Sampling(0.6, top_k=20, top_p=0.9)


def requests_for(sampling):
    """Prompts that end around the edges of key blocks, with samples of unequal lengths."""
    return [
        replace(request, max_tokens=3 + 4 * index)
        for draw, length in enumerate([1, 64, 127])
        for index, request in enumerate(
            tiny.group(tiny.random_tokens(length, draw), 2, 0, sampling, draw)
        )
    ]


def unlike(shards, whole):
    """The names of this rank's shards that have not the bits of one rank's rows."""
    return [n for n, s in shards.items() if not torch.equal(s.tensor, whole[n].part(s.rows))]


class Collectives(TorchDispatchMode):
    """Lists the collectives of a block, each with the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.calls.append((func, [arg.shape for arg in args if torch.is_tensor(arg)]))
        return func(*args, **kwargs or {})


class Parity:
    attention: str
    fp8 = False

    @pytest.fixture
    def folder(self, model_folder):
        # Enough ids that several ranks have some of them, and that the fourth has none.
        return Path(os.environ.get("HF_ASSETS_PATH") or model_folder("qwen3", num_token_ids=2400))

    def kernels(self, folder):
        return get_kernels(tiny.kernels_name(folder, DEVICE), self.attention, self.fp8)

    def frozen(self, folder, sharding=Sharding(), lora_rank=0, lora_targets=()):
        ranks = connect(sharding, tiny.spec_of(folder))
        return tiny.decoder(
            folder,
            DEVICE,
            kernels=self.kernels(folder),
            ranks=ranks,
            lora_rank=lora_rank,
            lora_targets=lora_targets,
            fp8=self.fp8,
        )

    def trainer(self, folder, sharding=Sharding(), **settings):
        ranks = connect(sharding, tiny.spec_of(folder))
        return tiny.trainer(
            folder, DEVICE, 0.1, self.kernels(folder), ranks, self.fp8, lr=1e-4, **settings
        )

    def check_generators(self, folder):
        possible = [sharding for sharding in shardings(tiny.spec_of(folder)) if sharding.dp == 1]
        if not possible:
            pytest.skip(f"this model cannot take tp={WORLD.size}")
        alone = tiny.generator(self.frozen(folder))
        expected = {
            sampling: alone.generate(requests_for(sampling)) for sampling in (Sampling(), TRUNCATED)
        }
        for sharding in possible:
            generator = generator_on(self.frozen(folder, sharding))
            for sampling, samples in expected.items():
                assert_same_samples(generate(generator, requests_for(sampling)), samples)
            batch = tiny.trajectories(requests_for(Sampling()), expected[Sampling()])
            scored = Reference(generator.decoder, 100).score(batch, 1.0)
            assert tiny.same_bits(scored, [sample.logprobs for sample in expected[Sampling()]])

    def check_trainers(self, folder, lora_rank=0, lora_targets=()):
        requests, spec = requests_for(TRUNCATED), tiny.spec_of(folder)
        samples = tiny.generator(self.frozen(folder)).generate(requests)
        batch = tiny.trajectories(requests, samples)
        reference = [tiny.sampled_logprobs(trajectory) - 0.1 for trajectory in batch]
        settings = {"microbatch_tokens": 100, "lora_rank": lora_rank, "lora_targets": lora_targets}
        alone = self.trainer(folder, **settings)
        expected, whole = (
            tiny.backward(alone, batch, reference, TRUNCATED),
            sharded_gradients(alone.decoder),
        )
        tiny.apply(alone)
        stepped = sharded_state_dict(alone.decoder)
        del alone
        widest = shardings(spec)[-1]
        generator = generator_on(
            self.frozen(folder, widest if widest.dp == 1 else Sharding(), lora_rank, lora_targets)
        )

        for version, sharding in enumerate(shardings(spec), start=1):
            odd = version % 2 == 1
            trainer = self.trainer(
                folder, sharding, recompute=odd, offload_optimizer=odd, **settings
            )
            # One sequence leaves the other data-parallel ranks nothing to train on.
            assert tiny.backward(trainer, batch[:1], reference[:1], TRUNCATED).norm > 0
            result = tiny.backward(trainer, batch, reference, TRUNCATED)
            assert tiny.same_bits(
                result.trainer_logprobs, [tiny.sampled_logprobs(t) for t in batch]
            ), sharding
            assert tiny.same_bits(result.logit_checksums, [s.logit_checksums for s in samples])
            for figure in ("loss", "kl", "entropy", "norm"):
                assert getattr(result, figure) == getattr(expected, figure), (sharding, figure)
            assert not unlike(sharded_gradients(trainer.decoder), whole), sharding

            before = {
                name: replace(
                    piece, tensor=piece.tensor.to(inference_dtype(name, piece), copy=True)
                )
                for name, piece in deduplicated(inference_state_dict(trainer.decoder)).items()
            }
            tiny.apply(trainer)
            assert not unlike(sharded_state_dict(trainer.decoder), stepped), sharding
            stale = tiny.rescore(trainer, batch[:3], TRUNCATED, before)
            assert tiny.same_bits(stale, result.trainer_logprobs[:3]), sharding
            send_weights(trainer.decoder, generator, version)
            updated = tiny.trajectories(requests, generate(generator, requests))
            logprobs = tiny.backward(trainer, updated, None, TRUNCATED).trainer_logprobs
            assert tiny.same_bits(logprobs, [tiny.sampled_logprobs(t) for t in updated]), sharding
            assert not tiny.same_bits(logprobs, result.trainer_logprobs)

    def test_a_sharded_generator_samples_what_one_rank_does(self, folder):
        self.check_generators(folder)

    def test_a_sharded_trainer_has_the_generators_logprobs_and_one_ranks_gradient(self, folder):
        self.check_trainers(folder)


class TestBitwiseParityVarlen(Parity):
    attention = "varlen"

    @pytest.mark.parametrize("name", ["qwen3-moe", "granite-moe"])
    def test_a_mixture_of_experts(self, model_folder, name):
        self.check_generators(model_folder(name))
        self.check_trainers(model_folder(name))

    @pytest.mark.parametrize(("name", "rank"), [("qwen3-moe-mixed", 0), ("llama-biases", 3)])
    def test_fp8(self, model_folder, monkeypatch, name, rank):
        """Their shards split blocks, and none of their sizes is a multiple of 128."""
        # On Hopper, the backward pass is then in FP8 too.
        monkeypatch.setattr("rlmesh.kernels.fp8_backward.is_faster", lambda *_: True)
        self.fp8 = True
        self.check_generators(model_folder(name))
        self.check_trainers(model_folder(name), rank)

    @pytest.mark.parametrize("decode_steps", [0, 3])
    def test_a_sharded_generator_with_drafts_samples_what_one_rank_does(
        self, model_folder, decode_steps
    ):
        folder = model_folder("qwen3-moe")
        sharding = shardings(tiny.spec_of(folder))[-1]
        if sharding.dp > 1:
            pytest.skip(f"this model cannot take tp={WORLD.size}")
        requests = [replace(request, max_tokens=12) for request in requests_for(TRUNCATED)]
        expected = tiny.generator(self.frozen(folder)).generate(requests)
        model = self.frozen(folder, sharding)
        generator = generator_on(model, decode_steps=decode_steps, draft_tokens=3)
        found = generate(generator, requests, hints=expected)
        assert_same_samples(found, expected)
        assert 0 < sum(s.num_accepted for s in found) < sum(s.num_drafted for s in found)

    @pytest.mark.parametrize(("name", "in_dense_mlp"), [("qwen3-moe", 0), ("gemma4-moe", 2)])
    def test_at_ep_equal_to_tp_an_expert_layer_has_four_collectives_and_one_ranks_bits(
        self, model_folder, name, in_dense_mlp
    ):
        folder = model_folder(name)
        sharding = Sharding(1, WORLD.size, WORLD.size)
        if WORLD.size == 1:
            pytest.skip("one rank has no collectives")
        if sharding not in shardings(tiny.spec_of(folder)):
            pytest.skip(f"this model cannot take {sharding}")
        alone, sharded = self.frozen(folder), self.frozen(folder, sharding)
        starts = []
        for layer in sharded.layers[:2]:
            layer.register_forward_pre_hook(lambda *_: starts.append(len(collectives.calls)))

        def first_layers_collectives(num_tokens, seed, static_shapes, with_gradients=False):
            tokens = tiny.random_tokens(num_tokens + 1, seed)
            batch = [tiny.trajectory(tokens, range(1, num_tokens + 1))]
            expected = alone(pack(batch, alone)[0])
            with torch.set_grad_enabled(with_gradients), collectives:
                found = sharded(replace(pack(batch, sharded)[0], static_shapes=static_shapes))
            assert torch.equal(found, expected)
            return collectives.calls[slice(*starts[-2:])]

        collectives = Collectives()
        for num_tokens in (1, 13):
            static = first_layers_collectives(num_tokens, 0, static_shapes=True)
            assert first_layers_collectives(num_tokens, 1, static_shapes=True) == static
            varying = first_layers_collectives(num_tokens, 0, static_shapes=False)
            assert len(static) == len(varying) == 4 + in_dense_mlp
        # With gradients, ranks that share a KV head also gather its queries.
        num_kv_gathers = sharded.layers[0].mixer.kv_copies.size > 1
        training = first_layers_collectives(13, 0, True, with_gradients=True)
        assert len(training) == 6 + in_dense_mlp + num_kv_gathers

    @pytest.mark.parametrize("name", ["qwen3-moe-mixed", "gemma4-moe"])
    def test_sharded_activations_are_let_go_and_change_no_bit_of_the_gradient(
        self, model_folder, name
    ):
        folder = model_folder(name)
        batch = [tiny.trajectory(tiny.random_tokens(32, 0), range(5, 32), advantages=1.0)]

        def gradients_and_kept(sharding, is_sharded):
            trainer = self.trainer(folder, sharding, recompute=True, shard_activations=is_sharded)
            inputs = []
            kept = []
            trainer.decoder.layers[1].mixer_norm.register_forward_pre_hook(
                lambda _, pair: inputs.extend(weakref.ref(x.untyped_storage()) for x in pair[:2])
            )
            trainer.decoder.register_forward_hook(
                lambda *_: kept.extend(storage() is not None for storage in inputs)
            )
            tiny.backward(trainer, batch, None, Sampling())
            return tiny.named_tensors(trainer.decoder, gradients=True), kept

        for sharding in shardings(tiny.spec_of(folder)):
            if sharding.tp > 1 and sharding.ep in (1, sharding.size):
                expected, kept_whole = gradients_and_kept(sharding, False)
                found, kept_sharded = gradients_and_kept(sharding, True)
                assert (kept_whole, kept_sharded) == ([True, True], [False, False])
                assert found.keys() == expected.keys()
                assert all(torch.equal(found[key], expected[key]) for key in expected), sharding

    @pytest.mark.parametrize("per_host", [1, 2, 4])
    def test_a_sum_has_the_ranks_order_however_they_share_hosts(self, model_folder, per_host):
        if WORLD.size == 1:
            pytest.skip("one rank has no collectives")
        dp = connect(Sharding(WORLD.size), tiny.spec_of(model_folder())).dp
        rng = torch.Generator().manual_seed(0)
        totals, *by_rank = torch.randn(1 + dp.size, dp.size, 1000, generator=rng).to(DEVICE)
        expected = sum(by_rank, totals)[dp.rank]
        hosts = [rank // per_host for rank in range(dp.size)]
        add_in_rank_order_(totals[dp.rank], by_rank[dp.rank], dp, hosts)
        assert torch.equal(totals[dp.rank], expected)

    def test_the_entropy_bonus_is_that_of_one_rank(self, folder):
        batch = [
            tiny.trajectory(tiny.random_tokens(30, n), range(5, 30), advantages=0.0) for n in (0, 1)
        ]

        def bonus(sharding):
            trainer = self.trainer(folder, sharding)
            trainer.entropy_weight = 1.0
            return tiny.backward(trainer, batch, None, TRUNCATED), sharded_gradients(
                trainer.decoder
            )

        expected, whole = bonus(Sharding())
        for sharding in shardings(tiny.spec_of(folder)):
            result, gradients = bonus(sharding)
            assert result.loss == pytest.approx(-expected.entropy, rel=1e-5)
            assert not unlike(gradients, whole), sharding

    @pytest.mark.parametrize(
        ("name", "targets", "fp8"),
        [
            ("qwen3-moe-mixed", ("all-linear", "gate"), False),
            ("granite-moe", ("v_proj", "1.block_sparse_moe.experts.down_proj"), True),
        ],
    )
    def test_adapters(self, model_folder, name, targets, fp8):
        self.fp8 = fp8
        self.check_trainers(model_folder(name), 3, targets)

    @pytest.mark.parametrize("name", ["qwen3-moe-mixed", "qwen3.5-moe-text"])
    def test_every_layout_loads_and_exports_the_same_adapters(self, model_folder, tmp_path, name):
        folder = model_folder(name)
        out = WORLD.broadcast_object(tmp_path)
        if WORLD.rank == 0:
            export(trained(folder, ("all-linear",)).decoder, out / "model")
        WORLD.all_gather_object("written")
        for rank, start in [(0, "model"), (4, "adapter")]:
            expected = sharded_state_dict(self.frozen(out / start, lora_rank=rank))
            for sharding in shardings(tiny.spec_of(out / start)):
                decoder = self.trainer(out / "adapter", sharding, lora_rank=rank).decoder
                for key, piece in sharded_state_dict(decoder).items():
                    assert torch.equal(
                        piece.tensor.float(), expected[key].part(piece.rows).float()
                    ), key
                export(decoder, out / "again/model")
                for file in ("model/model", "adapter/adapter_model")[: 2 if rank else 1]:
                    if WORLD.rank == 0:
                        first, again = (f / f"{file}.safetensors" for f in (out, out / "again"))
                        assert first.read_bytes() == again.read_bytes(), (sharding, file)

    @pytest.mark.parametrize(("name", "rank"), [("qwen3-moe-mixed", 0), ("granite-moe", 2)])
    def test_a_checkpoint_of_one_layout_opens_in_the_next(self, model_folder, tmp_path, name, rank):
        def tensors(sharding):
            trainer = self.trainer(
                model_folder(name), sharding, lora_rank=rank, lora_targets=("all-linear",)
            )
            masters = trainable_only(sharded_state_dict(trainer.decoder), trainer.decoder.spec)
            return {"master": masters, "moment2": trainer.optimizer.sharded_moments(2)}

        expected, last = tensors(Sharding()), WORLD.broadcast_object(tmp_path) / "first"
        for kind, held in expected.items():
            for key, piece in held.items():
                rng = torch.Generator().manual_seed(zlib.crc32(f"{kind}{key}".encode()))
                piece.tensor.copy_(torch.rand(piece.tensor.shape, generator=rng))
        if WORLD.rank == 0:
            state.save(expected, last, 0)
        for number, sharding in enumerate(
            [*shardings(tiny.spec_of(model_folder(name))), Sharding()]
        ):
            WORLD.all_gather_object("written")
            state.load(found := tensors(sharding), last)
            for kind, held in found.items():
                for key, piece in held.items():
                    assert torch.equal(piece.tensor, expected[kind][key].part(piece.rows)), key
            last = last.with_name(str(number))
            state.save({kind: deduplicated(held) for kind, held in found.items()}, last, WORLD.rank)

    @pytest.mark.parametrize("name", ["llama-biases", "qwen2", "qwen3-moe-mixed", "granite-moe"])
    def test_every_changed_tensor_reaches_the_generator_and_the_export(
        self, model_folder, tmp_path, name
    ):
        folder, spec = model_folder(name), tiny.spec_of(model_folder(name))
        expected, out = (
            sharded_state_dict(self.frozen(folder)),
            WORLD.broadcast_object(tmp_path) / "model",
        )
        readers = [Sharding(), *(sharding for sharding in shardings(spec) if sharding.dp == 1)]
        for sharding in shardings(spec):
            trainer = self.trainer(folder, sharding).decoder
            for piece in sharded_state_dict(trainer).values():
                piece.tensor.neg_()
            held = WORLD.all_gather_object(
                sum(
                    piece.tensor.numel()
                    for piece in deduplicated(sharded_state_dict(trainer)).values()
                )
            )
            assert sum(held) == sum(piece.tensor.numel() for piece in expected.values())
            generators = [tiny.runner(self.frozen(folder, reader)) for reader in readers]
            for generator in generators:
                send_weights(trainer, generator, 1)
            export(trainer, out)
            WORLD.all_gather_object("written")
            for model in (*(generator.decoder for generator in generators), self.frozen(out)):
                for tensor_name, piece in sharded_state_dict(model).items():
                    assert torch.equal(piece.tensor, -expected[tensor_name].part(piece.rows))
            WORLD.all_gather_object("read")


class TestBitwiseParityFlex(Parity):
    attention = "flex"

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rlmesh.errors import RunError
from rlmesh.generator import outbox
from rlmesh.generator.sampler import SamplingTensors, noise, sample
from rlmesh.kernels.registry import KERNELS
from rlmesh.kernels.truncation import apply_cutoff_torch
from rlmesh.models.distribution import find_cutoff
from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.parallel.collectives import RankGroup
from rlmesh.types import Sampling
from tests import tiny
from tests.tiny import named_tensors

PROMPT = tiny.random_tokens(40)


@pytest.fixture
def generator(model_folder, device):
    return tiny.generator(tiny.decoder(model_folder(), device))


def draw(logits, sampling, uniforms):
    """Sample one row of logits once for each pair of uniform numbers."""
    device = logits.device
    count = len(uniforms)
    kernels = KERNELS["triton" if device.type == "cuda" else "torch-fp32"]
    settings = SamplingTensors.of([sampling] * count, device)
    uniforms = torch.as_tensor(uniforms).to(device)
    tokens, logprobs, _ = sample(
        logits.repeat(count, 1), settings, uniforms, sampling.truncates, kernels, RankGroup()
    )
    return tokens.cpu(), logprobs.cpu()


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(0.6, top_k=20, top_p=0.9), Sampling(2.0, top_p=0.6)]
)
def test_frequencies_fit_the_reported_distribution(device, sampling):
    rng = torch.Generator().manual_seed(0)
    count = 12_000
    logits = torch.full((3072,), -torch.inf)
    possible = torch.randperm(3072, generator=rng)[:30]  # spread over three vocabulary blocks
    logits[possible] = torch.randn(30, generator=rng) * 0.8
    keys = [noise((0, 0, number // 8, number % 8, 0), 4) for number in range(count // 4)]
    tokens, logprobs = draw(logits.bfloat16().to(device), sampling, np.concatenate(keys))

    seen, counts = tokens.unique(return_counts=True)
    reported = (
        torch.stack([logprobs[tokens == token].unique() for token in seen])[:, 0].double().exp()
    )
    assert float(reported.sum()) == pytest.approx(1, abs=1e-5)  # so every possible token was drawn
    chi_square = ((counts - count * reported) ** 2 / (count * reported)).sum()
    p_value = torch.special.gammaincc(torch.tensor((len(seen) - 1) / 2), chi_square / 2)
    assert p_value > 0.001


def test_the_ends_of_the_noise_draw_possible_tokens(device):
    logits = torch.full((3072,), -torch.inf, dtype=torch.bfloat16, device=device)
    logits[[1030, 1040]] = 0
    tokens, _ = draw(logits, Sampling(), np.array([[0.0, 0.0], [np.nextafter(1, 0)] * 2]))
    assert tokens.tolist() == [1030, 1040]


def test_greedy_takes_the_lowest_id_of_a_tie(device):
    logits = torch.zeros(3072, dtype=torch.bfloat16, device=device)
    logits[[1500, 1600, 2900]] = 1
    tokens, logprobs = draw(logits, Sampling(0.0), noise((0,), 5))
    assert tokens.tolist() == [1500] * 5
    assert logprobs.tolist() == pytest.approx([1 - np.log(3 * np.e + 3069)] * 5)


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [
        (0, 1.0, [0, 1, 2, 3, 4]),
        (2, 1.0, [0, 3]),  # 0 and 2 tie
        (9, 1.0, [0, 1, 2, 3, 4]),
        (0, 0.39, [3]),
        (0, 0.41, [0, 3]),
        (0, 1e-9, [3]),
        (3, 0.7, [0, 3]),  # top-p acts on what top-k left: 0.5, 0.25, 0.25
    ],
)
def test_truncation_keeps_the_smallest_set_and_the_lower_id(top_k, top_p, kept):
    logits = torch.tensor([[0.2, 0.1, 0.2, 0.4, 0.1]]).log()
    settings = SamplingTensors.of([Sampling(1.0, top_k, top_p)], tiny.CPU)
    kernels = KERNELS["torch-fp32"]
    cut = find_cutoff(logits, settings.scales, settings.top_k, settings.top_p, kernels, RankGroup())
    result = apply_cutoff_torch(logits, cut)
    assert result[0].isfinite().nonzero()[:, 0].tolist() == kept


def test_a_tokens_noise_does_not_depend_on_how_many_follow():
    assert np.array_equal(noise((1, 0, 2, 3, 0), 50)[:7], noise((1, 0, 2, 3, 0), 7))


def test_new_weights_use_no_cached_key_of_the_old(generator):
    requests = tiny.group(PROMPT, 2, 8)
    before = generator.generate(requests)
    named_tensors(generator.decoder)["model.layers.0.self_attn.v_proj.weight"].neg_()
    stale = generator.generate(requests)  # under the old number, the old keys are found
    generator.version = 1
    after = generator.generate(requests)
    fresh = tiny.generator(generator.decoder).generate(requests)
    assert [sample.version for sample in before + after] == [0, 0, 1, 1]
    assert tiny.same_bits([s.logprobs for s in after], [s.logprobs for s in fresh])
    assert not tiny.same_bits([s.logprobs for s in stale], [s.logprobs for s in fresh])


def test_two_generators_that_share_a_group_give_the_samples_of_one(generator):
    requests = tiny.group(PROMPT, 8, 10)
    other = tiny.generator(generator.decoder)
    halves = other.generate(requests[:3]) + tiny.generator(generator.decoder).generate(requests[3:])
    assert tiny.tokens_of(halves) == tiny.tokens_of(generator.generate(requests))


def test_without_graphs_the_buffers_of_earlier_batch_sizes_are_freed(model_folder):
    generator = tiny.generator(tiny.decoder(model_folder()))
    for size in (5, 3, 2):
        generator.generate(tiny.group(PROMPT, size, 4))
    assert [loop.batch_size for loop in generator.runner.decode_loops.values()] == [2]


def test_no_id_past_the_tokenizer_is_sampled(generator):
    head = named_tensors(generator.decoder)["lm_head.weight"]
    head[tiny.NUM_TOKEN_IDS :] *= 20  # they would win nearly every draw
    samples = generator.generate(
        tiny.group(PROMPT, 8, 30) + tiny.group(PROMPT, 1, 30, Sampling(0.0))
    )
    assert max(max(sample.tokens) for sample in samples) < tiny.NUM_TOKEN_IDS


def test_either_end_token_ends_the_turn_and_is_part_of_it(generator):
    requests = tiny.group(PROMPT, 2, 12)
    first, second = tiny.tokens_of(generator.generate(requests))
    ends = (first[2], second[6])
    samples = generator.generate([replace(request, end_tokens=ends) for request in requests])
    assert [(s.tokens.tolist(), len(s.logprobs), s.finish) for s in samples] == [
        (first[:3], 3, "stop"),
        (second[:7], 7, "stop"),
    ]


def test_a_turn_can_fill_the_context_exactly(generator):
    [result] = generator.generate(tiny.group(tiny.random_tokens(tiny.MAX_CONTEXT - 6), 1, 6))
    assert (len(result.tokens), result.finish) == (6, "length")


def test_a_stop_text_ends_the_turn_at_the_token_that_completes_it(generator, model_folder):
    [request] = tiny.group(PROMPT, 1, 60)
    [whole] = generator.generate([request])
    decode = load_tokenizer(model_folder()).decode
    end = next(n for n in range(6, 60) if decode(whole.tokens[n - 2 : n]).isascii())
    stop = decode(whole.tokens[end - 2 : end])
    [cut] = generator.generate([replace(request, stop_texts=("never seen", stop))])
    assert (cut.tokens.tolist(), cut.finish) == (whole.tokens[:end].tolist(), "stop")
    assert tiny.same_bits([cut.logprobs], [whole.logprobs[:end]])


def test_weights_that_are_not_finite_give_an_error_and_leave_the_engine_empty(generator):
    named_tensors(generator.decoder)["model.norm.weight"][0] = torch.nan
    with pytest.raises(RunError, match="version 0 give logits that are not finite"):
        generator.generate(tiny.group(PROMPT, 2, 3) + tiny.group(PROMPT, 2, 30))
    assert not generator.engine.scheduler.has_unfinished_requests()


@pytest.mark.gpu
def test_decoding_replays_cuda_graphs(model_folder):
    generator = tiny.generator(tiny.decoder(model_folder(), torch.device("cuda")))
    generator.generate(tiny.group(PROMPT, 3, 9))
    calls = []
    generator.decoder.register_forward_hook(lambda *_: calls.append(1))
    generator.generate(tiny.group(PROMPT, 3, 40))
    assert len(calls) == 1  # the prefill


def test_vllm_never_looked_for_a_device_of_its_own(generator):
    from vllm import platforms

    assert platforms.current_platform.is_out_of_tree()
    assert not platforms._init_trace  # where it notes the import that made it look


@pytest.mark.gpu
@torch.no_grad()
def test_the_experts_exchange_can_be_replayed_in_a_cuda_graph(model_folder):
    """It runs over NCCL with one rank, which is all that one GPU allows."""
    device = torch.device("cuda", 0)
    model = tiny.decoder(model_folder("qwen3-moe"), device)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    block = model.layers[0].mlp
    graph = torch.cuda.CUDAGraph()
    try:
        block.ep = RankGroup(1, 0, dist.group.WORLD)
        rows = torch.randn(15, 96, device=device).bfloat16()
        experts = torch.randint(8, (15, 3), device=device)
        block._dispatch(rows, experts, None, static_shapes=True)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs, places = block._dispatch(rows, experts, None, static_shapes=True)
        experts.random_(8)
        graph.replay()
        expected, at = block.experts(rows, experts)
        assert torch.equal(outputs[places], expected[at])
    finally:
        del graph
        dist.destroy_process_group()


def test_outputs_that_end_at_once_come_over_several_steps_unless_aborted(generator, monkeypatch):
    requests = tiny.group(PROMPT, 5, 4)
    expected = generator.generate(requests)
    monkeypatch.setattr(outbox, "_REPLY_TOKENS", 8)
    assert tiny.tokens_of(generator.generate(requests)) == tiny.tokens_of(expected)
    replies = [generator.step(dict(zip("abcde", requests, strict=True)))]
    while not replies[-1]:
        replies.append(generator.step({}))
    replies += [generator.step({}, ["d"]), generator.step({})]
    assert [list(reply) for reply in replies[-3:]] == [["a", "b"], ["c", "e"], []]

"""Drafts save forward passes, and change no token, log-prob or checksum."""

import gc
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlmesh
from rlmesh.generator.draft_corpus import Corpus, DraftGroups
from rlmesh.generator.drafter import Drafter
from rlmesh.generator.launch_planner import Launch, LaunchPlanner
from rlmesh.kernels import suffix_match
from rlmesh.kernels.registry import KERNELS, get_kernels
from rlmesh.kernels.suffix_match import GAP, MAX_MATCH, find_drafts, find_drafts_torch
from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.placement.sizing import generator_limits
from rlmesh.run.plan import make_plan
from rlmesh.types import Sampling
from tests import tiny
from tests.test_invariance import record_schedule

# A CPU drafts on the host, and a GPU inside its decode loop.
MODES = {
    "host": {"decode_steps": 0, "draft_tokens": 4, "page_size": 4},
    "loop": {"decode_steps": 3, "draft_tokens": 4, "page_size": 4},
}
ADAPTIVE = MODES["host"] | {"adapts_drafts": True}
SAMPLINGS = [Sampling(), Sampling(0.6, top_k=20, top_p=0.9), Sampling(0.0)]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
in_both_modes = pytest.mark.parametrize("mode", MODES)


def drafting(decoder, **limits):
    """A generator whose caches start as NaN, and whose batches are padded as in a CUDA graph."""
    generator = tiny.generator(decoder, **limits)
    runner = generator.runner
    runner.graphs = runner.graphs or SimpleNamespace(capture=lambda step: step() or step)
    for tensors in runner.caches:
        for tensor in tensors:
            tensor.fill_(torch.nan)
    return generator


def counted_passes(decoder):
    calls = []
    decoder.register_forward_hook(lambda *_: calls.append(1))
    return calls


def assert_drafts_change_nothing(decoder, requests, generator):
    """Return the samples, after checking that drafts were both accepted and rejected."""
    expected = tiny.generator(decoder, decode_steps=0).generate(requests)
    found = tiny.generate_with_hints(generator, requests, expected)
    tiny.assert_same_samples(found, expected)
    assert 0 < sum(s.num_accepted for s in found) < sum(s.num_drafted for s in found)
    return found


def mixed_requests(max_tokens=22):
    """The longest crosses the edge of a key block, and the second that of a window."""
    return [
        request
        for draw, (length, sampling) in enumerate(zip([1, 30, 53], SAMPLINGS, strict=True))
        for request in tiny.group(tiny.random_tokens(length, draw), 2, max_tokens, sampling, draw)
    ]


@in_both_modes
@pytest.mark.parametrize(
    ("model", "fp8"),
    [
        ("qwen3", False),
        ("qwen3-moe", True),
        ("gpt-oss", False),  # windows and sinks
        ("gemma4-shared-keys", False),
        ("deepseek-v3", False),  # latent attention
    ],
)
def test_drafts_change_no_bit(model_folder, device, mode, model, fp8):
    decoder = tiny.decoder(model_folder(model), device, fp8=fp8)
    assert_drafts_change_nothing(decoder, mixed_requests(), drafting(decoder, **MODES[mode]))


@in_both_modes
def test_drafts_change_no_bit_with_flex_attention(model_folder, mode):
    decoder = tiny.decoder(model_folder(), kernels=get_kernels("torch-fp32", "flex"))
    assert_drafts_change_nothing(decoder, mixed_requests(12), drafting(decoder, **MODES[mode]))


@pytest.mark.slow
def test_the_loop_drafts_with_the_triton_kernels(model_folder):
    decoder = tiny.decoder(model_folder(), DEVICE, kernels=KERNELS["triton"])
    requests = tiny.group(tiny.random_tokens(3), 1, 9)
    assert_drafts_change_nothing(decoder, requests, drafting(decoder, **MODES["loop"]))


@in_both_modes
@pytest.mark.parametrize("model", ["qwen3", "mistral"])
def test_drafts_change_no_bit_under_preemption_and_at_the_end_of_the_context(
    model_folder, device, mode, model
):
    decoder = tiny.decoder(model_folder(model), device)
    cramped = {"max_context": 100, "max_step_tokens": 23, "cache_tokens": 0}
    generator = drafting(decoder, **MODES[mode], **cramped, window_cache_tokens=0)
    seen = record_schedule(generator)
    requests = tiny.group(tiny.random_tokens(22), 3, 40) + tiny.group(tiny.random_tokens(89), 1, 11)
    assert_drafts_change_nothing(decoder, requests, generator)
    assert all(seen.values()), seen


@in_both_modes
@pytest.mark.parametrize("model", ["qwen3", "qwen2-window"])
def test_a_second_turn_finds_no_rejected_key_in_the_prefix_cache(model_folder, device, mode, model):
    """The first turns end at every place in a page, and before or after a rejected draft."""
    decoder = tiny.decoder(model_folder(model), device)
    generator = drafting(decoder, **MODES[mode])
    requests = [
        replace(request, max_tokens=18 + index)
        for index, request in enumerate(tiny.group(tiny.random_tokens(5), 8, 0))
    ]
    samples = assert_drafts_change_nothing(decoder, requests, generator)
    second_turns = [
        replace(request, prompt=[*request.prompt, *sample.tokens.tolist(), 1, 2], max_tokens=9)
        for request, sample in zip(requests, samples, strict=True)
    ]
    rows = []
    hook = decoder.register_forward_pre_hook(lambda _, args: rows.append(args[0].positions))
    found = generator.generate(second_turns)
    hook.remove()
    assert rows[0].min() >= 12  # at least seven sampled tokens of each came from the cache
    tiny.assert_same_samples(found, tiny.generator(decoder).generate(second_turns))


@in_both_modes
def test_a_turn_can_end_at_any_place_in_a_draft(model_folder, device, mode):
    decoder = tiny.decoder(model_folder(), device)
    [request] = tiny.group(tiny.random_tokens(9), 1, 60)
    plain = tiny.generator(decoder)
    [whole] = plain.generate([request])
    decode = load_tokenizer(model_folder()).decode
    texts = [decode(whole.tokens[end - 1 : end]) for end in range(2, 30)]
    requests = [replace(request, max_tokens=length) for length in range(1, 6)]
    requests += [replace(request, end_tokens=(token,)) for token in whole.tokens[:5].tolist()]
    requests += [replace(request, stop_texts=(text,)) for text in texts if text.isascii()][:5]
    generator = drafting(decoder, **MODES[mode])
    found = tiny.generate_with_hints(generator, requests, [whole], wrong_every=100)
    tiny.assert_same_samples(found, plain.generate(requests))
    assert all(sample.num_accepted <= len(sample.tokens) for sample in found)
    assert all(sample.num_accepted for sample in found if len(sample.tokens) > 2)


@pytest.mark.parametrize(
    ("limits", "num_passes", "num_drafted"),
    [
        (MODES["host"], 5, 20),  # five tokens from each
        (MODES["host"] | {"draft_tokens": 1}, 13, 12),
        (MODES["host"] | {"draft_tokens": 0}, 25, 0),
        (MODES["loop"] | {"draft_tokens": 2, "decode_steps": 8}, 1 + 8, 16),  # and the prefill
    ],
)
def test_right_drafts_save_their_passes(model_folder, limits, num_passes, num_drafted):
    decoder = tiny.decoder(model_folder())
    requests = tiny.group(tiny.random_tokens(9), 1, 25)
    expected = tiny.generator(decoder).generate(requests)
    calls = counted_passes(decoder)
    generator = tiny.generator(decoder, **limits)
    [sample] = tiny.generate_with_hints(generator, requests, expected, wrong_every=100)
    assert len(calls) == num_passes
    assert sample.num_drafted == sample.num_accepted == num_drafted


@pytest.mark.parametrize("limits", [*MODES.values(), ADAPTIVE])
def test_a_sample_drafts_from_another_that_is_ahead_of_it(model_folder, device, limits):
    generator = tiny.generator(tiny.decoder(model_folder(), device), **limits)
    [request] = tiny.group(tiny.random_tokens(9), 1, 40)
    outputs = generator.step({"first": replace(request, max_tokens=60)})
    while generator._states["first"].num_sampled < 40:
        outputs |= generator.step({})
    outputs |= generator.step({"second": request})
    while len(outputs) < 2:
        outputs |= generator.step({})
    assert outputs["second"].tokens.tolist() == outputs["first"].tokens[:40].tolist()
    assert outputs["second"].num_accepted > 20
    gc.collect()
    assert not generator._draft_groups._by_prompt


@in_both_modes
def test_a_recurrent_model_goes_without_drafts(model_folder, mode):
    decoder = tiny.decoder(model_folder("qwen3.5-text"))
    requests = tiny.group([1, 2, 3] * 3, 2, 5)
    found = tiny.generator(decoder, **MODES[mode]).generate(requests)
    tiny.assert_same_samples(found, tiny.generator(decoder).generate(requests))
    assert not any(sample.num_drafted for sample in found)


@pytest.mark.gpu
def test_drafting_replays_cuda_graphs(model_folder):
    generator = tiny.generator(tiny.decoder(model_folder(), DEVICE), **MODES["loop"])
    generator.generate(tiny.group([1, 2, 3] * 3, 1, 9))
    calls = counted_passes(generator.decoder)
    [sample] = generator.generate(tiny.group([1, 2, 3] * 3, 1, 90, Sampling(0.0)))
    assert sample.num_drafted
    assert len(calls) == 1  # the prefill


def corpus_of(prompt, samples, room=1):
    groups = DraftGroups()
    texts = [groups.add(prompt) for _ in samples]
    for text, sample in zip(texts, samples, strict=True):
        text.extend(np.array(sample, np.int64))
    return Corpus.of(texts, room)


@pytest.mark.parametrize("find", [find_drafts, find_drafts_torch])
def test_drafts_follow_the_longest_match_and_end_with_its_text(find):
    samples = [[7, 2], [5, 6, 7, 2, 8, 9], [20, 21, 20], [30], []]
    corpus, ranges = (torch.from_numpy(x).to(DEVICE) for x in corpus_of([1, 2, 3, 4], samples))
    drafts, lengths = find(corpus, ranges, 3)
    assert drafts.tolist() == [[8, 9, GAP], [GAP] * 3, [21, 20, GAP], [GAP] * 3, [7, 2, GAP]]
    assert lengths.tolist() == [2, 0, 1, 0, 4]


_TEXTS = st.lists(st.integers(0, 1), max_size=3 * MAX_MATCH)


@given(_TEXTS, st.lists(_TEXTS, min_size=1, max_size=3), st.integers(1, 5), st.integers(1, 3))
def test_the_search_kernel_matches_torch(prompt, samples, depth, room):
    corpus, ranges = corpus_of([0, *prompt], samples, room)
    inputs = (torch.from_numpy(corpus), torch.from_numpy(np.pad(ranges, ((0, 1), (0, 0)))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suffix_match, "_BLOCK", 32)
        found = find_drafts(*(tensor.to(DEVICE) for tensor in inputs), depth)
    assert [x.tolist() for x in found] == [x.tolist() for x in find_drafts_torch(*inputs, depth)]


def test_a_search_is_no_longer_for_a_thousand_long_samples_of_one_prompt():
    corpus, ranges = corpus_of(list(range(9000)), [list(range(3000))] * 1000, room=7)
    assert (ranges[:, 1] - ranges[:, 0]).max() < 11_000
    assert len(corpus) <= Corpus.max_tokens(1000, room=7)


def drafts_per_sequence(folder, num_sequences, is_right):
    """Return how many drafts are taken in the end, if every guess is right or every one wrong."""
    drafter = Drafter(generator_limits("cpu", 256, None), tiny.spec_of(folder))
    groups = DraftGroups()
    texts = [groups.add([*range(30), *range(10)]) for _ in range(num_sequences)]
    for _ in range(24):
        drafts = drafter.propose(texts, [99] * num_sequences)
        drafter.learn([10 if is_right else 0] * num_sequences)
    return sum(map(len, drafts)) / num_sequences


def test_the_default_depth_follows_the_batch_and_the_acceptance(model_folder):
    depths = [drafts_per_sequence(model_folder(), size, True) for size in (1, 32, 128)]
    assert depths == [8, 3, 0]
    assert drafts_per_sequence(model_folder(), 16, False) == 0


def settled_launch(num_sequences, is_right, draft_cost=1.2, host_seconds=0.0):
    """Return a GPU's launch in the end, if every guess is right or every one wrong."""
    planner = LaunchPlanner(generator_limits("cuda", 256, None))
    groups = DraftGroups()
    texts = [groups.add([*range(30), *range(10)]) for _ in range(num_sequences)]
    tokens = np.tile(np.arange(10, 42) * is_right, (num_sequences, 1))
    for _ in range(5):
        launch = planner.plan(num_sequences)
        if not launch.has_drafts:
            planner.guess(texts)
        counts = np.full(num_sequences, 32 if launch.has_drafts and is_right else launch.num_passes)
        pass_seconds = 0.001 * (draft_cost if launch.has_drafts else 1)
        planner.learn(launch, pass_seconds, host_seconds, tokens, counts)
    return planner.plan(num_sequences)


def test_a_gpu_drafts_while_that_gives_more_tokens_a_second():
    assert settled_launch(8, is_right=True).has_drafts
    assert not settled_launch(8, is_right=False).has_drafts
    assert not settled_launch(8, is_right=True, draft_cost=5).has_drafts
    assert not settled_launch(512, is_right=True).has_drafts


def test_one_slow_plain_launch_does_not_keep_rejected_drafts_on():
    planner = LaunchPlanner(generator_limits("cuda", 256, None))
    tokens = np.zeros((8, 32), int)
    planner.learn(Launch(8, 16, False), 0.002, 0.0, tokens, np.full(8, 16))
    planner.learn(Launch(8, 16, True), 0.001, 0.0, tokens, np.full(8, 16))
    assert not planner.plan(8).has_drafts


def test_a_launch_is_longer_while_the_host_cannot_keep_up():
    assert settled_launch(512, is_right=False, host_seconds=0.010).num_passes == 16
    assert settled_launch(512, is_right=False, host_seconds=0.020).num_passes == 32


@pytest.mark.parametrize("model", ["qwen3", "mistral"])
def test_launches_of_every_kind_in_turn_change_no_bit(model_folder, device, monkeypatch, model):
    decoder = tiny.decoder(model_folder(model), device)
    limits = MODES["loop"] | {"adapts_drafts": True, "stretches_decoding": True}
    cramped = {"max_context": 100, "max_step_tokens": 23, "cache_tokens": 0}
    generator = drafting(decoder, **limits, **cramped, window_cache_tokens=0)
    kinds = cycle([(3, False), (2, True), (6, False), (2, True), (2, True)])
    planner = generator.engine.model_executor._decode_ahead._planner
    monkeypatch.setattr(planner, "plan", lambda size: Launch(size, *next(kinds)))
    seen = record_schedule(generator)
    requests = tiny.group(tiny.random_tokens(22), 3, 40) + tiny.group(tiny.random_tokens(89), 1, 11)
    assert_drafts_change_nothing(decoder, requests, generator)
    assert all(seen.values()), seen


def test_the_plan_has_the_setting_and_memory_for_its_logits(model_folder):
    config = rlmesh.Config(model=model_folder(), task=rlmesh.Task([{"prompt": "Hi"}], lambda: 1))
    config.device = "cpu"
    placements = {}
    for draft_tokens in (None, 0, 3):
        config.generator.draft_tokens = draft_tokens
        placements[draft_tokens] = make_plan(config).placement
    found = [(p.limits.draft_tokens, p.limits.adapts_drafts) for p in placements.values()]
    assert found == [(8, True), (0, False), (3, False)]
    assert placements[3].rank_bytes["generator"] > placements[None].rank_bytes["generator"]
    config.generator.draft_tokens = -1
    with pytest.raises(rlmesh.ConfigError, match=r"generator\.draft_tokens"):
        make_plan(config)

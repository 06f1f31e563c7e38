"""Windows and recurrent states under vLLM's scheduler: what is computed, and what is held."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlmesh
from rlmesh.generator.cache_layout import CacheLayout
from rlmesh.generator.prefill_order import forward_passes
from rlmesh.generator.shared_prefix import is_worth_sharing, shared_keys
from rlmesh.generator.types import Chunk
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.layers.block import AttentionKind
from rlmesh.placement.cache_sizing import CacheSizer, Workload
from rlmesh.placement.sizing import generator_limits
from rlmesh.run.plan import make_plan
from rlmesh.trainer.reference import Reference
from rlmesh.types import Sampling
from tests import tiny
from tests.family_shapes import WINDOW

ONLY_WINDOWS = "mistral"
SOME_WINDOWS = "qwen2-window"
UNLIKE_HEADS = "gemma4-shared-keys"  # whose last layers cache nothing
HYBRID = "qwen3.5-text"
PAGE = 4
SMALLEST = {"cache_tokens": 0, "window_cache_tokens": 0, "cache_states": 0}


class Watched:
    """A generator whose caches start as NaN, and whose batches are padded as in a CUDA graph."""

    def __init__(self, folder, device=tiny.CPU, **limits):
        self.decoder = tiny.decoder(folder, device)
        self.generator = tiny.generator(self.decoder, **{"page_size": PAGE, **limits})
        self.scheduler = self.generator.engine.scheduler
        self.manager = self.scheduler.kv_cache_manager
        self.runner = self.generator.runner
        self.runner.graphs = self.runner.graphs or SimpleNamespace(capture=lambda step: step)
        for tensors in self.runner.caches:
            for tensor in tensors:
                tensor.fill_(torch.nan)
        self.num_prefilled = 0  # tokens, in the last `generate`
        self.num_preempted = 0
        self.most_running = 0
        self.most_pages = dict.fromkeys(self.runner.layout.pool_windows, 0)  # held, by window
        self._prefill = self.runner.prefill
        self._schedule = self.scheduler.schedule
        self.runner.prefill = self._counted_prefill
        self.scheduler.schedule = self._counted_schedule

    def generate(self, requests):
        """Return the samples, after checking that they have the trainer's bits."""
        self.num_prefilled = 0
        samples = self.generator.generate(requests)
        self.assert_no_gap(requests, samples)
        return samples

    def assert_no_gap(self, requests, samples):
        expected = Reference(self.decoder, 4096).score(tiny.trajectories(requests, samples), 1.0)
        assert tiny.same_bits([sample.logprobs for sample in samples], expected)

    def _counted_prefill(self, chunks):
        self.num_prefilled += sum(len(chunk.tokens) for chunk in chunks)
        return self._prefill(chunks)

    def _counted_schedule(self, *args):
        output = self._schedule(*args)
        assert output.num_scheduled_tokens or not self.scheduler.has_unfinished_requests()
        self.num_preempted += len(output.preempted_req_ids)
        self.most_running = max(self.most_running, len(self.scheduler.running))
        for window, manager in zip(self.most_pages, self.manager.managers, strict=True):
            pool = manager.block_pool
            held = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()
            self.most_pages[window] = max(self.most_pages[window], held)
        return output


def next_turns(requests, samples, max_tokens=3):
    """Each has its history, and five tokens more."""
    return [
        replace(
            request,
            prompt=[*request.prompt, *sample.tokens.tolist(), *range(5)],
            max_tokens=max_tokens,
        )
        for request, sample in zip(requests, samples, strict=True)
    ]


def test_a_windows_pages_stop_growing_while_full_attentions_go_on(model_folder):
    window_tokens = WINDOW + 2 * PAGE + 2 * 4  # with partly filled pages, and decoding's lookahead
    watched = Watched(
        model_folder(SOME_WINDOWS), window_cache_tokens=3 * window_tokens, max_step_tokens=32
    )
    watched.generate(tiny.group([1, 2], 3, 100))
    assert (watched.most_running, watched.num_preempted) == (3, 0)
    assert watched.most_pages[WINDOW] * PAGE <= 3 * window_tokens < 3 * 100
    assert watched.most_pages[0] * PAGE >= 3 * 100


@pytest.mark.parametrize("model", [ONLY_WINDOWS, SOME_WINDOWS, HYBRID])
@pytest.mark.parametrize("length", [100, 101, 102])
def test_a_group_computes_its_prompt_once(model_folder, device, model, length):
    """The second chunk ends before, at and after the prompt's last page."""
    watched = Watched(model_folder(model), device, max_step_tokens=50 if length < 102 else 150)
    watched.generate(tiny.group(tiny.random_tokens(length), 3, 2))
    shared = (length - 1) // PAGE * PAGE
    num_undecoded = 1 if length == 100 else 0  # after a full step, the next token is prefilled
    assert watched.num_prefilled == shared + 3 * (length - shared) + num_undecoded


def test_a_group_forks_its_state_even_if_its_samples_must_take_turns(model_folder):
    watched = Watched(model_folder(HYBRID), cache_states=0)
    prompts = [tiny.random_tokens(41, seed) for seed in range(2)]
    watched.generate([request for prompt in prompts for request in tiny.group(prompt, 4, 2)])
    assert watched.most_running == 2
    assert watched.num_prefilled == 2 * (40 + 4)


def test_prompts_start_from_the_state_after_their_system_prompt(model_folder):
    """The second prompt shows where the first ones part, and leaves a snapshot there."""
    watched = Watched(model_folder(HYBRID))
    prompts = [tiny.random_tokens(40) + tiny.random_tokens(9, seed) for seed in range(1, 5)]
    watched.generate([request for prompt in prompts for request in tiny.group(prompt, 2, 2)])
    assert watched.num_prefilled == 2 * 40 + 4 * (8 + 2)


def test_a_next_turn_starts_from_its_last_prompts_state_however_others_come_and_go(model_folder):
    """Two episodes wait, while two others take more turns than there are spare slots."""
    watched = Watched(model_folder(HYBRID), cache_states=10)
    requests = tiny.group(tiny.random_tokens(41), 4, 3)
    requests = next_turns(requests, watched.generate(requests))
    requests = next_turns(requests, watched.generate(requests))
    assert watched.num_prefilled == 4 * (1 + 3 + 5)
    quick = requests[:2]
    for _ in range(3):
        quick = next_turns(quick, watched.generate(quick))
        assert watched.num_prefilled == 2 * (1 + 3 + 5)
    watched.generate(requests[2:])
    assert watched.num_prefilled == 2 * (1 + 3 + 5)


def test_a_next_turn_finds_its_window_after_another_sequence_has_slid_far(model_folder):
    watched = Watched(
        model_folder(SOME_WINDOWS), window_cache_tokens=4 * WINDOW, max_step_tokens=70
    )
    requests = tiny.group(tiny.random_tokens(60), 1, 13)
    requests = next_turns(requests, watched.generate(requests))
    watched.generate(tiny.group([1], 1, 130))
    watched.generate(requests)
    assert watched.num_prefilled <= 5 + PAGE + 4  # the last decoding steps' pages are not hashed


@pytest.mark.parametrize("model", [ONLY_WINDOWS, HYBRID])
def test_nothing_of_older_weights_is_used(model_folder, model):
    watched = Watched(model_folder(model))
    requests = tiny.group(tiny.random_tokens(61), 2, 2)
    watched.generate(requests)
    watched.generate(requests)
    assert watched.num_prefilled == 2
    watched.decoder.embed_tokens.neg_()
    watched.generator.version = 1
    watched.generate(requests)
    assert watched.num_prefilled == 60 + 2


@pytest.mark.parametrize("model", [ONLY_WINDOWS, UNLIKE_HEADS, HYBRID])
def test_the_smallest_cache_preempts_and_aborts_with_the_same_bits(model_folder, device, model):
    """Requests also end in the middle of a run of decoding steps, and one fills the context."""
    limits = SMALLEST | {"max_context": 100, "max_step_tokens": 23, "cache_states": 5}
    watched = Watched(model_folder(model), device, **limits)
    requests = [
        *tiny.group(tiny.random_tokens(22), 3, 30),
        *tiny.group(tiny.random_tokens(30), 2, 30, draw=1, end_tokens=tuple(range(30))),
        *tiny.group(tiny.random_tokens(97), 1, 3),
    ]
    by_id = {str(index): request for index, request in enumerate(requests)}
    outputs = watched.generator.step({"in prefill": requests[-1], "decoding": requests[0]} | by_id)
    outputs |= watched.generator.step({}, ["in prefill"])
    outputs |= watched.generator.step({})
    outputs |= watched.generator.step({})
    outputs |= watched.generator.step({}, ["decoding"])
    while len(outputs) < len(by_id):
        outputs |= watched.generator.step({})
    watched.assert_no_gap(requests, [outputs[request_id] for request_id in by_id])
    assert {output.finish for output in outputs.values()} == {"stop", "length"}
    assert watched.num_preempted
    assert watched.generator.cache_use == 0


@pytest.mark.usefixtures("always_sharing")
def test_decoding_finds_a_groups_shared_prefix_inside_the_window(model_folder, device):
    watched = Watched(model_folder(SOME_WINDOWS), device)
    prompts = [tiny.random_tokens(130, seed) for seed in range(2)]
    watched.generate([request for prompt in prompts for request in tiny.group(prompt, 9, 3)])
    [loop] = watched.runner.decode_loops.values()
    assert {kind.window for kind in loop.attn_metadata} == {0, WINDOW}
    for metadata in loop.attn_metadata.values():
        assert metadata.shared_prefix.num_blocks.tolist() == [2] * 18 + [0] * 14
        assert metadata.shared_prefix.tiles[-2:, :2].tolist() == [[9, 9], [0, 9]]


@pytest.mark.parametrize(
    ("groups", "size", "prompt_pages", "expected"),
    [(32, 8, 15, True), (4, 8, 63, True), (64, 16, 6, False), (4, 8, 15, False), (1, 8, 99, False)],
)
def test_prefixes_are_read_once_only_if_they_are_long_and_have_many_readers(
    groups, size, prompt_pages, expected
):
    rows = np.arange(groups * size)[:, None]
    table = np.concatenate([(rows // size).repeat(prompt_pages, 1), rows], axis=1)
    assert is_worth_sharing(table, page_size=16) is expected


def test_a_page_that_one_sequence_has_freed_and_the_next_writes_to_is_not_shared():
    table = np.array([[1, 2, 3, 4], [1, 2, 0, 0]])
    _, num_blocks = shared_keys(table, np.array([200, 70]), 4, 64, AttentionKind(1, window=64))
    assert not num_blocks.any()


def test_a_chunk_runs_after_its_state_and_no_sooner_than_its_pages():
    def chunk(start, pages, source, destination):
        uniforms = np.empty((0, 2))
        return Chunk([0] * PAGE, start, [pages], Sampling(), uniforms, None, source, destination)

    chunks = [
        chunk(0, [1, 2], -1, 0),
        chunk(4, [1, 2], 0, 1),
        chunk(8, [1, 2, 3], 7, 2),  # from an old snapshot, whose pages had been evicted
        chunk(4, [1, 4], 8, 3),
    ]
    assert forward_passes(chunks, PAGE) == [[0, 3], [1, 2]]


def unallocated(folder):
    return Decoder(tiny.spec_of(folder), KERNELS["torch-fp32"])


@pytest.mark.parametrize("model", [UNLIKE_HEADS, HYBRID])
def test_the_planned_caches_hold_their_workload_and_have_the_planned_bytes(model_folder, model):
    workload = Workload(num_sequences=6, group_size=3, prompt_tokens=90, new_tokens=20)
    smallest = replace(generator_limits("cpu", 128), decode_steps=4, max_step_tokens=100)
    limits = CacheSizer(unallocated(model_folder(model)), smallest, workload).wanted()
    watched = Watched(model_folder(model), **vars(limits))
    prompts = [tiny.random_tokens(90, seed) for seed in range(2)]
    watched.generate([request for prompt in prompts for request in tiny.group(prompt, 3, 20)])
    assert (watched.most_running, watched.num_preempted) == (6, 0)
    allocated = sum(tensor.nbytes for tensors in watched.runner.caches for tensor in tensors)
    assert allocated == watched.runner.layout.num_bytes


@pytest.mark.parametrize("model", [ONLY_WINDOWS, HYBRID])
def test_windows_and_states_count_as_full_only_when_a_sequence_lacks_room(model_folder, model):
    """They are planned to be nearly all in use, which must not make the autoscaler add replicas."""
    workload = Workload(num_sequences=24, group_size=24, prompt_tokens=9, new_tokens=200)
    smallest = replace(generator_limits("cpu", 256), decode_steps=0, page_size=PAGE)
    smallest = replace(smallest, max_step_tokens=32)
    limits = CacheSizer(unallocated(model_folder(model)), smallest, workload).wanted()

    def peak_use(num_sequences):
        generator = tiny.generator(tiny.decoder(model_folder(model)), **vars(limits))
        requests = tiny.group(tiny.random_tokens(9), num_sequences, 200)
        generator.step({str(index): request for index, request in enumerate(requests)})
        uses = []
        for _ in range(WINDOW + 10):
            generator.step({})
            uses.append(generator.cache_use)
        return max(uses)

    assert peak_use(24) < 0.5
    assert peak_use(40) == 1


@pytest.mark.parametrize("model", ["qwen3", ONLY_WINDOWS, SOME_WINDOWS, HYBRID])
def test_less_memory_is_filled_and_never_exceeded(model_folder, model):
    decoder = unallocated(model_folder(model))
    workload = Workload(num_sequences=512, group_size=8, prompt_tokens=200, new_tokens=1000)
    sizer = CacheSizer(decoder, generator_limits("cuda", 2048), workload)
    wanted_bytes = CacheLayout(decoder, sizer.wanted()).num_bytes
    assert sizer.within(wanted_bytes) == sizer.wanted()
    half = wanted_bytes // 2
    assert 0.99 * half < CacheLayout(decoder, sizer.within(half)).num_bytes <= half
    assert sizer.within(0).num_pages() == sizer.wanted().pages_per_sequence + 1


def test_the_plan_of_windows_does_not_grow_with_the_length_of_samples(model_folder):
    decoder = unallocated(model_folder(ONLY_WINDOWS))

    def planned_bytes(new_tokens):
        workload = Workload(num_sequences=64, group_size=8, prompt_tokens=9, new_tokens=new_tokens)
        sizer = CacheSizer(decoder, generator_limits("cuda", 32768), workload)
        return CacheLayout(decoder, sizer.wanted()).num_bytes

    assert planned_bytes(1000) == planned_bytes(30000)


def test_a_runs_plan_has_states_for_its_judge_and_windows_for_its_policy(model_folder):
    judge = rlmesh.Judge(str(model_folder(HYBRID)), "Is {completion} right?", float, max_tokens=4)
    task = rlmesh.Task([{"prompt": "Hello"}], judge)
    config = rlmesh.Config(model=model_folder(ONLY_WINDOWS), task=task, device="cpu")
    config.rollout.prompts = 8
    config.rollout.group_size = 4
    config.rollout.max_tokens = 200
    placement = make_plan(config).placement
    assert 32 * WINDOW < placement.limits.window_cache_tokens < 32 * 200 / 2
    assert 32 < placement.judges["judge"].limits.cache_states < 2 * 32

"""Partial rollouts, on the real router. Its replica is a script or an engine in this process."""

import asyncio
import json
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlmesh
from rlmesh.config.validation import validated
from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.recipes.minibatches import episodes_to_check
from rlmesh.report.metrics import step_metrics
from rlmesh.rollout.batches import BatchQueue
from rlmesh.rollout.cuts import CutGroup, LatestVersion
from rlmesh.rollout.manager import RolloutManager
from rlmesh.rollout.mix import AllRowsRetired
from rlmesh.rollout.partial_batches import PartialBatchQueue
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split
from rlmesh.samples import sample_of, split_by_version, with_lists
from rlmesh.serving.router import Replica, Router
from rlmesh.serving.trajectories import trajectory_of
from rlmesh.steps import StepLog
from rlmesh.store.episode_log import EpisodeLog
from rlmesh.types import Sampling, Streaks
from rlmesh.workers.pool import Pool
from tests import tiny
from tests.test_endpoint import ask, said, user
from tests.test_turns import chat_format, divide


@pytest.fixture(scope="module")
def pool():
    with closing(Pool(30, 1)) as pool:
        yield pool


class ScriptedRun:
    """The steps of a run in which the first episode of a group answers "Say 7" with seven tokens.

    The others answer with two. A token's log-prob is minus its version, less one.
    """

    def __init__(self, folder, pool, lengths, reward=None, task=None, steps=99, **rollout):
        self.chat = chat_format(folder)
        self.pool = pool
        rows = [{"prompt": f"Say {length}", "n": length} for length in lengths]
        reward = reward or (lambda episode: episode.episode)
        task = rlmesh.Task(rows, reward, shuffle=False, **(task or {}))
        self.config = rlmesh.Config(model="model", task=task, steps=steps)
        settings = {"prompts": 2, "group_size": 2, "tokens_per_version": 4, "staleness": 2}
        self.config.rollout = replace(self.config.rollout, max_context=4000, **settings | rollout)
        self.dataset = PromptDataset(Split.open(task, "task", held_out=False), 0, self.chat, 4000)
        self.log = StepLog(1, steps, (0,))
        self.pause_s = 0

    def turn(self, request):
        if request.noise_key[3]:
            return "a<|end|>"
        asked = self.chat.tokenizer.decode(request.prompt).rpartition("Say ")[2]
        return "a" * (int(asked.partition("<")[0]) - 1) + "<|end|>"

    def train(self, num_steps):
        """Return the batches of the next steps. Each call starts anew, as from a checkpoint."""

        async def train():
            batches = []
            async with self._queue() as queue:
                for _ in range(num_steps):
                    log = self.log
                    batch = await queue.next(log)
                    batches.append(batch)
                    await asyncio.sleep(self.pause_s)
                    await self._publish(log.step)
                    self.log = replace(
                        log, step=log.step + 1, position=batch.position, unfinished=batch.unfinished
                    )
            return batches

        return asyncio.run(asyncio.wait_for(train(), 120))

    @asynccontextmanager
    async def _queue(self):
        self.versions = SimpleNamespace(kept=self._kept(self.log.step - 1), load=self._load)
        self.router = Router(self.versions, capacity=4)
        meshes = SimpleNamespace(
            open_group=self.router.open_group, versions=self.versions, open_question=None
        )
        judges = SimpleNamespace(ask=lambda: None)
        manager = RolloutManager(self.config, self.chat, judges, meshes, self.pool)
        kind = PartialBatchQueue if self.config.rollout.tokens_per_version else BatchQueue
        queue = kind(manager, [self.dataset], self._reference, 0)
        serving = asyncio.create_task(self.router.serve(Replica(), self))
        try:
            yield queue
        finally:
            await queue.drop()
            serving.cancel()

    def _kept(self, newest):
        return range(max(newest - self.config.rollout.staleness, 0), newest + 1)

    async def _publish(self, version):
        await self.router.wait_until_unused(self._kept(version)[0] - 1)
        self.versions.kept = self._kept(version)
        self.router.notify()

    async def _load(self, mesh, version):
        assert version in self.versions.kept
        self.loaded = version

    async def _reference(self, samples):
        return [sample.tokens for sample in samples]

    async def call_first(self, endpoint, requests, aborted):
        await asyncio.sleep(0)
        return {name: self._sample(request) for name, request in requests.items()}, 0

    def _sample(self, request):
        turn = self.chat.tokenizer.encode(self.turn(request), add_special_tokens=False)
        rest = turn[request.resumed_tokens :]
        output = tiny.output(rest[: request.max_tokens], -1.0 - self.loaded)
        finish = "length" if len(rest) > request.max_tokens else "stop"
        return replace(output, finish=finish, version=self.loaded)


@pytest.fixture
def scripted_run(tmp_path, pool):
    return lambda *arguments, **settings: ScriptedRun(tmp_path, pool, *arguments, **settings)


def rows_of(batches):
    return [[group[0].row for group in batch.groups] for batch in batches]


def versions_of(episode):
    """A text for each sequence, with the version of each sampled token as a digit."""
    episode = with_lists(episode)
    for versions, (_, logprobs) in zip(episode.versions, episode.sequences, strict=True):
        assert versions == [logprob and -1 - logprob for logprob in logprobs]
    return ["".join(str(v) for v in versions if v is not None) for versions in episode.versions]


def episodes_of(batches):
    return [list(map(with_lists, batch.episodes)) for batch in batches]


def test_a_group_is_trained_on_once_it_is_whole_and_is_not_cut_at_the_bound(scripted_run, tmp_path):
    batches = scripted_run([15, 4, 5, 2, 2, 2]).train(3)
    assert rows_of(batches) == [[1], [3], [0, 2, 4, 5]]
    assert [len(batch.unfinished) for batch in batches] == [1, 2, 0]
    assert [batch.version for batch in batches] == [0, 1, 0]
    episodes = batches[2].episodes
    assert [versions_of(e) for e in episodes[:4]] == [
        ["000011112222222"],
        ["00"],
        ["11112"],
        ["11"],
    ]
    assert [(e.group, e.version) for e in episodes[::2]] == [(0, 0), (1, 1), (2, 2), (3, 2)]
    assert (episodes[0].completion, episodes[0].finish) == ("a" * 14, "stop")

    with closing(EpisodeLog(tmp_path / "episodes.jsonl")) as log:
        log.append(3, episodes)
        log.flush()
    cut, uncut, *_ = map(json.loads, log.file.read_text().splitlines())
    assert [cut["versions"]] == with_lists(episodes[0]).versions
    assert "versions" not in uncut


def test_a_turn_that_was_cut_still_ends_at_max_tokens(scripted_run):
    [episode, _] = scripted_run([20], prompts=1, max_tokens=8).train(2)[1].episodes
    assert (versions_of(episode), episode.finish) == (["00001111"], "length")


def test_the_last_step_finishes_every_group_and_later_ones_cut_again(scripted_run):
    batches = scripted_run([9] * 6, steps=2).train(3)
    assert rows_of(batches) == [[], [0, 1, 2, 3], []]
    assert [versions_of(group[0]) for group in batches[1].groups[1:3]] == [["000011111"], ["1" * 9]]
    line = step_metrics(StepLog(1, 2, (0,), batch=batches[0]), False, None, 1, 0)
    assert (line["episodes"], line["reward"], line["unfinished_groups"]) == (0, None, 2)


@pytest.mark.parametrize("name", ["grpo", "dapo"])
def test_a_restart_after_any_step_gives_the_same_batches(scripted_run, name):
    def run():
        run = scripted_run([15, 4, 6, 9, 3], lambda episode, n: episode.episode * (n != 6), steps=7)
        run.config.algorithm.name = name
        return run

    unbroken = run().train(7)
    broken = run()
    assert episodes_of([broken.train(1)[0] for _ in range(7)]) == episodes_of(unbroken)
    rows = [row for rows in rows_of(unbroken) for row in rows]
    trained = [group[0].row for batch in unbroken for group in batch.groups_to_train]
    if name == "grpo":
        assert sorted(trained) == sorted(number % 5 for number in range(14))
    else:  # one group has replaced each tied one
        assert 2 in rows
        assert sorted(trained) == sorted(row for row in rows if row != 2)
        assert len(trained) == 14


def test_a_smaller_staleness_plays_a_group_again_from_the_oldest_version_kept(scripted_run):
    run = scripted_run([15, 2, 2, 2, 2, 2])
    run.train(2)
    run.config.rollout.staleness = 1
    assert versions_of(run.train(1)[0].episodes[0]) == ["1111" + "2" * 11]


def test_a_group_whose_rows_have_been_replaced_is_given_up_with_a_warning(scripted_run):
    run = scripted_run([6, 2], prompts=1)
    run.train(1)
    run.dataset.order.start = 1
    with tiny.logged_warnings() as warnings:
        assert rows_of(run.train(2)) == [[], [0, 1]]
    assert warnings == [
        "the unfinished group of row 0 from step 1 is not trained on, as its task's rows have "
        "changed"
    ]


def test_the_unfinished_groups_are_trained_on_after_the_last_row_has_retired(scripted_run):
    run = scripted_run([9, 2])
    run.train(1)
    run.log.streaks = (Streaks(0, "", np.array([-1, -1])),)
    assert rows_of(run.train(2)) == [[], [0]]
    with pytest.raises(AllRowsRetired):
        run.train(1)


def test_a_group_reward_the_reference_and_a_set_reward_wait_for_the_whole_group(scripted_run):
    def longest(group):
        return [max(episode.sampled_tokens for episode in group)] * len(group)

    def fragile(n):
        return 1 / (n - 7) * 0

    run = scripted_run([6, 2, 3, 7], [longest, fragile], reward_on_failure=-5.0)
    run.config.algorithm.kl = 0.1
    batches = run.train(3)
    assert [[group[1].reward for group in b.groups] for b in batches] == [[2], [6, 3], [-5, 2]]
    for batch in batches:
        for episode in batch.episodes:
            reference = batch.reference_logprobs[episode.group, episode.episode, 0]
            assert reference.tolist() == episode.tokens


@pytest.mark.parametrize("tokens_per_version", [None, 4])
def test_the_reference_scores_a_group_while_another_is_sampled(scripted_run, tokens_per_version):
    run = scripted_run([3, 2], steps=1, tokens_per_version=tokens_per_version)
    run.config.algorithm.kl = 0.1
    running = {}
    scored = []

    async def hold_the_first_group(endpoint, requests, aborted):
        await asyncio.sleep(0.01)
        running.update(requests)
        ended = [name for name, request in running.items() if scored or request.noise_key[2]]
        return {name: run._sample(running.pop(name)) for name in ended}, 0

    async def reference(samples):
        scored.append([int(sample.mask.sum()) for sample in samples])
        return [sample.tokens for sample in samples]

    run.call_first = hold_the_first_group
    run._reference = reference
    [batch] = run.train(1)
    assert scored == [[2, 2], [3, 2]]
    for episode in batch.episodes:
        assert (
            batch.reference_logprobs[episode.group, episode.episode, 0].tolist() == episode.tokens
        )


def test_a_reward_that_always_raises_stops_the_run(scripted_run):
    with pytest.raises(rlmesh.RunError, match="raised on every episode"):
        scripted_run([6], lambda: 1 / 0).train(2)


def test_a_tool_call_is_read_across_a_cut_and_the_count_goes_on_across_turns(scripted_run):
    call = '<tool_call>{"name": "divide", "arguments": {"a": 7}}</tool_call><|end|>'
    run = scripted_run([1], task={"tools": [divide]}, prompts=1, tokens_per_version=35)
    run.turn = lambda request: [call, "It is 3.5<|end|>"][request.noise_key[-1]]
    episode = run.train(3)[2].episodes[0]
    assert [message["content"] for message in episode.messages[2:]] == ["3.5", "It is 3.5"]
    assert versions_of(episode) == ["0" * 35 + "1" * 35 + "2" * 5]


def test_an_environment_lasts_across_a_cut_and_is_made_anew_after_a_restart(scripted_run):
    class Counter:
        count = 0

        def add(self) -> int:
            """Add one."""
            self.count += 1
            return self.count

    call = '<tool_call>{"name": "add", "arguments": {}}</tool_call><|end|>'
    settings = {"task": {"environment": Counter}, "prompts": 1, "tokens_per_version": 60}
    run = scripted_run([1], lambda environment: environment.count, **settings)
    run.turn = lambda request: [call, call, "Done<|end|>"][request.noise_key[-1]]
    batches = run.train(2) + run.train(1)
    assert [[e.reward for e in batch.episodes] for batch in batches] == [[], [2, 2], [2, 2]]


def test_waiting_for_the_next_weights_does_not_count_towards_the_time_limit(scripted_run):
    async def twice(chat):
        return [await chat.send(), await chat.send("Say 3")]

    run = scripted_run([4], task={"episode": twice}, prompts=1, reward_timeout_s=1)
    run.pause_s = 1.2
    episode = run.train(2)[1].episodes[0]
    assert (episode.result, versions_of(episode)) == (["aaa", "aa"], ["0000111"])


@pytest.mark.parametrize("delays_s", [(0, 0.2), (0.2, 0)])
def test_calls_made_at_once_are_cut_alike_in_any_order(scripted_run, delays_s):
    async def branching(chat):
        client = chat.openai()
        first = [user("Say 3"), said(await ask(client, user("Say 3")))]

        async def later(delay_s, *messages):
            await asyncio.sleep(delay_s)
            await ask(client, *messages)

        await asyncio.gather(
            later(delays_s[0], *first, user("Say 7")), later(delays_s[1], user("Say 5"))
        )

    episode = scripted_run([1], task={"episode": branching}, prompts=1).train(3)[2].episodes[0]
    assert versions_of(episode) == ["00001", "0000111122"]


def test_a_mixed_batch_has_both_a_stale_and_a_fresh_episode_checked(scripted_run):
    run = scripted_run([6, 2, 2, 2])
    batch = run.train(2)[1]
    assert [sample.version for sample in episodes_to_check(batch, [], run.config)] == [0, 1]


def sample_in_parts(generator, request, tokens_per_version, change_weights=lambda version: None):
    def open_group(version, size):
        async def sample(request):
            generator.version = version
            change_weights(version)
            return generator.generate([request])[0]

        return SimpleNamespace(sample=sample, end_episode=lambda: None)

    group = CutGroup(open_group, LatestVersion(99), range(99), tokens_per_version, 1)
    return asyncio.run(group.episodes[0].sample(request))


def test_under_unchanged_weights_a_cut_changes_no_sample(model_folder, device):
    generator = tiny.generator(tiny.decoder(model_folder(), device))
    [request] = tiny.group(tiny.random_tokens(20), 1, 30, Sampling(0.8, 20, 0.9))
    [tokens] = tiny.tokens_of(generator.generate([request]))
    pairs = (load_tokenizer(model_folder()).decode(tokens[n : n + 2]) for n in range(4, 28))
    start, stop_text = next((n, text) for n, text in enumerate(pairs, 4) if text.isascii())
    for ends, cut, finish in [
        ({}, 7, "length"),
        ({"stop_texts": (stop_text,)}, start + 1, "stop"),  # in the middle of it
        ({"end_tokens": (tokens[9],)}, tokens.index(tokens[9]) + 1, "stop"),  # just after it
    ]:
        [whole] = generator.generate([replace(request, **ends)])
        parts = sample_in_parts(generator, replace(request, **ends), cut)
        assert parts.finish == whole.finish == finish
        assert len(parts.cuts) == (len(whole.tokens) - 1) // cut
        assert bool(parts.cuts) == ("end_tokens" not in ends)
        for name in ("tokens", "logprobs", "logit_checksums"):
            assert getattr(parts, name).tolist() == getattr(whole, name).tolist()


def test_each_log_prob_is_the_trainers_at_its_own_version_and_no_other(model_folder, device):
    generator = tiny.generator(tiny.decoder(model_folder(), device), page_size=4)
    trainer = tiny.trainer(model_folder(), device)
    original = {name: t.clone() for name, t in tiny.named_tensors(generator.decoder).items()}

    @torch.no_grad()
    def change_weights(version):
        for model in (generator.decoder, trainer.decoder):
            for name, tensor in tiny.named_tensors(model).items():
                tensor.copy_((original[name] * (1 + version / 4)).bfloat16())

    [request] = tiny.group(tiny.random_tokens(20), 1, 20)
    output = sample_in_parts(generator, request, 8, change_weights)
    sample = sample_of(np.array(request.prompt), output, Sampling())
    assert sample.versions.tolist() == [-1] * 20 + [0] * 8 + [1] * 8 + [2] * 4
    for version in range(3):
        change_weights(version)
        for part in split_by_version(sample):
            [[scores]] = trainer.logprobs([[trajectory_of(part)]], Sampling())
            is_equal = np.array_equal(scores.logprobs, part.logprobs[part.mask])
            assert is_equal == (part.version == version)


@pytest.mark.parametrize(
    ("name", "message"),
    [("grpo", "needs a rollout.staleness of at least 1"), ("sft", "has no meaning for SFT")],
)
def test_a_run_that_cannot_cut_is_refused(name, message):
    config = rlmesh.Config(model="model", task=rlmesh.Task([{"prompt": "Hi"}], len))
    config.algorithm.name = name
    config.rollout.tokens_per_version = 4
    with pytest.raises(rlmesh.ConfigError, match=f"^rollout.tokens_per_version {message}"):
        validated(config)

"""Which episodes an update trains on, and which are checked against the generator besides."""

from dataclasses import replace

import pytest

import rlmesh
from rlmesh.recipes.minibatches import episodes_to_check, split_into_minibatches
from rlmesh.steps import Batch
from rlmesh.timing import Stopwatch
from tests import runs, tiny

ADVANTAGES = [[1, -1, 0], [0, 0, 0], [None, 1, -1], [2, -1, -1]]


def batch_of(step, staleness=0):
    groups = [
        [tiny.array_episode([number, n], group=number, advantage=a) for n, a in enumerate(group)]
        for number, group in enumerate(ADVANTAGES)
    ]
    return Batch(step, step - 1 - staleness, True, (), 0, Stopwatch(), groups, groups)


def places(samples):
    return [tuple(sample.tokens.tolist()) for sample in samples]


def config_with(**algorithm):
    config = rlmesh.Config(model="")
    return replace(config, algorithm=replace(config.algorithm, **algorithm))


def test_an_episode_without_advantage_is_not_computed_but_counts_in_the_mean():
    first, second = split_into_minibatches(batch_of(1), config_with(minibatches=2).algorithm)
    assert (places(first.samples), first.advantages) == ([(0, 0), (0, 1)], [1, -1])
    assert len(first.all_samples) == 6
    assert places(second.samples) == [(2, 1), (2, 2), (3, 0), (3, 1), (3, 2)]


def test_with_an_entropy_bonus_an_episode_without_advantage_is_computed():
    [minibatch] = split_into_minibatches(batch_of(1), config_with(entropy=0.1).algorithm)
    assert len(minibatch.samples) == 11


@pytest.mark.parametrize(("name", "num_counted"), [("grpo", 5), ("dr_grpo", 5), ("dapo", 4)])
def test_a_masked_episode_counts_as_an_episode_without_tokens(name, num_counted):
    batch = batch_of(1)
    for group, num_cut_off in zip(batch.groups, [3, 3, 0, 1], strict=True):
        group[:num_cut_off] = [replace(episode, finish="length") for episode in group[:num_cut_off]]
    algorithm = config_with(name=name, minibatches=2, entropy=0.1).algorithm
    assert len(split_into_minibatches(batch, algorithm)) == 2
    [minibatch] = split_into_minibatches(batch, replace(algorithm, mask_truncated=True))
    assert places(minibatch.samples) == [(2, 1), (2, 2), (3, 1), (3, 2)]
    assert minibatch.advantages == [1, -1, -1, -1]
    assert len(minibatch.all_samples) == num_counted


def test_no_place_in_a_fresh_batch_goes_unchecked_for_long():
    config, seen = config_with(minibatches=2), set()
    for step in range(1, 40):
        minibatches = split_into_minibatches(batch := batch_of(step), config.algorithm)
        checked = episodes_to_check(batch, minibatches, config)
        assert len(checked) == 2
        seen.update(places(checked + minibatches[0].samples))
    assert len(seen) == 12


def test_a_stale_batch_has_one_episode_checked_or_as_many_as_are_asked_for():
    config, batch = config_with(), batch_of(5, staleness=2)
    minibatches = split_into_minibatches(batch, config.algorithm)
    assert len(episodes_to_check(batch, minibatches, config)) == 1
    config.rollout.rescore = 5
    assert len(set(places(episodes_to_check(batch, minibatches, config)))) == 5


@pytest.mark.slow
def test_a_run_whose_episodes_are_all_masked_stops_with_the_cause(whole_runs, tmp_path):
    config = replace(runs.letters(), out=tmp_path / "run")
    config.algorithm.kl = 0
    config.algorithm.mask_truncated = True
    with rlmesh.Experiment(config) as run, pytest.raises(rlmesh.RunError, match="all were cut off"):
        run.train()

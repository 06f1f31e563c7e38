"""A program that was written against a release keeps working.

tests/interfaces/0.1.0.json is that release's own description, and is never rewritten.
unreleased.json has what has become public since. After adding a public name, write it again:

    PYTHONPATH=. python tests/interface.py tests/interfaces/0.1.0.json \\
        > tests/interfaces/unreleased.json
"""

import ast
import json
import os
import subprocess
import sys
from dataclasses import fields
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import rlmesh
from rlmesh.config.flags import apply_flags
from rlmesh.config.schema import EvalConfig
from rlmesh.report.evaluation import evaluation_metrics, summarize
from rlmesh.report.metrics import step_metrics
from rlmesh.samples import ArrayEpisode
from rlmesh.steps import Batch, EvaluatedSet, RewardInfo, StepLog
from rlmesh.store.episode_log import EpisodeLog
from rlmesh.timing import Stopwatch
from rlmesh.types import Image, Parity
from tests import tiny
from tests.interface import breaks, describe_function

TESTS = Path(__file__).parent
# The keys that docs/run-folder.md of 0.1.0 lists, for a task "sums" with a judge "mood".
METRICS = """step reward reward/mood loss kl grad_norm entropy clipped lr logprob_gap staleness
seconds generate_seconds reward_seconds reference_seconds update_seconds sync_seconds
generate_started reward_started reference_started update_started sync_started sampled_tokens
sampled_tokens_per_second trained_tokens_per_second mfu sync_bytes episodes cut_off_episodes
left_out_episodes unparsed_verdicts/mood tied_groups skipped_prompts eval_reward eval_reward/mood
eval_pass@1""".split()
STALE_MIX_METRICS = """reward/sums reward/sums/mood stale_logprob_gap eval_reward/sums
eval_reward/sums/mood eval_pass@1/sums""".split()
EPISODE_KEYS = """step task row group episode sequence messages prompt_messages images version
tokens logprobs completion finish rewards verdicts reward advantage""".split()
IMAGE_KEYS = ["name", "sha256", "thumbnail"]
# The defaults that have changed since 0.1.0, each because the old one gave a wrong result.
CORRECTED_DEFAULTS = {
    # With 1.0, pass@k went by the total reward, so a format reward or a penalty decided it too.
    "rlmesh.Config.eval.pass_reward": "None",
}


def record(name):
    return json.loads((TESTS / "interfaces" / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def present():
    """Describe this checkout in another process, as its commands install signal handlers."""
    path = os.pathsep.join(filter(None, [str(TESTS.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "tests/interface.py"]
    environment = os.environ | {"PYTHONPATH": path}
    return json.loads(subprocess.check_output(command, cwd=TESTS.parent, env=environment))


@pytest.mark.parametrize("name", ["0.1.0", "unreleased"])
def test_every_recorded_name_parameter_field_default_and_flag_still_holds(present, name):
    recorded = record(name)
    for path in recorded.keys() & CORRECTED_DEFAULTS.keys():
        recorded[path]["default"] = CORRECTED_DEFAULTS[path]
    assert list(breaks(recorded, present)) == []


def test_everything_that_is_exported_is_on_record(present):
    recorded = record("0.1.0") | record("unreleased")
    exported = {f"rlmesh.{name}" for name in rlmesh.__all__}
    exported |= {f"rlmesh.rewards.{name}" for name in rlmesh.rewards.__all__}
    assert exported <= recorded.keys() & present.keys()


@pytest.mark.parametrize("separator", ["-", "_"])
def test_each_released_flag_of_a_number_or_a_choice_sets_its_field(separator):
    values = {}
    for path, entry in record("0.1.0").items():
        if path.startswith("rlmesh.Config.") and "default" in entry:
            name = path.removeprefix("rlmesh.Config.")
            default = ast.literal_eval(entry["default"])
            if type(default) in (int, float):
                values[name] = default + 1
            elif "choices" in entry:
                choice = entry["choices"][-1]
                values[name] = (choice,) if default == () else choice
    flags = []
    for name, value in values.items():
        text = value[0] if isinstance(value, tuple) else str(value)
        flags += [f"--{name.replace('_', separator)}", text]
    config = apply_flags(rlmesh.Config(model="model"), flags, "train", "", ())
    assert len(values) > 40
    assert {name: reduce(getattr, name.split("."), config) for name in values} == values


def scored_episode():
    image = Image(name="a", digest="", data=b"", tokens=(), token=0, grid=None, thumbnail=b"")
    scores = {"rewards": {"mood": 1.0}, "verdicts": {"mood": "Good"}, "reward": 1.0}
    episode = tiny.episode(task="sums", images=(image,), **scores)
    values = {field.name: getattr(episode, field.name) for field in fields(episode)}
    return ArrayEpisode(**values, samples=[rlmesh.Sample([0, 1], [np.nan, -1])], num_sampled=1)


def metrics_line(step, is_mix):
    """Return the line of an evaluated step whose batch was sampled with version 0."""
    episodes = [scored_episode()]
    stopwatch = Stopwatch()
    stopwatch.seconds["generate"] = 1.0
    batch = Batch(step, 0, True, (1,), 0, stopwatch, [episodes])
    parity = Parity(logprob_gap=0.0, mismatched_tokens=0, checked_tokens=1)
    log = StepLog(step, step, (0,), batch=batch, parities=[parity])
    task = EvaluatedSet(task="sums", rewards=[RewardInfo("mood", 1.0, None)], episodes=episodes)
    evaluation = summarize(step, [task], EvalConfig(), is_mix)
    line = step_metrics(log, is_mix, peak_flops=None, seconds=1.0, sync_bytes=0)
    return line | evaluation_metrics(evaluation)


def keys_written_by_the_release(name):
    lines = (TESTS / "format_1" / "run" / name).read_text().splitlines()
    keys = {key for line in lines for key in json.loads(line)}
    return {key.replace("share_of_letters", "mood") for key in keys}


def test_metrics_have_every_released_key():
    released = {*METRICS, *keys_written_by_the_release("metrics.jsonl")}
    assert released - {"stale_logprob_gap"} <= metrics_line(1, is_mix=False).keys()
    assert set(STALE_MIX_METRICS) <= metrics_line(2, is_mix=True).keys()


def test_logged_episodes_have_every_released_key(tmp_path):
    log = EpisodeLog(tmp_path / "episodes.jsonl")
    log.append(1, [scored_episode()])
    log.flush()
    log.close()
    line = json.loads((tmp_path / "episodes.jsonl").read_text())
    assert {*EPISODE_KEYS, *keys_written_by_the_release("episodes.jsonl")} <= line.keys()
    assert set(IMAGE_KEYS) <= line["images"][0].keys()


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, c=2, d=3, **more: 0, True),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, new=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_a_signature_may_only_gain_parameters_with_defaults(function, is_compatible):
    old = {"f": describe_function(lambda a, b=1, *, c=2: 0)}
    assert (list(breaks(old, {"f": describe_function(function)})) == []) == is_compatible


def test_a_lost_name_or_choice_a_new_default_and_reordered_fields_are_breaks():
    old = {"default": "1", "choices": ["a", "b"], "fields": ["x", "y"], "required": []}
    added = old | {"choices": ["c", "b", "a"], "fields": ["x", "new", "y"]}
    assert list(breaks({"name": old}, {"name": added, "other": {}})) == []
    assert list(breaks({"name": old}, {})) == ["name is gone"]
    changed = {"default": "2", "choices": ["a"], "fields": ["y", "x"], "required": ["--new"]}
    assert len(list(breaks({"name": old}, {"name": changed}))) == 4

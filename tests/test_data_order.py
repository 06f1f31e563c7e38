"""Which rows a run draws, and for how long. No test here starts a mesh."""

import random
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import rlmesh
from rlmesh.config.flags import apply_flags
from rlmesh.rollout.epochs import steps_for_epochs
from rlmesh.rollout.mix import draw_prompts
from rlmesh.run.plan import make_plan
from tests import runs
from tests.test_tasks import chat, prompts  # noqa: F401 (fixtures)

TOO_LONG = "x" * 200


@pytest.fixture
def config(tmp_path, monkeypatch):
    """That of a copy of the format 1 folder, which has drawn 4 of its 3 rows in 2 steps."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))
    return runs.format_1()


@pytest.fixture
def task(prompts):  # noqa: F811
    return prompts


@pytest.mark.parametrize(
    ("texts", "epochs", "per_step", "steps"),
    [
        ("a" * 8, 1, 4, 2),
        ("a" * 9, 1, 4, 3),
        ("a" * 9, 4, 4, 9),
        ("a" * 100, 0.07, 7, 1),
        ("a" * 8, 1e-9, 4, 1),
        ("a" * 8, 2.5, 4, 5),
        (["a", TOO_LONG] * 4, 2, 4, 2),
    ],
)
def test_epochs_become_the_steps_that_the_usable_rows_fill(task, texts, epochs, per_step, steps):
    assert steps_for_epochs([task(texts)], epochs, per_step) == steps


def test_in_a_mix_the_epochs_end_once_every_task_has_had_them(task):
    rng = random.Random(0)
    for _ in range(8):
        tasks = [
            task("a" * rng.randint(1, 9), number=n, weight=rng.choice([0.7, 1, 3])) for n in (0, 1)
        ]
        steps = steps_for_epochs(tasks, 2, 1)
        drawn = draw_prompts(tasks, 0, [0, 0], steps).prompts
        least = []
        for part in (drawn, drawn[:-2]):  # of two tasks that tie for the last place, both count
            counts = Counter((prompt.task, prompt.row) for prompt in part)
            least.append(min(counts[n, row] for n in (0, 1) for row in range(tasks[n].num_rows)))
        assert least == [2, 1]


def test_the_plan_counts_the_steps_and_a_flag_wins_over_the_configs_length(config):
    def steps(*flags):
        return make_plan(apply_flags(config, flags, "train", "", ()), dry_run=True).config.steps

    assert (steps(), steps("--epochs", "4")) == (2, 6)
    config.epochs = 3
    assert (steps(), steps("--steps", "7"), steps("--steps=100")) == (5, 7, 100)
    with pytest.raises(rlmesh.ConfigError, match="--steps or --epochs, not both"):
        steps("--steps", "7", "--epochs", "1")
    with pytest.raises(rlmesh.ConfigError, match=r"epochs=0\.0 must be above 0"):
        make_plan(replace(config, epochs=0))

"""Which rows a run draws, and for how long. No test here starts a mesh."""

import json
import random
import shutil
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rlmesh
from rlmesh.config.flags import apply_flags
from rlmesh.report.recorder import Recorder
from rlmesh.rollout.epochs import steps_for_epochs
from rlmesh.rollout.mix import AllRowsRetired, draw_prompts, draw_replacements
from rlmesh.rollout.order import RowOrder
from rlmesh.rollout.retiring import active_rows, current_streaks, retired_metrics, streaks_after
from rlmesh.run.changes import Change
from rlmesh.run.identity import identity
from rlmesh.run.plan import make_plan
from rlmesh.steps import Batch
from rlmesh.store.checkpoints import checksum, read_checkpoint, write_state
from rlmesh.timing import Stopwatch
from rlmesh.types import Progress, Streaks
from tests import runs, tiny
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


def scored(task, row, *rewards):
    """A group of episodes of a row, with these values of the task's one reward."""
    name = task.split.rewards[0].name
    return [
        tiny.episode(task=task.task_name, row=row, reward=reward, rewards={name: reward})
        for reward in rewards
    ]


def after(step, task, streaks, *groups, pass_reward=None):
    batch = Batch(step, 0, True, (0,), 0, Stopwatch(), list(groups))
    return streaks_after(batch, task, streaks, pass_reward)


def test_a_row_retires_after_so_many_draws_in_a_row_in_which_every_episode_passes(task):
    source = task("abcde", retire_after=2)
    [start] = current_streaks([source], (), None)
    first = after(1, source, start, *(scored(source, row, 1, 1) for row in (0, 1, 2, 3, 3)))
    groups = [(0, 1, 1), (1, 1, 0.9), (2, 1, None), (3, 0, 0), (4, 1, 2)]
    second = after(2, source, first, *(scored(source, *group) for group in groups))
    assert second.values.tolist() == [-2, 0, 0, -1, 1]
    assert (start.values.tolist(), first.values.tolist()) == ([0] * 5, [1, 1, 1, -1, 0])
    assert retired_metrics([source], [second]) == {"retired_rows": 2}
    lenient = after(2, source, first, scored(source, 1, 1, 0.9), pass_reward=0.5)
    assert lenient.values[1] == -2

    # A stale batch is drawn from the same rows, whether it is begun early or again after a resume.
    assert active_rows([second], 0) == {}
    assert active_rows([second], 1)[0].tolist() == active_rows([first], 1)[0].tolist()
    assert active_rows([second], 2)[0].tolist() == [False, True, True, False, True]


def test_other_rows_or_another_rule_bring_the_retired_rows_back(task, capsys):
    source = task("ab", retire_after=1)
    [start] = current_streaks([source], (), None)
    retired = after(1, source, start, scored(source, 0, 1, 1))
    assert current_streaks([task("ab", retire_after=1)], [retired], None)[0] is retired
    rescored = source.with_split(source.split.with_reward(runs.share_of_letters))
    for other in (task("ba", retire_after=1), task("ab", retire_after=2), rescored):
        assert not current_streaks([other], [retired], None)[0].values.any()
        assert "The 1 retired rows of task.data are forgotten" in capsys.readouterr().out
    assert current_streaks([task("ab")], [retired], None) == ()


def test_retired_rows_are_passed_over_and_the_others_keep_their_order(task):
    rng = np.random.default_rng(0)
    tasks = [task("a" * 7, weight=0.7), task(["a", TOO_LONG] * 3, number=1), task("a", number=2)]
    every = [(p.task, p.row) for p in draw_prompts(tasks, 0, [0] * 3, 100).prompts]
    for _ in range(10):
        active = {0: rng.random(7) < 0.4, 1: rng.random(6) < 0.4}
        first = draw_prompts(tasks, 0, [0] * 3, 9, active)
        drawn = first.prompts + draw_prompts(tasks, 0, first.position, 11, active).prompts
        left = [(index, row) for index, row in every if index == 2 or active[index][row]]
        assert [(prompt.task, prompt.row) for prompt in drawn] == left[:20]
        assert len({prompt.draw_index for prompt in drawn}) == 20
        replacements = draw_replacements(tasks, 0, 0, 20, active)
        assert len(replacements) == 20
        assert {(prompt.task, prompt.row) for prompt in replacements} <= set(left)


def test_a_task_without_rows_keeps_up_with_the_mix_and_the_last_one_ends_the_draw(task):
    tasks = [task(["a", TOO_LONG]), task("b", number=1)]
    active = {0: np.array([False, True])}
    drawn = draw_prompts(tasks, 0, [0, 0], 50, active)
    assert {prompt.task for prompt in drawn.prompts} == {1}
    assert drawn.position[0] in (49, 50)
    with pytest.raises(AllRowsRetired):
        draw_prompts(tasks, 0, drawn.position, 1, active | {1: np.array([False])})


def test_the_few_active_rows_among_millions_are_found():
    order = RowOrder(3_000_000, 0, shuffle=True)
    is_active = np.zeros(order.num_rows, bool)
    is_active[[5, 2_999_999]] = True
    position = -1
    rows = []
    for _ in range(4):
        position = order.next_position(0, position + 1, is_active)
        rows.append(order.row(0, position))
    assert sorted(rows[:2]) == sorted(rows[2:]) == [5, 2_999_999]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"retire_after": 0}, "retire_after=0 must be a whole number above 0"),
        ({"retire_after": 1.5}, "must be a whole number"),
        ({"shuffle": "no"}, "shuffle='no' must be True or False"),
    ],
)
def test_a_bad_setting_of_the_order_is_refused(config, fields, message):
    with pytest.raises(rlmesh.ConfigError, match=message):
        make_plan(replace(config, task=replace(config.task, **fields)))


def test_a_checkpoint_holds_the_streaks_and_knows_if_they_are_damaged(config):
    checkpoint = read_checkpoint(Path("run/checkpoints/step-2"))
    assert checkpoint.progress.streaks == ()
    files = {file.name: checksum(file) for file in checkpoint.path.glob("*.safetensors")}
    streaks = Streaks(1, "key", np.array([2, -1, 0], np.int32))
    progress = checkpoint.progress._replace(streaks=(streaks,))
    write_state(replace(checkpoint, progress=progress), files)
    [read] = read_checkpoint(checkpoint.path).progress.streaks
    assert (read.task, read.key, read.values.tolist()) == (1, "key", [2, -1, 0])
    np.savez(checkpoint.path / "streaks-1.npz", values=np.zeros(3, np.int32))
    with pytest.raises(rlmesh.ConfigError, match=r"streaks-1\.npz has changed"):
        read_checkpoint(checkpoint.path)


MEDIUM = [{"prompt": f"Medium {n}"} for n in range(5)]
HARD = [{"prompt": f"Hard {n}"} for n in range(5)]


def resume(config, *datasets, progress=Progress(2, (4,))):  # noqa: B008
    """Open the folder and change the rows. Return where they start, and whether they are amiss."""
    plan = make_plan(config)
    with closing(Recorder(plan.config, identity(plan))) as recorder:
        for data in datasets:
            change = Change(plan, None)
            change.prepare_task(plan.train[0], None, data)
            change.apply(recorder, progress)
        return recorder.folder.start_of_rows(0), bool(recorder.folder.missing_rows)


def with_rows(config, rows):
    return replace(config, task=replace(config.task, data=rows))


def test_a_resumed_run_needs_its_changed_rows_again_and_goes_on_where_it_was(config, capsys):
    assert resume(config, HARD, progress=Progress(1, (2,))) == (2, False)
    assert resume(config) == (2, True)
    assert "the 5 rows that Experiment.change set after step 1" in capsys.readouterr().err
    assert resume(config, MEDIUM, HARD) == (2, False)
    assert resume(replace(config, allow_changed_task=True), HARD) == (2, False)
    assert len(json.loads(Path("run/config.json").read_text())["changes"]) == 1
    with pytest.raises(rlmesh.ConfigError, match="belongs to another run"):
        resume(with_rows(config, MEDIUM))
    capsys.readouterr()
    assert [resume(with_rows(config, HARD)) for _ in range(2)] == [(2, False)] * 2
    assert "shuffled anew" not in capsys.readouterr().out
    assert resume(replace(config, allow_changed_task=True)) == (4, False)
    assert resume(config) == (4, False)


def test_a_change_of_rows_is_undone_with_its_steps(config, capsys):
    resume(config, HARD)
    shutil.rmtree("run/checkpoints/step-2")
    assert resume(with_rows(config, HARD)) == (0, False)
    assert "now draws them from step 2 on" in capsys.readouterr().err


def test_new_rows_are_checked_with_the_reward_that_will_score_them(config):
    def needs_answer(answer):
        return 0

    plan = make_plan(replace(config, task=rlmesh.Task(MEDIUM, runs.share_of_letters)))

    def prepare(data, reward=None):
        change = Change(plan, None)
        change.prepare_task(plan.train[0], reward, data)
        return change

    with pytest.raises(rlmesh.ConfigError, match=r"row 5 of task\.data: the prompt is empty"):
        prepare([*HARD, {"prompt": " "}])
    with pytest.raises(rlmesh.ConfigError, match="'answer'"):
        prepare(HARD, needs_answer)
    plan.train[0] = prepare([{"prompt": "a", "answer": "1"}], needs_answer).train
    with pytest.raises(rlmesh.ConfigError, match="'answer'"):
        prepare(HARD)


def test_sft_gets_new_rows_with_their_answers_and_no_reward(config):
    rows = [{"prompt": "a", "completion": "b"}]
    config = rlmesh.Config(model=config.model, task=rlmesh.Task(rows))
    config.algorithm.name = "sft"
    plan = make_plan(config)
    change = Change(plan, None)
    change.prepare_task(plan.train[0], None, [{"prompt": "c", "completion": "d"}])
    for dataset, answer in ((change.train, "d"), (plan.train[0], "b")):
        [drawn] = draw_prompts([dataset], 0, [0], 1).prompts
        assert drawn.turns[0]["content"] == answer
    with pytest.raises(rlmesh.ConfigError, match="SFT trains on no reward"):
        change.prepare_task(plan.train[0], runs.share_of_letters, None)

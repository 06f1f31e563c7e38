"""A resumed run is judged by what its model and its rewards see. No test here starts a mesh."""

import csv
import json
import random
import shutil
from dataclasses import dataclass, replace
from datetime import date
from fractions import Fraction
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import rlmesh
from rlmesh.rollout.digests import column_digests, digest
from rlmesh.run.identity import identity
from rlmesh.run.plan import make_plan
from rlmesh.store.folder import RunFolder
from tests import runs
from tests.test_checkpoints import contents, reopen

ROWS = [{"prompt": f"Say {n}", "answer": str(n), "source": "book", "level": "1"} for n in range(3)]


def by_column(completion, answer, hint=None):
    return 0


def by_row(completion, row):
    return 0


def by_keywords(**columns):
    return 0


async def play(chat, level):
    await chat.send()


class Maze:
    def __init__(self, level): ...


def add(a: int):
    """Add one."""


def redefined(function, other):
    """`other`, as if it were a later version of `function`."""
    other.__name__ = function.__name__
    return other


def edited(rows=ROWS, **last):
    return [*rows[:-1], rows[-1] | last]


def configured(data=ROWS, reward=by_column, **fields):
    return replace(runs.format_1(), task=rlmesh.Task(data, reward, **fields))


@pytest.fixture(autouse=True)
def _in_a_copy_of_format_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))


def begin(config):
    """Make the format 1 folder, whose checkpoints are real, that of the given config."""
    assert reopen(replace(config, allow_changed_task=True)) == 2


def record():
    return json.loads(Path("run/config.json").read_text())


JUDGE = rlmesh.Judge(  # it is never asked
    "any", "{completion} {source}", float, endpoint="http://localhost:9", api_key_env=None
)
REVERSED = [dict(reversed(row.items())) for row in ROWS]
RENAMED = [{"question": row["prompt"], "Answer": row["answer"]} for row in ROWS]


def ask(row):
    return f"Q: {row['prompt']}"


def with_rules(row):
    return [{"content": "Rules", "role": "system"}, {"role": "user", "content": row["prompt"]}]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"data": REVERSED}),
        ({}, {"data": edited(source="web", added=1)}),
        ({}, {"data": RENAMED, "prompt": "question"}),
        ({}, {"prompt": lambda row: row["prompt"]}),
        ({}, {"name": "named", "eval_data": ROWS}),
        ({"prompt": ask}, {"prompt": lambda row: "Q: Say " + row["answer"]}),
        ({"prompt": ask}, {"prompt": ask, "data": edited(source="web")}),
        ({"system": "Rules"}, {"prompt": with_rules}),
        ({"reward": by_row}, {"reward": by_row, "data": REVERSED}),
        ({"reward": JUDGE}, {"reward": JUDGE, "data": edited(answer="9")}),
        ({"eval_data": ROWS}, {"eval_data": edited(REVERSED, level="2")}),
    ],
)
def test_a_change_that_nothing_sees_resumes(before, after):
    begin(configured(**before))
    assert reopen(configured(**after)) == 2
    assert record()["resumes"][-1]["task_changes"] == []


def test_a_csv_file_resumes_as_json_lines():
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([ROWS[0].keys(), *(row.values() for row in ROWS)])
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, REVERSED)))
    begin(configured("rows.csv", by_row))
    assert reopen(configured("rows.jsonl", by_row)) == 2


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"prompt": ask}, {"prompt": redefined(ask, lambda row: "Hi")}, "prompts that task.prompt"),
        ({}, {"data": edited(prompt="Hi")}, "prompts that task.prompt takes from task.data"),
        ({}, {"data": ROWS[::-1]}, "prompts that task.prompt"),
        ({}, {"data": edited(answer=2)}, "columns of task.data .*: 'answer'"),
        ({}, {"data": edited(hint="two")}, ": 'hint'"),
        ({}, {"data": ROWS[:2]}, "task.data had 3 rows, and now has 2"),
        ({"reward": by_row}, {"data": edited(level="2")}, "whole row have changed: 'level'"),
        ({"reward": by_keywords}, {"data": edited(added=1)}, ": 'added'"),
        ({"reward": JUDGE}, {"data": edited(source="web")}, ": 'source'"),
        ({"episode": play}, {"data": edited(level="2")}, ": 'level'"),
        ({"environment": Maze}, {"data": edited(level="2")}, ": 'level'"),
        ({}, {"environment": Maze}, "task.environment is None"),
        ({"eval_data": ROWS}, {"eval_data": edited(prompt="Hi")}, "from task.eval_data"),
        ({"eval_data": ROWS}, {"eval_data": edited(answer="9")}, "columns of task.eval_data"),
        ({}, {"system": "Rules"}, "task.system is None"),
        ({}, {"reward": by_row}, r"task.reward is \['by_column'\]"),
        ({"tools": [add]}, {"tools": [redefined(add, lambda b: 0)]}, "of add in task.tools"),
    ],
)
def test_a_change_that_is_seen_is_named_and_needs_the_flag_once(before, after, message):
    begin(configured(**before))
    config = configured(**before | after)
    files = contents(Path("run"))
    with pytest.raises(rlmesh.ConfigError, match=f"{message}.*--allow-changed-task"):
        reopen(config)
    assert contents(Path("run")) == files
    assert reopen(replace(config, allow_changed_task=True)) == 2
    assert record()["resumes"][-1]["task_changes"]
    assert reopen(config) == 2


def test_a_template_that_is_edited_in_the_models_folder_is_noticed():
    begin(configured())
    template = Path("model/chat_template.jinja")
    template.write_text("{# a comment #}" + template.read_text())
    assert reopen(configured()) == 2
    template.write_text("Preamble" + template.read_text())
    with pytest.raises(rlmesh.ConfigError, match="the chat template"):
        reopen(configured())


def test_a_template_writes_the_first_days_date_on_every_later_day(monkeypatch):
    class LaterDate(date):
        @classmethod
        def today(cls):
            return date(2099, 1, 2)

    template = Path("model/chat_template.jinja")
    template.write_text("{{ strftime_now('%Y-%m-%d') }}" + template.read_text())
    begin(configured())
    first_day = record()["config"]["chat"]["date"]
    monkeypatch.setattr("rlmesh.run.plan.date", LaterDate)

    def first_prompt(config):
        plan = make_plan(config)
        return plan.chat.tokenizer.decode(plan.train[0].prompt(0, 0).tokens)

    assert reopen(configured()) == 2
    assert first_prompt(configured()).startswith(first_day)
    assert first_prompt(replace(configured(), out="another")).startswith("2099-01-02")
    config = configured()
    config.chat.date = "2099-01-02"
    with pytest.raises(rlmesh.ConfigError, match="a chat setting"):
        reopen(config)


def test_the_flag_says_where_the_rows_go_on_and_allows_no_other_seed(capsys):
    config = replace(runs.format_1(), allow_changed_task=True)
    config.task.data += [{"prompt": "More"}] * 2
    with pytest.raises(rlmesh.ConfigError, match=r"its seed is 0.*another out$"):
        reopen(replace(config, seed=1))
    assert reopen(config) == 2
    assert "goes on after 4 of its 5 rows in epoch 1" in capsys.readouterr().out


def test_a_format_1_folder_is_judged_by_its_prompts_from_its_first_resume_on(capsys):
    config = runs.format_1()
    assert reopen(config) == 2
    assert "compared from now on" in capsys.readouterr().out
    config.task.data = [row | {"unused": 1} for row in config.task.data]
    assert reopen(config) == 2
    config.task.eval_data = [{"prompt": "Other"}]
    with pytest.raises(rlmesh.ConfigError, match=r"task\.eval_data"):
        reopen(config)


def test_a_checkpoint_of_another_run_is_refused():
    begin(configured())
    Path("run/config.json").write_text(json.dumps(record() | {"former_identities": []}))
    with pytest.raises(rlmesh.ConfigError, match="step-2 belongs to another run"):
        reopen(configured())


def test_random_prompts_resume_on_the_same_rows(capsys):
    def vary(row):
        return f"{row['prompt']} {random.random()}"

    begin(configured(prompt=vary))
    assert reopen(configured(REVERSED, prompt=vary)) == 2
    assert "its output is not" in capsys.readouterr().out
    with pytest.raises(rlmesh.ConfigError, match="'prompt'"):
        reopen(configured(edited(prompt="Hi"), prompt=vary))


def test_each_task_of_a_mix_is_compared_under_its_name():
    def mix(rows):
        tasks = [rlmesh.Task(ROWS, by_row, name="a"), rlmesh.Task(rows, by_column, name="b")]
        return replace(runs.format_1(), task=tasks, out="mix")

    reopen(mix(ROWS))
    Path("mix/episodes.jsonl").write_text('{"step": 1}\n')
    with pytest.raises(rlmesh.ConfigError, match=r"run: columns of task\.b\.data [^;]*$"):
        reopen(mix(edited(answer="9")))


def open_folder(config, *change):
    """Return the learning rate that replaces the config's, and record a change if one is given."""
    plan = make_plan(config)
    folder = RunFolder(plan.config, identity(plan))
    if change:
        folder.write_change(*change)
    folder.close()
    return folder.changed_lr


def test_a_changed_rate_lasts_until_the_configs_own_is_changed(capsys):
    config = runs.format_1()
    assert open_folder(config, 2, 0.0, 0, None) is None
    assert [open_folder(config), open_folder(config)] == [0.0, 0.0]
    assert "Going on with lr=0.0, which Experiment.change set" in capsys.readouterr().out
    config.trainer.lr = 0.5
    assert open_folder(config) is None
    assert "the config's new trainer.lr=0.5, and not lr=0.0" in capsys.readouterr().out
    assert open_folder(runs.format_1()) is None


def test_a_resumed_run_keeps_its_microbatch_tokens_unless_it_is_given_others(capsys):
    def resumed_with(microbatch_tokens):
        config = runs.format_1()
        config.trainer.microbatch_tokens = microbatch_tokens
        open_folder(config)
        return record()["config"]["trainer"]["microbatch_tokens"], capsys.readouterr().err

    file = Path("run/config.json")  # as if it had begun on a GPU
    file.write_text(file.read_text().replace('_tokens": 1024', '_tokens": 16384'))
    assert make_plan(runs.format_1()).placement.trainer.microbatch_tokens == 16384
    assert resumed_with(None) == resumed_with(16384) == (16384, "")
    tokens, warning = resumed_with(64)
    assert tokens == 64
    assert "microbatch_tokens=64 is not the run's 16384, so from step 3 on its bits may" in warning
    assert resumed_with(None) == (64, "")


def test_a_run_that_resumes_with_other_kernels_warns_of_other_bits(capsys):
    open_folder(replace(runs.format_1(), kernels="torch-fp32"))
    assert "kernels=torch-fp32 is not the run's torch-fp64, so from" in capsys.readouterr().err


def test_a_run_without_a_checkpoint_leaves_no_microbatch_tokens_to_the_next():
    config = replace(runs.format_1(), out="new")
    config.trainer.microbatch_tokens = 64
    open_folder(config)
    assert make_plan(replace(runs.format_1(), out="new")).config.trainer.microbatch_tokens == 1024


def test_a_change_is_undone_with_its_steps_and_kept_before_the_first(capsys):
    open_folder(runs.format_1(), 2, 0.3, 0, None)
    shutil.rmtree("run/checkpoints/step-2")
    assert open_folder(runs.format_1()) is None
    assert "Experiment.change after step 2 is undone" in capsys.readouterr().err
    untrained = replace(runs.format_1(), out="new")
    open_folder(untrained, 0, 0.3, 0, None)
    assert open_folder(untrained) == 0.3
    assert open_folder(replace(untrained, seed=1)) is None


def test_after_a_changed_reward_the_config_may_have_either(capsys):
    config = runs.format_1()
    open_folder(config, 2, None, 0, ["by_row"])
    open_folder(config)
    assert "goes on with the config's ['share_of_letters']" in capsys.readouterr().err
    config.task.reward = by_row
    open_folder(config)
    open_folder(config)
    assert capsys.readouterr().err == ""


@dataclass
class Box:
    value: object


def test_values_of_every_kind_are_told_apart_and_known_again():
    def values():
        images = [PIL.Image.new("RGB", size) for size in ((1, 2), (2, 1))]
        keyed = [{1: 0, "a": 0}, {1: 0, "a": 1}, {(1, 2): 0}, {(1, 3): 0}]
        others = [{"a", "b"}, {"a"}, Box({1}), Box({2}), Fraction(1, 2), Fraction(1, 3), object()]
        return [1, 1.0, "1", True, None, b"1", "\ud800", np.arange(2), *images, *keyed, *others]

    digests = list(map(digest, values()))
    assert len(set(digests)) == len(digests)
    assert list(map(digest, values())) == digests
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})


def test_a_column_that_few_rows_have_is_known_by_their_places():
    def with_a_cell_in(place, value=1):
        return column_digests([{"a": value} if n == place else {} for n in range(2500)], ["a"])["a"]

    cases = [(0,), (1,), (1000,), (0, None), (None,)]
    assert len({with_a_cell_in(*case) for case in cases}) == len(cases)

"""Held-out sets, their log, the best checkpoint, and `python -m rlmesh.eval`, on one small run."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import datasets
import pytest
from playwright.sync_api import sync_playwright

import rlmesh
from rlmesh import eval as eval_command
from rlmesh import export as export_command
from rlmesh.config.schema import AlgorithmConfig
from rlmesh.evaluator import evaluate_model
from rlmesh.report import __main__ as report_command
from rlmesh.report.changes import setting_changes
from rlmesh.report.page import write_page
from rlmesh.run.plan import make_evaluation_plan, make_plan
from rlmesh.store.best import best_step
from scripts.driver import lines, ranks
from tests import runs, tiny
from tests.test_checkpoints import contents, reopen

pytestmark = pytest.mark.usefixtures("whole_runs")
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
CONFIG = f"{runs.__file__}:only_evaluated"
ROWS = [{"prompt": "Say 0", "answer": "0"}]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, whole_runs):
    """A run that is set up three times, as a notebook's cell would: twice in the same folder."""
    home = tmp_path_factory.mktemp("evaluation")
    config = replace(runs.evaluated(), out=home / "run")
    found = SimpleNamespace(out=config.out, model_1=home / "model-1")
    first = rlmesh.Experiment(config)
    first.train(steps=1)
    shutil.copytree(config.out / "model", found.model_1)
    found.own = first.evaluate()
    before = contents(config.out / "checkpoints"), lines(config.out / "eval_episodes.jsonl")
    found.given = first.evaluate(config.task.eval_data[runs.HOSTILE])
    after = contents(config.out / "checkpoints"), lines(config.out / "eval_episodes.jsonl")
    found.is_unchanged = before == after and first.metrics[-1]["eval_episodes"] == 12
    first.change(lr=0.005)
    for _ in range(3):  # as an interrupted `train` leaves it, with steps that are not saved
        first._run(first._supervisor.train_step)
        first._run(first._supervisor.evaluate_if_due)

    found.processes = ranks(config.out, "")
    with tiny.logged_warnings() as found.warnings:
        run = rlmesh.Experiment(replace(config, steps=2))
        run.train()
    found.steps = run.step
    found.first = first
    found.processes += ranks(config.out, "")
    with rlmesh.Experiment(replace(config, out=home / "other", steps=0)) as other:
        found.both_work = other.sample("Hi").version == 0 and run.sample("Hi").version == 4
    del run
    return found


def test_setting_up_again_leaves_no_process_and_loses_no_step(trained):
    assert (trained.steps, trained.both_work) == (4, True)
    assert len(trained.processes) >= 4
    runs.assert_gone(trained.processes)
    with pytest.raises(rlmesh.RunError, match="closed"):
        trained.first.train()


def test_asking_for_fewer_steps_says_so_and_names_the_kept_ones(trained):
    said = " ".join(trained.warnings)
    assert "has done 4 steps, more than steps=2" in said
    assert "(1, 4), run: python -m rlmesh.export" in said


def test_each_evaluation_is_logged_once_with_the_same_subset_and_the_rows_answers(trained):
    logged = lines(trained.out / "eval_episodes.jsonl")
    subset = [line["row"] for line in logged[4:12:2]]
    assert subset == sorted(set(subset)) != [0, 1, 2, 3]
    rows = [("few", 0), ("few", 1), *((runs.HOSTILE, row) for row in subset)]
    expected = [(step, *row, n) for step in range(5) for row in rows for n in (0, 1)]
    assert [(e["step"], e["set"], e["row"], e["episode"]) for e in logged] == expected
    assert logged[2]["answers"] == {"answer": f"1 {runs.HOSTILE}"}
    assert [line["tokens"] for line in logged[12:24]] == [e.tokens for e in trained.own.episodes]
    assert max(episode.sampled_tokens for episode in trained.own.episodes) == 9


def test_given_rows_are_all_evaluated_as_the_run_would_and_leave_no_trace(trained):
    assert trained.is_unchanged
    assert [episode.row for episode in trained.given.episodes[::2]] == list(range(7))
    given = {(episode.row, episode.episode): episode for episode in trained.given.episodes}
    for episode in trained.own.sets[runs.HOSTILE].episodes:
        assert replace(given[episode.row, episode.episode], group=episode.group) == episode


def test_the_earliest_best_step_is_kept_and_exports_as_the_run_wrote_it(trained, tmp_path):
    assert [line["eval_reward"] for line in lines(trained.out / "metrics.jsonl")] == [0, 1, 1, 0, 0]
    assert sorted(p.name for p in (trained.out / "checkpoints").iterdir()) == ["step-1", "step-4"]
    assert export_command.main([str(trained.out), "--step", "best", "--to", str(tmp_path)]) == 0
    assert runs.files_of(tmp_path) == runs.files_of(trained.model_1)


@pytest.mark.slow
def test_the_best_step_outlasts_a_kill_and_is_where_the_run_goes_on(tmp_path):
    with runs.start(tmp_path, "--steps", 1000, config="evaluated") as killed:
        killed.reach(3)
    with runs.start(tmp_path, config="evaluated") as resumed:
        assert resumed.finish() == 0, resumed.output
    assert "Resuming after step 1" in resumed.output
    assert sorted(p.name for p in (tmp_path / "checkpoints").iterdir()) == ["step-1", "step-4"]
    steps = [line["step"] for line in lines(tmp_path / "eval_episodes.jsonl")]
    assert steps == [step for step in range(5) for _ in range(12)]


@pytest.mark.parametrize(
    ("scores", "kept", "best"),
    [
        ({"eval_loss": [3, 2, 2, 1]}, [1, 2], 1),
        ({"eval_kl": [1, 2, float("nan"), None]}, [1, 2, 3], 0),
        ({"eval_loss": [3, 2, 1], "eval_reward": [0, 1, 0]}, [1, 2], 1),
        ({"eval_loss": [3, 2, 1], "eval_reward": [None] * 3}, [1, 2], 2),
        ({"reward": [0, 1]}, [1], None),
    ],
)
def test_the_best_step_goes_by_reward_and_else_by_the_lowest_loss_or_kl(scores, kept, best):
    rows = enumerate(zip(*scores.values(), strict=True))
    metrics = [{"step": step, **dict(zip(scores, row, strict=True))} for step, row in rows]
    assert best_step(metrics, kept) == best


def test_a_resumed_folder_keeps_only_the_episodes_of_evaluations_that_count(trained, tmp_path):
    out = shutil.copytree(trained.out, tmp_path / "run", symlinks=True)
    config = replace(runs.evaluated(), out=out)
    log = out / "eval_episodes.jsonl"
    whole = lines(log)
    # As a kill leaves it between the last evaluation's episodes and its figures.
    *earlier, last = lines(out / "metrics.jsonl")
    last = {key: value for key, value in last.items() if not key.startswith("eval_")}
    (out / "metrics.jsonl").write_text("".join(f"{json.dumps(m)}\n" for m in (*earlier, last)))
    log.write_bytes(log.read_bytes()[:-40])
    assert (reopen(config), lines(log)) == (4, whole[:48])

    shutil.rmtree(out / "checkpoints/step-4")
    assert (reopen(config), lines(log)) == (1, whole[:24])

    config.task.eval_data = {"few": ROWS, "new": ROWS}
    with pytest.raises(rlmesh.ConfigError, match=r"eval_data\['few'\] had 2 rows, and now has 1"):
        reopen(config)
    del config.task.eval_data["few"]
    log.unlink()
    assert reopen(config) == 1


def test_the_command_gives_the_runs_own_episodes_on_a_generator_alone(trained, tmp_path):
    flags = ["--config", CONFIG, "--model", trained.out / "model", "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, "-m", "rlmesh.eval", *flags], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "eval_reward 0.000 +/- 0.000" in done.stdout
    assert sorted(log.stem for log in (tmp_path / "logs").iterdir()) == ["driver", "generator"]
    assert (
        lines(tmp_path / "eval_episodes.jsonl") == lines(trained.out / "eval_episodes.jsonl")[48:]
    )
    [line] = lines(tmp_path / "metrics.jsonl")
    assert line["eval_reward/few/letters"] is not None
    assert line.items() <= lines(trained.out / "metrics.jsonl")[-1].items()
    assert report_command.main([str(tmp_path), "--out", str(tmp_path / "again.html")]) == 0
    assert "Held-out episodes" in (tmp_path / "again.html").read_text()


@pytest.mark.slow
def test_a_model_is_evaluated_with_a_judge_and_only_answers_rows_without_a_reward(tmp_path):
    config = replace(runs.letters(), out=tmp_path, algorithm=AlgorithmConfig(name="sft"))
    judge = rlmesh.Judge(config.model, "Rate {completion}", len, max_tokens=4, name="rater")
    talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    config.task = [
        rlmesh.Task(None, judge, eval_data=ROWS, name="judged"),
        rlmesh.Task(None, eval_data=[{"messages": talk}], name="plain"),
    ]
    with tiny.logged_warnings() as warnings:
        evaluate_model(config)
    assert "task[1].eval_data has no reward" in warnings[0]
    judged, plain = lines(tmp_path / "eval_episodes.jsonl")
    assert judged["reward"] == len(judged["verdicts"]["rater"])
    assert (plain["reward"], plain["answers"]) == (None, {"completion": "Hello"})
    [line] = lines(tmp_path / "metrics.jsonl")
    assert (line["eval_reward"], line["eval_left_out_episodes"]) == (judged["reward"], 0)
    assert (line["eval_episodes/plain"], "eval_reward/plain" in line) == (1, False)


def test_the_command_refuses_a_runs_folder_and_any_other_that_is_in_use(trained, tmp_path, capsys):
    before = contents(trained.out)
    (tmp_path / "metrics.jsonl").write_text("mine")
    for flags, cause in (
        (["--out", str(trained.out)], "is a run's folder"),
        (["--out", str(trained.out / "model")], "is not an empty folder"),
        (["--out", str(tmp_path)], "is not an empty folder"),
        ([], "--out DIR"),
    ):
        assert eval_command.main(["--config", CONFIG, *flags]) == 2
        assert cause in capsys.readouterr().err
    assert contents(trained.out) == before


def test_only_an_evaluation_does_without_training_rows_or_a_reward():
    config = runs.letters()
    config.task = rlmesh.Task(None, eval_data=ROWS)
    plan = make_evaluation_plan(config)
    assert [role.kind for role in plan.placement.roles] == ["generator"]
    config.task.reward = runs.share_of_letters
    with pytest.raises(rlmesh.ConfigError, match=r"task\.data is None"):
        make_plan(config)
    config.task = rlmesh.Task(ROWS, runs.share_of_letters)
    with pytest.raises(rlmesh.ConfigError, match="nothing to evaluate"):
        make_evaluation_plan(config)
    config.eval.keep_best = True
    with pytest.raises(rlmesh.ConfigError, match=r"eval\.keep_best needs task\.eval_data"):
        make_plan(config)


def test_a_data_sets_splits_are_not_taken_for_named_sets():
    def sets(eval_data):
        config = runs.letters()
        config.task.eval_data = eval_data
        return [(one.split.name, one.num_rows) for one in make_plan(config, dry_run=True).held_out]

    one, two = (datasets.Dataset.from_list(ROWS * count) for count in (1, 2))
    assert sets(datasets.DatasetDict(train=one, test=two)) == [(None, 2)]
    assert sets({"train": one, "test": two}) == [(None, 2)]
    assert sets({"a": one, "b": datasets.DatasetDict(test=two)}) == [("a", 1), ("b", 2)]
    assert sets({"test": ROWS}) == [("test", 1)]
    with pytest.raises(rlmesh.ConfigError, match="has no 'test' split"):
        sets(datasets.DatasetDict(train=one))
    with pytest.raises(rlmesh.ConfigError, match=r"task\.eval_data\['b'\] has no rows"):
        sets({"a": ROWS, "b": []})


def test_a_setting_is_marked_where_it_first_took_effect(trained, tmp_path):
    assert setting_changes(trained.out) == {1: "lr=0.005", 4: "steps=2 (was 4)"}
    resumes = [
        {"step": 9, "changed": {"rollout.prompts": [8, 4], "out": ["a", "b"]}},
        {"step": 5, "changed": {}, "dropped_changes": [{"step": n, "lr": n} for n in (2, 7)]},
    ]
    (tmp_path / "config.json").write_text(json.dumps({"resumes": resumes}))
    assert setting_changes(tmp_path) == {2: "lr=2", 5: "rollout.prompts=4 (was 8)"}


@needs_chromium
def test_in_a_browser_the_episodes_stand_beside_the_answer_and_no_label_is_clipped(
    trained, tmp_path
):
    extremes = {
        "a": (-1.234e-05, -1.2341e-05),
        "b": (-888888, 8.88e88),
        "reward/" + "m" * 99: (0, 1),
    }
    metrics = [{"step": n * 10**6, **{k: ends[n] for k, ends in extremes.items()}} for n in (0, 1)]
    write_page(tmp_path / "extremes.html", {"run": metrics}, None)
    clipped = """() => [...document.querySelectorAll("svg text")].filter(text => {
        const [inner, outer] = [text, text.closest("svg")].map(e => e.getBoundingClientRect());
        return inner.left < outer.left || inner.right > outer.right
            || inner.top < outer.top - 1 || inner.bottom > outer.bottom + 1;
    }).map(text => text.textContent)"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for file in (tmp_path / "extremes.html", trained.out / "report.html"):
            page.goto(file.as_uri())
            page.get_by_text("More metrics").click()
            assert page.evaluate(clipped) == []
        header, first, _ = page.locator(".held-out").first.locator("tr").all()
        columns = ["Prompt", "Answer", "At the start", "After step 4"]
        assert header.locator("th").all_inner_texts() == columns
        assert f"0 {runs.HOSTILE}".replace("\x1b", "\\x1b") in first.inner_text()
        assert page.locator("img, script").count() == 0
        length = page.get_by_role("img", name="mean_length", exact=True)
        assert length.locator("[stroke-dasharray]").count() == 2

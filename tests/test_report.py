"""One run with a mix of tasks and most features on, and everything that shows it."""

import json
import os
import pty
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from rlmesh.config.schema import RolloutConfig
from rlmesh.report.__main__ import main
from rlmesh.report.advice import Adviser
from rlmesh.report.evaluation import pass_at
from rlmesh.report.page import GroupSections
from rlmesh.report.sinks import Sink
from tests import runs, tiny
from tests.integration_tests import lines


@pytest.fixture(scope="module")
def run(tmp_path_factory, model_folder):
    """The run's folder, and what it wrote to a terminal."""
    home = tmp_path_factory.mktemp("home")
    screen, terminal = pty.openpty()
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "CLEARML_OFFLINE_MODE": "1",
    }
    environment = os.environ | offline | {"HOME": str(home), "TERM": "xterm", "COLUMNS": "200"}
    command = [
        "-m",
        "rlmesh.train",
        "--config",
        f"{runs.__file__}:everything",
        "--out",
        home / "run",
    ]
    process = subprocess.Popen(
        [sys.executable, *command], stdout=terminal, stderr=terminal,
        env=environment | {"TEST_MODEL": str(model_folder("llama"))},
    )  # fmt: skip
    os.close(terminal)
    written = b""
    with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 - how a terminal ends
        while True:
            written += os.read(screen, 4096)
    assert process.wait() == 0, written.decode()
    return home / "run", written.decode()


def test_every_step_is_exact_and_its_later_updates_are_off_policy(run):
    _, *steps = lines(run[0] / "metrics.jsonl")
    assert [(line["logprob_gap"], line["lr"]) for line in steps] == [(0.0, 0.01), (0.0, 0.02)]
    assert all(0 < line["clipped"] < 1 < line["entropy"] for line in steps)
    assert all(".lora_" in name for name in load_file(run[0] / "adapter/adapter_model.safetensors"))
    assert (run[0] / "adapter/step.txt").read_text() == (run[0] / "model/step.txt").read_text()


def test_groups_with_equal_rewards_are_replaced_and_stay_in_the_record(run):
    for step in (1, 2):
        episodes = [e for e in lines(run[0] / "episodes.jsonl") if e["step"] == step]
        trained = [e for e in episodes if e["advantage"] is not None]
        assert len({e["group"] for e in trained}) == 4 < len({e["group"] for e in episodes})
        assert {e["task"] for e in trained} == {"talk"}
        assert {len(e["messages"]) for e in trained} == {4}


def test_each_task_and_reward_has_its_own_figures_and_the_mix_their_weighted_mean(run):
    line = lines(run[0] / "metrics.jsonl")[-1]
    for prefix in ("reward", "eval_reward"):
        letters = line[f"{prefix}/talk/letters"]
        hostile = line[f"{prefix}/talk/{runs.HOSTILE}"]
        assert line[f"{prefix}/talk"] == pytest.approx(letters - 0.5 * hostile)
    assert line["eval_reward"] == pytest.approx((3 * line["eval_reward/talk"] + 1) / 4)
    assert line["eval_pass@1/talk"] < line["eval_pass@4/talk"] <= line["eval_pass@1/solved"] == 1


def test_pass_at_k_on_worked_numbers():
    assert [pass_at(k, 4, 1) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert (pass_at(2, 4, 2), pass_at(4, 4, 0)) == (pytest.approx(5 / 6), 0)


def test_the_terminal_shows_the_time_left_and_no_librarys_chatter_or_users_escape(run):
    assert "ETA" in run[1]
    assert "\\x1b]0;" in run[1]
    assert not any(text in run[1] for text in ("\x1b]0;", "Monarch", "wandb", "ClearML", "sink"))


def test_each_sinks_own_files_hold_the_rewards(run):
    rewards = [line["reward"] for line in lines(run[0] / "metrics.jsonl")[1:]]
    events = EventAccumulator(str(run[0] / "tensorboard")).Reload().Tensors("reward")
    assert [make_ndarray(e.tensor_proto).item() for e in events] == pytest.approx(rewards)
    [record] = run[0].glob("wandb/offline-run-*/*.wandb")
    assert all(json.dumps(reward).encode()[:12] in record.read_bytes() for reward in rewards)
    assert all(line["weights_digest"] for line in lines(run[0] / "metrics.jsonl")[1:])
    assert b"weights_digest" not in record.read_bytes()
    [archive] = run[0].parent.glob(".clearml/cache/offline/*.zip")
    batches = map(json.loads, zipfile.ZipFile(archive).read("metrics.jsonl").splitlines())
    assert [e["value"] for batch in batches for e in batch if e["variant"] == "reward"] == rewards


def test_a_sink_that_fails_costs_one_warning(tmp_path, capsys):
    (tmp_path / "logs").mkdir()  # and no config.json
    sink = Sink("tensorboard", "project", tmp_path)
    for step in range(5000):
        sink.send({"step": step, "reward": 0.123456789})
    sink.close()
    assert capsys.readouterr().err.count("the tensorboard sink failed") == 1


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_in_a_browser_the_page_loads_nothing_and_shows_text_as_text(run):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := (run[0] / "report.html").as_uri())
        assert page.get_by_role("img", name="reward", exact=True).locator("circle").count() == 2
        assert page.get_by_role("img", name="timeline").locator("rect").count() == 2 * 5
        page.get_by_text("Step 2", exact=True).click()
        page.get_by_text("talk, row").first.click()
        table = page.locator("details[open] details[open] table")
        assert table.locator("tr").count() == 1 + 4
        assert runs.HOSTILE.replace("\x1b", "\\x1b") in table.inner_text()
        assert (page.locator("img, script").count(), requests) == (0, [url])


def test_runs_are_overlaid_and_a_folder_that_is_none_is_named(run, tmp_path, capsys):
    other = shutil.copytree(run[0], tmp_path / "other", symlinks=True)
    out = tmp_path / "both.html"
    assert main([str(run[0]), str(other), "--out", str(out)]) == 0
    assert out.read_text().split("</svg>")[0].count("<polyline") == 2
    assert main([str(other), "--out", str(out)]) == 0
    assert "Step 2" in out.read_text()
    assert main([str(tmp_path)]) == 2
    assert "is no run folder" in capsys.readouterr().err


def test_the_page_keeps_few_steps_of_a_long_run_the_first_and_the_newest_among_them():
    groups = GroupSections()
    for step in range(1, 1000):
        groups.add(step, [])
        assert {1, step} <= groups.sections.keys()
    assert 8 <= len(groups.sections) <= 16


def test_a_run_that_cannot_learn_is_told_why():
    def advice(*batches):
        adviser = Adviser(RolloutConfig())
        return [" ".join(adviser.review(step, batch)) for step, batch in enumerate(batches, 1)]

    healthy = [tiny.episode(reward=reward) for reward in (0.0, 0.5, 1.0)]
    tied, cut = (
        [replace(e, **change) for e in healthy] for change in ({"reward": 0}, {"finish": "length"})
    )
    assert "all rewards are equal" in advice(tied)[0]
    assert "3 of 3 completions were cut off" in advice(cut)[0]
    assert list(map(bool, advice(healthy, tied, tied, tied, tied))) == [0, 0, 0, 1, 0]
    assert advice([*cut[:2], healthy[2]]) == [""]  # ending earns more, so it is being learnt

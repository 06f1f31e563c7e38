"""A run that changes its rows and retires them has the same bits after a resume and a fault."""

import shutil
from collections import Counter

import pytest

import rlmesh
from scripts.driver import lines, ranks, result
from tests import runs

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("whole_runs")]


def solved_or_less(completion, solved):
    return 1.0 if solved else runs.share_of_letters(completion) / 100


def rows(name, *solved):
    return [
        {
            "prompt": [
                {"role": "user", "content": f"{name} {number}"},
                {"role": "assistant", "content": "So"},
            ],
            "solved": is_solved,
        }
        for number, is_solved in enumerate(solved)
    ]


FIRST = rows("First", False, True, False)
SECOND = rows("Second", True, False, False, True)
LAST = rows("Last", True)


def config(out):
    config = runs.letters()
    config.task = [
        rlmesh.Task(FIRST, solved_or_less, eval_data=FIRST, name="main", weight=3, retire_after=2),
        rlmesh.Task(rows("Side", True), solved_or_less, name="side", retire_after=1),
    ]
    config.out, config.epochs, config.checkpoint_every, config.checkpoints_kept = out, 9, 2, 9
    config.algorithm.name, config.algorithm.resamples, config.algorithm.kl = "dapo", 1, 0
    config.rollout.prompts, config.rollout.group_size, config.rollout.staleness = 4, 4, 1
    return config


def test_a_curriculum_with_retiring_rows_outlives_a_resume_and_a_fault(tmp_path, capsys):
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    with rlmesh.Experiment(config(unbroken)) as run:
        run.train(2)
        with pytest.raises(rlmesh.ConfigError, match="'solved'"):
            run.change(data=[{"prompt": "Hi"}], task="main", lr=9)
        run.change(data=SECOND, task="main")
        run.train(4)
        run.change(data=LAST, task="main")
        assert [evaluation.step for evaluation in run.train().evaluations] == [8]
        assert "training ends after step 8, as every row" in capsys.readouterr().err
        with pytest.raises(rlmesh.RunError, match="every row is retired"):
            run.train(1)
        assert run.sample(FIRST[0]["prompt"], task="main").completion.startswith("So")
    metrics = lines(unbroken / "metrics.jsonl")[1:]
    assert {(line["lr"], line["mismatched_tokens"]) for line in metrics} == {(0.01, 0)}
    assert [line["retired_rows/side"] for line in metrics] == [1] * 8
    assert [line["retired_rows/main"] for line in metrics[-3:]] == [2, 1, 1]
    episodes = [e for e in lines(unbroken / "episodes.jsonl") if e["episode"] == 0]
    drawn = {step: Counter() for step in range(1, 9)}
    for episode in episodes:
        drawn[episode["step"]][episode["messages"][0]["content"]] += 1
    assert [step for step in drawn if "Side 0" in drawn[step]] == [1, 2]
    assert drawn[3].keys() == {f"Second {number}" for number in range(4)}
    assert drawn[6].keys() == {"Second 1", "Second 2"}
    assert drawn[7].keys() == drawn[8].keys() == {"Last 0"}

    shutil.copytree(unbroken, resumed)
    for step in (6, 8):
        shutil.rmtree(resumed / "checkpoints" / f"step-{step}")
    with rlmesh.Experiment(config(resumed)) as run:
        assert run.step == 4
        with pytest.raises(rlmesh.ConfigError, match=r"call change\(data=\) before train"):
            run.train(1)
        run.change(data=SECOND, task="main")
        run.train(2)
        run.change(data=LAST, task="main")
        ranks(resumed, "trainer")[0].kill()
        run.train()
    assert "the trainer died" in capsys.readouterr().err
    assert result(resumed) == result(unbroken)

"""The shipped configs with an environment or another package's tasks, without any mesh."""

from dataclasses import replace

import pytest

import rlmesh
from rlmesh.configs import errands, gyms
from rlmesh.dry_run import show_plan
from rlmesh.run.plan import make_plan
from tests.scripted import chat_format, rollout, totals


def test_the_shop_sells_only_what_is_missing_and_plainly_named(tmp_path):
    rows = [{"prompt": "Hi", "wanted": ["tea", "jam"]}]
    task = replace(errands.shopping().task, data=rows)
    answers = [["Jam.", "tea"], ["tea", "tea"], ["some tea", "no"]]
    episodes = rollout(chat_format(tmp_path), task, answers)
    assert [episode.result for episode in episodes] == [["jam", "tea"], ["tea"], []]
    assert totals(episodes) == [1.5, 0.5, 3 / 8 / 4]


def test_a_dry_run_makes_the_environment_and_tries_its_rewards(model_folder, capsys):
    config = errands.shopping()
    config.model = model_folder()
    show_plan(make_plan(config, dry_run=True))
    shown = "".join(capsys.readouterr())
    assert "clarity = 0.0" in shown
    assert "failed" not in shown


def test_reasoning_gyms_own_verifier_scores_its_puzzles():
    tasks = gyms.reasoning_gym_mix().task
    for task in tasks:
        held_out = {row["prompt"] for row in task.eval_data}
        assert not held_out & {row["prompt"] for row in task.data}
        entry = task.data[0]["entry"]
        assert task.reward(f"So <answer>{entry['answer']}</answer>", entry) == 1
    answer = tasks[0].data[0]["entry"]["answer"]
    assert tasks[0].score([f"<answer>{answer}</answer>", answer]) == [1, 0]


def test_a_textarena_game_gives_its_own_reward(tmp_path):
    task = gyms.textarena_guessing().task
    [row] = task.data = task.data[:1]
    secret = gyms.Game(row["game"], row["seed"])._game.game_number
    wrong = secret % 20 + 1
    answers = [[f"[{wrong}]", f"[{secret}]"], ["Hm", "Hm"]]
    won, lost = rollout(chat_format(tmp_path), task, answers, reward_timeout_s=120)
    assert (won.reward, lost.reward) == (1, 0)
    hint = "lower" if wrong > secret else "higher"
    assert won.messages[2]["content"] == f"The target number is {hint}."


def test_a_missing_extra_is_named():
    with pytest.raises(rlmesh.ConfigError, match=r"pip install 'rlmesh\[no-such-gym\]'"):
        gyms._extra("no-such-gym")

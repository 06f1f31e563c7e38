"""Raw completions, dicts, rewards of a group, the set reward, and `Task.score`."""

import asyncio
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from rlmesh import ConfigError, Judge, RunError, Task, rewards
from rlmesh.config.schema import EvalConfig
from rlmesh.report.evaluation import evaluation_metrics, summarize
from rlmesh.report.metrics import episode_metrics
from rlmesh.rollout.split import Split
from rlmesh.steps import EvaluatedSet, RewardInfo
from rlmesh.store.episode_log import first_line
from rlmesh.timing import Stopwatch
from tests import tiny
from tests.scripted import chat_format, rollout, totals

ROWS = [{"prompt": "One?", "answer": "1"}, {"prompt": "Two?", "answer": "2"}]
REASONED = "<think>hm</think> 1"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_format(tmp_path_factory.mktemp("tokenizer"))


def evaluated(episodes):
    infos = [RewardInfo(name, 1.0, None) for name in episodes[0].rewards]
    one = EvaluatedSet(task=None, name=None, weight=1.0, rewards=infos, episodes=episodes)
    return summarize(0, [one], EvalConfig(), is_mix=False)


def step_line(episodes):
    stopwatch = Stopwatch()
    stopwatch.seconds["generate"] = 1.0
    return episode_metrics(1, episodes, stopwatch, is_mix=False)


def test_raw_completion_is_the_last_turn_with_its_reasoning(chat):
    async def twice(chat):
        await chat.send()
        await chat.send("Sure?")

    def reward(completion, raw_completion, episode):
        return (completion, raw_completion, episode.raw_completion) == ("1", REASONED, REASONED)

    assert totals(rollout(chat, Task(ROWS[:1], reward, episode=twice), [["No", REASONED]])) == [1]


def test_a_column_or_a_default_wins_over_the_newer_argument_names():
    def named(completion, group, raw_completion):
        return (group, raw_completion) == ("A", "B")

    def optional(completion, group="A", raw_completion="B", **others):
        return (group, raw_completion, *sorted(others)) == ("A", "B", "episode", "prompt", "row")

    assert Task([{"prompt": "?", "Group": "A", "raw_completion": "B"}], named).score("x") == 1
    assert Task([{"prompt": "?"}], optional).score("x") == 1
    with pytest.raises(ConfigError, match=r"asks for 'group', but row 0 .* has no such column"):
        Task([{"prompt": "?"}, {"prompt": "?", "group": "A"}], lambda group: 0).score("x")


def test_a_judge_may_be_shown_the_raw_completion_unless_that_is_a_column():
    def question(row):
        task = Task([row], Judge("model", "Is {raw_completion} right?", float))
        split = Split.open(task, "task", held_out=False)
        return split.rewards[0].question(split.table[0], "1", REASONED)

    assert question({"prompt": "?"}) == f"Is {REASONED} right?"
    assert question({"prompt": "?", "raw_completion": "it"}) == "Is it right?"


def test_a_dicts_score_is_the_reward_and_its_other_values_are_logged(chat):
    def graded(completion, answer):
        is_right = np.bool_(completion == answer)
        score = None if completion == "?" else 3 * is_right
        return {"score": score, "acc": is_right, "pred": completion, "nan": np.nan, "list": [1]}

    episodes = rollout(chat, Task(ROWS[:1], (graded, 2)), ["1", "2", "?", "1"])
    assert totals(episodes) == [6, 0, None, 6]
    logged = json.loads(json.dumps(first_line(1, episodes[0])))
    assert logged["rewards"] == {"graded": 3}
    assert logged["extras"] == {"graded/acc": 1, "graded/pred": "1"}
    line = step_line(episodes) | evaluation_metrics(evaluated(episodes))
    assert {key: value for key, value in line.items() if "/" in key} == {
        "reward/graded": 2,
        "reward/graded/acc": 0.5,
        "eval_reward/graded": 2,
        "eval_reward/graded/acc": 0.5,
    }


def test_a_group_reward_gets_a_prompts_episodes_even_those_that_another_leaves_out(chat):
    async def rank(group, answer):
        lengths = [len(episode.completion) for episode in group]
        assert {episode.row for episode in group.episodes} == {int(answer) - 1}
        assert group[0].tokens == group[0].sequences[0].tokens
        return np.argsort(np.argsort(lengths))

    def picky(completion):
        return None if completion == "a" else 10

    episodes = rollout(chat, Task(ROWS, [rank, picky]), ["ccc", "a", "bb"])
    assert totals(episodes) == [12, None, 11] * 2
    assert episodes[1].rewards == {"rank": 0, "picky": None}


def test_an_episode_whose_function_failed_is_not_in_the_group(chat):
    async def play(chat):
        return int(await chat.send())

    task = Task(ROWS[:1], lambda group: [e.result / len(group) for e in group], episode=play)
    with tiny.logged_warnings():
        assert totals(rollout(chat, task, ["2", "x", "6"], reward_on_failure=-1)) == [1, None, 3]


@pytest.mark.parametrize(
    ("reward", "error", "message"),
    [
        (lambda group: [1], RunError, "returned 1 rewards for the 2 episodes of row 0"),
        (lambda group: 1, RunError, "returned 1 for row 0 .* must return a list"),
        (lambda group: [1, np.nan], RunError, "returned nan as item 1"),
        (lambda group, completion: [1, 1], ConfigError, "also for one episode's 'completion'"),
    ],
)
def test_a_group_reward_of_the_wrong_form_is_named(reward, error, message):
    with pytest.raises(error, match=message):
        Task(ROWS, reward).score(["a", "b"])


def test_an_episode_whose_reward_raises_hangs_or_dies_gets_the_set_reward(chat):
    def run_code(completion):
        return eval(completion, {"time": time, "os": os})

    def picky(completion):
        return None if "skip" in completion else 1

    answers = ["1", "1 / 0", "time.sleep(99)", "os._exit(1)", "None", "skip"]
    task = Task(ROWS[:1], [(run_code, 2), picky])
    with tiny.logged_warnings() as warnings:
        episodes = rollout(chat, task, answers, reward_on_failure=-1.5, reward_timeout_s=2)
    assert totals(episodes) == [3, -1.5, -1.5, -1.5, None, None]
    assert episodes[1].errors == {"run_code": "ZeroDivisionError: division by zero"}
    assert first_line(1, episodes[2])["errors"] == {
        "run_code": "it ran past rollout.reward_timeout_s=2"
    }
    assert "rollout.reward_on_failure=-1.5" in warnings[0]
    assert (step_line(episodes)["failed_rewards"], evaluated(episodes).pass_at) == (4, {1: 0.25})


def test_the_set_reward_does_not_hide_a_reward_that_is_broken_on_every_row(chat):
    with pytest.raises(RunError, match="raised on every episode"):
        rollout(chat, Task(ROWS, lambda: 1 / 0), ["a", "b"], reward_on_failure=0)
    with tiny.logged_warnings():  # steps that leave everything out stop the run
        episodes = rollout(chat, Task(ROWS[:1], lambda: os._exit(1)), ["a"], reward_on_failure=0)
    assert totals(episodes) == [None]


def test_a_task_scores_a_text_as_a_run_would(chat, model_folder):
    def thinks(raw_completion):
        return raw_completion.startswith("<think>")

    task = Task(ROWS, [rewards.exact_match, (thinks, 0.25)])
    assert (task.score(REASONED), task.score("2", row=1)) == (1.25, 1)
    task.reward += [rewards.length_penalty(1, 101)]
    with pytest.raises(RunError, match=r"task\.score needs model="):
        task.score("1")
    answers = [REASONED, "2"]
    assert task.score(answers, model=model_folder()) == totals(rollout(chat, task, answers))[:2]


def test_a_task_scores_inside_a_notebooks_event_loop():
    async def cell():
        return Task(ROWS, rewards.exact_match).score("1")

    assert asyncio.run(cell()) == 1


def test_scoring_a_text_imports_no_heavy_library():
    script = (
        "import sys, rlmesh\n"
        "print('pyarrow' in sys.modules)\n"
        "print(rlmesh.Task([{'prompt': '?'}], lambda completion: len(completion)).score('abc'))\n"
        "print({'torch', 'monarch', 'vllm', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output == "False\n3.0\nset()\n"


@pytest.mark.parametrize(
    ("reward", "arguments", "error", "message"),
    [
        (None, ["a"], ConfigError, "needs task.reward"),
        (lambda: 0, ["a", 2], ConfigError, "row=2 must be a row's index, from 0 to 1"),
        (lambda: 0, [3], ConfigError, "a text or a list of texts"),
        (lambda: 1 / 0, ["a"], RunError, r"(?s)failed on row 0.*test_scoring\.py.*ZeroDivision"),
        (Judge("model", "{completion}", float), ["a"], ConfigError, "only a run starts"),
    ],
)
def test_a_text_that_cannot_be_scored_says_why(reward, arguments, error, message):
    with pytest.raises(error, match=message):
        Task(ROWS, reward).score(*arguments)

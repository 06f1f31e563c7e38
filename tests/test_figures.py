"""Reported numbers mean what they say, on episodes small enough to count by hand."""

from itertools import permutations

import pytest

from rlmesh.config.schema import EvalConfig
from rlmesh.report.advice import ConstantRewards, unreachable_passes
from rlmesh.report.evaluation import EvalTask, RewardInfo, evaluation_metrics, summarize
from rlmesh.report.metrics import episode_metrics
from rlmesh.report.progress import show_evaluation, show_step
from rlmesh.rewards import exact_match, length_penalty, matches, math_answer
from rlmesh.rewards.listing import reward_functions
from rlmesh.timing import Stopwatch
from tests import tiny


def own():
    return 0


def scored(rows, weights=None, task=None):
    """`rows` hold, for each of a row's episodes, its rewards by name."""

    def total(rewards):
        if None in rewards.values():
            return None
        return sum((weights or {}).get(name, 1) * value for name, value in rewards.items())

    return [
        tiny.episode(task=task, group=group, episode=n, rewards=rewards, reward=total(rewards))
        for group, row in enumerate(rows)
        for n, rewards in enumerate(row)
    ]


def evaluate(reward, rows, skipped=0, **settings):
    infos = [RewardInfo(f.name, f.weight, f.built_in) for f in reward_functions(reward, "reward")]
    episodes = scored(rows, {info.name: info.weight for info in infos})
    config = EvalConfig(samples=len(rows[0]), **settings)
    return summarize(0, episodes, config, [EvalTask(None, 1, infos, skipped)], is_mix=False)


@pytest.mark.parametrize("weight", [0.1, 1, 5])
def test_format_and_penalties_make_no_answer_pass_or_fail_in_any_order(weight):
    rewards = {
        "accuracy": (own, weight),
        "format": own,
        "length": length_penalty(1, 9),
        "rude": (own, -2),
    }
    rows = [[{"accuracy": n == 0, "format": 1, "length": -0.5, "rude": n % 2}] for n in range(4)]
    for order in permutations(rewards.items()):
        evaluation = evaluate(dict(order), rows)
        assert evaluation.pass_at == {1: 0.25}
        assert evaluation.pass_at_by_reward == {"accuracy": {1: 0.25}, "format": {1: 1}}


@pytest.mark.parametrize("grader", [exact_match, math_answer])
def test_a_built_in_grader_decides_alone_and_pass_reward_goes_by_the_total(grader, capsys):
    rewards = {"format": matches(".*"), "accuracy": grader}
    rows = [[{"format": n != 0, "accuracy": n == 0}] for n in range(4)]
    show_evaluation(evaluation := evaluate(rewards, rows))
    assert "(1 of 4 passed accuracy, format 0.750, accuracy 0.250)" in capsys.readouterr().out
    line = evaluation_metrics(evaluation)
    assert (line["eval_pass@1"], line["eval_pass@1/format"]) == (0.25, 0.75)
    assert evaluate(rewards, rows, pass_reward=1.0).pass_at == {1: 1}


@pytest.mark.parametrize(("value", "is_warned"), [(-0.1, True), (0.5, True), (0, False)])
def test_a_reward_whose_scale_lets_nothing_pass_is_pointed_out(value, is_warned):
    evaluation = evaluate({"right": own, "brief": own}, [[{"right": 1, "brief": value}]])
    assert ("reward brief" in "".join(unreachable_passes(evaluation))) == is_warned


def test_an_evaluation_counts_what_was_scored_and_says_what_was_not(capsys):
    values = [(1, None), (None, None), (0, 1), (0, 0)]
    evaluation = evaluate(own, [[{"own": value} for value in row] for row in values], skipped=2)
    assert evaluation.pass_at == {1: 0.5, 2: pytest.approx(2 / 3)}
    line = evaluation_metrics(evaluation)
    assert (line["eval_episodes"], line["eval_left_out_episodes"]) == (8, 3)
    assert line["eval_skipped_prompts"] == 2
    show_evaluation(evaluation)
    assert "(2 of 5 right, 3 of 8 episodes left out, 2 rows skipped, " in capsys.readouterr().out

    show_evaluation(nothing := evaluate(own, [[{"own": None}] * 2]))
    assert nothing.pass_at == {1: None, 2: None}
    assert "none (no episode scored, 2 of 2 episodes left out)" in capsys.readouterr().out


def test_a_step_says_what_it_left_out_and_calls_no_such_group_tied(capsys):
    values = [(None, None), (1, 1), (0, 1)]
    with (stopwatch := Stopwatch()).phase("generate"):
        episodes = scored([[{"own": value} for value in row] for row in values])
    line = episode_metrics(1, episodes, stopwatch, is_mix=False)
    assert (line["reward"], line["left_out_episodes"], line["tied_groups"]) == (0.75, 2, 1)
    show_step(line | {"seconds": 1}, 9)
    assert "(2 of 6 episodes left out)" in capsys.readouterr().out


def test_each_reward_that_never_varies_gets_one_warning():
    def warnings(last_step, earlier=()):
        watch = ConstantRewards(last_step, is_mix=False)
        found = []
        watch.recall(earlier)
        for step in range(1, last_step + 1):
            rows = [
                [{"stuck": 0, "by row": row, "once": n * (step == 2), "fine": n} for n in (0, 1)]
                for row in (0, 1)
            ]
            found += watch.review(step, scored(rows))
        return found

    stuck, by_row = warnings(9)
    assert stuck.startswith("step 3: reward stuck has never varied from 0")
    assert by_row.startswith("step 3: reward by row has never varied within a group")
    assert len(warnings(2)) == 2
    assert warnings(9, [{"reward/stuck": 0.25}]) == [by_row]

"""Reported numbers mean what they say, on episodes small enough to count by hand."""

import math
import statistics
from itertools import permutations

import pytest

from rlmesh.config.schema import EvalConfig
from rlmesh.report.advice import ConstantRewards, unreachable_passes
from rlmesh.report.evaluation import evaluation_metrics, summarize
from rlmesh.report.metrics import episode_metrics
from rlmesh.report.progress import show_changes, show_evaluation, show_step
from rlmesh.rewards import exact_match, length_penalty, matches, math_answer
from rlmesh.rewards.listing import reward_functions
from rlmesh.steps import EvaluatedSet, RewardInfo, RowTotal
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
    evaluated = EvaluatedSet(rewards=infos, episodes=episodes, skipped_prompts=skipped)
    return summarize(0, [evaluated], config, is_mix=False)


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


def test_a_standard_error_is_over_rows_however_many_samples_each_has():
    means = [0, 0, 1, 1, 1]
    expected = statistics.stdev(means) / math.sqrt(5)
    for samples in (1, 8):
        evaluation = evaluate(own, [[{"own": value}] * samples for value in means])
        assert evaluation.reward_stderr == pytest.approx(expected)
        assert evaluation.pass_at_stderr[1] == pytest.approx(expected)
    assert evaluate(own, [[{"own": 0}, {"own": 1}]]).reward_stderr is None


def test_a_loss_is_a_mean_over_tokens_and_rows_without_a_reward_report_none(capsys):
    def evaluation(step, *rows):
        measures = {"loss": [RowTotal(*row) for row in rows]}
        evaluated = EvaluatedSet(rewards=[], episodes=[tiny.episode()], measures=measures)
        return summarize(step, [evaluated], EvalConfig(), is_mix=False)

    before = evaluation(0, (9.0, 3), (1.0, 1), (0.0, 0))
    # The rows are 1.5 above and below what a mean of 2.5 would give them.
    assert (before.loss, before.loss_stderr) == (2.5, pytest.approx(3 / 4))
    assert (before.reward, before.pass_at, before.left_out) == (None, {}, 0)
    line = evaluation_metrics(before)
    assert line["eval_loss"] == 2.5
    assert not [key for key in line if "reward" in key or "pass" in key or "left_out" in key]
    show_evaluation(before)
    show_changes([before, evaluation(9, (1.0, 1))], last_step=9)
    shown = capsys.readouterr().out
    assert "after step 0: eval_loss 2.500 +/- 0.750\n" in shown
    assert "eval_loss went from 2.500 to 1.000.\n" in shown


def test_a_task_is_the_mean_of_its_sets_and_a_mix_the_weighted_mean_of_its_tasks():
    def evaluated(task, name, weight, values):
        episodes = scored([[{"own": value}] for value in values], task=task)
        rewards = [RewardInfo("own", 1, None)]
        return EvaluatedSet(task=task, name=name, weight=weight, rewards=rewards, episodes=episodes)

    sets = [
        evaluated("math", "easy", 3, [1, 1, 1, None]),
        evaluated("math", "hard", 3, [0, 1]),
        evaluated("code", None, 1, [0, 1]),
    ]
    mix = summarize(0, sets, EvalConfig(), is_mix=True)
    line = evaluation_metrics(mix)
    assert (line["eval_reward/math/hard/own"], line["eval_reward/math"]) == (0.5, 0.75)
    assert (mix.reward, mix.left_out) == ((3 * 0.75 + 0.5) / 4, 1)
    assert line["eval_reward_stderr/math"] == pytest.approx(0.25)
    assert mix.reward_stderr == pytest.approx(math.hypot(3 * 0.25, 0.5) / 4)

import asyncio
import math
import os
import signal
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from rlmesh import ConfigError, RunError, rewards
from rlmesh.rewards.failures import Failures
from rlmesh.rewards.function import GroupContext
from rlmesh.rewards.listing import reward_functions
from rlmesh.rewards.scoring import Scorer
from rlmesh.types import Columns
from rlmesh.workers.pool import Pool
from tests import tiny


def scored_episodes(reward, timeout_s=30, count=3):
    """An episode for each of some rows, and the warnings."""
    functions, failures = reward_functions(reward, "task.reward"), Failures()

    async def score(number):
        row = Columns({"Number": number, "completion": "a column"})
        scorer = Scorer(pool, functions, GroupContext(row=row, place=f"row {number}"), failures)
        [episode] = await scorer.score([tiny.episode(row=number)])
        return episode

    async def score_all():
        return await asyncio.gather(*map(score, range(count)))

    with closing(Pool(timeout_s, 2)) as pool:
        episodes = asyncio.run(score_all())
    with tiny.logged_warnings() as warnings:
        failures.review()
    return episodes, warnings


def scored(*arguments, **options):
    episodes, warnings = scored_episodes(*arguments, **options)
    return [episode.reward for episode in episodes], warnings


def test_a_reward_gets_what_it_names_and_built_in_names_win_over_columns():
    def reward(number, completion, row, episode, missing=0.5):
        assert (completion, row["completion"], episode.row) == ("text", "a column", number)
        return number + missing

    assert scored(reward) == ([0.5, 1.5, 2.5], [])


def test_a_reward_may_be_async_and_take_everything():
    async def reward(**columns):
        return [True, np.float32(2), None][columns["Number"]]

    assert scored(reward) == ([1.0, 2.0, None], [])


@pytest.mark.parametrize("value", [math.nan, math.inf, "1.0", [1.0], {"acc": 1}, {"score": "1"}])
def test_a_value_that_is_no_reward_names_the_function_and_the_row(value):
    def grader(number):
        return value if number == 1 else 0.0

    with pytest.raises(RunError, match=r"reward grader returned .* for row 1"):
        scored(grader)


def test_a_reward_that_raises_on_every_row_stops_the_run_with_its_traceback():
    with pytest.raises(RunError, match=r"(?s)every episode.*test_rewards\.py.*ZeroDivisionError"):
        scored(lambda number: number / 0)


def test_a_reward_that_raises_on_one_row_leaves_that_episode_out():
    rewards, [warning] = scored(lambda number: 2 / number)
    assert rewards == [None, 2.0, 1.0]
    assert "ZeroDivisionError" in warning


def test_a_reward_that_hangs_or_dies_costs_its_own_episode_alone():
    rewards, [warning] = scored(
        lambda number: [time.sleep, os._exit, int][number](1000), timeout_s=2
    )
    assert rewards == [None, None, 1000.0]
    assert "leaving out 2 episodes" in warning


def test_an_async_rewards_calls_wait_together_and_one_that_spins_or_dies_fails_alone(tmp_path):
    async def reward(number):
        (tmp_path / str(number)).touch()
        while (
            number > 1 and len(list(tmp_path.iterdir())) < 10
        ):  # which two workers alone never reach
            await asyncio.sleep(0.01)
        if number == 11:
            os._exit(1)
        return sum(range(10**12)) if number == 10 else number

    assert scored(reward, timeout_s=2, count=12)[0] == [*range(10), None, None]


def test_several_rewards_are_weighted_and_kept_by_name():
    named = {"twice": (lambda number: number, 2), "picky": lambda number: 0.5 if number else None}
    episodes, _ = scored_episodes(named)
    assert [episode.reward for episode in episodes] == [None, 2.5, 4.5]
    assert episodes[0].rewards == {"twice": 0.0, "picky": None}
    with pytest.raises(ConfigError, match="two rewards named 'lambda'; name them in a dict"):
        reward_functions([lambda: 0, lambda: 1], "task.reward")


def test_math_verify_with_its_alarm_runs_in_a_worker():
    assert scored(lambda number: rewards.math_answer("It is 1.", number)) == ([0, 1, 0], [])


def test_a_call_that_dies_is_tried_once_more(tmp_path):
    def reward(number):
        if not (marker := tmp_path / str(number)).exists():
            marker.touch()
            os._exit(1)
        return number

    assert scored(reward) == ([0.0, 1.0, 2.0], [])


def test_a_reward_may_set_an_alarm():
    def reward():
        signal.signal(signal.SIGALRM, print)  # only a main thread can
        return 1

    assert scored(reward) == ([1.0] * 3, [])


def test_a_function_that_no_worker_could_call_is_refused():
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="cannot be sent to a worker"):
        reward_functions(lambda: lock.locked(), "task.reward")
    with pytest.raises(ConfigError, match="by name"):
        reward_functions(lambda completion, /: 0, "task.reward")

"""What every recipe gets without code of its own. tests/test_faults.py has more of it, for RL."""

import json

import pytest

from scripts.driver import result
from tests import runs

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("whole_runs")]


@pytest.mark.parametrize(
    ("config", "then"), [("sft", []), ("distill", ["--reference.tp", 2]), ("partial", [])]
)
def test_a_recipe_that_is_killed_and_resumed_ends_with_the_same_bits(config, then, tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    with runs.start(unbroken, config=config) as run:
        assert run.finish() == 0, run.output
    with runs.start(broken, config=config) as run:
        run.reach(7)  # and then it gets SIGKILL
    with runs.start(broken, *then, config=config) as run:
        assert run.finish() == 0, run.output

    record = json.loads((broken / "config.json").read_text())
    [resume] = record["resumes"]
    assert 0 < resume["step"] < record["config"]["steps"]
    expected = result(unbroken)
    assert all(line["grad_norm"] for line in expected["metrics"][1:])
    assert result(broken) == expected
    if config == "partial":
        check_partial_rollouts(expected, resume["step"])


def check_partial_rollouts(found, resumed_step):
    lines = found["metrics"][1:]
    assert lines[resumed_step - 1]["unfinished_groups"]
    assert sum(line["episodes"] for line in lines) == len(lines) * 3 * 8
    assert {line["staleness"] for line in lines} == {0, 1, 2}
    assert {line["logprob_gap"] for line in lines} == {0.0}
    assert {line["stale_logprob_gap"] for line in lines if line["staleness"]} == {0.0}
    episodes = map(json.loads, found["episodes"])
    assert max(len({*episode.get("versions", ())} - {None}) for episode in episodes) == 3

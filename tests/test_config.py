"""Each setting's type and range, as its field declares them."""

import math
import re
import subprocess
import sys
from dataclasses import fields, is_dataclass

import numpy as np
import pytest

import rlmesh
from rlmesh.config.fields import check_range
from rlmesh.config.flags import apply_flags
from rlmesh.config.ranges import NonNegativeFloat
from rlmesh.config.validation import validated, validated_judge


def config_with(path, value):
    config = rlmesh.Config(model="model", task=rlmesh.Task([], len))
    group, _, name = path.rpartition(".")
    setattr(getattr(config, group) if group else config, name, value)
    return config


def numeric_settings(group, prefix=""):
    for field in fields(group):
        value = getattr(group, field.name)
        if is_dataclass(value):
            yield from numeric_settings(value, f"{prefix}{field.name}.")
        elif re.search(r"\b(int|float)\b", str(field.type)) and not isinstance(value, tuple):
            yield prefix + field.name


def test_every_numeric_setting_has_a_range_that_its_error_states():
    paths = list(numeric_settings(rlmesh.Config(model="model")))
    assert {"steps", "trainer.lr", "rollout.max_context"} < set(paths)
    for path in paths:
        value = math.nan if path in ("eval.pass_reward", "rollout.reward_on_failure") else -1
        with pytest.raises(rlmesh.ConfigError, match=rf"^{path}={value}(\.0)? must be \w"):
            validated(config_with(path, value))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("rollout.top_k", 2**64, f"rollout.top_k={2**64} must be at least 0 and below 2**63"),
        ("trainer.lr", math.inf, "trainer.lr=inf must be at least 0"),
        ("trainer.max_grad_norm", math.nan, "trainer.max_grad_norm=nan must be above 0"),
        ("rollout.top_p", 1.5, "rollout.top_p=1.5 must be above 0 and at most 1"),
        ("rollout.stop", "", "rollout.stop=('',) must be texts that are not empty"),
        ("eval.temperature", 1e-4, "eval.temperature=0.0001 must be 0, or from 0.001 to 1000"),
        ("chat.date", "today", "chat.date='today' must be a date such as 2025-01-31"),
        ("out", " ", "out=' ' must be a text that is not empty"),
        ("task.weight", None, "a task's weight=None must be a number above 0"),
    ],
)
def test_a_value_out_of_range_is_named_with_the_range(path, value, message):
    with pytest.raises(rlmesh.ConfigError) as raised:
        validated(config_with(path, value))
    assert str(raised.value) == message


@pytest.mark.parametrize(
    ("name", "given", "converted"),
    [
        ("dp", np.int64(2), 2),
        ("dp", 2.0, 2),
        ("lr", 1, 1.0),
        ("lr", np.float32(0.5), 0.5),
        ("max_grad_norm", math.inf, math.inf),
        ("microbatch_tokens", None, None),
    ],
)
def test_a_number_of_another_type_is_converted(name, given, converted):
    found = getattr(validated(config_with(f"trainer.{name}", given)).trainer, name)
    assert found == converted
    assert type(found) is type(converted)


def test_a_judges_fields_have_ranges_too():
    judge = rlmesh.Judge("model", "{completion}", float, max_tokens=0)
    with pytest.raises(rlmesh.ConfigError, match=r"^Judge\.max_tokens=0 must be above 0$"):
        validated_judge(judge, "judge")


def test_an_argument_is_checked_as_it_is_without_conversion():
    check_range("lr", np.float32(0.1), NonNegativeFloat)
    with pytest.raises(rlmesh.ConfigError, match=r"lr='0\.1' must be at least 0"):
        check_range("lr", "0.1", NonNegativeFloat)


def test_a_flag_can_correct_a_value_that_is_out_of_range():
    config = config_with("rollout.group_size", 1)
    corrected = apply_flags(config, ["--rollout.group-size", "4"], "train", "", [])
    assert validated(corrected).rollout.group_size == 4


def test_a_fields_comment_is_the_help_of_its_own_flag_alone(capsys):
    with pytest.raises(SystemExit):
        apply_flags(rlmesh.Config(model="model"), ["--help"], "train", "", [])
    assert capsys.readouterr().out.count("profiler") == 1


def test_writing_a_config_does_not_load_pydantic():
    script = "import sys, rlmesh; rlmesh.Config(model='m'); sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0

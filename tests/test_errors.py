"""How an exception from a user's code is described."""

import re

import pytest

from rlmesh.config.registry import load_config
from rlmesh.errors import ConfigError


@pytest.mark.parametrize(
    ("line", "description"),
    [("assert 1 > 2", "AssertionError"), ("assert 1 > 2, 'too few'", "AssertionError: too few")],
)
def test_an_error_without_a_message_is_named_without_a_colon(tmp_path, line, description):
    file = tmp_path / "mine.py"
    file.write_text(f"{line}\n")
    with pytest.raises(ConfigError, match=re.escape(f"raised {description} ({file}, line 1)")):
        load_config(f"{file}:mine")

"""The scripts and the names of settings in docs/from-trl.md and docs/from-verl.md."""

import json
import re
import sys
from dataclasses import fields
from functools import reduce
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from trl import GRPOConfig

from rlmesh import Config
from rlmesh.train import main

DOCS = Path(__file__).parents[1] / "docs"
PROMPT = [{"role": "user", "content": "Half of 36?"}]


def settings(guide, column):
    """The names in one column of a guide's table of settings."""
    table = (DOCS / guide).read_text().split("## Settings")[1].split("|---|\n")[1].split("\n\n")[0]
    cells = " ".join(line.split("|")[column] for line in table.splitlines())
    return re.findall(r"`([a-z_.0-9]+)`", cells)


@pytest.mark.parametrize(
    ("guide", "function", "tried"),
    [
        ("from-trl.md", "math", "  accuracy_reward = 0.0\n"),
        ("from-verl.md", "gsm8k", "  compute_score = 18.0\n"),
    ],
)
def test_the_ported_script_passes_a_dry_run(
    guide, function, tried, model_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    script = re.findall(r"(?s)```python\n(.*?)```", (DOCS / guide).read_text())[-1]
    Path("port.py").write_text(script)
    Path("math.jsonl").write_text(json.dumps({"prompt": PROMPT, "solution": "$18$"}))
    Path("my_reward.py").write_text(
        "def compute_score(ground_truth, **_): return int(ground_truth)"
    )
    row = {"data_source": "sums", "prompt": PROMPT, "reward_model": {"ground_truth": "18"}}
    for name in ("train.parquet", "test.parquet"):
        parquet.write_table(pyarrow.Table.from_pylist([row]), name)
    small = f"--model {model_folder()} --rollout.max-tokens 16 --rollout.max-context 256".split()
    assert main(["--config", f"port.py:{function}", "--dry-run", *small]) == 0
    assert tried in capsys.readouterr().out


@pytest.mark.parametrize("guide", ["from-trl.md", "from-verl.md"])
def test_each_setting_of_rlmesh_exists(guide):
    names = settings(guide, column=2)
    assert len(names) > 30
    for name in names:
        reduce(getattr, name.split("."), Config(model="model"))


def test_each_setting_of_trl_exists():
    names = set(settings("from-trl.md", column=1))
    assert len(names) > 30
    assert names <= {field.name for field in fields(GRPOConfig)}

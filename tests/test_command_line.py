"""All that the command line does before any mesh starts."""

import subprocess
import sys
from dataclasses import replace

import pytest

import rlmesh
from rlmesh.config.validation import validated
from rlmesh.console import printable
from rlmesh.run.plan import make_plan
from rlmesh.train import main


@pytest.fixture
def run(tmp_path, model_folder, capsys, monkeypatch):
    """The exit status and the output of the command, on a config file like a user's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hello \\u001b[2J", "answer": "x"}\n')
    (tmp_path / "mine.py").write_text(
        "import rlmesh\n"
        "def mine():\n"
        "    task = rlmesh.Task('rows.jsonl', lambda completion, answer: 0)\n"
        f"    return rlmesh.Config(model={str(model_folder())!r}, task=task, device='cpu')\n"
        "def typo():\n"
        "    mine().rollout.group = 2\n"
        "def column():\n"
        "    config = mine()\n"
        "    config.task.reward = lambda anwser: 0\n"
        "    return config\n"
        "def raising():\n"
        "    config = mine()\n"
        "    number = lambda completion: int(completion)\n"
        "    config.task.reward = {'number': number, 'ranks': lambda group: range(len(group))}\n"
        "    return config\n"
        "def invalid():\n"
        "    config = mine()\n"
        "    config.task.eval_data = 'rows.jsonl'\n"
        "    config.task.eval_reward = lambda completion: completion\n"
        "    return config\n"
        "def nothing(): pass\n"
    )

    def call(*arguments):
        capsys.readouterr()
        try:
            status = main(arguments)
        except SystemExit as exit_:
            status = exit_.code
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return call


def test_help_and_list_import_no_heavy_library():
    script = (
        "import sys, contextlib, rlmesh.train as train\n"
        "train.main(['--list'])\n"
        "with contextlib.suppress(SystemExit): train.main(['--config', 'quickstart', '--help'])\n"
        "print({'torch', 'monarch', 'vllm', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "\nquickstart " in output
    assert "--rollout.group-size" in output
    assert output.endswith("set()\n")


def test_dry_run_shows_the_prompt_the_rewards_the_placement_and_the_changed_settings(run, tmp_path):
    flags = ["--rollout.group_size", "3", "--chat.template-args", '{"a": false}', "--no-exact"]
    status, output = run("--config", "mine.py:mine", "--dry-run", *flags)
    assert status == 0
    assert output.startswith("The first prompt, row 0, in ")
    parts = [
        "<|start|><|turn|>user\nHello \\x1b[2J<|end|>",
        "The rewards of 'x', as the answer to row 0 of rows.jsonl (line 1):\n  lambda = 0.0\n",
        "On 1 x CPU",
        '  task.data = "rows.jsonl"\n',
        "  exact = false\n",
        '  chat.template_args = {"a": false}\n',
        "  rollout.group_size = 3\n  rollout.max_context = 512\n",
    ]
    assert sorted(parts, key=output.index) == parts
    assert "  reference:" not in output  # there is no KL term
    assert "max_tokens" not in output
    assert not (tmp_path / "outputs").exists()


def test_dry_run_warns_of_a_reward_that_raises_and_fails_for_one_that_would_stop_a_run(run):
    status, output = run("--config", "mine.py:raising", "--dry-run")
    assert status == 0
    assert "warning: reward number failed on row 0" in output
    assert "  ranks = 0.0\n" in output
    status, output = run("--config", "mine.py:invalid", "--dry-run")
    assert status == 1
    assert "reward lambda returned 'x' for row 0" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "choose a run with --config"),
        ("--config quikstart", "did you mean 'quickstart'?"),
        ("--confg quickstart", "did you mean '--config'?"),
        ("--config mine.py", "mine.py:FUNCTION"),
        ("--config yours.py:mine", "no Python file 'yours.py'"),
        ("--config mine.py:mien", "did you mean 'mine'?"),
        ("--config mine.py:typo", "no attribute 'group'"),
        ("--config mine.py:nothing", "returned NoneType"),
        (
            "--config mine.py:column",
            "row 0 of rows.jsonl (line 1) has no such column; did you mean 'answer'?",
        ),
        ("--config mine.py:mine --trainer.lrr 1", "did you mean '--trainer.lr'?"),
        ("--config mine.py:mine --kl 1", "did you mean '--algorithm.kl'?"),
        (
            "--config mine.py:mine --temperature 1",
            "'--eval.temperature' or '--rollout.temperature'?",
        ),
        ("--config mine.py:mine --generator.tp 3", "generator.tp=3 does not divide"),
        ("--config mine.py:mine --model a/b/model", "model='a/b/model' is not a folder"),
        ("--config mine.py:mine --steps many", "many"),
        ("--config mine.py:mine --trainer.lr nan", "trainer.lr=nan must be at least 0"),
        ("--config mine.py:mine --rollout.temperature 0", "rollout.temperature=0.0 must be"),
        ("--config mine.py:mine --rollout.group-size 1", "rollout.group_size=1 must be at least 2"),
        ("--config mine.py:mine --rollout.max-context 600", "past the model's 512 positions"),
        ("--config mine.py:mine --rollout.max-tokens 512", "no room for a prompt"),
        (
            "--config mine.py:mine --rollout.max-tokens 500",
            "every prompt of rows.jsonl is too long",
        ),
        ("--config mine.py:mine --eval.every 2", "needs task.eval_data"),
        ("--config mine.py:mine --kernels triton", "needs one of NVIDIA"),
        ("--config mine.py:mine --model ./missing", "model='./missing' is not a folder"),
        ("--config mine.py:mine --out .", "out='.' exists and is not an empty folder"),
        ("--config mine.py:mine --out rows.jsonl/run", "cannot create the run folder"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(run, tmp_path, arguments, message):
    status, output = run(*arguments.split())
    assert status == 2
    assert message in output
    assert "Traceback" not in output
    assert not (tmp_path / "outputs").exists()


@pytest.fixture
def config(model_folder):
    task = rlmesh.Task([{"prompt": "Hello"}], lambda: 0)
    return rlmesh.Config(model=model_folder(), task=task, device="cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 2.5}, "steps=2.5: input should be a valid integer"),
        ({"device": "gpu"}, "device='gpu': input should be 'auto', 'cpu', 'cuda' or 'npu'"),
        ({"trainer": {"lr": 1.0}}, "set config.trainer.FIELD"),
        ({"task": "rows.jsonl"}, "pass an rlmesh.Task"),
        ({"task": [rlmesh.Task([], len)] * 2}, "each task of a mix needs a name of its own"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(config, changes, message):
    with pytest.raises(rlmesh.ConfigError, match=message):
        validated(replace(config, **changes))


def test_a_users_loss_is_tried_before_anything_starts(config):
    config.algorithm.loss = lambda tokens: tokens.trainer_logprobs.sum()
    with pytest.raises(rlmesh.ConfigError, match="one value for each token"):
        make_plan(config)


def test_planning_leaves_the_users_config_as_it_was(config):
    before = repr(config)
    assert make_plan(config).config.trainer.microbatch_tokens == 1024
    assert repr(config) == before


def test_control_characters_are_spelled_out():
    assert printable("a\x1b]0;x\x07\r\u202e\né") == "a\\x1b]0;x\\x07\\r\\u202e\né"

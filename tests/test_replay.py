"""`python -m rlmesh.replay` trains a step as the run did, and leaves the run's folder alone."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

import rlmesh
from rlmesh import replayer, train
from rlmesh.config.record import as_json
from rlmesh.replay import main
from rlmesh.run.replay_config import configs_to_try
from rlmesh.store.history import History
from scripts.driver import lines
from tests import runs

CONFIG = """
import rlmesh

def doubled(tokens):
    return -2 * tokens.trainer_logprobs

def mine():
    config = rlmesh.Config(model="./model", task=rlmesh.Task("rows.jsonl"), steps=3)
    config.algorithm.name, config.algorithm.loss = "sft", doubled
    config.rollout.prompts, config.checkpoints_kept = 2, 1
    return config

def without_loss():
    config = mine()
    config.algorithm.loss = None
    return config

def other_rows():
    config = mine()
    config.task.data = [{"prompt": "a", "completion": "b"}]
    return config
"""


def replay(run, step, *flags):
    return main([str(run), "--step", str(step), *map(str, flags)])


def edit_json(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, whole_runs):
    """Three steps of SFT from the command line, with relative paths and a flag."""
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(Path(__file__).with_name("format_1") / "model", home / "model")
    (home / "mine.py").write_text(CONFIG)
    rows = [{"prompt": f"Say {number}", "completion": "ab" * number} for number in range(1, 6)]
    (home / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        flags = ["--out", "run", "--trainer.lr", "0.01", "--checkpoint-every", "1"]
        assert train.main(["--config", "mine.py:mine", *flags, "--checkpoints-kept", "2"]) == 0
    return home / "run"


@pytest.fixture
def run(trained, tmp_path):
    """A copy of that run's folder, which has the checkpoints of steps 2 and 3."""
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_a_step_comes_out_the_same_from_its_checkpoint_and_nothing_is_written(run, scratch, capsys):
    before = runs.files_of(run)
    assert replay(run, 3) == 0
    output = capsys.readouterr()
    digests = [line["weights_digest"] for line in lines(run / "metrics.jsonl")]
    assert len(set(digests)) == 3
    assert f"Step 3 has the same weights: weights_digest is {digests[2]}." in output.out
    assert "from the checkpoint of step 2" in output.out
    assert "step 2/" not in output.out
    assert not output.err
    assert runs.files_of(run) == before
    assert not list(scratch.glob("rlmesh-replay-*"))


def test_past_a_damaged_checkpoint_it_starts_anew_and_says_where_the_weights_part(run, capsys):
    (run / "checkpoints/step-2/state.json").write_text("{")
    before = runs.files_of(run)
    assert replay(run, 3, "--trainer.lr", 0.02, "--steps", 9) == 1
    output = capsys.readouterr()
    assert "step-2 is no checkpoint, or a damaged one" in output.err
    assert "from the starting model" in output.out
    assert "Step 3 has other weights" in output.out
    assert "first differ at step 1, and so do these metrics: lr." in output.out
    assert "the replay had steps=9 (was 3), trainer.lr=0.02 (was 0.01)." in output.out
    assert runs.files_of(run) == before


def test_a_layout_that_does_not_fit_gives_way_and_the_model_may_have_moved(
    run, trained, monkeypatch, capsys
):
    config = json.loads((run / "config.json").read_text())["config"]
    config["trainer"]["dp"], config["model"] = 4096, "gone"
    edit_json(run / "config.json", config=config, model_folder="gone")
    monkeypatch.chdir(run.parent)
    shutil.copytree(trained.parent / "model", "moved")
    assert replay(run, 3, "--model", "moved") == 0
    assert "not the run's own, with which the run does not fit in memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("step", "flags", "message"),
    [
        (4, [], "has no step 4; its steps are 1 to 3"),
        (0, [], "has no step 0"),
        (3, ["--trainer.pd", 2], "there is no flag --trainer.pd"),
        (3, ["--trainer.tp", 5], "trainer.tp=5"),
        (3, ["--out", "new"], "takes no --out"),
        (3, ["--seed", 1], "its seed is 0, and this one's is 1; put that back to replay"),
        (1, ["--config", "mine.py:other_rows"], "had 5 rows, and now has 1"),
        (3, ["--config", "mine.py:without_loss"], "algorithm.loss was doubled, and the config's"),
        (3, ["--config", "mine.py:mien"], "has no function 'mien'"),
    ],
)
def test_a_bad_step_flag_or_config_is_named(trained, monkeypatch, capsys, step, flags, message):
    monkeypatch.chdir(trained.parent)
    before = runs.files_of(trained)
    assert replay(trained, step, *flags) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "rlmesh-replay-" not in error
    assert runs.files_of(trained) == before


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"source": None}, "was not started with python -m rlmesh.train; say where"),
        ({"source": {"config": "gone.py:mine"}}, "cannot be loaded: there is no Python file"),
        ({"format_version": 2}, "upgrade rlmesh"),
        ({"resumes": 7}, "config.json is damaged"),
        ({"changes": [{"step": 1, "task": 0, "reward": []}]}, "the task was changed after step 1"),
    ],
)
def test_a_folder_that_cannot_be_replayed_says_why(run, capsys, values, message):
    edit_json(run / "config.json", **values)
    assert replay(run, 2) == 2
    assert message in capsys.readouterr().err


def test_a_checkpoint_that_the_run_deletes_meanwhile_is_not_called_damaged(
    run, monkeypatch, capsys
):
    load_functions = replayer.load_functions

    def after_pruning(*arguments):
        shutil.rmtree(run / "checkpoints/step-2")
        return load_functions(*arguments)

    monkeypatch.setattr(replayer, "load_functions", after_pruning)
    assert replay(run, 3) == 2
    assert "step-2 has been deleted meanwhile" in capsys.readouterr().err


def test_a_crash_does_not_have_the_status_of_other_weights(run, capsys):
    config = json.loads((run / "config.json").read_text())["config"]
    del config["algorithm"]
    edit_json(run / "config.json", config=config)
    assert replay(run, 3) == 2
    assert "the replay has failed" in capsys.readouterr().err


def test_an_older_releases_folder_and_no_folder_are_refused(tmp_path, capsys):
    assert replay(Path(__file__).with_name("format_1") / "run", 2) == 2
    assert "has no weights_digest to compare with, as an older rlmesh" in capsys.readouterr().err
    assert replay(tmp_path, 1) == 2
    assert "is no run's folder" in capsys.readouterr().err


def test_each_step_has_the_settings_of_the_start_that_last_trained_it(run):
    undone = {"step": 1, "lr": 0.5, "config_lr": 0.3}
    resumes = [
        {"step": 4, "changed": {"trainer.dp": [4, 2]}},  # whose steps the next start trained again
        {"step": 2, "changed": {"trainer.lr": [0.3, 0.01]}, "dropped_changes": [undone]},
        {"step": 5, "changed": {"trainer.dp": [2, 1], "packages.torch": ["old", "new"]}},
    ]
    edit_json(run / "config.json", resumes=resumes, changes=[{"step": 6, "lr": 0.7}])
    stretches = History(run).stretches(range(1, 9))
    found = [
        (list(s.steps), s.config["trainer"]["lr"], s.config["trainer"]["dp"]) for s in stretches
    ]
    assert [one[:2] for one in found] == [
        ([1], 0.3),
        ([2], 0.5),
        ([3, 4, 5], 0.01),
        ([6], 0.01),
        ([7, 8], 0.7),
    ]
    assert [dp for _, _, dp in found] == [4, 4, 2, 1, 1]
    assert stretches[2].packages["torch"] == "old"


def test_a_clusters_run_is_tried_on_its_own_layout_and_then_on_this_machines():
    config = rlmesh.Config(model="model", device="npu", kernels="torch-bf16")
    config.cluster.launcher, config.cluster.hosts, config.cluster.gpu = "slurm", 8, "910B"
    config.trainer.dp, config.trainer.tp, config.generator.replicas = 32, 2, 16
    config.trainer.max_grad_norm, config.trainer.microbatch_tokens = float("inf"), 16384
    config.report.sinks = ("wandb",)
    own, small = configs_to_try(as_json(config), None, ["--trainer.dp", "3"])
    assert [(c.trainer.dp, c.trainer.tp) for c in (own, small)] == [(3, 2), (3, 1)]
    for one in (own, small):
        assert (one.cluster.launcher, one.device, one.kernels) == ("local", "auto", "auto")
        assert (one.trainer.max_grad_norm, one.trainer.microbatch_tokens) == (float("inf"), 16384)
        assert (one.generator.replicas, one.report.sinks) == (1, ())


@pytest.mark.processes
def test_stale_steps_are_replayed_across_a_changed_rate_whose_checkpoint_is_gone(
    whole_runs, tmp_path, capsys
):
    target = f"{runs.__file__}:letters"
    config = runs.letters()
    config.out, config.steps, config.checkpoint_every = tmp_path, 4, 1
    config.rollout.staleness, config.algorithm.kl, config.task.eval_data = 1, 0, None
    config.trainer.schedule, config.checkpoints_kept = "linear", 4
    with rlmesh.Experiment(config) as experiment:
        experiment.train(steps=2)
        experiment.change(lr=0.002)
        experiment.train()
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"checkpoints/step-{step}")
    before = runs.files_of(tmp_path)
    capsys.readouterr()
    assert replay(tmp_path, 4, "--config", target, "--checkpoints-kept", 1) == 0
    assert "from the checkpoint of step 1" in capsys.readouterr().out
    assert runs.files_of(tmp_path) == before

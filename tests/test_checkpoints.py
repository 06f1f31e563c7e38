"""What a run folder resumes from and what it refuses, on a folder of format version 1."""

import json
import pickle
import resource
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import rlmesh
from rlmesh.models.state_dict import sharded_state_dict
from rlmesh.report.recorder import Recorder
from rlmesh.run.identity import identity
from rlmesh.run.plan import make_plan
from rlmesh.store import checkpoints
from rlmesh.store.checkpoints import Checkpoints
from rlmesh.trainer import state
from scripts.driver import lines, ranks
from tests import runs, tiny

TENSORS = "shard-00001-model-00001-of-00001.safetensors"
LOSSES = [0.0003313959459774196, 0.003209295216947794]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A copy of the run, which stopped after step 2."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))
    return Path("run").resolve()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def reopen(config=None):
    """All that a start does to the folder. Returns the step that it would go on from."""
    plan = make_plan(config or runs.format_1())
    recorder = Recorder(plan.config, identity(plan))
    recorder.rewind(checkpoint := recorder.folder.first_checkpoint)
    recorder.close()
    return checkpoint.progress.step if checkpoint else 0


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung").resolve(),)


def test_it_resumes_whole_runs_no_pickle_and_outlives_a_full_disk(run, capsys):
    for file in (run / "checkpoints/step-2/.metadata", Path("model/pytorch_model.bin")):
        file.write_bytes(pickle.dumps(Trap()))
    before = {name: lines(run / f"{name}.jsonl") for name in ("metrics", "episodes")}
    weights = load_file(run / "model/model.safetensors")
    with rlmesh.Experiment(replace(runs.format_1(), steps=4)) as resumed:
        assert (resumed.step, resumed.metrics) == (2, before["metrics"])
        resumed.train(steps=0)
        exported = load_file(run / "model/model.safetensors")
        assert all(torch.equal(exported[name], weights[name]) for name in weights)
        metrics = resumed.train().metrics
        assert [(m["step"], m["stale_logprob_gap"]) for m in metrics] == [(3, 0.0), (4, 0.0)]
        # Step 3's is the unbroken run's, whose KL term needs the original weights. Step 4's needs
        # the moments too, and moves by 1% with the order in which a gradient is added up.
        assert [m["loss"] for m in metrics] == pytest.approx(LOSSES, rel=1e-4)

        for writer in (*ranks(run, "trainer"), *ranks(run, "keeper")):
            writer.rlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        resumed.train(steps=1)
    assert "the checkpoint of step 5 could not be written" in capsys.readouterr().err
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        "step-1",
        "step-2",
        "step-4",
    ]
    assert not Path("sprung").exists()
    episodes = lines(run / "episodes.jsonl")
    assert episodes[:8] == before["episodes"]
    assert [e["version"] for e in episodes[::4]] == [0, 0, 1, 2, 3]
    rows = [e["row"] for e in episodes[::2]]
    assert [sorted(rows[first : first + 3]) for first in (0, 3, 6)] == [[0, 1, 2]] * 3
    assert json.loads((run / "config.json").read_text())["resumes"][0]["changed"]["steps"] == [2, 4]
    assert reopen() == 4


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip_a_bit(path / TENSORS),
        lambda path: (path / TENSORS).write_bytes(b""),
        lambda path: (path / TENSORS).unlink(),
        lambda path: shutil.copy(path / TENSORS, path / "more.safetensors"),
        lambda path: (path / "state.json").unlink(),
        lambda path: (path / "state.json").write_text("[]"),
        lambda path: edit(path / "state.json", '"updates": 2', '"updates": 3'),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, damage, capsys):
    damage(run / "checkpoints/step-2")
    assert reopen() == 1
    assert "step-2 is damaged" in capsys.readouterr().err
    assert (run / "checkpoints/step-2.damaged").exists()
    assert [line["step"] for line in lines(run / "metrics.jsonl")] == [0, 1]
    assert {line["step"] for line in lines(run / "episodes.jsonl")} == {1}


@pytest.fixture
def large(run, monkeypatch):
    """Its checkpoints count as large, and the driver may read none of their tensors."""
    monkeypatch.setattr(checkpoints, "_OPENING_BYTES", 0)
    monkeypatch.setattr(checkpoints, "checksum", lambda file: pytest.fail(f"it reads {file}"))
    return run


def test_a_large_checkpoint_that_is_cut_short_gives_way_unread(large):
    file = large / "checkpoints/step-2" / TENSORS
    file.write_bytes(file.read_bytes()[:-1])
    assert reopen() == 1
    assert list(Checkpoints(large).newest().unchecked) == [TENSORS]


@pytest.mark.processes
def test_the_ranks_find_a_large_checkpoints_damage_on_a_resume_and_on_a_restart(large, capsys):
    config = replace(runs.format_1(), steps=4, checkpoint_every=1)
    shutil.copytree(large, "plain", ignore=shutil.ignore_patterns("step-2"))
    with rlmesh.Experiment(replace(config, out="plain")) as plain:
        losses = [m["loss"] for m in plain.train().metrics]
    flip_a_bit(large / "checkpoints/step-2" / TENSORS)
    with rlmesh.Experiment(config) as resumed:
        assert resumed.step == 1
        assert f"step-2 is damaged ({TENSORS} has changed)" in capsys.readouterr().err
        resumed.train(steps=2)
        flip_a_bit(large / "checkpoints/step-3" / TENSORS)
        ranks(large, "trainer")[0].kill()
        resumed.train()
        assert [m["loss"] for m in resumed.metrics[2:]] == losses
    assert sorted(path.name for path in large.glob("checkpoints/*.damaged")) == [
        "step-2.damaged",
        "step-3.damaged",
    ]
    record = json.loads((large / "config.json").read_text())
    assert [resume["step"] for resume in record["resumes"]] == [1]

    Checkpoints(large).prune(1)
    damage_all(config)
    with pytest.raises(rlmesh.ConfigError, match=r"every checkpoint in .* is damaged"):
        rlmesh.Experiment(config)
    assert json.loads((large / "config.json").read_text()) == record
    assert Checkpoints(large).steps() == [4]


def test_a_files_checksum_is_taken_as_it_is_written(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(state, "_MAX_FILE_BYTES", 100_000)
    masters = sharded_state_dict(tiny.decoder(model_folder()))
    files = state.save({"master": masters}, tmp_path, 0)
    assert len(files) > 1
    assert files == {file.name: checkpoints.checksum(file) for file in tmp_path.iterdir()}


def test_what_a_kill_leaves_half_written_is_dropped(run):
    before = {name: (run / name).read_bytes() for name in ("metrics.jsonl", "episodes.jsonl")}
    draft = Checkpoints(run).new_draft()
    (draft / TENSORS).write_bytes(b"half")
    (run / "episodes.jsonl").write_bytes(before["episodes.jsonl"] + b'{"step": 3}\n{"step": 3, "ta')
    (run / "metrics.jsonl").write_bytes(before["metrics.jsonl"][:-20])  # in step 2's evaluation
    assert reopen() == 2
    assert not draft.exists()
    assert (run / "episodes.jsonl").read_bytes() == before["episodes.jsonl"]
    old = json.loads(before["metrics.jsonl"].splitlines()[-1])
    assert [line["loss"] for line in lines(run / "metrics.jsonl")[2:]] == [old["loss"]]


def test_a_run_killed_before_its_first_checkpoint_starts_again(run):
    for name in ("checkpoints", "model"):
        shutil.rmtree(run / name)
    assert reopen() == 0
    assert lines(run / "episodes.jsonl") == lines(run / "metrics.jsonl") == []


def test_a_model_is_known_wherever_it_is_and_in_any_files(run):
    moved = Path("model").rename("elsewhere")
    tensors = load_file(moved / "model.safetensors")
    (moved / "model.safetensors").unlink()
    files = {name: f"model-{number}.safetensors" for number, name in enumerate(tensors)}
    for name, file in files.items():
        save_file({name: tensors[name].float()}, moved / file)
    (moved / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert reopen(replace(runs.format_1(), model=moved)) == 2


def damage_all(config):
    for file in Path("run").glob(f"checkpoints/*/{TENSORS}"):
        flip_a_bit(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: setattr(config, "model", "./run/model"), "another run: its model is"),
        (lambda config: config.task.data[1].update(prompt="Hi"), "its task.data is '3 rows"),
        (lambda config: setattr(config.task, "reward", lambda: 0), "its task.reward is"),
        (lambda config: setattr(config.task, "system", "Be brief"), "its task.system is None"),
        (lambda config: setattr(config, "seed", 1), "its seed is 0, and this one's is 1"),
        (lambda config: setattr(config.trainer, "lora_rank", 2), "its trainer.lora_rank is 0"),
        (lambda _: edit(Path("run/config.json"), 'version": 1', 'version": 2'), "upgrade rlmesh"),
        (
            lambda _: edit(Path("run/checkpoints/step-2/state.json"), 'version": 1', 'version": 2'),
            "step-2 has format version 2",
        ),
        (lambda _: Path("run/config.json").write_text("{"), "config.json is damaged"),
        (damage_all, "every checkpoint in .* is damaged"),
        (lambda _: shutil.rmtree("run/checkpoints"), "a trained model and no checkpoint"),
    ],
)
def test_a_folder_that_is_refused_is_left_as_it_was(run, change, message):
    change(config := runs.format_1())
    before = contents(run)
    with pytest.raises(rlmesh.ConfigError, match=message):
        rlmesh.Experiment(config)
    assert contents(run) == before

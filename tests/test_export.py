"""`python -m rlmesh.export` writes what the run itself would have written."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rlmesh
from rlmesh.evaluator import evaluate_model
from rlmesh.export import main
from scripts.driver import lines
from scripts.random_models import SMALL_QWEN3_VL, save_model
from scripts.small_run import noise_image, share_of_even_ids
from tests import runs


@pytest.fixture
def release(tmp_path):
    """A copy of the release's run and its model, which is not in the working directory."""
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy")


def export(run, to, *flags):
    return main([str(run), "--to", str(to), *map(str, flags)])


def test_a_releases_checkpoint_gives_its_weights_and_step_0_the_starting_ones(release, tmp_path):
    before = runs.files_of(release)
    for flags, source in (((), "run/model"), (("--step", 0), "model")):
        assert export(release / "run", tmp_path / "to", *flags) == 0
        written = load_file(tmp_path / "to/model.safetensors")
        expected = load_file(release / source / "model.safetensors")
        assert written.keys() == expected.keys()
        assert all(torch.equal(written[name], expected[name].bfloat16()) for name in expected)
    assert runs.files_of(release) == before


def test_what_cannot_be_exported_is_named_and_nothing_is_touched(release, tmp_path, capsys):
    run, to = release / "run", tmp_path / "to"

    def refusal(*arguments):
        before = runs.files_of(tmp_path)
        assert export(*arguments) == 2
        assert runs.files_of(tmp_path) == before
        return capsys.readouterr().err

    assert "is no run's folder" in refusal(release, to)
    assert "has not kept step 7; its checkpoints are of the steps 1, 2" in refusal(
        run, to, "--step", 7
    )
    assert "is written by the run itself" in refusal(run, run / "model")
    assert "is the model that the run started from" in refusal(run, release / "model")
    assert "neither an empty folder nor an earlier export" in refusal(run, run)
    assert "has other weights" in refusal(run, to, "--model", run / "model")
    moved = (release / "model").rename(tmp_path / "moved")
    assert "say where it is with --model" in refusal(run, to)
    assert export(run, to, "--model", moved) == 0
    shard = next(run.glob("checkpoints/step-2/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "has changed" in refusal(run, to, "--model", moved)


def test_a_checkpoint_that_is_given_as_a_model_names_the_command_that_exports_it(release):
    run = release / "run"
    with pytest.raises(rlmesh.ConfigError, match=f"rlmesh.export {run} --step 2 --to DIR"):
        rlmesh.Session(rlmesh.Config(model=run / "checkpoints" / "step-2"))


def sharded_fp8(config, model_folder, tmp_path):
    config.model, config.precision, config.export_precision = (
        model_folder("qwen3-moe"),
        "fp8",
        "fp8",
    )
    config.trainer.dp = config.trainer.tp = 2


def lora(config, model_folder, tmp_path):
    config.model, config.precision = model_folder("qwen2"), "fp8"
    config.trainer.lora_rank, config.trainer.lora_alpha, config.trainer.dp = 4, 8, 2


def vision(config, model_folder, tmp_path):
    config.model = save_model(tmp_path / "vision", SMALL_QWEN3_VL)
    rows = [{"prompt": "Describe it", "image": noise_image(n)} for n in range(3)]
    config.task = rlmesh.Task(rows, share_of_even_ids, eval_data=rows)
    config.rollout.max_context = 256


@pytest.mark.slow
@pytest.mark.usefixtures("whole_runs")
@pytest.mark.parametrize("variant", [sharded_fp8, lora, vision])
def test_an_export_equals_the_runs_and_evaluates_as_the_run_did(variant, model_folder, tmp_path):
    out = tmp_path / "run"
    config = replace(runs.letters(), out=out, steps=1)
    config.algorithm.kl, config.eval.temperature = 0, 1.0
    variant(config, model_folder, tmp_path)
    with rlmesh.Experiment(config) as run:
        assert run.train().metrics[0]["grad_norm"] > 0
    assert export(out, tmp_path / "to") == 0
    adapter = {"adapter" / name: data for name, data in runs.files_of(out / "adapter").items()}
    assert runs.files_of(tmp_path / "to") == runs.files_of(out / "model") | adapter

    # Merged adapters are rounded, so with LoRA it is the adapters that give the same bits.
    model = out / ("adapter" if adapter else "model")
    evaluate_model(replace(config, model=model, out=tmp_path / "eval"))
    own, again = (lines(f / "eval_episodes.jsonl")[-3:] for f in (out, tmp_path / "eval"))
    assert [(e["step"], e["tokens"], e["logprobs"]) for e in own] == [
        (e["step"], e["tokens"], e["logprobs"]) for e in again
    ]
    if adapter:
        evaluate_model(replace(config, model=out / "model", out=tmp_path / "eval"))
        assert [e["step"] for e in lines(tmp_path / "eval/eval_episodes.jsonl")] == [1, 1, 1]

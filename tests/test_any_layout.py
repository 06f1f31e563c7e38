"""Whole runs end with one rank's bits, on any layout and across changes of it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import rlmesh
from rlmesh.kernels.registry import KERNELS
from rlmesh.mesh.role_mesh import RoleMesh
from scripts.driver import lines, result
from tests import runs

pytestmark = pytest.mark.usefixtures("whole_runs")

# Ranks that share a GPU then talk as those of several do.
ON_A_CARD = ["--cluster.nccl-on-shared-gpus"] if torch.cuda.is_available() else []
DENSE = ["dp 2", "dp 3", "tp 2", "tp 4", "dp 2 tp 2"]
EXPERTS = ["dp 2 tp 2 ep 1", "dp 2 tp 2 ep 2", "dp 2 tp 2 ep 4"]


def train(out, model, layout="", *flags):
    sizes = [f"--trainer.{word}" if word.islower() else word for word in layout.split()]
    with runs.start(out, "--model", model, *sizes, *flags, *ON_A_CARD, config="uneven") as run:
        assert run.finish() == 0, run.output
    return out


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("name", "layouts"), [("qwen3", DENSE), ("qwen3-moe", EXPERTS)])
def test_ten_steps_end_with_the_files_of_one_rank(model_folder, tmp_path, name, layouts):
    model = model_folder(name)
    with ThreadPoolExecutor(len(layouts) + 1 if ON_A_CARD else 1) as threads:
        alone, *others = threads.map(
            lambda layout: train(tmp_path / f"on {layout}", model, layout), ["", *layouts]
        )
    steps = lines(alone / "metrics.jsonl")[1:]
    assert len({step["weights_digest"] for step in steps}) == 10
    assert all(step["kl"] for step in steps)
    episodes = lines(alone / "episodes.jsonl")
    assert len({sum(p is not None for p in episode["logprobs"]) for episode in episodes}) > 8
    for other in others:
        assert runs.files_of(other / "model") == runs.files_of(alone / "model"), other.name
        assert result(other) == result(alone), other.name


@pytest.mark.processes
def test_warming_up_changes_no_bit_and_is_done_once(tmp_path, monkeypatch):
    warm_ups = []
    call = RoleMesh.call

    async def noting(mesh, endpoint, *arguments):
        warm_ups.extend([mesh.role.name] * ("warm_up" in endpoint.__code__.co_names))
        return await call(mesh, endpoint, *arguments)

    monkeypatch.setattr(RoleMesh, "call", noting)
    for name, compiled in [("cold", ()), ("warm", tuple(KERNELS))]:
        monkeypatch.setattr("rlmesh.serving.meshes._COMPILED_KERNELS", compiled)
        config = replace(runs.uneven(), out=tmp_path / name, steps=2)
        config.trainer.dp = 2 if compiled else 1
        with rlmesh.Experiment(config) as run:
            assert not warm_ups  # a run that only evaluates or exports needs no backward pass
            run.train()
    assert warm_ups == ["trainer"]
    assert result(tmp_path / "warm") == result(tmp_path / "cold")


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_run_may_resume_on_another_layout_at_every_checkpoint(model_folder, tmp_path):
    model = model_folder("qwen3-moe")
    flags = ["--rollout.staleness", 1, "--eval.every", 2]
    layouts = ["dp 3 ep 1", "tp 2 ep 2 recompute True", "dp 2 tp 2 ep 2", "", "dp 2 ep 2"]
    for number, layout in enumerate(layouts, start=1):
        train(tmp_path / "moved", model, layout, *flags, "--steps", 2 * number)
    assert result(tmp_path / "moved") == result(train(tmp_path / "unbroken", model, "", *flags))

"""Whole runs on Monarch meshes, with vLLM's engine and TorchStore, on a GPU if there is one."""

import asyncio
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import rlmesh
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.serving.policy import Policy
from rlmesh.serving.reference import ReferencePool
from rlmesh.serving.router import RequestGroup
from rlmesh.store.folder import check_out
from rlmesh.weights import store
from scripts.driver import lines, ranks, result, start_hosts, workers
from tests import drift, runs
from tests.runs import assert_gone

pytestmark = pytest.mark.usefixtures("whole_runs")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, whole_runs):
    """The folders of seeds 0 and 1, which ran side by side, and what seed 0 printed."""
    folders = [tmp_path_factory.mktemp("run") for _ in range(2)]
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # they inherit this, as under nohup
    with runs.start(folders[0]) as first, runs.start(folders[1], "--seed", 1) as second:
        signal.signal(signal.SIGHUP, handler)
        first.reach(1)
        for process in (first.process, *workers(first.process.pid), *ranks(folders[0], "")):
            process.send_signal(signal.SIGHUP)
        assert (first.finish(), second.finish()) == (0, 0), first.output + second.output
    return *folders, first.output


def test_every_step_is_exact_and_learns_from_a_gradient(finished):
    before, *steps = lines(finished[0] / "metrics.jsonl")
    assert (before["step"], before["loss"]) == (0, None)
    assert [(m["step"], m["logprob_gap"], m["staleness"]) for m in steps] == [
        (n, 0.0, 0) for n in (1, 2, 3)
    ]
    assert ["eval_reward" in metrics for metrics in (before, *steps)] == [True, False, False, True]
    assert all(metrics["grad_norm"] > 0 for metrics in steps)
    assert steps[0]["kl"] == 0.0 < steps[1]["kl"]
    assert steps[-1]["reward"] > steps[0]["reward"]


def test_a_prompt_that_is_too_long_is_counted_and_reported(finished):
    assert (
        sum(metrics["skipped_prompts"] for metrics in lines(finished[0] / "metrics.jsonl")[1:]) >= 1
    )
    assert "warning: skipped 1 prompts of task.data with more than 58 tokens" in finished[2]


def test_the_episodes_are_in_a_fixed_order_with_logprobs_where_sampled(finished):
    episodes = lines(finished[0] / "episodes.jsonl")
    order = [(step, group, index) for step in (1, 2, 3) for group in range(3) for index in range(8)]
    assert [(e["step"], e["group"], e["episode"]) for e in episodes] == order
    for episode in episodes:
        assert episode["version"] == episode["step"] - 1
        assert len(episode["logprobs"]) == len(episode["tokens"])
        assert episode["logprobs"].count(None) == 24  # the prompt
        assert episode["rewards"] == {
            "share_of_letters": runs.share_of_letters(episode["completion"])
        }


def test_the_folder_holds_the_resolved_config_and_a_model_with_every_tensor_changed(
    finished, model_folder
):
    record = json.loads((finished[0] / "config.json").read_text())
    assert (record["format_version"], record["packages"]["torchstore"]) == (1, "0.1.2")
    assert record["config"]["kernels"] != "auto"
    assert sorted(log.stem for log in (finished[0] / "logs").iterdir()) == [
        "driver",
        "generator",
        "keeper",
        "reference",
        "trainer",
    ]
    trained = dict(AutoModelForCausalLM.from_pretrained(finished[0] / "model").named_parameters())
    original = load_file(model_folder("llama") / "model.safetensors")
    assert trained.keys() == original.keys()
    assert not any(torch.equal(trained[name], original[name]) for name in original)


def test_another_seed_gives_other_episodes_and_losses(finished):
    first, second = ([m["loss"] for m in lines(out / "metrics.jsonl")] for out in finished[:2])
    assert first != second
    first, second = (
        {str(e["tokens"]) for e in lines(out / "episodes.jsonl")} for out in finished[:2]
    )
    assert len(first & second) < len(first) / 2


def test_python_repeats_the_command_line_whatever_it_does_between_steps(
    finished, tmp_path, monkeypatch
):
    config, call, routes = replace(runs.letters(), out=tmp_path), RoleMesh.call_first, set()
    config.generator.draft_tokens = 3

    def noting_routes(mesh, endpoint, *arguments):
        if mesh.role.kind == "generator":
            assert len(arguments[0]) <= 8
            routes.update(
                (r.noise_key[1:3], mesh.role.name)
                for r in arguments[0].values()
                if not r.noise_key[1]
            )
        return call(mesh, endpoint, *arguments)

    monkeypatch.setattr(RoleMesh, "call_first", noting_routes)

    async def as_in_a_notebook():
        before = workers()
        with rlmesh.Experiment(config) as run:
            assert [r.state for r in run.scale("generator", 2).replicas] == ["serving"] * 2
            run._supervisor.loop.meshes.pools[
                "generator"
            ].router.capacity = 10  # so the third group has to wait
            started = [p for p in runs.without_fork_servers(workers()) if p not in before]
            assert [e.step for e in run.train(steps=1).evaluations] == [0]
            answers = [run.sample("Say 9", temperature=50).tokens for _ in range(2)]
            assert answers[0] != answers[1]
            assert run.evaluate().step == 1
            with pytest.raises(rlmesh.ConfigError, match="the prompt has 169 tokens"):
                run.sample("long " * 30)
            assert [metrics["step"] for metrics in run.train(steps=1).metrics] == [2]
            run.scale("generator", 1, wait=False)
            assert [metrics["step"] for metrics in run.train().metrics] == [3]
        assert len(started) >= 3
        assert_gone(started)
        with pytest.raises(rlmesh.RunError, match="closed"):
            run.evaluate()

    asyncio.run(as_in_a_notebook())
    groups, replicas = map(set, zip(*routes, strict=True))
    assert (len(routes), len(groups), len(replicas)) == (9, 9, 2)
    for name in ("episodes.jsonl", "model/model.safetensors"):
        assert (tmp_path / name).read_bytes() == (finished[0] / name).read_bytes()
    ours, theirs = (lines(out / "metrics.jsonl") for out in (tmp_path, finished[0]))
    assert [(m["loss"], m["grad_norm"]) for m in ours] == [
        (m["loss"], m["grad_norm"]) for m in theirs
    ]
    assert "eval_reward" in ours[1]
    assert 0 < max(line["draft_acceptance"] for line in ours[1:]) < 1


def test_without_torchstore_or_a_reference_step_1_is_the_same(
    finished, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(store, "is_installed", lambda: False)
    config, running = replace(runs.letters(), out=tmp_path, steps=2, profile_step=3), []
    config.algorithm.kl = 0
    config.generator.draft_tokens = 0

    def slow_to_draw(row):
        """As an image may be. The run has to answer meanwhile."""
        for run in running:
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), run._events.loop).result(30)
        return row["prompt"]

    config.task.prompt = slow_to_draw
    with rlmesh.Experiment(config) as run:
        running.append(run)
        assert [(m["logprob_gap"], m["kl"]) for m in run.train().metrics] == [(0.0, None)] * 2
    assert run.metrics[-1]["draft_acceptance"] is None
    printed = capsys.readouterr()
    assert "TorchStore is not installed" in printed.out
    assert "profile_step=3 is not among the steps to come" in printed.err
    assert not (tmp_path / "logs/reference.log").exists()
    assert lines(tmp_path / "episodes.jsonl")[:24] == lines(finished[0] / "episodes.jsonl")[:24]


def test_what_goes_wrong_in_a_step_changes_no_weight(tmp_path, model_folder, monkeypatch, capsys):
    config = replace(runs.letters(), out=tmp_path / "run")
    config.algorithm.resamples = 1
    silent = tmp_path / "silent"
    config.task.reward = lambda completion: None if silent.exists() else len(completion)
    with rlmesh.Experiment(config) as run:
        sample, score = RequestGroup.sample, ReferencePool.score

        async def one_logprob_off(request_group, request):
            answer = await sample(request_group, request)
            answer.logprobs.view("int32")[1] += request.noise_key[2:4] == (
                1,
                1,
            )  # draw 0 is skipped
            return answer

        with monkeypatch.context() as patch:
            run.evaluate()
            patch.setattr(RequestGroup, "sample", one_logprob_off)
            with pytest.raises(rlmesh.RunError, match="group 0, episode 1, position 25"):
                run.train(steps=1)

        async def not_a_number(*arguments):
            return [logprobs * float("nan") for logprobs in await score(*arguments)]

        with monkeypatch.context() as patch:
            patch.setattr(ReferencePool, "score", not_a_number)
            with pytest.raises(
                rlmesh.RunError, match=r"3 steps in a row .* gradient is not finite"
            ):
                run.train(steps=5)
        assert "step 1 makes no update: the gradient is not finite" in capsys.readouterr().err

        silent.touch()
        with pytest.raises(rlmesh.RunError, match="every episode was left out"):
            run.train(steps=5)
        run.change(reward=lambda: 1)
        with pytest.raises(rlmesh.RunError, match="every group was filtered out"):
            run.train(steps=5)
    assert [metrics["grad_norm"] for metrics in lines(run.out / "metrics.jsonl")] == [None] * 3
    trained, original = (
        load_file(f / "model.safetensors") for f in (run.out / "model", model_folder("llama"))
    )
    assert all(torch.equal(trained[name], original[name]) for name in original)


def test_a_step_reports_the_updates_that_it_made_and_a_resume_keeps_a_changed_rate(
    tmp_path, monkeypatch, capsys
):
    config = replace(runs.letters(), out=tmp_path / "run", steps=4)
    config.algorithm.minibatches = 3
    with rlmesh.Experiment(config) as run:
        forward_backward, optim_step, found, steps = (
            Policy.forward_backward,
            Policy.optim_step,
            [],
            [],
        )

        async def first_is_not_finite(policy, samples, inputs, *rest):
            if len(found) % 3 == 0:
                inputs["reference_logprobs"] = [
                    p * float("nan") for p in inputs["reference_logprobs"]
                ]
            found.append(await forward_backward(policy, samples, inputs, *rest))
            return found[-1]

        async def noted(policy, lr):
            steps.append(await optim_step(policy, lr))
            return steps[-1]

        monkeypatch.setattr(Policy, "forward_backward", first_is_not_finite)
        monkeypatch.setattr(Policy, "optim_step", noted)
        metrics = run.train(steps=3).metrics
        run.change(lr=0.003, reward=lambda completion: len(completion))
        shutil.copytree(run.out, tmp_path / "as a kill leaves it")
    assert [(line["updates"], line["skipped_updates"]) for line in metrics] == [(2, 1)] * 3
    assert metrics[0]["grad_norm"] == (steps[1].grad_norm + steps[2].grad_norm) / 2
    assert metrics[0]["loss"] == (found[1].loss + found[2].loss) / 2
    said = capsys.readouterr().err
    assert "step 3 skips 1 of its 3 updates" in said
    assert "no update" not in said

    with rlmesh.Experiment(replace(config, out=tmp_path / "as a kill leaves it")) as run:
        assert [(line["step"], line["lr"]) for line in run.train().metrics] == [(4, 0.003)]
    assert "Experiment.change set task.reward to ['lambda']" in capsys.readouterr().err
    assert config.trainer.lr == 1e-2


def test_a_run_interrupted_in_its_update_saves_the_step_that_it_records(
    finished, tmp_path, monkeypatch
):
    config = replace(runs.letters(), out=tmp_path)
    first = rlmesh.Experiment(config)
    with pytest.raises(rlmesh.ConfigError, match="in use by another run"):
        check_out(tmp_path)  # as another process would find it
    first.close()  # it trained nothing, so its folder can be used again

    run = rlmesh.Experiment(config)
    run.train(steps=2)
    meshes = run._supervisor.loop.meshes
    optim_step = meshes.trainer.optim_step

    async def interrupted(lr):
        stepped = await optim_step(lr)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.sleep(1)
        return stepped

    monkeypatch.setattr(meshes.trainer, "optim_step", interrupted)
    with pytest.raises(KeyboardInterrupt), run:
        run.train()
    for part in ("episodes", "model", "checkpoint"):
        assert result(tmp_path)[part] == result(finished[0])[part]


@pytest.mark.processes
def test_a_generator_that_drifts_stops_a_greedy_stale_run_without_a_kl_term(tmp_path):
    """Every log-prob and every advantage is 0 here, so only the logits can tell."""
    config = replace(runs.letters(), out=tmp_path)
    config.rollout.top_k, config.rollout.staleness, config.algorithm.kl = 1, 2, 0
    config.report.max_logged_episodes = 20
    with rlmesh.Experiment(config) as run:
        metrics = run.train(steps=5).metrics
        run._events.run(drift.start_drifting(run._supervisor.loop.meshes))
        with pytest.raises(rlmesh.RunError, match=r"disagree on weights version [3-6],.* logits"):
            run.train(steps=4)
    assert [line["staleness"] for line in metrics] == [0, 1, 2, 2, 2]
    assert all(line["checked_tokens"] > 0 == line["mismatched_tokens"] for line in metrics)
    logged = [(e["group"], e["episode"]) for e in lines(tmp_path / "episodes.jsonl")]
    assert logged[:32] == [(group, episode) for group in (0, 1) for episode in range(8)] * 2


@pytest.mark.processes
def test_between_hosts_only_changes_travel_but_to_a_new_generator_and_the_store_may_die(
    tmp_path, model_folder, capsys
):
    config = replace(runs.letters(), out=tmp_path / "run", profile_step=2)
    config.algorithm.kl, config.trainer.lr, config.device = 0, 1e-6, "cpu"
    config.rollout.staleness = config.rollout.rescore = 1
    whole = (model_folder("llama") / "model.safetensors").stat().st_size
    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "hosts.log").open("w"))
        config.cluster.launcher, config.cluster.workers = "workers", start_hosts(stack, 2, log)
        run = stack.enter_context(rlmesh.Experiment(config))
        assert max(line["sync_bytes"] for line in run.train(steps=3).metrics) < 0.15 * whole
        ranks(run.out, "generator")[0].kill()
        assert run.train(steps=1).metrics[0]["sync_bytes"] > 0.95 * whole
        ranks(run.out, "store")[0].kill()
        run.train(steps=2)
    assert [line["stale_logprob_gap"] for line in run.metrics[2:]] == [0.0] * 5
    said = capsys.readouterr()
    assert "restarting from the last saved step" in said.err

    assert said.out.count(str(run.out / "logs/trace-*.json.gz")) == 1
    for role in ("trainer", "generator"):
        with gzip.open(run.out / f"logs/trace-{role}-rank0.json.gz") as trace:
            names = {event["name"] for event in json.load(trace)["traceEvents"]}
        assert "aten::embedding" in names


@pytest.mark.processes
def test_a_run_ends_well_with_stuck_episodes_a_long_tmpdir_and_no_reader(tmp_path):
    (temporary := tmp_path / ("long" * 50)).mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    environment.pop("XDG_RUNTIME_DIR", None)
    command = [sys.executable, "-m", "tests.unruly_script", tmp_path / "run"]
    with (tmp_path / "errors").open("w") as errors:
        script = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment)
    try:
        assert script.stdout.readline() == b"prompt\n"
        script.stdout.close()
        assert script.wait(300) == 0, (tmp_path / "errors").read_text()
    finally:
        script.kill()
    episodes = lines(tmp_path / "run/episodes.jsonl")
    assert sorted(e["row"] for e in episodes if e["reward"] is not None) == [4, 4, 5, 5]
    assert "Traceback" not in (tmp_path / "errors").read_text()

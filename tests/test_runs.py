"""Whole runs on Monarch meshes, with vLLM's engine and TorchStore, on a GPU if there is one."""

import asyncio
import gzip
import json
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import rlmesh
from rlmesh.weights import store
from tests import runs
from tests.integration_tests import lines, start_hosts


@pytest.fixture(scope="module", autouse=True)
def _environment(model_folder):
    # A shell's background job ignores Ctrl-C, and so would every process that it starts.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_MODEL", str(model_folder("llama")))
        yield
    signal.signal(signal.SIGINT, handler)


def start(out, *flags):
    command = ["-m", "rlmesh.train", "--config", f"{runs.__file__}:letters", "--out", out, *flags]
    return subprocess.Popen(
        [sys.executable, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def workers(pid=None):
    """The live processes that a driver has started."""
    children = psutil.Process(pid).children(recursive=True)
    return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]


def assert_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert not [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The folders of seeds 0 and 1, which ran side by side, and what seed 0 printed."""
    folders = [tmp_path_factory.mktemp("run") for _ in range(2)]
    processes = [start(out, "--seed", str(seed)) for seed, out in enumerate(folders)]
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    return *folders, outputs[0]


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


def test_python_repeats_the_command_line_whatever_it_does_between_steps(finished, tmp_path):
    async def as_in_a_notebook():
        with rlmesh.Experiment(replace(runs.letters(), out=tmp_path)) as run:
            started = workers()
            assert [e.step for e in run.train(steps=1).evaluations] == [0]
            answers = [run.sample("Say 9", temperature=50).tokens for _ in range(2)]
            assert answers[0] != answers[1]
            assert run.evaluate().step == 1
            with pytest.raises(rlmesh.ConfigError, match="the prompt has 169 tokens"):
                run.sample("long " * 30)
            assert [metrics["step"] for metrics in run.train().metrics] == [2, 3]
        assert len(started) >= 3
        assert_gone(started)
        with pytest.raises(rlmesh.RunError, match="closed"):
            run.evaluate()

    asyncio.run(as_in_a_notebook())
    for name in ("episodes.jsonl", "model/model.safetensors"):
        assert (tmp_path / name).read_bytes() == (finished[0] / name).read_bytes()
    ours, theirs = (lines(out / "metrics.jsonl") for out in (tmp_path, finished[0]))
    assert [(m["loss"], m["grad_norm"]) for m in ours] == [
        (m["loss"], m["grad_norm"]) for m in theirs
    ]
    assert "eval_reward" in ours[1]


def test_without_torchstore_or_a_reference_step_1_is_the_same(
    finished, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(store, "is_installed", lambda: False)
    config = replace(runs.letters(), out=tmp_path, steps=2)
    config.algorithm.kl = 0
    with rlmesh.Experiment(config) as run:
        assert [(m["logprob_gap"], m["kl"]) for m in run.train().metrics] == [(0.0, None)] * 2
    assert "TorchStore is not installed" in capsys.readouterr().out
    assert not (tmp_path / "logs/reference.log").exists()
    assert lines(tmp_path / "episodes.jsonl")[:24] == lines(finished[0] / "episodes.jsonl")[:24]


def test_what_goes_wrong_in_a_step_changes_no_weight(tmp_path, model_folder, monkeypatch, capsys):
    config = replace(runs.letters(), out=tmp_path / "run")
    config.algorithm.resamples = 1
    silent = tmp_path / "silent"
    config.task.reward = lambda completion: None if silent.exists() else len(completion)
    with rlmesh.Experiment(config) as run:
        sample, score = run._meshes.sample, run._meshes.reference_logprobs

        async def one_logprob_off(request):
            result = await sample(request)
            result.logprobs.view("int32")[1] += request.noise_key[2:4] == (
                1,
                1,
            )  # draw 0 is skipped
            return result

        with monkeypatch.context() as patch:
            run.evaluate()
            patch.setattr(run._meshes, "sample", one_logprob_off)
            with pytest.raises(rlmesh.RunError, match="group 0, episode 1, position 25"):
                run.train(steps=1)

        async def not_a_number(*arguments):
            return [logprobs * float("nan") for logprobs in await score(*arguments)]

        with monkeypatch.context() as patch:
            patch.setattr(run._meshes, "reference_logprobs", not_a_number)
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


def test_a_run_interrupted_in_its_update_exports_the_step_that_it_records(
    finished, tmp_path, monkeypatch
):
    config = replace(runs.letters(), out=tmp_path)
    first = rlmesh.Experiment(config)
    with pytest.raises(rlmesh.ConfigError, match="in use by another run"):
        rlmesh.Experiment(config)
    first.close()  # it trained nothing, so its folder can be used again

    run = rlmesh.Experiment(config)
    run.train(steps=2)
    apply = run._meshes.apply

    async def interrupted(lr):
        await apply(lr)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.sleep(1)

    monkeypatch.setattr(run._meshes, "apply", interrupted)
    with pytest.raises(KeyboardInterrupt), run:
        run.train()
    for name in ("episodes.jsonl", "model/model.safetensors"):
        assert (tmp_path / name).read_bytes() == (finished[0] / name).read_bytes()


def test_between_hosts_only_changes_travel_until_a_generator_misses_some(
    tmp_path, model_folder, monkeypatch
):
    config = replace(runs.letters(), out=tmp_path / "run", profile_step=2)
    config.algorithm.kl, config.trainer.lr, config.device = 0, 1e-6, "cpu"
    whole = (model_folder("llama") / "model.safetensors").stat().st_size
    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "hosts.log").open("w"))
        config.cluster.launcher, config.cluster.workers = "workers", start_hosts(stack, 2, log)
        run = stack.enter_context(rlmesh.Experiment(config))
        generator = run._meshes._generators[0]
        call, losses = generator.call, [1]

        async def losing_one_fetch(endpoint, *arguments):
            is_lost = endpoint == "fetch" and losses and losses.pop()
            return [True] if is_lost else await call(endpoint, *arguments)

        monkeypatch.setattr(generator, "call", losing_one_fetch)
        metrics = run.train(steps=1).metrics
        catching_up = run._run(run._meshes.sync_weights(1))
        metrics += run.train(steps=2).metrics
    assert [line["logprob_gap"] for line in metrics] == [0.0] * 3
    assert max(line["sync_bytes"] for line in metrics) < 0.15 * whole < 0.95 * whole < catching_up

    for role in ("trainer", "generator"):
        with gzip.open(run.out / f"logs/trace-{role}-rank0.json.gz") as trace:
            assert "aten::linear" in {event["name"] for event in json.load(trace)["traceEvents"]}


def kill_the_generator(driver):
    [generator] = [
        w for w in workers(driver.pid) if Path(f"/proc/{w.pid}/fd/1").resolve().stem == "generator"
    ]
    generator.kill()


@pytest.mark.parametrize(
    ("disturb", "status", "message"),
    [
        (lambda driver: driver.send_signal(signal.SIGINT), 130, "interrupted"),
        (lambda driver: driver.kill(), -signal.SIGKILL, ""),
        (kill_the_generator, 1, "error: the generator's process died"),
    ],
    ids=["ctrl-c", "killed driver", "killed generator"],
)
def test_a_disturbed_run_says_why_and_leaves_nothing_behind(tmp_path, disturb, status, message):
    shared_before = set(Path("/dev/shm").iterdir())
    driver = start(tmp_path, "--steps", "100000", "--algorithm.kl", "0")
    try:
        assert any(line.startswith("step 2/") for line in driver.stdout)
        started = workers(driver.pid)
        disturb(driver)
        output = driver.communicate(timeout=120)[0]
    finally:
        driver.kill()
    assert driver.returncode == status, output
    assert message in output
    assert "Traceback" not in output
    assert_gone(started)
    assert set(Path("/dev/shm").iterdir()) <= shared_before
    assert (tmp_path / "model/model.safetensors").exists() == (status != -signal.SIGKILL)

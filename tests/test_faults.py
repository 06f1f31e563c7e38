"""Real processes are killed and stopped, and a run still ends with the bits of an unbroken one."""

import os
import pty
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import rlmesh
from scripts.driver import lines, ranks, result, workers
from tests import runs

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("whole_runs")]


def start(out, staleness, *flags):
    flags = ("--rollout.staleness", staleness, "--rollout.rescore", staleness, *flags)
    return runs.start(out, *flags, config="long_enough_to_hit")


def in_mid_step(run, step):
    run.reach(step)
    time.sleep(random.Random(step).uniform(0.01, 0.15))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, whole_runs):
    """By staleness, each with one replica."""
    folders = {staleness: tmp_path_factory.mktemp("unbroken") for staleness in (0, 2)}
    with start(folders[0], 0) as first, start(folders[2], 2) as second:
        assert (first.finish(), second.finish()) == (0, 0), first.output + second.output
    return folders


def test_each_step_trains_on_the_version_that_the_schedule_names(unbroken):
    versions = {(e["step"], e["version"]) for e in lines(unbroken[2] / "episodes.jsonl")}
    assert versions == {(step, max(step - 3, 0)) for step in range(1, 25)}
    _, first, *rest = lines(unbroken[2] / "metrics.jsonl")
    assert first["logprob_gap"] == 0.0
    assert [line["staleness"] for line in (first, *rest)] == [0, 1] + [2] * 22
    assert {(line["logprob_gap"], line["stale_logprob_gap"]) for line in rest} == {(None, 0.0)}
    # Were every ratio 1, a group's advantages would cancel, and leave the KL term alone.
    assert all(abs(line["loss"] - 0.01 * line["kl"]) > 1e-5 for line in rest[:5])
    # A batch is sampled while the steps before it are trained.
    assert rest[5]["generate_started"] < rest[3]["update_started"]
    assert [p.name for p in sorted((unbroken[2] / "checkpoints").iterdir())] == [
        "step-15",
        "step-20",
        "step-24",
    ]


@pytest.mark.parametrize(("staleness", "step", "replicas"), [(0, 12, 2), (2, 10, 3)])
def test_a_killed_run_leaves_nothing_behind_and_resumes_exactly(
    unbroken, tmp_path, staleness, step, replicas
):
    """At step 10 a checkpoint is being written, and the rows are exactly at an epoch's end."""
    with start(tmp_path, staleness) as run:
        in_mid_step(run, step)
        started = workers(run.process.pid) + ranks(tmp_path, "")
        shared = {m.path for p in started for m in p.memory_maps() if m.path.startswith("/dev/shm")}
    runs.assert_gone(started)
    assert not [file for file in shared if Path(file).exists()]
    with start(tmp_path, staleness, "--generator.replicas", replicas) as run:
        assert run.finish() == 0, run.output
    assert f"generator.replicas={replicas} (was 1)" in run.output
    assert "step 1/" not in run.output
    assert result(tmp_path) == result(unbroken[staleness])


def test_every_role_may_die_or_hang(unbroken, tmp_path):
    with start(tmp_path, 2, "--generator.replicas", 2) as run:
        in_mid_step(run, 2)
        ranks(tmp_path, "generator0")[0].kill()
        run.until(lambda: "the generator0 died" in run.output)
        in_mid_step(run, run.step + 4)  # on the other replica, as this one takes seconds to start
        [frozen] = ranks(tmp_path, "generator1")
        frozen.send_signal(signal.SIGSTOP)
        run.until(lambda: "the generator1 was silent" in run.output)
        in_mid_step(run, run.step + 3)
        ranks(tmp_path, "reference")[0].kill()
        run.until(lambda: "the reference died" in run.output)
        assert "restarting" not in run.output
        in_mid_step(run, max(run.step + 3, 16))  # whose evaluation is then to be made again
        ranks(tmp_path, "trainer")[0].kill()
        assert run.finish() == 0, run.output
    assert "the trainer died" in run.output
    assert "Traceback" not in run.output
    assert run.output.count("step 1/") == 1
    runs.assert_gone([frozen])
    assert result(tmp_path) == result(unbroken[2])


@pytest.mark.usefixtures("own_fork_server")
def test_one_rank_of_the_only_generator_may_die_and_sigterm_saves_the_step(unbroken, tmp_path):
    with start(tmp_path, 0, "--generator.tp", 2) as run:
        in_mid_step(run, 2)
        ranks(tmp_path, "generator")[-1].kill()
        in_mid_step(run, 6)
        started = workers(run.process.pid)
        for process in (run.process, *started):  # as a scheduler does
            process.terminate()
        assert run.finish() == 130, run.output
    runs.assert_gone(started)
    assert "the generator died" in run.output
    assert "Traceback" not in run.output
    assert (tmp_path / f"checkpoints/step-{run.step}").exists()
    ours = result(tmp_path)
    theirs = result(unbroken[0])
    assert ours["model"]
    assert ours["episodes"] == theirs["episodes"][: 24 * run.step]


def test_a_terminal_that_closes_saves_the_step(tmp_path):
    screen, terminal = pty.openpty()
    config = f"{runs.__file__}:long_enough_to_hit"
    flags = ["--config", config, "--out", tmp_path, "--algorithm.kl", "0", "--steps", "1000"]
    with_hangups = ["env", "--default-signal=HUP"]  # pytest itself may be under nohup
    process = subprocess.Popen(
        [*with_hangups, "setsid", "--ctty", sys.executable, "-m", "rlmesh.train", *flags],
        stdin=terminal, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"},
    )  # fmt: skip
    os.close(terminal)
    try:
        written = b""
        while b"step 2/1000" not in written:
            written += os.read(screen, 4096)
        started = workers(process.pid) + ranks(tmp_path, "")
        os.close(screen)  # from here on, every write fails
        os.killpg(process.pid, signal.SIGHUP)  # as a shell passes it on to its job
        assert process.wait(120) == 130
    finally:
        process.kill()
    runs.assert_gone(started)
    step = lines(tmp_path / "metrics.jsonl")[-1]["step"]
    assert step >= 2
    assert (tmp_path / f"checkpoints/step-{step}").exists()
    assert int((tmp_path / "model/step.txt").read_text()) == step


@pytest.mark.usefixtures("own_fork_server")
def test_a_second_ctrl_c_does_not_wait_for_the_checkpoint(tmp_path):
    with start(tmp_path, 0, "--algorithm.kl", 0, "--faults.silence-s", 1000) as run:
        run.reach(2)
        started = workers(run.process.pid)
        [trainer] = ranks(tmp_path, "trainer")
        trainer.send_signal(signal.SIGSTOP)  # so the first could never finish
        run.process.send_signal(signal.SIGINT)
        time.sleep(1)
        assert run.process.poll() is None
        run.process.send_signal(signal.SIGINT)
        assert run.process.wait(20) == 130
    runs.assert_gone(started)


def test_a_run_gives_up_with_the_first_cause_and_says_when_memory_runs_out(tmp_path):
    trouble = tmp_path / "trouble"

    def loss(tokens):
        def strike(gradient):
            kind = trouble.read_text()
            if not kind.isdigit():
                trouble.write_text(f"{kind} again")
                raise ValueError(kind)
            trouble.write_text(str(int(kind) - 1 or "none"))
            if kind == "1":
                torch.empty(1 << 50, device=gradient.device)

        if trouble.exists():
            tokens.trainer_logprobs.register_hook(strike)
        return -tokens.trainer_logprobs * tokens.advantages

    config = replace(runs.letters(), out=tmp_path / "run")
    config.algorithm.kl = 0
    config.algorithm.loss = loss
    config.algorithm.minibatches = 2
    config.faults.retries = 1
    config.rollout.staleness = 3
    config.trainer.lr = 1e-3
    with rlmesh.Experiment(config) as run:
        assert [line["staleness"] for line in run.train(steps=1).metrics] == [0]
        assert [line["staleness"] for line in run.train(steps=5).metrics] == [1, 2, 3, 3, 3]
        assert all(0 < line["clipped"] < 0.5 for line in run.metrics[2:])  # in second updates only
        trouble.write_text("bad luck")
        with pytest.raises(rlmesh.RunError, match=r"bad luck \(.* first of 2 faults .*retries=1$"):
            run.train(steps=1)
        trouble.write_text("5")  # backward passes, of which the last finds no memory
        with pytest.raises(
            rlmesh.RunError, match=r"trainer ran out of memory; lower trainer\.micro"
        ):
            run.train(steps=5)
    assert [line["step"] for line in lines(run.out / "metrics.jsonl")] == list(range(9))
    assert (run.out / "checkpoints/step-8").exists()

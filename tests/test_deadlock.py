"""Ranks that wait for each other are found and replaced, and ranks that are only slow are not."""

import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rlmesh
from rlmesh.mesh.progress import RankProgress
from scripts.driver import result
from tests import runs

DEADLOCK_S = 2


@contextmanager
def followed(work, on_cpu):
    """Yield the progress of a thread that calls `work(module, is_over)` inside an update."""
    progress, module = RankProgress(), torch.nn.Identity()
    has_begun, is_over = threading.Event(), threading.Event()

    def run():
        progress.follow([module], on_cpu)
        with progress.in_update():
            has_begun.set()
            work(module, is_over)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run)
        has_begun.wait()
        try:
            time.sleep(0.1)
            progress.report()
            yield progress
        finally:
            is_over.set()
        running.result()
        assert not progress.report().is_in_update  # while the thread, like an actor's, still lives


def wait(module, is_over):
    is_over.wait()


def spin(module, is_over):
    """One line that keeps a core busy, as a wait for a GPU does, or a CPU's long kernel."""
    while not (hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000) and is_over.is_set()):
        pass


def call_module(module, is_over):
    while not is_over.wait(0.01):
        module(None)


def compile_kernel(module, is_over):
    exec("is_over.wait()", {"__name__": "triton.compiler.compiler", "is_over": is_over})


@pytest.mark.parametrize(
    ("work", "on_cpu", "advances"),
    [
        (wait, True, False),
        (wait, False, False),
        (spin, True, True),
        (spin, False, False),
        (call_module, False, True),
        (compile_kernel, False, True),
    ],
)
def test_what_counts_as_progress(work, on_cpu, advances):
    with followed(work, on_cpu) as progress:
        time.sleep(0.5)
        report = progress.report()
    assert (report.is_in_update, report.has_advanced) == (True, advances)
    assert advances or f"in {work.__name__}" in report.stack


def test_a_thread_that_has_moved_to_another_line_has_advanced():
    goes_on = threading.Event()

    def wait_twice(module, is_over):
        goes_on.wait(5)
        is_over.wait()

    with followed(wait_twice, on_cpu=False) as progress:
        assert not progress.report().has_advanced
        goes_on.set()
        time.sleep(0.5)
        assert [progress.report().has_advanced for _ in range(2)] == [True, False]


def loss_with_trouble(folder):
    """Return SFT's loss, which on rank 1 first does what a file in `folder` names, once."""

    def loss(tokens):
        slow, deadlock = Path(folder, "slow"), Path(folder, "deadlock")
        if dist.is_initialized() and dist.get_rank() == 1:
            if slow.exists():
                slow.unlink()
                end_s = time.monotonic() + 3 * DEADLOCK_S
                while time.monotonic() < end_s:
                    hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000)
            if deadlock.exists():
                deadlock.unlink()
                dist.barrier()  # while rank 0 waits in its backward pass
        return -tokens.trainer_logprobs

    return loss


@pytest.mark.processes
@pytest.mark.usefixtures("whole_runs")
def test_a_deadlock_costs_a_restart_and_no_bit_and_a_slow_rank_costs_neither(tmp_path, capsys):
    def config(name):
        config = runs.sft()
        config.out, config.steps, config.checkpoint_every = tmp_path / name, 4, 2
        config.task.eval_data, config.eval.every = None, 0
        config.algorithm.loss = loss_with_trouble(os.fspath(tmp_path))
        config.faults.deadlock_s = DEADLOCK_S
        config.faults.silence_s = 30
        return config

    with rlmesh.Experiment(config("unbroken")) as run:
        run.train(steps=1)
        time.sleep(1.5 * DEADLOCK_S)  # nor is an idle trainer deadlocked
        (tmp_path / "slow").touch()
        assert run.train().metrics[0]["update_seconds"] > 3 * DEADLOCK_S
    assert "restarting" not in capsys.readouterr().err

    with rlmesh.Experiment(config("stuck")) as run:
        run.train(steps=2)
        (tmp_path / "deadlock").touch()
        run.train()
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "restarting" in line]
    assert "trainer's ranks are deadlocked" in warning
    assert "faults.deadlock_s=2" in warning
    log = (tmp_path / "stuck/logs/trainer.log").read_text()
    assert "in backward" in log.partition("Rank 0")[2].partition("Rank 1")[0]
    assert "in barrier" in log.partition("Rank 1")[2]
    assert result(tmp_path / "stuck") == result(tmp_path / "unbroken")

"""A run loses its trainer, its devices or its hosts, or is resized, and keeps one rank's bits."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

import rlmesh
from rlmesh import scale
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.run.saver import Saver
from scripts.driver import lines, ranks, workers
from tests import runs
from tests.waiting import wait_until

pytestmark = pytest.mark.usefixtures("whole_runs")


def changes(out, pool="trainer"):
    events = lines(out / "scaling.jsonl")
    return [(e["from"], e["to"], e["reason"]) for e in events if e["pool"] == pool]


@pytest.mark.processes
def test_a_new_trainer_finds_the_generators_running_and_loses_at_most_a_step(tmp_path):
    out = tmp_path / "run"
    flags = ["--trainer.dp", 2, "--generator.tp", 2, "--checkpoint-every", 1000]
    with runs.start(out, *flags, config="endless") as run:
        run.reach(1)
        assert scale.main([str(out), "generator", "2"]) == 0
        others = {*ranks(out, "generator"), *ranks(out, "reference")}
        for signal_number in (signal.SIGKILL, signal.SIGSTOP):
            run.reach(run.step + 5)
            ranks(out, "trainer")[-1].send_signal(signal_number)
        run.reach(run.step + 5)
        assert {*ranks(out, "generator"), *ranks(out, "reference")} == others
        assert len(others) == 5

        ranks(out, "keeper")[0].kill()  # which costs only the copies
        run.reach(run.step + 3)
        runs.end(run)
    assert run.output.count("restarting") == 2
    assert changes(out, "generator") == [(1, 2, "by hand")]
    repeats = Counter(re.findall(r"^step (\d+)/", run.output, re.MULTILINE))
    assert repeats.total() - len(repeats) <= 2
    runs.assert_like_one_rank(out)


@pytest.mark.processes
def test_a_fault_between_a_steps_copy_and_its_checkpoint_adds_no_step(tmp_path, monkeypatch):
    config = replace(runs.endless(), out=tmp_path / "run", steps=4, checkpoint_every=4)
    begin_checkpoint = Saver.begin_checkpoint

    async def killed_instead(saver):
        monkeypatch.setattr(Saver, "begin_checkpoint", begin_checkpoint)
        await saver._copying
        ranks(tmp_path / "run", "trainer")[0].kill()
        await asyncio.sleep(1000)

    monkeypatch.setattr(Saver, "begin_checkpoint", killed_instead)
    with rlmesh.Experiment(config) as run:
        wait_until(lambda: run._supervisor.saver._state_copy.is_ready, 100)
        training = run.train()
    assert [line["step"] for line in training.metrics] == [1, 2, 3, 4]
    assert [evaluation.step for evaluation in training.evaluations] == [0, 4]


@pytest.mark.processes
def test_the_trainer_is_resized_by_hand(tmp_path, monkeypatch, capsys):
    config = replace(runs.endless(), out=tmp_path / "run", checkpoint_every=0)
    start = RoleMesh.start

    async def without_memory_for_four(mesh, *arguments):
        if mesh.role.sharding.dp == 4:
            raise rlmesh.RunError("the trainer ran out of memory")
        await start(mesh, *arguments)

    monkeypatch.setattr(RoleMesh, "start", without_memory_for_four)
    with rlmesh.Experiment(config) as run:
        generators = ranks(run.out, "generator")
        run.scale("trainer", 2)
        run.train(steps=2)
        status = run.scale("trainer", 3)
        assert (status.target, len(status.replicas), len(ranks(run.out, "trainer"))) == (3, 3, 3)
        run.train(steps=1)
        for size in (200, 10**12):
            with pytest.raises(rlmesh.RunError, match=r"trainer stays at 3: .*memory"):
                run.scale("trainer", size)
        with pytest.raises(rlmesh.RunError, match="stays at 3: the trainer ran out of memory"):
            run.scale("trainer", 4)
        assert scale.main([str(run.out), "trainer", "0"]) == 2
        assert scale.main([str(run.out), "trainer", "1", "--no-wait"]) == 0
        assert "trainer: target 1" in capsys.readouterr().out
        assert len(run.scale("trainer", 1).replicas) == 1
        run.train(steps=2)
        assert scale.main([str(run.out), "trainer", "2"]) == 0
        assert [pool.name for pool in run.pools()] == ["generator"]
        assert ranks(run.out, "generator") == generators
    assert (run.out / "checkpoints/step-5").exists()
    assert "trainer.1        serving" in capsys.readouterr().out
    refused = [(3, 3, f"cannot have {size}") for size in (200, 10**12, 4)]
    assert [(a, b, reason.partition(":")[0]) for a, b, reason in changes(run.out)] == [
        (1, 2, "by hand"),
        (2, 3, "by hand"),
        *refused,
        (3, 1, "by hand"),
        (1, 2, "by hand"),
    ]
    runs.assert_like_one_rank(run.out)


@pytest.mark.processes
def test_a_run_that_is_ended_while_a_new_trainer_starts_leaves_quietly(tmp_path):
    out = tmp_path / "run"
    with runs.start(out, config="endless") as run:
        run.reach(1)
        assert scale.main([str(out), "trainer", "4", "--no-wait"]) == 0
        run.until(lambda: len(ranks(out, "trainer")) > 1)
        runs.end(run)
    assert "but the trainer is not up" in run.output
    assert "Traceback" not in run.output


class Host:
    """A worker on a Unix socket. While the file `broken` exists, none of its processes starts."""

    def __init__(self, stack):
        self.stack = stack
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())
        self.address = f"ipc://{self.folder}/worker"
        self.broken = Path(self.folder, "broken")
        failing = f"import os\nif os.path.exists('{self.broken}'): os._exit(1)\n"
        Path(self.folder, "sitecustomize.py").write_text(failing)
        self.start()

    def start(self):
        path = os.pathsep.join([self.folder, os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, "-m", "rlmesh.worker", self.address]
        self.worker = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path})
        self.stack.enter_context(self.worker)
        self.stack.callback(self.worker.kill)


def start_on(hosts, out, *flags):
    addresses = [host.address for host in hosts]
    cluster = ["--device", "cpu", "--cluster.launcher", "workers", "--cluster.workers", *addresses]
    return runs.start(out, *flags, *cluster, config="endless")


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_run_takes_a_spare_then_shrinks_and_grows_again(tmp_path):
    out = tmp_path / "run"
    with ExitStack() as stack:
        hosts = [Host(stack) for _ in range(3)]
        run = stack.enter_context(start_on(hosts, out, "--trainer.dp", 2, "--algorithm.kl", 0))
        run.reach(3)
        hosts[0].worker.kill()
        run.until(lambda: f"at {hosts[0].address}, does not answer" in run.output)
        run.reach(run.step + 3)
        assert not (out / "scaling.jsonl").exists()
        hosts[2].worker.kill()
        run.until(lambda: "trainer: 2 -> 1" in run.output)
        run.reach(run.step + 3)
        assert scale.main([str(out), "trainer", "3"]) == 1
        hosts[0].start()
        run.until(lambda: "trainer: 1 -> 2" in run.output)
        run.reach(run.step + 3)
        runs.end(run)
    assert changes(out) == [
        (2, 1, "a host is lost"),
        (1, 1, "cannot have 3: hosts or devices are lost, and 3 replicas would shrink to 1"),
        (1, 2, "a host has returned"),
    ]
    runs.assert_like_one_rank(out, "--algorithm.kl", 0)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_device_that_fails_is_left_out_until_mended_and_without_hosts_the_run_stops(tmp_path):
    out = tmp_path / "run"
    flags = ["--algorithm.kl", 0, "--faults.retries", 1, "--faults.host-wait-s", 1]
    with ExitStack() as stack:
        hosts = [Host(stack) for _ in range(2)]
        run = stack.enter_context(start_on(hosts, out, *flags))
        run.reach(3)
        hosts[1].broken.touch()
        ranks(out, "generator")[0].kill()
        run.until(lambda: "host 1 CPU is left out" in run.output)
        run.reach(run.step + 3)
        hosts[1].worker.kill()
        time.sleep(12)  # for two of the run's looks at it
        hosts[1].broken.unlink()
        hosts[1].start()
        run.until(lambda: "On 2 x CPU" in run.output.partition("is left out")[2])
        run.reach(run.step + 1)
        started = [process for host in hosts for process in workers(host.worker.pid)]
        for host in hosts:
            host.worker.kill()
        assert run.finish() == 1, run.output
    runs.assert_gone(started)
    assert "the run cannot go on with what is left: no host answers" in run.output
    assert "Traceback" not in run.output

"""Runs and the doctor, on hosts that each find their own name at 127.0.1.1."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from scripts.driver import lines, result
from scripts.namespaces import INTERFACE, ISOLATED, network
from scripts.random_models import SMALL_QWEN3, save_model
from tests import runs
from tests.clusters.workers import address_of, cluster_flags, start_worker

pytestmark = pytest.mark.cluster

LETTERS = f"{Path(__file__).parents[1] / 'runs.py'}:letters"


def start(program, driver_host, hosts, model, *flags):
    command = [sys.executable, "-m", program, "--config", LETTERS, "--algorithm.kl", 0, *flags]
    return subprocess.Popen(
        driver_host.command(*command, *cluster_flags(hosts)),
        env=os.environ | {"TEST_MODEL": str(model)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process, status):
    output = process.communicate()[0]
    assert process.returncode == status, output
    return output


PROBE = """
import asyncio, json, pathlib, sys, rlmesh
from rlmesh.mesh.hosts import open_cluster
from rlmesh.mesh.processes import Processes
from tests.test_fork_server import Probe

async def main(logs, *addresses):
    config = rlmesh.Config(model="")
    config.cluster.launcher, config.cluster.workers = "workers", addresses
    config.cluster.env = {"ANSWER": 42}
    async with open_cluster(config, pathlib.Path(logs)) as cluster:
        ranks = Processes("probe", [0, 1], cluster, False, "")
        ask = lambda _: ["dict(os.environ)"]
        print(json.dumps(await ranks.call(ranks.spawn(Probe), lambda a: a.evaluate, ask)))
        await ranks.stop()

asyncio.run(main(*sys.argv[1:]))
"""


def test_ranks_get_the_drivers_variables_their_interface_and_a_cache_of_their_own(tmp_path):
    with network(tmp_path, "login", "node1", "node2") as (login, *hosts):
        for host in hosts:
            start_worker(host, "env", "-u", "TRITON_CACHE_DIR")
        driver = ["env", "NCCL_ALGO=Ring", sys.executable, "-c", PROBE, tmp_path]
        output = subprocess.check_output(login.command(*driver, *map(address_of, hosts)))
    first, second = json.loads(output.splitlines()[-1])
    expected = {"NCCL_ALGO": "Ring", "ANSWER": "42", "GLOO_SOCKET_IFNAME": INTERFACE}
    assert first.items() & second.items() >= expected.items()
    assert first["TRITON_CACHE_DIR"] != second["TRITON_CACHE_DIR"]


def test_a_run_waits_for_a_late_worker_and_needs_no_setting(tmp_path, model_folder):
    flags = ["--out", tmp_path / "run", "--steps", 2, "--trainer.dp", 2]
    with network(tmp_path, "node1", "node2") as hosts:
        start_worker(hosts[0])
        driver = start("rlmesh.train", hosts[0], hosts, model_folder("llama"), *flags)
        waiting = f"Waiting for the workers at {address_of(hosts[1])}"
        assert any(waiting in line for line in driver.stdout)
        start_worker(hosts[1])
        output_of(driver, 0)
    assert [line["logprob_gap"] for line in lines(tmp_path / "run/metrics.jsonl")[1:]] == [0.0] * 2


def test_a_host_with_two_replicas_receives_the_weights_once(tmp_path):
    """With a learning rate of 0, all that is sent after the first weights is an empty delta."""
    model = save_model(tmp_path / "model", SMALL_QWEN3 | {"intermediate_size": 16_384})
    flags = ["--out", tmp_path / "run", "--steps", 1, "--trainer.lr", 0, "--generator.replicas", 3]
    with network(tmp_path, "node1", "node2") as hosts:
        for host in hosts:
            start_worker(host)
        output = output_of(start("rlmesh.train", hosts[0], hosts, model, *flags), 0)
        received = hosts[1].bytes_received()
    assert re.findall(r"(\w+): tp=1 on host 1", output) == ["generator0", "generator2"]
    assert 1 < received / (model / "model.safetensors").stat().st_size < 1.15
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["logprob_gap"] == 0.0


@pytest.mark.timeout(1500)
@pytest.mark.usefixtures("whole_runs")
def test_a_run_outlives_a_killed_host_and_a_cut_link_with_the_bits_of_one_rank(
    tmp_path, monkeypatch
):
    out = tmp_path / "run"
    brake = tmp_path / "brake"
    monkeypatch.setenv("TEST_BRAKE", str(brake))
    layout = ["--trainer.dp", 3, "--generator.replicas", 2]
    settings = ["--algorithm.kl", 0]
    with network(tmp_path, "login", "node1", "node2", "node3") as (login, *hosts):
        for host in hosts:
            start_worker(host, *ISOLATED)
        flags = [*layout, *settings, *cluster_flags(hosts)]
        with runs.start(out, *flags, config="braked", prefix=login.command()) as run:
            run.reach(9)
            brake.touch()
            hosts[0].kill()  # the trainer's
            run.until(lambda: "trainer: 3 -> 2" in run.output)
            run.reach(run.step + 3)
            hosts[2].set_link(is_up=False)
            time.sleep(60)
            hosts[2].set_link(is_up=True)
            run.until(lambda: "trainer: 1 -> 2" in run.output)
            start_worker(hosts[0], *ISOLATED)
            run.until(lambda: "trainer: 2 -> 3" in run.output)
            brake.unlink()
            assert run.finish() == 0, run.output
    assert "Traceback" not in run.output
    with runs.start(tmp_path / "alone", *settings, config="braked") as alone:
        assert alone.finish() == 0, alone.output
    assert result(out) == result(alone.out)


@pytest.mark.timeout(1500)
@pytest.mark.usefixtures("whole_runs")
def test_a_host_that_returns_and_reaches_only_the_driver_stops_nothing(tmp_path):
    with network(tmp_path, "login", "node1", "node2") as (login, *hosts):
        for host in hosts:
            start_worker(host, *ISOLATED)
        flags = ["--algorithm.kl", 0, *cluster_flags(hosts)]
        with runs.start(tmp_path / "run", *flags, config="endless", prefix=login.command()) as run:
            run.reach(1)
            hosts[1].kill()
            run.until(lambda: "On 1 x CPU" in run.output)
            hosts[1].block(hosts[0])
            start_worker(hosts[1], *ISOLATED)
            run.until(lambda: f"{address_of(hosts[1])} is left out" in run.output)
            run.reach(run.step + 3)
            runs.end(run)
    assert run.output.count("On 2 x CPU") == 1


def test_the_doctor_passes_sound_hosts_and_names_one_with_faults(tmp_path):
    model = save_model(tmp_path / "shared/model", SMALL_QWEN3)
    (tmp_path / "packages/vllm-0.1.dist-info").mkdir(parents=True)
    (tmp_path / "packages/vllm-0.1.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.1\n")
    path = os.pathsep.join([str(tmp_path / "packages"), *sys.path[:1], os.getenv("PYTHONPATH", "")])
    unshared = 'mount -t tmpfs none "$0" && exec "$@"'
    flags = ["--out", tmp_path / "shared/run", "--cluster.interface", INTERFACE]
    with network(tmp_path, "login", "node1", "node2", "node3") as (login, *hosts):
        start_worker(hosts[0])
        start_worker(hosts[1])
        start_worker(hosts[2], "sh", "-c", unshared, model.parent, "env", f"PYTHONPATH={path}")

        output = output_of(start("rlmesh.doctor", login, hosts[:2], model, *flags), 0)
        assert "All-reduce of 2 ranks over gloo" in output
        assert "Weights from host 0 (node1) to host 1 (node2) over tcp" in output
        assert list(model.parent.iterdir()) == [model]

        output = output_of(start("rlmesh.doctor", login, hosts, model, *flags), 1)
    faults = output.partition("not ready")[2]
    assert f"host 2 (node3): it does not share the folder {model.parent}" in faults
    assert "host 2 (node3): vllm is 0.1, and the driver's is" in faults
    assert f"host 2 (node3): {model / 'chat_template.jinja'} cannot be read" in faults
    assert "node1" not in faults
    assert "node2" not in faults

"""Runs on hosts that each find their own name at 127.0.1.1."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.driver import lines
from tests.clusters.network import network

pytestmark = pytest.mark.cluster

PORT = 26600
LETTERS = f"{Path(__file__).parents[1] / 'runs.py'}:letters"


def start_worker(host):
    command = host.command(sys.executable, "-m", "rlmesh.worker", f"tcp://{host.name}:{PORT}")
    return subprocess.Popen(command)


def cluster_flags(hosts):
    addresses = [f"tcp://{host.name}:{PORT}" for host in hosts]
    return ["--device", "cpu", "--cluster.launcher", "workers", "--cluster.workers", *addresses]


def read_until(process, text):
    assert any(text in line for line in process.stdout), f"it ended without {text!r}"


def test_a_run_waits_for_a_late_worker_and_needs_no_setting(tmp_path, model_folder):
    environment = os.environ | {"TEST_MODEL": str(model_folder("llama"))}
    with network(tmp_path, "node1", "node2") as hosts:
        command = [
            sys.executable,
            "-m",
            "rlmesh.train",
            "--config",
            LETTERS,
            "--out",
            tmp_path / "run",
        ]
        command += ["--steps", 2, "--algorithm.kl", 0, "--trainer.dp", 2, *cluster_flags(hosts)]
        start_worker(hosts[0])
        driver = subprocess.Popen(
            hosts[0].command(*command), env=environment, stdout=subprocess.PIPE, text=True
        )
        read_until(driver, f"Waiting for the workers at tcp://node2:{PORT}")
        start_worker(hosts[1])
        read_until(driver, "step 2")
        assert driver.wait(120) == 0
    assert [line["logprob_gap"] for line in lines(tmp_path / "run/metrics.jsonl")[1:]] == [0.0] * 2

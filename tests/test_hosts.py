"""Reaching hosts, and what their processes get. tests/clusters has the tests on several hosts."""

import asyncio
import errno
import fcntl
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import rlmesh
from rlmesh.config.schema import ClusterConfig
from rlmesh.mesh import hosts, network
from rlmesh.mesh.attach import attach
from rlmesh.mesh.probes import Device
from rlmesh.mesh.rendezvous import Rendezvous
from rlmesh.placement.hardware import GIB
from rlmesh.run import host_checks
from rlmesh.store.eval_folder import EvalFolder
from rlmesh.store.folder import check_out
from tests import runs
from tests.waiting import wait_until


def test_ranks_get_the_drivers_nccl_variables_under_the_clusters_own_settings(monkeypatch):
    for name in ("NCCL_ALGO", "NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "SOMETHING_ELSE"):
        monkeypatch.setenv(name, "driver")
    cluster = ClusterConfig(launcher="slurm", interface="ib0", env={"NCCL_DEBUG": "INFO", "N": 1})
    variables = hosts._process_environment(rlmesh.Config(model="", cluster=cluster))
    assert variables.items() >= {
        ("NCCL_ALGO", "driver"),
        ("NCCL_DEBUG", "INFO"),
        ("N", "1"),
        ("NCCL_SOCKET_IFNAME", "=ib0"),
        ("GLOO_SOCKET_IFNAME", "ib0"),
    }
    assert "SOMETHING_ELSE" not in variables


def test_only_the_worker_that_never_listens_is_named():
    with network.listen(network.LOOPBACK) as listening, socket.socket() as silent:
        silent.bind((network.LOOPBACK, 0))
        up, down = (network.tcp_address(*one.getsockname()) for one in (listening, silent))
        with pytest.raises(rlmesh.RunError, match=f"cannot reach a worker at {down}, after"):
            asyncio.run(attach([up, down], timeout_s=0))


def test_a_worker_at_a_port_that_is_taken_says_so():
    with network.listen(network.LOOPBACK) as taken:
        address = f"tcp://0.0.0.0:{taken.getsockname()[1]}"
        with pytest.raises(rlmesh.ConfigError, match=f"cannot listen at {address}: .*in use"):
            network.reachable_address(address)


def test_the_workers_command_names_a_port_that_is_taken_without_a_traceback():
    with network.listen(network.LOOPBACK) as taken:
        address = network.tcp_address(*taken.getsockname())
        command = [sys.executable, "-m", "rlmesh.worker", address]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 2
    assert f"cannot listen at {address}" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_worker_listens_again_after_a_crash_and_leaves_nothing_behind(ending):
    with network.listen(network.LOOPBACK) as free:
        host, port = free.getsockname()

    def listener():
        with socket.socket() as probe:
            return probe.connect_ex((host, port)) == 0 and worker.children()

    command = [sys.executable, "-m", "rlmesh.worker", network.tcp_address(host, port)]
    with psutil.Popen(command) as worker:
        try:
            [first] = wait_until(listener)
            first.kill()
            wait_until(lambda: not first.is_running())
            [second] = wait_until(listener)
        finally:
            worker.send_signal(ending)
    assert second != first
    runs.assert_gone([second])


def test_only_a_socket_at_which_nothing_listens_is_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with socket.socket(socket.AF_UNIX) as dead, socket.socket(socket.AF_UNIX) as live:
        dead.bind("dead")
        live.bind("live")
        live.listen()
        for name in ("dead", "live", "file", "absent"):
            network.remove_dead_socket(f"ipc:///proc/self/cwd/{name}")  # a socket's path is short
    assert {"dead", "live", "file"} & {path.name for path in tmp_path.iterdir()} == {"live", "file"}


@pytest.mark.parametrize(
    ("workers", "message"),
    [
        (("tcp://[::1:26600",), "a worker's address is tcp://HOST:PORT"),
        (("ipc:///a", "ipc:///b", "ipc:///a"), "repeats ipc:///a"),
    ],
)
def test_a_bad_list_of_workers_is_refused(workers, message):
    cluster = ClusterConfig(launcher="workers", workers=workers, gpu="H100")
    with pytest.raises(rlmesh.ConfigError, match=message):
        hosts.check_cluster(cluster, len(workers))


def test_the_doctor_names_a_gpu_that_has_too_little_memory_for_the_plan():
    devices = [Device("H100", 79 * GIB), Device("H100", 30 * GIB), Device("CPU", None)]
    with pytest.raises(rlmesh.RunError, match=r"run:\n  b: 70.0 GiB are planned, but .*30.0.*$"):
        host_checks._check_memory(["a", "b", "c"], devices, [70 * GIB] * 3)
    host_checks._check_memory(["a", "b", "c"], devices, [79 * GIB, 0, GIB])


def test_a_rank_on_a_host_without_the_interface_names_those_that_it_has(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    with pytest.raises(
        rlmesh.RunError, match=r"no interface 'nowhere0'; set cluster.interface.*lo"
    ):
        Rendezvous(network.LOOPBACK, port=0, descriptor=-1).join(rank=0, world_size=2)


def test_a_folder_on_a_file_system_without_locks_can_be_used(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    EvalFolder(tmp_path / "eval").close()
    assert "nothing keeps a second run out" in capsys.readouterr().err
    (tmp_path / "episodes.jsonl").touch()
    check_out(tmp_path)

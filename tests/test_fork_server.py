"""What a forked rank inherits, and how it, its proxy and its server end."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
from monarch.actor import Actor, endpoint

import rlmesh
from rlmesh.mesh.hosts import open_cluster, start_fork_server
from rlmesh.mesh.processes import Processes
from scripts.driver import share_fork_server, workers
from tests.runs import assert_gone

CONFIG = rlmesh.Config(model="")


class Probe(Actor):
    @endpoint
    async def evaluate(self, expression):
        return eval(expression, {"os": os, "sys": sys, "Path": Path})


@asynccontextmanager
async def probe(logs, uses_vllm=False):
    """Two ranks, and a function that evaluates an expression in both."""
    async with open_cluster(CONFIG, logs) as cluster:
        processes = Processes("probe", [0, 0], cluster, False, "", uses_vllm)
        actors = processes.spawn(Probe)
        try:
            yield lambda text: processes.call(actors, lambda a: a.evaluate, lambda _: [text], 200)
        finally:
            await processes.stop()


def proxies_of(address):
    return [process for process in workers() if address in process.cmdline()]


@pytest.mark.parametrize("uses_vllm", [False, True])
def test_a_rank_has_the_imports_of_its_server_and_the_present_settings_of_its_driver(
    tmp_path, monkeypatch, uses_vllm
):
    server = share_fork_server()
    monkeypatch.setenv("SET_LATER", "yes")
    monkeypatch.delenv("PATH")
    monkeypatch.chdir(tmp_path)
    assert start_fork_server(CONFIG).command(uses_vllm) == server.command(uses_vllm)

    async def check():
        async with probe(tmp_path, uses_vllm) as ask:
            assert await ask("'torch' in sys.modules") == [True] * 2, Path("probe.log").read_text()
            assert await ask("'vllm' in sys.modules") == [uses_vllm] * 2
            assert await ask("os.environ['SET_LATER'], os.getenv('PATH')") == [("yes", None)] * 2
            assert await ask("Path.cwd(), Path(sys.path[0])") == [(tmp_path, tmp_path)] * 2
            # This would hang if the server had started OpenMP's threads.
            assert await ask("int(sys.modules['torch'].ones(1 << 20).sum())") == [1 << 20] * 2
            for draw in ("['torch'].rand(4)", "['numpy'].random.rand(4)"):
                first, second = await ask(f"sys.modules{draw}.tolist()")
                assert first != second

    asyncio.run(check())


def test_a_variable_that_is_read_at_import_gets_another_server(monkeypatch):
    shared = share_fork_server().command(False)
    before = workers()
    with monkeypatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "77")
        assert start_fork_server(CONFIG).command(False) != shared
        [other] = [p for p in workers() if p not in before and p.ppid() == os.getpid()]
        while not other.environ():  # it is empty in the middle of an exec
            pass
        assert other.environ()["OMP_NUM_THREADS"] == "77"
    assert start_fork_server(CONFIG).command(False) == shared
    assert_gone([other])


def test_a_frozen_rank_ends_with_its_proxy_and_a_proxy_with_its_rank(tmp_path):
    address = share_fork_server().command(False)[-1]

    async def check():
        async with probe(tmp_path) as ask:
            frozen, killed = map(psutil.Process, await ask("os.getpid()"))
            proxies = proxies_of(address)
            assert len(proxies) == 2
            frozen.send_signal(signal.SIGSTOP)
            killed.kill()
            async with asyncio.timeout(20):
                while all(proxy.is_running() for proxy in proxies):
                    await asyncio.sleep(0.02)
            [left] = filter(psutil.Process.is_running, proxies)
            left.kill()
            assert_gone([frozen])

    asyncio.run(check())


def test_a_server_that_cannot_import_starts_new_interpreters_and_a_dead_one_is_replaced(
    tmp_path, monkeypatch
):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch today')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    async def check():
        async with probe(tmp_path) as ask:
            rank = psutil.Process((await ask("os.getpid()"))[0])
            assert "rlmesh.mesh.forking.server" not in rank.cmdline()
            family = [rank.parent(), *rank.parent().children()]
            rank.parent().kill()
            assert_gone(family)

    for _ in range(2):
        asyncio.run(check())
    assert "no torch today" in (tmp_path / "probe.log").read_text()


def test_no_rank_is_spawned_until_the_imports_are_done(tmp_path, monkeypatch):
    """Monarch would give up on a rank that waits for them longer than 30 s."""
    done = tmp_path / "done"
    slow = f"import time; time.sleep(3); open({str(done)!r}, 'w'); raise ImportError"
    (tmp_path / "torch.py").write_text(slow)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    async def check():
        async with open_cluster(CONFIG, tmp_path):
            assert done.exists()

    asyncio.run(check())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_the_server_hangs_up_on_another_user():
    address = share_fork_server().command(False)[-1]
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(200)
        os.seteuid(65534)
        try:
            client.connect(f"\0{address}")
        finally:
            os.seteuid(0)
        assert client.recv(1) == b""  # whereas it would wait for its own user's request

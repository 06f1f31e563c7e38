import asyncio
import signal
import socket
import subprocess
import sys

import pytest

from rlmesh.mesh.lifeline import open_lifeline


def worker_command(driver):
    return [sys.executable, "-m", "rlmesh.worker", "tcp://127.0.0.1:0", "--driver", driver]


async def wait_for_port(address):
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0:
                return
        await asyncio.sleep(0.05)


def test_a_worker_passes_sigterm_on_to_its_driver_and_lasts_as_long_as_that_does():
    async def drive():
        got_sigterm = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, got_sigterm.set)
        async with open_lifeline("127.0.0.1") as lifeline:
            worker = subprocess.Popen(worker_command(lifeline.address))
            [address] = await lifeline.wait_for_workers(1)
            await wait_for_port(address)
            worker.terminate()
            await got_sigterm.wait()
            assert worker.poll() is None
        assert await asyncio.to_thread(worker.wait, 60) == 0
        return lifeline.address

    usual_handler = signal.getsignal(signal.SIGTERM)
    try:
        driver = asyncio.run(asyncio.wait_for(drive(), 120))
    finally:
        signal.signal(signal.SIGTERM, usual_handler)
    late = subprocess.run(worker_command(driver), capture_output=True, text=True, timeout=60)
    assert late.returncode == 1
    assert f"the driver at {driver} is gone" in late.stderr


@pytest.mark.parametrize("line", [b"tcp://127.0.0.1:1/other tcp://node:1\n", b"\xff\n"])
def test_a_driver_hangs_up_on_what_is_not_its_worker(line):
    async def drive():
        async with open_lifeline("127.0.0.1") as lifeline:
            port = int(lifeline.address.split(":")[2].partition("/")[0])
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(line)
            assert await reader.read() == b""
            writer.close()
            assert lifeline.workers == []

    asyncio.run(asyncio.wait_for(drive(), 60))

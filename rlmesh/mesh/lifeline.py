"""Tie the workers that a launcher starts to their driver, with a TCP connection from each.

A worker reports its address on it, and then each SIGTERM that it gets. It exits when the
connection closes, which Linux sees to however the driver has ended.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from rlmesh.errors import ConfigError, RunError

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 60
# A worker gives up on a driver whose host has been unreachable for two minutes.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 9}
# If the driver has had the same SIGTERM, it has begun to close by then, and ignores a second.
_FORWARDING_DELAY_S = 1


class Lifeline:
    """The driver's end. Start each worker with `--driver` and `address`."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.workers: list[str] = []  # the addresses that they have reported
        self._has_new_worker = asyncio.Event()
        self._connections: set[asyncio.StreamWriter] = set()
        self._forwarding: asyncio.TimerHandle | None = None

    async def wait_for_workers(self, count: int) -> list[str]:
        """Return the sorted addresses of `count` workers, which may not be listening yet."""
        while len(self.workers) < count:
            await self._has_new_worker.wait()
            self._has_new_worker.clear()
        return sorted(self.workers)

    async def _hold(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Keep one worker's connection open, and act on what it reports."""
        self._connections.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            driver, worker = (await reader.readline()).decode().split()
            if driver != self.address:  # it is meant for an earlier driver that had this port
                return
            self.workers.append(worker)
            self._has_new_worker.set()
            while await reader.readline():
                if self._forwarding is None:
                    loop = asyncio.get_running_loop()
                    self._forwarding = loop.call_later(_FORWARDING_DELAY_S, _forward, worker)

    def _hang_up(self) -> None:
        if self._forwarding is not None:
            self._forwarding.cancel()
        for connection in self._connections:
            connection.close()


def _forward(worker: str) -> None:
    """Pass a worker's SIGTERM on to this process, unless that would kill it."""
    logger.warning(f"the worker at {worker} got SIGTERM, so its job is about to end")
    main_thread = threading.main_thread().ident
    if callable(signal.getsignal(signal.SIGTERM)) and main_thread is not None:
        signal.pthread_kill(main_thread, signal.SIGTERM)


@contextlib.asynccontextmanager
async def open_lifeline(host: str) -> AsyncIterator[Lifeline]:
    """Listen for workers, which know this machine as `host`. They exit when the block ends."""
    is_ipv6 = ":" in host
    listener = socket.create_server(("", 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    host = f"[{host}]" if is_ipv6 else host
    lifeline = Lifeline(f"tcp://{host}:{listener.getsockname()[1]}/{secrets.token_hex(8)}")
    server = await asyncio.start_server(lifeline._hold, sock=listener)
    try:
        yield lifeline
    finally:
        server.close()
        lifeline._hang_up()


def follow_driver(driver: str, address: str) -> None:
    """Report this worker's `address` to its driver, and end this process when that is gone.

    From now on SIGTERM is only passed on, as the driver needs its workers to save a checkpoint.
    """
    url = urlsplit(driver)
    try:
        if url.scheme != "tcp" or not url.port:
            raise ValueError
        connection = socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_S)
    except ValueError:
        raise ConfigError(f"a driver's address is tcp://HOST:PORT/KEY, not {driver!r}") from None
    except OSError as error:
        raise RunError(f"the driver at {driver} is gone, or cannot be reached: {error}") from None
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def report(line: str) -> None:
        with contextlib.suppress(OSError):  # the thread below meets the same error
            connection.sendall(f"{line}\n".encode())

    def exit_with_driver() -> None:
        with contextlib.suppress(OSError):
            connection.recv(1)
        try:
            logger.info("The driver has left.")
        finally:
            os._exit(0)  # Monarch has Linux kill the processes that this one has started

    report(f"{driver} {address}")
    signal.signal(signal.SIGTERM, lambda *_: report("SIGTERM"))
    threading.Thread(target=exit_with_driver, daemon=True).start()

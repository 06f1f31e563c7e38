"""The run's HTTP server. It has a thread of its own, and lasts as long as the driver's loop."""

import asyncio
import ipaddress
import logging
import resource
import socket
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from rlmesh.errors import ConfigError
from rlmesh.workers.leftovers import CLEAN_UP_S, DaemonThreads

if TYPE_CHECKING:
    from openai import AsyncOpenAI

    from rlmesh.rollout.endpoint.episode import EpisodeEndpoint

logger = logging.getLogger(__name__)

MODEL = "policy"
_BACKLOG = 4096
_KEEP_ALIVE_S = 3600  # so that the client closes an idle connection, and never loses a call to it

_servers: dict[tuple[asyncio.AbstractEventLoop, str], "Server"] = {}
_servers_lock = threading.Lock()


class Grant(NamedTuple):
    """What a key stands for."""

    endpoint: "EpisodeEndpoint"
    is_trained: bool
    on_max_turns: Callable[[], None] | None  # called on the server's loop, before the refusal


def server_of(loop: asyncio.AbstractEventLoop, host: str) -> "Server":
    """Return the server of the run that has this event loop. The first call starts it."""
    with _servers_lock:
        if (loop, host) not in _servers:
            _servers[loop, host] = Server(loop, host)
        return _servers[loop, host]


def listen(host: str) -> socket.socket:
    """Return a socket that listens on a free port of `host`, or raise ConfigError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, 0), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"rollout.endpoint_host={host!r} must be an address of this machine: {error}"
        ) from None


class Server:
    """Serves all the episodes of a run on one port, and tells them apart by their keys.

    Its thread reads and writes HTTP and JSON, and hands each call to the driver's loop.
    """

    def __init__(self, driver_loop: asyncio.AbstractEventLoop, host: str) -> None:
        self.grants: dict[str, Grant] = {}  # by key
        self.has_seen_deadlock = False
        self._said: set[str] = set()
        self._is_stopping = Future[None]()
        self._never = asyncio.Event()  # it keeps the task that waits for it from being collected
        self._socket = listen(host)
        # Connections inherit this. Without it, a response's body waits 40 ms behind its headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.base_url = _base_url(*self._socket.getsockname()[:2])
        # An episode takes two descriptors, and the usual soft limit is 1,024.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self.loop = asyncio.new_event_loop()
        self._serving = DaemonThreads().submit(self._run)
        self._serving.add_done_callback(_report_failure)
        asyncio.run_coroutine_threadsafe(self._live(host), driver_loop)

    def warn_once(self, topic: str, warning: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning(warning)

    def client(self, api_key: str) -> "AsyncOpenAI":
        """Return a client that takes no proxy from the environment, and waits for its turn."""
        import openai

        http_client = openai.DefaultAsyncHttpxClient(verify=self._tls_context, trust_env=False)
        return openai.AsyncOpenAI(
            base_url=self.base_url, api_key=api_key, timeout=None, http_client=http_client
        )

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        """It is never used, but without one each client would take 20 ms to load certificates."""
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    async def _live(self, host: str) -> None:
        """Wait on the driver's loop until its end cancels all tasks, and then stop the server."""
        loop = asyncio.get_running_loop()
        try:
            await self._never.wait()
        finally:
            with _servers_lock:
                del _servers[loop, host]
            self._is_stopping.set_result(None)
            await asyncio.wait([asyncio.wrap_future(self._serving)], timeout=CLEAN_UP_S)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        with self._socket:
            # On this thread, so that the driver's loop does not wait for the imports.
            import uvicorn

            from rlmesh.rollout.endpoint.routes import application

            config = uvicorn.Config(
                application(self),
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=1,
                lifespan="off",
                ws="none",
                proxy_headers=False,
                access_log=False,
                log_config=None,
            )
            server = uvicorn.Server(config)
            self._is_stopping.add_done_callback(lambda _: setattr(server, "should_exit", True))
            await server.serve([self._socket])


def _base_url(address: str, port: int) -> str:
    if ipaddress.ip_address(address).is_unspecified:
        address = socket.gethostname()
    return f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"


def _report_failure(serving: Future[None]) -> None:
    if error := serving.exception():
        logger.error("the endpoint's server has failed", exc_info=error)

"""One worker, as the driver sees it: its process, its connection and its unanswered calls."""

import asyncio
import contextlib
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from rlmesh.errors import RunError
from rlmesh.workers.channel import (
    GRACE_S,
    LOAD_TIMEOUT_S,
    Request,
    SharedStatus,
    decode_answer,
    encode_request,
)
from rlmesh.workers.outcomes import Outcome
from rlmesh.workers.remote import Remote
from rlmesh.workers.sources import Sources

_STOP_TIMEOUT_S = 10
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; del sys.argv[4:]; "
    "from rlmesh.workers.guard import main; main(*map(int, sys.argv[1:]))"
)


@dataclass(eq=False)
class Call:
    """One call of a function, from being queued until it has an outcome."""

    function: Remote
    arguments: dict[str, Any]
    is_alone: bool  # in its worker, so that it is known to be the cause if that fails
    instance: int = 0  # the key of the instance that it is for, if any
    deaths: int = 0
    queued_at: float = field(default_factory=time.monotonic)
    outcome: Future[Outcome] = field(default_factory=Future)


def cannot_load(function: Remote, problem: str) -> RunError:
    return RunError(f"a worker process cannot load {function.kind} {function.name}: {problem}")


class WorkerHandle(asyncio.Protocol):
    """Starts a worker. It calls `on_answer` for each answer, and `on_death` if the worker dies."""

    def __init__(
        self,
        sources: Sources,
        timeout_s: float,
        on_answer: Callable[["WorkerHandle", Call, Any, Any], None],
        on_death: Callable[["WorkerHandle"], None],
    ) -> None:
        self.calls: dict[int, Call] = {}  # by a random number, which no stray output can name
        self.num_sent = 0
        self.is_spoiled = False  # a call may have left work behind, so it is to be replaced
        self._timeout_s = timeout_s
        self._on_answer = on_answer
        self._on_death = on_death
        self._function_ids: set[str] = set()
        self._transport: Any = None
        self._unsent = [encode_request((timeout_s, sources))]
        self._unread = bytearray()
        self._quiet_since = time.monotonic()
        self._is_stopped = False
        self._socket, theirs = socket.socketpair()
        with theirs, os.fdopen(os.memfd_create("rlmesh-worker"), "rb") as status_file:
            self.status = SharedStatus(status_file.fileno())
            self.status.write(0, LOAD_TIMEOUT_S, is_loading=True)
            files = [theirs.fileno(), status_file.fileno()]
            arguments = [str(os.getpid()), *map(str, files), *sources.path]
            self._guard = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *arguments],
                pass_fds=files,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C passes it by
            )
        loop = asyncio.get_running_loop()
        self._connecting = loop.create_task(
            loop.create_unix_connection(lambda: self, sock=self._socket)
        )

    def send(self, call: Call, arguments: bytes) -> None:
        function = call.function
        number = 1 + secrets.randbits(63)
        pickled = None if function.id in self._function_ids else function.pickled
        self._function_ids.add(function.id)
        if not self.calls:
            self._quiet_since = time.monotonic()
        self.calls[number] = call
        self.num_sent += 1
        request = Request(number, function.id, function.kind, pickled, arguments, call.instance)
        self._unsent.append(encode_request(request))
        self._flush()

    def is_stuck(self) -> bool:
        """Say whether the worker has open calls, and is past the time by which it had to act."""
        status = self.status.read()
        deadline = status.deadline
        if status.number not in self.calls:
            deadline = max(deadline, self._quiet_since + self._timeout_s + GRACE_S)
        return bool(self.calls) and time.monotonic() > deadline

    def hang_up(self) -> None:
        """Have the guard kill the worker and all that it has started. Nothing more is reported."""
        self._is_stopped = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        """Hang up, and wait until all of those processes are gone."""
        self.hang_up()
        try:
            self._guard.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._guard.kill()
        if self._transport is None:
            self._connecting.cancel()
        else:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._flush()

    def data_received(self, data: bytes) -> None:
        self._quiet_since = time.monotonic()
        self._unread += data
        if b"\n" not in data:
            return
        *lines, self._unread = self._unread.split(b"\n")
        for number, kind, value in filter(None, map(decode_answer, filter(None, lines))):
            if number in self.calls and not self._is_stopped:
                self._on_answer(self, self.calls.pop(number), kind, value)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._is_stopped:
            self._on_death(self)

    def _flush(self) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(b"".join(self._unsent))
            self._unsent.clear()

"""Worker processes for rewards and tools. A call that hangs or dies costs one episode."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import Pipe
from typing import Any

import cloudpickle

from rlmesh.errors import RunError
from rlmesh.workers import worker
from rlmesh.workers.remote import Remote

_MAX_WORKERS = 8
_MAX_CALLS_AT_ONCE = 256  # of an async function, in one worker
_GRACE_S = 1  # for a worker to end overdue async calls itself
_START_TIMEOUT_S = 300


class _Worker:
    def __init__(self) -> None:
        self.loaded: set[str] = set()
        self.connection, theirs = Pipe()
        with theirs:
            # In a session of its own, Ctrl-C passes it by, and whatever it starts ends with it.
            self.process = subprocess.Popen(
                [sys.executable, "-P", worker.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def load(self, function: Remote, is_last_try: bool) -> None:
        """Its imports happen here, outside the time limit of any call."""
        try:
            self.connection.send(("load", function.id, function.kind, function.pickled, sys.path))
            problem = (
                self.connection.recv() if self.connection.poll(_START_TIMEOUT_S) else "it hung"
            )
        except (EOFError, OSError):
            if not is_last_try:
                raise
            problem = "the process died"
        if problem is not None:
            raise RunError(
                f"a worker process cannot load {function.kind} {function.name}: {problem}"
            )
        self.loaded.add(function.id)

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@dataclass(eq=False)
class _Call:
    function: Remote
    arguments: bytes
    is_alone: bool  # in its worker, so that it is known to be the cause if that fails
    deaths: int = 0
    outcome: Future[worker.Outcome] = field(default_factory=Future)


class Pool:
    """Each thread has one worker, which it starts when first needed and replaces when lost.

    The waiting calls of an async function go to one worker together. If that dies or is
    stuck, those that were unfinished are tried again, each alone.
    """

    def __init__(self, timeout_s: float, num_workers: int | None = None) -> None:
        self.timeout_s = timeout_s
        default = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
        self._threads = ThreadPoolExecutor(num_workers or default)
        self._workers: dict[int, _Worker] = {}
        self._waiting = deque[_Call]()
        self._lock = threading.Lock()
        self._closed = False

    async def call(self, function: Remote, arguments: dict[str, Any]) -> worker.Outcome:
        try:
            call = _Call(function, cloudpickle.dumps(arguments), not function.is_async)
        except Exception as error:
            raise RunError(f"the arguments of {function.name} cannot be sent: {error}") from None
        self._queue(call)
        return await asyncio.wrap_future(call.outcome)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for running in self._workers.values():
                running.kill()
        self._threads.shutdown(cancel_futures=True)

    def _queue(self, call: _Call) -> None:
        with self._lock:
            if not self._closed:
                self._waiting.append(call)
                self._threads.submit(self._work)

    def _take(self) -> list[_Call]:
        with self._lock:
            calls = [self._waiting.popleft()] if self._waiting else []
            if calls and not calls[0].is_alone:
                alike = [c for c in self._waiting if c.function is calls[0].function]
                calls += [call for call in alike if not call.is_alone][: _MAX_CALLS_AT_ONCE - 1]
                self._waiting = deque(call for call in self._waiting if call not in calls)
        return [c for c in calls if c.outcome.running() or c.outcome.set_running_or_notify_cancel()]

    def _work(self) -> None:
        if not (calls := self._take()):
            return
        try:
            timed_out = self._run(calls)
        except Exception as error:
            for call in calls:
                if not call.outcome.done():
                    call.outcome.set_exception(error)
        for call in (call for call in calls if not call.outcome.done()):
            call.is_alone, call.deaths = True, call.deaths + (len(calls) == 1)
            if len(calls) == 1 and timed_out:
                call.outcome.set_result(worker.timed_out(self.timeout_s))
            elif call.deaths == 2:
                call.outcome.set_result(("lost", "its process died, twice"))
            else:
                self._queue(call)

    def _run(self, calls: list[_Call]) -> bool:
        """Give the calls their outcomes as far as the worker gets. Returns whether time ran out."""
        function, mine = calls[0].function, self._my_worker()
        try:
            if function.id not in mine.loaded:
                mine.load(function, is_last_try=calls[0].deaths > 0)
        except RunError:
            self._drop_my_worker()
            raise
        except (EOFError, OSError):
            self._drop_my_worker()
            return False
        deadline = time.monotonic() + self.timeout_s + _GRACE_S * function.is_async
        try:
            mine.connection.send(
                ("call", function.id, [call.arguments for call in calls], self.timeout_s)
            )
            for _ in calls:
                if not mine.connection.poll(max(deadline - time.monotonic(), 0)):
                    self._drop_my_worker()
                    return True
                number, outcome = mine.connection.recv()
                calls[number].outcome.set_result(outcome)
        except (EOFError, OSError):
            self._drop_my_worker()
        return False

    def _my_worker(self) -> _Worker:
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                raise RunError("the run has ended")
            if thread not in self._workers:
                self._workers[thread] = _Worker()
            return self._workers[thread]

    def _drop_my_worker(self) -> None:
        with self._lock:
            self._workers.pop(threading.get_ident()).kill()

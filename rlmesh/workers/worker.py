"""A process that calls rewards and tools on its main thread, and answers each call once."""

import asyncio
import contextlib
import contextvars
import inspect
import os
import pickle
import signal
import traceback
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from rlmesh.workers import live_instances, outcomes, remote
from rlmesh.workers.channel import (
    GRACE_S,
    LOAD_TIMEOUT_S,
    Request,
    SharedStatus,
    read_request,
    write_answer,
)
from rlmesh.workers.clock import Clock, interrupted_after
from rlmesh.workers.leftovers import DaemonThreads
from rlmesh.workers.settings import ProcessSettings
from rlmesh.workers.streams import StandardStreams

_TICK_S = 0.05  # between looks at the clocks of async calls


@dataclass
class _Call:
    number: int
    kind: outcomes.Kind
    instance: int = 0  # the key of the instance that it is for, if any
    clock: Clock = field(default_factory=Clock)
    task: asyncio.Task[None] | None = None
    is_cancelled: bool = False  # by the time limit


_owner = contextvars.ContextVar[_Call | None]("owner", default=None)  # tasks inherit it


def serve(channel: int, status_file: int) -> NoReturn:
    """Answer the driver's calls until it hangs up, and then end the process."""
    try:
        _Worker(channel, status_file).run()
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class _Loop(asyncio.SelectorEventLoop):
    """Passes each callback, and so each step of each task, to `run_step`."""

    def __init__(self, run_step: Callable[..., None]) -> None:
        super().__init__()
        self._run_step = run_step

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return super().call_soon(self._run_step, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return super().call_at(when, self._run_step, callback, *args, context=context)


class _Worker:
    def __init__(self, channel: int, status_file: int) -> None:
        self._pid = os.getpid()
        self._channel = channel
        self._channel_stat = os.fstat(channel)
        self._status = SharedStatus(status_file)
        os.close(status_file)
        os.set_inheritable(channel, False)
        os.register_at_fork(after_in_child=self._disconnect)
        self._streams = StandardStreams()
        self._limit_s, sources = read_request(channel)
        remote.prepare_process(sources, {})
        self._settings = ProcessSettings()
        self._functions: dict[str, Callable[..., Any]] = {}
        self._load_errors: dict[str, str] = {}
        self._calls: dict[int, _Call] = {}
        self._has_request = False
        self._loop = _Loop(self._run_step)
        self._loop.set_default_executor(DaemonThreads())
        self._loop.add_reader(channel, self._note_request)
        self._since_tick = Clock()
        self._loop.call_soon(self._tick)

    def run(self) -> None:
        """Serve requests for ever.

        The event loop stops for each one, so that a plain function or an import can run its own.
        """
        while True:
            if self._calls and not self._has_request:
                self._loop.run_forever()
            else:
                self._has_request = False
                self._start(read_request(self._channel))

    def _note_request(self) -> None:
        self._has_request = True
        self._loop.stop()

    def _start(self, request: Request) -> None:
        if request.pickled is not None:
            self._load(request, request.pickled)
        if not self._calls:
            self._since_tick.restart()
        call = _Call(request.number, request.kind, request.instance)
        self._calls[call.number] = call
        if request.function_id in self._load_errors:
            self._answer(call, "unloadable", self._load_errors[request.function_id])
            return
        try:
            with self._starting(call):
                value = self._functions[request.function_id](**pickle.loads(request.arguments))
                outcome = None if inspect.isawaitable(value) else self._returned(call, value)
        except BaseException as error:
            outcome = outcomes.raised(error, call.kind)
        if outcome is None:
            context = contextvars.copy_context()
            context.run(_owner.set, call)
            call.task = self._loop.create_task(self._await(call, value), context=context)
            call.task.add_done_callback(lambda _: self._answer(call, "cancelled", "CancelledError"))
        else:
            self._answer(call, *outcome)

    @contextlib.contextmanager
    def _starting(self, call: _Call) -> Iterator[None]:
        """Run a plain call. One for an instance is interrupted before its worker is killed."""
        if call.instance:
            interruption = interrupted_after(self._limit_s)
            with self._running(call, self._limit_s + GRACE_S), interruption:
                yield
        else:
            with self._running(call, self._limit_s):
                yield

    def _load(self, request: Request, pickled: bytes) -> None:
        """Unpickle a function, so that its imports count against no call's time limit."""
        try:
            with self._running(_Call(request.number, request.kind), LOAD_TIMEOUT_S, True):
                self._functions[request.function_id] = remote.load(request.function_id, pickled)
        except BaseException:
            self._load_errors[request.function_id] = traceback.format_exc()
        if not self._calls:  # what the imports have set is meant to last
            self._settings = ProcessSettings()

    async def _await(self, call: _Call, awaitable: Awaitable[Any]) -> None:
        try:
            outcome = self._returned(call, await awaitable)
        except BaseException as error:
            self._exit_if_forked(error)
            kind, text = outcomes.raised(error, call.kind)
            is_cancelled = isinstance(error, asyncio.CancelledError)
            self._answer(call, "cancelled" if is_cancelled else kind, text)
        else:
            # This step's end, which would do that, comes after the snapshot.
            live_instances.keep_randomness(call.instance)
            self._answer(call, *outcome)

    def _returned(self, call: _Call, value: Any) -> outcomes.Outcome:
        self._exit_if_forked()
        return outcomes.returned(value, call.kind)

    def _run_step(self, callback: Callable[..., object], *arguments: Any) -> None:
        call = _owner.get()
        if call is None:
            callback(*arguments)
            return
        is_open = call.number in self._calls
        left_s = max(self._limit_s - call.clock.elapsed_s, 0) if is_open else self._limit_s
        # A task keeps these two for whoever awaits it, and would also raise them out of the loop.
        exits = contextlib.suppress(SystemExit, KeyboardInterrupt)
        with exits, self._running(call, left_s + GRACE_S):
            callback(*arguments)

    @contextlib.contextmanager
    def _running(self, call: _Call, within_s: float, is_loading: bool = False) -> Iterator[None]:
        """Run a user's code on the call's clock. A process that it forks ends with the block."""
        self._status.write(call.number, within_s, is_loading)
        try:
            with call.clock.running(), live_instances.own_randomness(call.instance):
                yield
        except BaseException as error:
            self._exit_if_forked(error)
            raise
        finally:
            self._exit_if_forked()
            self._status.write(0, self._limit_s + GRACE_S)

    def _tick(self) -> None:
        """Cancel the calls that are past their limit, and give up on those that go on."""
        # Being late means that a thread has held the interpreter, and nobody knows whose.
        if len(self._calls) > 1 and (late_s := self._since_tick.elapsed_s - _TICK_S) > _TICK_S:
            self._since_tick.charge(late_s)
        self._status.write(0, self._limit_s + GRACE_S)
        self._since_tick.restart()
        self._loop.call_later(_TICK_S, self._tick)
        for call in list(self._calls.values()):
            overdue_s = call.clock.elapsed_s - self._limit_s
            if call.is_cancelled and overdue_s > GRACE_S:
                self._answer(call, *outcomes.timed_out(self._limit_s))
            elif call.task and not call.is_cancelled and overdue_s > 0:
                call.is_cancelled = True
                call.task.cancel()

    def _answer(self, call: _Call, kind: str, value: Any) -> None:
        if self._calls.pop(call.number, None) is None:
            return
        if call.is_cancelled or call.clock.elapsed_s > self._limit_s:
            kind, value = outcomes.timed_out(self._limit_s)
        if call.instance:
            value = [value, None if kind == "lost" else live_instances.snapshot(call.instance)]
        self._streams.flush()
        if not self._calls:  # so nothing that is undone here can still be in use
            signal.alarm(0)
            self._streams.restore()
            self._settings.restore()
            if self._loop.is_running():
                self._loop.stop()
        if not self._is_connected():
            os._exit(1)
        write_answer(self._channel, call.number, kind, value)

    def _is_connected(self) -> bool:
        """Say whether the descriptor is still the socket, which a user's code may have closed."""
        try:
            return os.path.samestat(os.fstat(self._channel), self._channel_stat)
        except OSError:
            return False

    def _disconnect(self) -> None:
        if self._is_connected():
            os.close(self._channel)

    def _exit_if_forked(self, error: BaseException | None = None) -> None:
        """End a child of a user's `os.fork` as if the user's function had been its program."""
        if os.getpid() == self._pid:
            return
        code = error.code if isinstance(error, SystemExit) else error
        try:
            self._streams.flush()
        finally:
            os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))

"""Worker processes for rewards and tools. A call that hangs or dies costs one episode.

No library's pool will do: loky's has no time limit for a call, Pebble's runs one call at a time
in a worker, and aiomultiprocess's never answers the calls of a worker that died.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

import cloudpickle

from rlmesh.errors import RunError
from rlmesh.workers import live_instances, pickling
from rlmesh.workers.handle import Call, WorkerHandle, cannot_load
from rlmesh.workers.instances import Instance, InstanceWorkers
from rlmesh.workers.outcomes import Outcome, timed_out
from rlmesh.workers.remote import Remote
from rlmesh.workers.sources import Sources

_MAX_WORKERS = 8
_MAX_CALLS_AT_ONCE = 256  # of async functions, in one worker
_WATCH_S = 0.1  # between looks for stuck workers
_EVALUATE = Remote(live_instances.evaluate, "environment", "call")


class Pool:
    """Workers start when needed, and all run the user's modules as they were when the pool began.

    A worker has either one call alone, as every call of a plain function is, or many async calls.
    Instances live in as many workers again.
    The pool works on a thread of its own, so a caller's busy event loop delays no time limit.
    """

    def __init__(self, timeout_s: float, num_workers: int | None = None) -> None:
        self.timeout_s = timeout_s
        self._num_workers = num_workers or min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
        self._sources = Sources.read()
        self._workers: list[WorkerHandle] = []
        self._instance_workers = InstanceWorkers(self._sources, timeout_s, self._num_workers)
        self._alone = deque[Call]()
        self._shared = deque[Call]()
        self._has_plain_calls = False
        self._closing = Future[None]()
        self._lock = threading.Lock()  # no call is queued after `close`
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    async def call(self, function: Remote, arguments: dict[str, Any]) -> Outcome:
        """Call the function in a worker. Raise RunError only if the run cannot go on."""
        call = Call(function, arguments, is_alone=not function.is_async)
        with self._lock:
            if self._closing.done():
                raise RunError("the run has ended")
            self._loop.call_soon_threadsafe(self._queue, call)
        return await asyncio.wrap_future(call.outcome)

    def call_on(
        self, instance: Instance, function: Remote | None, arguments: dict[str, Any]
    ) -> Future[Outcome]:
        """Call the function in the instance's worker, after the instance's earlier calls.

        Without a function, this only has the instance made.
        """
        return self._start(lambda: self._instance_workers.call(instance, function, arguments))

    async def evaluate(
        self, instance: Instance, function: Callable[..., Any], *args: Any
    ) -> Outcome:
        """Return a copy of what `function(object, *args)` returns or raises, or what failed."""
        arguments = {"key": instance.key, "function": function, "args": args}
        status, text = await asyncio.wrap_future(self.call_on(instance, _EVALUATE, arguments))
        if status != "returned":
            return status, text
        return pickling.loads(text, instance.factory.definitions)

    def close_instance(self, instance: Instance) -> Future[Outcome]:
        """Begin to close an instance. That goes on even if the future is cancelled."""
        return self._start(lambda: self._instance_workers.close(instance))

    def _start(self, work: Callable[[], Coroutine[Any, Any, Outcome]]) -> Future[Outcome]:
        outcome = Future[Outcome]()
        with self._lock:
            if self._closing.done():
                outcome.set_exception(RunError("the run has ended"))
            else:
                self._loop.call_soon_threadsafe(
                    lambda: self._instance_workers.start(work(), outcome)
                )
        return outcome

    def close(self) -> None:
        """End the workers and all that they have started. Unanswered calls raise RunError."""
        with self._lock:
            if not self._closing.done():
                self._closing.set_result(None)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._watch())

    async def _watch(self) -> None:
        closing = asyncio.wrap_future(self._closing)
        while not closing.done():
            await asyncio.wait([closing], timeout=_WATCH_S)
            for worker in [worker for worker in self._workers if worker.is_stuck()]:
                self._replace(worker, is_stuck=True)
            self._instance_workers.replace_stuck()
        unanswered = [*self._alone, *self._shared]
        for worker in self._workers:
            worker.hang_up()
            unanswered += worker.calls.values()
        for worker in self._workers:
            worker.stop()
        for call in filter(_is_wanted, unanswered):
            call.outcome.set_exception(RunError("the run has ended"))
        await self._instance_workers.end()

    def _queue(self, call: Call) -> None:
        self._has_plain_calls |= call.is_alone
        (self._alone if call.is_alone else self._shared).append(call)
        self._dispatch()

    def _dispatch(self) -> None:
        """Hand out waiting calls until there are none, or no worker has room."""
        while self._alone or self._shared:
            idle = [worker for worker in self._workers if not worker.calls]
            num_free = len(idle) + self._num_workers - len(self._workers)
            joinable = [worker for worker in self._workers if _is_joinable(worker)]
            # Async calls spread over the workers, as they may block, but leave one for the others.
            may_spread = not self._alone and num_free > int(self._has_plain_calls)
            if self._shared and joinable and not may_spread:
                self._send(self._shared.popleft(), min(joinable, key=lambda w: len(w.calls)))
            elif num_free:
                queues = [queue for queue in (self._alone, self._shared) if queue]
                oldest = min(queues, key=lambda queue: queue[0].queued_at)
                self._send(oldest.popleft(), idle[0] if idle else None)
            else:
                return

    def _send(self, call: Call, worker: WorkerHandle | None) -> None:
        """Send the call to that worker, or else to a new one."""
        if not _is_wanted(call):
            return
        try:
            arguments = cloudpickle.dumps(call.arguments)  # only now, as a whole batch may wait
        except Exception as error:
            reason = f"the arguments of {call.function.name} cannot be sent: {error}"
            call.outcome.set_exception(RunError(reason))
            return
        if worker is None:
            try:
                worker = WorkerHandle(self._sources, self.timeout_s, self._answer, self._replace)
            except OSError as error:
                call.outcome.set_exception(RunError(f"cannot start a worker process: {error}"))
                return
            self._workers.append(worker)
        worker.send(call, arguments)

    def _answer(self, worker: WorkerHandle, call: Call, kind: Any, value: Any) -> None:
        if kind == "unloadable":
            call.outcome.set_exception(cannot_load(call.function, value))
        elif kind != "cancelled":
            call.outcome.set_result((kind, value))
        elif call.is_alone:
            call.outcome.set_result(("raised", value))
        else:  # perhaps by a neighbour, or by its time-out, if the two awaited the same task
            call.is_alone = True
            self._alone.appendleft(call)
        worker.is_spoiled |= kind in ("lost", "unloadable")
        if worker.is_spoiled and not worker.calls:
            self._workers.remove(worker)
            worker.stop()
        self._dispatch()

    def _replace(self, worker: WorkerHandle, is_stuck: bool = False) -> None:
        """Stop a dead or stuck worker, and decide what becomes of its calls.

        The call that was running is the suspect, or else all are. A suspect is made again alone,
        unless it is known to be guilty. The others are made again as before.
        """
        status = worker.status.read()
        self._workers.remove(worker)
        worker.stop()
        running = worker.calls.pop(status.number, None)
        suspects = [running] if running else list(worker.calls.values())
        if running:
            self._shared.extendleft(reversed(worker.calls.values()))
        for call in suspects:
            call.deaths += not is_stuck and len(suspects) == 1
            had_no_neighbour = worker.num_sent == 1 or (call is running and call.is_alone)
            call.is_alone = True
            if status.is_loading and (is_stuck or call.deaths == 2):
                problem = "it hung" if is_stuck else "the process died"
                call.outcome.set_exception(cannot_load(call.function, problem))
            elif is_stuck and had_no_neighbour:
                call.outcome.set_result(timed_out(self.timeout_s))
            elif call.deaths == 2:
                call.outcome.set_result(("lost", "its process died, twice"))
            elif len(suspects) == 1:
                self._send(call, None)  # where no earlier call can have left anything
            else:
                self._alone.appendleft(call)
        self._dispatch()


def _is_joinable(worker: WorkerHandle) -> bool:
    if not 0 < len(worker.calls) < _MAX_CALLS_AT_ONCE:
        return False
    return not next(iter(worker.calls.values())).is_alone


def _is_wanted(call: Call) -> bool:
    """Say whether its caller still waits. After this, the caller can no longer cancel it."""
    return call.outcome.running() or call.outcome.set_running_or_notify_cancel()

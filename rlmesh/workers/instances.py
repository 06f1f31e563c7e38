"""Objects that each last for an episode, many to a worker, as the driver sees them.

Their workers are not the pool's others, so an open episode never keeps a reward from a worker. With
each answer comes a snapshot of the object, if it can be pickled. When a worker dies, each of its
objects is made again in another, from its last snapshot and the calls since then.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from rlmesh.errors import RunError
from rlmesh.workers import live_instances
from rlmesh.workers.handle import Call, WorkerHandle, cannot_load
from rlmesh.workers.outcomes import Outcome, timed_out
from rlmesh.workers.remote import Remote, is_async
from rlmesh.workers.sources import Sources

_CLOSE = Remote(live_instances.close, "environment", "close")
_DIED: Any = ("died", None)  # the outcome of a call whose worker has died, until it is made again
_ENDED: Outcome = ("lost", "its episode has ended")
_SUSPECT = 2  # the suspicion at which an instance gets a worker of its own
_LAST_CLOSES_S = 10  # that the pool's end waits for the instances' `close`
_keys = itertools.count(1)


class InstanceFactory(Remote):
    """A class, or a plain or async function that makes an object, as a worker gets it."""

    def __init__(self, make: Callable[..., Any], name: str) -> None:
        super().__init__(live_instances.Factory(make), "environment", name)
        self.is_async = not isinstance(make, type) and is_async(make)


@dataclass(eq=False)
class Instance:
    """One object. It is made at its first call, and takes its calls one at a time, in order."""

    factory: InstanceFactory
    arguments: dict[str, Any]
    seed: int  # for the global generators of `random` and NumPy
    key: int = field(default_factory=lambda: next(_keys))
    failure: Outcome | None = None  # once it is set, it is the outcome of every call
    # The rest belongs to the pool's thread.
    worker: "_Worker | None" = None
    snapshot: str | None = None
    later_calls: list[tuple[Remote, dict[str, Any], Outcome]] = field(default_factory=list)
    suspicion: int = 0  # of having killed workers
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def reference(self) -> live_instances.Reference:
        """Stands for the object among the arguments of a call."""
        return live_instances.Reference(self.key)


@dataclass(eq=False)
class _Worker:
    handle: WorkerHandle
    is_private: bool
    instances: dict[int, Instance] = field(default_factory=dict)
    is_spoiled: bool = False  # a call may have left work behind, so it takes no new instance
    making: asyncio.Lock = field(default_factory=asyncio.Lock)


class InstanceWorkers:
    """The workers in which instances live. Its methods run on the pool's event loop."""

    def __init__(self, sources: Sources, timeout_s: float, num_workers: int) -> None:
        self._sources = sources
        self._timeout_s = timeout_s
        self._num_workers = num_workers
        self._workers: dict[WorkerHandle, _Worker] = {}
        self._open: set[Instance] = set()
        self._tasks: set[asyncio.Task[Outcome]] = set()

    def start(self, work: Coroutine[Any, Any, Outcome], outcome: Future[Outcome]) -> None:
        """Run `call` or `close` to its end, even if nobody waits for `outcome` any longer."""

        def report(task: asyncio.Task[Outcome]) -> None:
            self._tasks.discard(task)
            error = RunError("the run has ended") if task.cancelled() else task.exception()
            if not outcome.set_running_or_notify_cancel():
                return
            if error is None:
                outcome.set_result(task.result())
            else:
                outcome.set_exception(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(report)

    async def call(
        self, instance: Instance, function: Remote | None, arguments: dict[str, Any]
    ) -> Outcome:
        """Call a function in the instance's worker. Without one, only make the instance."""
        async with instance.lock:
            while instance.failure is None:
                if instance.worker is None:
                    self._open.add(instance)
                    await self._make(instance)
                elif function is None:
                    return "returned", None
                elif (outcome := await self._send(instance, function, arguments)) is not _DIED:
                    return outcome
            return instance.failure

    async def close(self, instance: Instance) -> Outcome:
        """Call the object's `close`. If it has died with its worker, call that of its snapshot."""
        self._open.discard(instance)
        instance.failure = instance.failure or _ENDED  # so the calls that wait are not made
        async with instance.lock:
            instance.later_calls.clear()
            outcome = _DIED
            while outcome is _DIED and (instance.worker or instance.snapshot):
                instance.failure = None
                if instance.worker is None:
                    await self._make(instance)
                if instance.worker is not None:
                    outcome = await self._send(instance, _CLOSE, {"key": instance.key})
                if instance.failure is not None:
                    outcome = instance.failure
            instance.failure = _ENDED
            instance.snapshot = None
            self._detach(instance)
            return ("returned", None) if outcome is _DIED else outcome

    def replace_stuck(self) -> None:
        for handle in [handle for handle in self._workers if handle.is_stuck()]:
            self._remove(handle, is_stuck=True)

    async def end(self) -> None:
        """Close the open instances, wait a while for that, and stop the workers."""
        for instance in self._open:
            self.start(self.close(instance), Future())
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_LAST_CLOSES_S)
        for handle in self._workers:
            handle.hang_up()
        for handle in self._workers:
            handle.stop()
        if unfinished := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(unfinished)

    async def _make(self, instance: Instance) -> None:
        """Give the instance a worker, and its state there. It may instead fail, or lose that."""
        factory = instance.factory
        worker = self._worker_for(instance)
        worker.instances[instance.key] = instance
        instance.worker = worker
        calls = instance.later_calls.copy()
        arguments = {
            "key": instance.key,
            "function_id": factory.id,
            "seed": instance.seed,
            "arguments": instance.arguments,
            "saved": instance.snapshot,
        }
        # Async ones may each start a server, and all at once they would run out of time.
        async with worker.making if factory.is_async else contextlib.nullcontext():
            outcome = await self._send(instance, factory, arguments, is_new=False)
        if outcome is _DIED:
            return
        if outcome[0] != "returned":
            instance.failure = outcome
            return
        for function, arguments, expected in calls:
            outcome = await self._send(instance, function, arguments, is_new=False)
            if outcome is _DIED:
                return
            if outcome != expected:
                cause = "its worker died, it cannot be pickled, and its calls gave other results"
                instance.failure = instance.failure or ("lost", f"{cause} when made again")
                return

    async def _send(
        self, instance: Instance, function: Remote, arguments: dict[str, Any], is_new: bool = True
    ) -> Outcome:
        """Make one call, and record what is needed to bring the instance to its new state again."""
        worker = instance.worker
        if worker is None:
            return _DIED
        try:
            pickled = cloudpickle.dumps(arguments)
        except Exception as error:
            raise RunError(f"the arguments of {function.name} cannot be sent: {error}") from None
        call = Call(function, arguments, is_alone=False, instance=instance.key)
        worker.handle.send(call, pickled)
        answer = await asyncio.wrap_future(call.outcome)
        if answer is _DIED:
            return _DIED
        kind: Any = answer[0]
        value, snapshot = answer[1]
        if kind == "unloadable":
            raise cannot_load(function, value)
        outcome: Outcome = ("raised" if kind == "cancelled" else kind, value)
        if kind == "lost":  # it was stopped halfway
            worker.is_spoiled = True
            instance.failure = outcome
        elif snapshot is not None and (is_new or not instance.later_calls):
            instance.snapshot = snapshot
            instance.later_calls.clear()
        elif is_new and function.kind != "reward":
            instance.later_calls.append((function, arguments, outcome))
        return outcome

    def _worker_for(self, instance: Instance) -> _Worker:
        """Return a new worker while there may be more, and else the one with fewest instances."""
        is_private = instance.suspicion >= _SUSPECT
        shared = [worker for worker in self._workers.values() if not worker.is_private]
        usable = [worker for worker in shared if not worker.is_spoiled]
        if usable and not is_private:
            emptiest = min(usable, key=lambda worker: len(worker.instances))
            if not emptiest.instances or len(usable) >= self._num_workers:
                return emptiest
        try:
            handle = WorkerHandle(self._sources, self._timeout_s, _answer, self._remove)
        except OSError as error:
            raise RunError(f"cannot start a worker process: {error}") from None
        self._workers[handle] = _Worker(handle, is_private)
        return self._workers[handle]

    def _detach(self, instance: Instance) -> None:
        if (worker := instance.worker) is None:
            return
        instance.worker = None
        del worker.instances[instance.key]
        if not worker.instances and (worker.is_private or worker.is_spoiled):
            del self._workers[worker.handle]
            worker.handle.stop()

    def _remove(self, handle: WorkerHandle, is_stuck: bool = False) -> None:
        """Stop a dead or stuck worker, and decide which of its instances is at fault.

        That is the one whose call was running, if it is stuck, or one that had the worker to
        itself. Any other gets a worker to itself after a death during its call, or after two
        during nobody's.
        """
        status = handle.status.read()
        worker = self._workers.pop(handle)
        handle.stop()
        running = handle.calls.get(status.number)
        for instance in worker.instances.values():
            instance.worker = None
            was_running = running is not None and running.instance == instance.key
            if is_stuck and (was_running or worker.is_private):
                instance.failure = timed_out(self._timeout_s)
            elif worker.is_private:
                instance.failure = "lost", "its process died, twice"
            elif was_running:
                instance.suspicion = _SUSPECT
            elif running is None:
                instance.suspicion += 1
        for call in handle.calls.values():
            if call.outcome.set_running_or_notify_cancel():
                call.outcome.set_result(_DIED)


def _answer(handle: WorkerHandle, call: Call, kind: Any, value: Any) -> None:
    if call.outcome.set_running_or_notify_cancel():
        call.outcome.set_result((kind, value))

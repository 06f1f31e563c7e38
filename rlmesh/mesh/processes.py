"""The driver's handle on the processes of one role: start them, call them, watch them, end them."""

import asyncio
import contextlib
import logging
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from monarch._rust_bindings.monarch_hyperactor.host_mesh import BootstrapCommand
from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError
from monarch.actor import Actor, ActorError, HostMesh, ProcMesh

from rlmesh.config.schema import FaultsConfig
from rlmesh.errors import Fault, RunError, describe_error
from rlmesh.mesh.bootstrap import HeartbeatActor, pid_namespace, prepare_process
from rlmesh.mesh.forking.handle import ForkServer
from rlmesh.mesh.progress import ProgressReport
from rlmesh.mesh.rendezvous import Rendezvous

logger = logging.getLogger(__name__)

Endpoint = Callable[[Any], Any]  # picks an actor's endpoint, as `lambda actor: actor.start` does
WorkerList = Callable[[], Awaitable[list[str]]]

_HEARTBEAT_INTERVAL_S = 0.5
_PROGRESS_CHECKS = 10  # in `faults.deadlock_s`
_STOP_TIMEOUT_S = 30  # Monarch takes 20 s to kill a process that is frozen
_STOP_TIMEOUT_WITH_LOST_HOST_S = 2  # which cannot answer, but gets the order if it returns
_OUT_OF_MEMORY_TEXTS = ("out of memory", "can't allocate memory", "memoryerror", "memoryallocation")


@dataclass(frozen=True)
class Cluster:
    """The hosts of a run, and the settings with which its processes start there."""

    hosts: HostMesh
    driver_ip: str  # at which the hosts reach the driver
    logs: Path
    environment: dict[str, str]
    faults: FaultsConfig
    is_local: bool  # the driver's own host is the only one, with no worker in between
    fork_server: ForkServer | None  # without one, each process is a new interpreter
    # Each host's address, and what lists those that may return. Neither if none can be left out.
    workers: tuple[str, ...]
    list_workers: WorkerList | None
    lost_hosts: set[int] = field(default_factory=set)  # those that have been found not to answer


class Processes:
    """Processes that fail together: once `failure` is set, every call raises its error."""

    def __init__(
        self,
        name: str,
        hosts: Sequence[int] | None,
        cluster: Cluster,
        uses_store: bool,
        memory_advice: str,
        uses_vllm: bool = False,
        log_file: Path | None = None,
    ) -> None:
        """Spawn a process on each rank's host. With `hosts=None`, spawn one on every host."""
        self.name = name
        self.log_file = log_file or cluster.logs / f"{name}.log"
        self.failure: asyncio.Future[RunError] = asyncio.get_running_loop().create_future()
        self.is_started = False  # until it is, a slow import may keep a process silent
        self._cluster = cluster
        self._memory_advice = memory_advice
        self._uses_vllm = uses_vllm
        self._hosts = set(range(len(cluster.hosts)) if hosts is None else hosts)
        self.calls: set[asyncio.Future[Any]] = set()  # unanswered, even if nobody awaits them
        self._local_processes: list[psutil.Process] = []  # those on the driver's machine

        # A Monarch mesh has equally many processes on each host, which a role need not have. So
        # each host gets a mesh of its own.
        counts = {None: 1} if hosts is None else Counter(hosts)
        self.proc_meshes = [self._spawn_procs(host, n, uses_store) for host, n in counts.items()]
        self._oom_kills_at_start = _count_oom_kills()
        self._heartbeat_actors = self.spawn(HeartbeatActor)
        self._watchdogs = [asyncio.create_task(self._watch())]

    @property
    def first_process(self) -> ProcMesh:
        """A mesh of rank 0's process alone."""
        return self.proc_meshes[0].slice(ranks=slice(1))

    @property
    def has_lost_host(self) -> bool:
        return bool(self._hosts & self._cluster.lost_hosts)

    def spawn(self, actor: type[Actor], *arguments: Any) -> list[Any]:
        """Spawn the actor in every process, and return the handles by rank."""
        name = actor.__name__
        meshes = [
            procs.spawn(name, actor, *arguments).flatten("rank") for procs in self.proc_meshes
        ]
        return [mesh.slice(rank=rank) for mesh in meshes for rank in range(len(mesh))]

    async def call(
        self,
        actors: Sequence[Any],
        endpoint: Endpoint,
        arguments: Callable[[int], Sequence[Any]],
        timeout_s: float | None = None,
    ) -> list[Any]:
        """Call each actor with `arguments(rank)`, and return the results by rank.

        The first failure raises at once, as the other ranks may be stuck in a collective with the
        failed one.
        """
        if self.failure.done():
            raise self.failure.result()
        results = self._send(actors, endpoint, arguments)
        self.calls.add(results)
        results.add_done_callback(self.calls.discard)
        either: list[asyncio.Future[Any]] = [results, self.failure]
        await asyncio.wait(either, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if results.done():
            error = results.exception()
            if error is None:
                return results.result()
            if not self.failure.done():  # `_check_call` found that the processes can go on
                assert isinstance(error, ActorError)
                raise error.exception from None
        # This does nothing unless the wait has timed out.
        self._fail(self._fault(f"hung for faults.call_timeout_s={timeout_s}"))
        raise self.failure.result()

    async def call_despite_errors(
        self, actors: Sequence[Any], endpoint: Endpoint, *arguments: Any
    ) -> list[Any]:
        """Call actors that need no other rank, even after an error such as running out of memory.

        After a `Fault`, when the processes themselves may be gone, it raises as `call` does.
        """
        if not self.failure.done() or isinstance(self.failure.result(), Fault):
            return await self.call(actors, endpoint, lambda _: arguments)
        try:
            results = self._send(actors, endpoint, lambda _: arguments)
            return await asyncio.wait_for(results, self._cluster.faults.call_timeout_s)
        except Exception as error:
            raise self.failure.result() from error

    async def open_rendezvous(self) -> Rendezvous:
        """Have rank 0 listen for the other ranks."""
        arguments = [self._cluster.driver_ip]
        first = self._heartbeat_actors[:1]
        results = await self.call(first, lambda actor: actor.open_rendezvous, lambda _: arguments)
        rendezvous: Rendezvous = results[0]
        return rendezvous

    async def mark_started(self) -> None:
        """End the startup: from now on, a process that misses its heartbeats counts as hung."""
        await self.call(self._heartbeat_actors, lambda actor: actor.freeze_heap, lambda _: ())
        self.is_started = True

    def watch_for_deadlock(self) -> None:
        """From now on, fail if the ranks stand still in an update for `faults.deadlock_s`."""
        self._watchdogs.append(asyncio.create_task(self._watch_progress()))

    async def stop(self) -> None:
        """End the processes. Calls that are waiting, and any later ones, raise a `Fault`."""
        for watchdog in self._watchdogs:
            watchdog.cancel()
        # Kill them, as Monarch would wait for one that is busy. But a worker host crashes if it has
        # to report a dead process to a driver that has left, so there only failed ones are killed.
        if self._cluster.is_local or self.failure.done():
            for process in self._local_processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self._fail(Fault(f"the {self.name} has been stopped"))
        timeout_s = _STOP_TIMEOUT_WITH_LOST_HOST_S if self.has_lost_host else _STOP_TIMEOUT_S
        await asyncio.gather(*(_stop_procs(procs, timeout_s) for procs in self.proc_meshes))

    def _spawn_procs(self, host: int | None, count: int, uses_store: bool) -> ProcMesh:
        """Spawn `count` processes on one host, or on every host if `host` is None."""
        hosts = self._cluster.hosts
        environment = self._cluster.environment
        if host is not None:
            if len(hosts) > 1:
                hosts = hosts.flatten("host").slice(host=host)
            # A TorchStore client puts to the volume that these name, and each host has one.
            environment = environment | {"RANK": str(host), "LOCAL_RANK": str(host)}
        prepare = partial(
            prepare_process,
            self.log_file,
            environment,
            uses_store,
            sys.path,
            self._cluster.driver_ip,
        )
        command = None
        if self._cluster.fork_server is not None:
            program, *arguments = self._cluster.fork_server.command(self._uses_vllm)
            command = BootstrapCommand(program, None, arguments, environment)
        name = self.name.replace(".", "_")
        return hosts.spawn_procs({"ranks": count}, prepare, name=name, bootstrap_command=command)

    def _send(
        self, actors: Sequence[Any], endpoint: Endpoint, arguments: Callable[[int], Sequence[Any]]
    ) -> asyncio.Future[list[Any]]:
        """Start a call on every rank. Its outcome is checked whether or not anyone awaits it."""

        def call_rank(rank: int) -> asyncio.Future[Any]:
            """Send at once. A task would first wait for all others that are ready to run."""
            try:
                return endpoint(actors[rank]).call_one(*arguments(rank)).as_asyncio()
            except Exception as error:
                failed = asyncio.get_running_loop().create_future()
                failed.set_exception(error)
                return failed

        results = asyncio.gather(*map(call_rank, range(len(actors))))
        results.add_done_callback(partial(self._check_call, num_ranks=len(actors)))
        return results

    def _check_call(self, results: asyncio.Future[Any], num_ranks: int) -> None:
        """Set `failure` if a finished call raised an error that the processes cannot survive."""
        if results.cancelled():
            return
        error = results.exception()
        if error is None or self.failure.done():
            return
        cause = error.exception if isinstance(error, ActorError) else None
        if isinstance(cause, RunError):
            if num_ranks > 1:  # the other ranks may be stuck in a collective; one alone can go on
                self._fail(cause)
            return
        with contextlib.suppress(OSError), self.log_file.open("a") as log:
            log.write(f"{error}\n")
        self._fail(self._diagnose(error, cause))

    def _diagnose(self, error: BaseException, cause: BaseException | None) -> RunError:
        """Explain an unexpected error of a call. `cause` is what an endpoint raised, if one did."""
        if isinstance(error, SupervisionError) or self._has_dead_process():
            return self._death_fault(str(error))
        if cause is None:
            first_line = str(error).strip().partition("\n")[0]
            return self._fault(f"met an error of Monarch's: {first_line:.200}")
        description = describe_error(cause)
        if any(text in description.lower() for text in _OUT_OF_MEMORY_TEXTS):
            return RunError(f"the {self.name} ran out of memory; {self._memory_advice}")
        return self._fault(f"failed with {description.strip().splitlines()[0]}")

    async def _watch(self) -> None:
        """Set `failure` when a process dies, or misses its heartbeats for `faults.silence_s`.

        It sleeps between two checks, and ends at any failure or when `stop` cancels it. Monarch
        itself reports a death within 10 s and a freeze within 40 s; this is usually sooner.
        """
        with contextlib.suppress(Exception):  # `_check_call` has dealt with it
            await self._find_local_processes()
        max_silence_s = self._cluster.faults.silence_s
        silent_s = 0.0
        heartbeat = None
        while not self.failure.done():
            if heartbeat is None or heartbeat.done():
                heartbeat = self._send_to_heartbeat_actors(lambda actor: actor.heartbeat)
                silent_s = 0.0
            await asyncio.sleep(_HEARTBEAT_INTERVAL_S)
            silent_s += _HEARTBEAT_INTERVAL_S  # not by the clock, which counts a laptop's sleep
            if self._has_dead_process():
                self._fail(self._death_fault())
            elif self.is_started and not heartbeat.done() and silent_s >= max_silence_s:
                self._fail(self._fault(f"was silent for faults.silence_s={max_silence_s:g}"))

    async def _watch_progress(self) -> None:
        """Set `failure` when so many checks in a row find a rank in an update, and none advancing.

        It sleeps between two checks, and ends at any failure or when `stop` cancels it. A rank
        that does not answer is left to `_watch`.
        """
        deadlock_s = self._cluster.faults.deadlock_s
        num_stalled = 0
        while not self.failure.done():
            await asyncio.sleep(deadlock_s / _PROGRESS_CHECKS)
            reports: list[ProgressReport] = []
            if self.calls:
                with contextlib.suppress(Exception):  # `_check_call` has dealt with it
                    asking = self._send_to_heartbeat_actors(lambda actor: actor.progress)
                    reports = await asyncio.shield(asking)
            is_waiting = any(report.is_in_update for report in reports)
            has_advanced = any(report.has_advanced for report in reports)
            num_stalled = num_stalled + 1 if is_waiting and not has_advanced else 0
            if num_stalled == _PROGRESS_CHECKS:
                self._fail(self._deadlock_fault(reports))

    async def _find_local_processes(self) -> None:
        identities = self._send_to_heartbeat_actors(lambda actor: actor.identify)
        for namespace, pid in await asyncio.shield(identities):
            if namespace == pid_namespace():
                self._local_processes.append(psutil.Process(pid))

    def _send_to_heartbeat_actors(self, endpoint: Endpoint) -> asyncio.Future[list[Any]]:
        return self._send(self._heartbeat_actors, endpoint, lambda _: ())

    def _has_dead_process(self) -> bool:
        return not all(map(_is_alive, self._local_processes))

    def _death_fault(self, monarch_report: str = "") -> Fault:
        """Describe the death of a process. Memory is blamed only where there is evidence."""
        if _count_oom_kills() > self._oom_kills_at_start:
            return self._fault("died, and Linux has killed a process for lack of host memory")
        if not self._cluster.is_local and "Killed(sig=9)" in monarch_report:
            return self._fault("died of SIGKILL, which Linux also sends for lack of host memory")
        return self._fault("died")

    def _deadlock_fault(self, reports: list[ProgressReport]) -> Fault:
        """Describe a deadlock, and write to the log where each rank stands."""
        with contextlib.suppress(OSError), self.log_file.open("a") as log:
            for rank, report in enumerate(reports):
                log.write(f"Rank {rank} is deadlocked at (most recent call last):\n{report.stack}")
        return Fault(
            f"the {self.name}'s ranks are deadlocked, as none has advanced for "
            f"faults.deadlock_s={self._cluster.faults.deadlock_s:g} (see {self.log_file})"
        )

    def _fault(self, what_happened: str) -> Fault:
        return Fault(f"a process of the {self.name} {what_happened} (see {self.log_file})")

    def _fail(self, error: RunError) -> None:
        """Set `failure`, unless an earlier error has."""
        if not self.failure.done():
            self.failure.set_result(error)


def _count_oom_kills() -> int:
    """Return how many processes Linux's OOM killer has ended here, or 0 if it does not say."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def _stop_procs(procs: ProcMesh, timeout_s: float) -> None:
    try:
        await asyncio.wait_for(procs.stop().as_asyncio(), timeout_s)
    except Exception as error:  # they are dead already, or Monarch has killed them
        logger.debug("stopping processes: %r", error)

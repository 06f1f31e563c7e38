"""The processes of one role, from the driver: start them, call them, watch them, end them."""

import asyncio
import contextlib
import logging
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError
from monarch.actor import Actor, ActorError, HostMesh, ProcMesh

from rlmesh.config.schema import FaultsConfig
from rlmesh.errors import Fault, RunError
from rlmesh.mesh.bootstrap import HeartbeatActor, pid_space, prepare_process

logger = logging.getLogger(__name__)


Endpoint = Callable[[Any], Any]  # picks one from an actor, as `lambda actor: actor.start` does

_BEAT_S = 0.5
_STOP_TIMEOUT_S = 30  # Monarch takes 20 to kill a process that is frozen
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "memoryerror", "memoryallocation")


@dataclass(frozen=True)
class Cluster:
    """Where and how a run's processes start."""

    hosts: HostMesh
    logs: Path
    environment: dict[str, str]
    faults: FaultsConfig
    is_own_host: bool  # the driver is the only host


class Processes:
    """They stand or fall together: once `lost` has its reason, every call raises that."""

    def __init__(
        self,
        name: str,
        hosts: Sequence[int] | None,
        cluster: Cluster,
        uses_store: bool,
        memory_advice: str,
    ) -> None:
        """`hosts` has each rank's. With None there is one rank on every host, all in one mesh."""
        self.name, self.cluster, self.log_file = name, cluster, cluster.logs / f"{name}.log"
        self.failure: asyncio.Future[RunError] = asyncio.get_running_loop().create_future()
        self.is_started = False  # until then a slow import may keep a process silent
        self.calls: set[asyncio.Future[Any]] = set()  # unanswered, even if nobody waits any more
        # A Monarch mesh has equally many processes on each host, which a role need not.
        counts = {None: 1} if hosts is None else Counter(hosts)
        self.procs = [self._start(host, count, uses_store) for host, count in counts.items()]
        self._memory_advice, self._local = memory_advice, list[psutil.Process]()
        self._oom_kills = _count_oom_kills()
        self._heartbeats = self.spawn(HeartbeatActor)
        self._watching = asyncio.create_task(self._watch(self._heartbeats))

    def spawn(self, actor: type[Actor]) -> list[Any]:
        """One in each process, by rank."""
        meshes = [procs.spawn(actor.__name__, actor).flatten("rank") for procs in self.procs]
        return [mesh.slice(rank=rank) for mesh in meshes for rank in range(len(mesh))]

    async def call(
        self, actors: Sequence[Any], endpoint: Endpoint, arguments: Callable[[int], Sequence[Any]],
        limit_s: float | None = None,
    ) -> list[Any]:  # fmt: skip
        """Every rank's answer. A failure raises at once: the others may be waiting for it."""
        if self.failure.done():
            raise self.failure.result()
        self.calls.add(answers := self._send(actors, endpoint, arguments))
        answers.add_done_callback(self.calls.discard)
        either: list[asyncio.Future[Any]] = [answers, self.failure]
        await asyncio.wait(either, timeout=limit_s, return_when="FIRST_COMPLETED")
        if answers.done() and (error := answers.exception()) is None:
            return answers.result()
        if answers.done() and not self.failure.done():
            assert isinstance(error, ActorError)
            raise error.exception from None
        self._lose(self._fault(f"hung for faults.call_timeout_s={limit_s}"))
        raise self.failure.result()

    async def call_despite_errors(
        self, actors: Sequence[Any], endpoint: Endpoint, *arguments: Any
    ) -> list[Any]:
        """For actors that need no other rank, and so outlive an error such as lack of memory."""
        if not self.failure.done() or isinstance(self.failure.result(), Fault):
            return await self.call(actors, endpoint, lambda _: arguments)
        try:
            answers = self._send(actors, endpoint, lambda _: arguments)
            return await asyncio.wait_for(answers, self.cluster.faults.call_timeout_s)
        except Exception as error:
            raise self.failure.result() from error

    async def mark_started(self) -> None:
        await self.call(self._heartbeats, lambda actor: actor.settle, lambda _: ())
        self.is_started = True

    async def stop(self) -> None:
        self._watching.cancel()
        # Monarch would wait for one that is busy. But a worker host crashes if it has to tell a
        # driver that has left about a dead process, so there only those are killed that are lost.
        for process in self._local if self.cluster.is_own_host or self.failure.done() else ():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._lose(Fault(f"the {self.name} has been stopped"))
        await asyncio.gather(*map(_stop, self.procs))

    def _start(self, host: int | None, count: int, uses_store: bool) -> ProcMesh:
        hosts, environment = self.cluster.hosts, self.cluster.environment
        if host is not None:
            hosts = hosts.flatten("host").slice(host=host) if len(hosts) > 1 else hosts
            # TorchStore's clients put to the volume that these number: there is one on each host.
            environment = environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(host))
        prepare = partial(prepare_process, self.log_file, environment, uses_store, sys.path)
        return hosts.spawn_procs({"ranks": count}, prepare, name=self.name.replace(".", "_"))

    def _send(
        self, actors: Sequence[Any], endpoint: Endpoint, arguments: Callable[[int], Sequence[Any]]
    ) -> asyncio.Future[list[Any]]:
        async def ask(rank: int) -> Any:
            return await endpoint(actors[rank]).call_one(*arguments(rank)).as_asyncio()

        answers = asyncio.gather(*map(ask, range(len(actors))))
        answers.add_done_callback(partial(self._review, is_alone=len(actors) == 1))
        return answers

    def _review(self, answers: asyncio.Future[Any], is_alone: bool) -> None:
        if answers.cancelled() or (error := answers.exception()) is None or self.failure.done():
            return
        cause = error.exception if isinstance(error, ActorError) else None
        if isinstance(cause, RunError):
            return None if is_alone else self._lose(cause)
        with contextlib.suppress(OSError), self.log_file.open("a") as log:
            print(error, file=log)
        text = f"{type(cause).__name__}: {cause}"
        if isinstance(error, SupervisionError) or not all(map(_is_alive, self._local)):
            self._lose(self._death(str(error)))
        elif cause is None:
            line = str(error).strip().partition("\n")[0]
            self._lose(self._fault(f"met an error of Monarch's: {line:.200}"))
        elif any(sign in text.lower() for sign in _OUT_OF_MEMORY):
            self._lose(RunError(f"the {self.name} ran out of memory; {self._memory_advice}"))
        else:
            self._lose(self._fault(f"failed with {text.strip().splitlines()[0]}"))

    async def _watch(self, heartbeats: list[Any]) -> None:
        """Monarch reports a death within 10 s and a freeze within 40. This is mostly sooner."""
        with contextlib.suppress(Exception):  # which `_review` has seen
            for space, pid in await asyncio.shield(
                self._send(heartbeats, lambda actor: actor.identify, lambda _: ())
            ):
                self._local += [psutil.Process(pid)] if space == pid_space() else []
        limit_s, silent_s, beat = self.cluster.faults.silence_s, 0.0, None
        while not self.failure.done():
            if beat is None or beat.done():
                beat, silent_s = self._send(heartbeats, lambda actor: actor.beat, lambda _: ()), 0.0
            await asyncio.sleep(_BEAT_S)
            silent_s += _BEAT_S  # not by the clock, which would count a laptop's sleep
            if not all(map(_is_alive, self._local)):
                self._lose(self._death())
            elif self.is_started and not beat.done() and silent_s >= limit_s:
                self._lose(self._fault(f"was silent for faults.silence_s={limit_s:g}"))

    def _death(self, report: str = "") -> Fault:
        """Memory is named only on evidence. `report` is Monarch's."""
        if _count_oom_kills() > self._oom_kills:
            return self._fault("died, and Linux has killed a process for lack of host memory")
        if not self.cluster.is_own_host and "Killed(sig=9)" in report:
            return self._fault("died of SIGKILL, which Linux also sends for lack of host memory")
        return self._fault("died")

    def _fault(self, what: str) -> Fault:
        return Fault(f"a process of the {self.name} {what} (see {self.log_file})")

    def _lose(self, reason: RunError) -> None:
        if not self.failure.done():
            self.failure.set_result(reason)


def _count_oom_kills() -> int:
    """How many processes Linux has killed for memory on this machine, or 0 if it does not say."""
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


async def _stop(procs: ProcMesh) -> None:
    try:
        await asyncio.wait_for(procs.stop().as_asyncio(), _STOP_TIMEOUT_S)
    except Exception as error:  # they are dead already, or Monarch has killed them
        logger.debug("stopping processes: %r", error)

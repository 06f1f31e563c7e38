"""The processes and actors of one role, and calls to all of its ranks."""

import asyncio
import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from monarch.actor import ActorError, HostMesh, ProcMesh

from rlmesh.errors import RunError
from rlmesh.mesh.actors import GeneratorActor, ReferenceActor, TrainerActor, prepare_process
from rlmesh.mesh.seating import Role

_ACTORS = {"generator": GeneratorActor, "trainer": TrainerActor, "reference": ReferenceActor}
_STOP_TIMEOUT_S = 20
_log = logging.getLogger(__name__)


def _spawn_on(
    hosts: HostMesh,
    host: int,
    count: int,
    log_file: Path,
    environment: dict[str, str],
    uses_store: bool,
) -> ProcMesh:
    one = hosts.flatten("host").slice(host=host) if len(hosts) > 1 else hosts
    # TorchStore's clients put to the volume that these number, and there is one on each host.
    environment = environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(host))
    prepare = partial(prepare_process, log_file, environment, uses_store, sys.path)
    return one.spawn_procs({"ranks": count}, prepare, name=log_file.stem)


async def stop_procs(procs: ProcMesh) -> None:
    try:
        await asyncio.wait_for(procs.stop().as_asyncio(), _STOP_TIMEOUT_S)
    except Exception as error:  # they are dead already, or Monarch has killed them
        _log.debug("stopping processes: %r", error)


class RoleMesh:
    def __init__(
        self, role: Role, hosts: HostMesh, logs: Path, environment: dict[str, str], uses_store: bool
    ) -> None:
        self.role, self.log_file = role, logs / f"{role.name}.log"
        self.failure: RunError | None = None
        # A Monarch mesh has equally many processes on each host, which a role need not.
        self.procs = [
            _spawn_on(hosts, host, len(list(seats)), self.log_file, environment, uses_store)
            for host, seats in groupby(role.seats, key=lambda seat: seat.host)
        ]
        meshes = [
            procs.spawn(role.name, _ACTORS[role.kind]).flatten("rank") for procs in self.procs
        ]
        self._ranks = [mesh.slice(rank=rank) for mesh in meshes for rank in range(len(mesh))]

    async def call(self, endpoint: str, *arguments: Any) -> list[Any]:
        return await self.call_each(endpoint, lambda _: arguments)

    async def call_each(
        self, endpoint: str, arguments: Callable[[int], Sequence[Any]]
    ) -> list[Any]:
        """Every rank's answer. A failure raises at once: the others may be waiting for it."""
        if self.failure is not None:
            raise self.failure
        try:
            calls = [
                getattr(a, endpoint).call_one(*arguments(r)) for r, a in enumerate(self._ranks)
            ]
            return await asyncio.gather(*(call.as_asyncio() for call in calls))
        except Exception as error:
            if isinstance(error, ActorError) and isinstance(error.exception, RunError):
                raise error.exception from None
            failure = self._explain(error)
            if len(self._ranks) > 1 or not isinstance(error, ActorError):
                self.failure = failure
            raise failure from error

    async def stop(self) -> None:
        await asyncio.gather(*map(stop_procs, self.procs))

    def _explain(self, error: Exception) -> RunError:
        with self.log_file.open("a") as log:
            print(error, file=log)
        if not isinstance(error, ActorError):
            return RunError(f"the {self.role.name}'s process died; see {self.log_file}")
        cause = f"{type(error.exception).__name__}: {error.exception}"
        return RunError(
            f"the {self.role.name} failed with {cause}\nIts traceback is in {self.log_file}"
        )

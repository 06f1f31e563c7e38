"""Have the workers drop their connections to any worker that has been started again since.

Monarch notices such a connection only by losing a message on it, which would hang a run. So
processes that nothing depends on send the first ones. Importing this does not load torch.
"""

import asyncio
import os
from pathlib import Path
from typing import Any

from monarch.actor import Actor, concurrent_endpoint

from rlmesh.errors import RunError
from rlmesh.mesh.processes import Cluster, Processes

_REPLY_TIMEOUTS_S = (2, 30)  # of the round in which messages may be lost, and of the next
_CALL_TIMEOUT_S = 90


class GreeterActor(Actor):
    @concurrent_endpoint
    async def answer(self) -> None:
        return None

    @concurrent_endpoint
    async def greet(self, peers: list[Any], timeout_s: float) -> list[int]:
        """Return the numbers of the peers that do not answer."""
        replies = [peer.answer.call_one().as_asyncio() for peer in peers]
        await asyncio.wait(replies, timeout=timeout_s)
        return [n for n, reply in enumerate(replies) if not reply.done() or reply.exception()]


async def renew_links(cluster: Cluster) -> None:
    """Send a message from every host to every other, and raise RunError if none arrives somewhere.

    A host on which no process starts is left for the caller to find.
    """
    if len(cluster.workers) < 2:
        return
    for timeout_s in _REPLY_TIMEOUTS_S:
        problem = await _greet(cluster, timeout_s)
        if problem is None:
            return
    raise RunError(f"the hosts do not all reach each other: {problem}")


async def _greet(cluster: Cluster, timeout_s: float) -> str | None:
    workers = cluster.workers
    hosts = range(len(workers))
    processes = Processes("greeter", hosts, cluster, False, "", log_file=Path(os.devnull))
    have_started = False
    try:
        actors = processes.spawn(GreeterActor)
        await processes.call(actors, lambda a: a.answer, lambda _: (), _CALL_TIMEOUT_S)
        have_started = True
        arguments = (actors, timeout_s)
        silent = await processes.call(
            actors, lambda a: a.greet, lambda _: arguments, _CALL_TIMEOUT_S
        )
    except RunError:
        return "a message between two of them was lost" if have_started else None
    finally:
        await processes.stop()
    pairs = ((workers[host], workers[peer]) for host in hosts for peer in silent[host])
    return next((f"{sender} gets no answer from {peer}" for sender, peer in pairs), None)

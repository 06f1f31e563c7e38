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

_FIRST_REPLY_TIMEOUT_S = 2  # of the round in which messages may be lost
_REPLY_TIMEOUT_S = 30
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


class LinkError(RunError):
    """Some hosts do not reach each other."""

    def __init__(self, pairs: list[tuple[str, str]]) -> None:
        """`pairs` has the addresses of those, as far as they are known."""
        example = "; {} gets no answer from {}".format(*pairs[0]) if pairs else ""
        super().__init__(f"the hosts do not all reach each other{example}")
        self.pairs = pairs


async def renew_links(cluster: Cluster) -> None:
    """Send a message from every host to every other, and raise LinkError unless all arrive.

    A host on which no process starts is left for the caller to find.
    """
    if len(cluster.workers) < 2:
        return
    try:
        await _greet(cluster, _FIRST_REPLY_TIMEOUT_S)
    except LinkError:
        await _greet(cluster, _REPLY_TIMEOUT_S)


async def _greet(cluster: Cluster, timeout_s: float) -> None:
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
        if have_started:  # Monarch ends an actor whose message is lost
            raise LinkError([]) from None
        return
    finally:
        await processes.stop()
    if pairs := [(workers[host], workers[peer]) for host in hosts for peer in silent[host]]:
        raise LinkError(pairs)

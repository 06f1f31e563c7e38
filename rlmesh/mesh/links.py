"""Have the workers drop their connections to any worker that has been started again since.

Monarch notices such a connection only by losing a message on it, which would hang a run. So
processes that nothing depends on send the first ones. Importing this does not load torch.
"""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from monarch.actor import Actor, concurrent_endpoint

from rlmesh.errors import RunError
from rlmesh.mesh.processes import Cluster, Processes

_REPLY_TIMEOUT_S = 2
_START_TIMEOUT_S = 60


class GreeterActor(Actor):
    @concurrent_endpoint
    async def answer(self) -> None:
        return None

    @concurrent_endpoint
    async def greet(self, peers: list[Any]) -> None:
        replies = [peer.answer.call_one().as_asyncio() for peer in peers]
        await asyncio.wait(replies, timeout=_REPLY_TIMEOUT_S)


async def renew_links(cluster: Cluster) -> None:
    """Send a message from every host to every other. A host's fault is left for the run to find."""
    if len(cluster.workers) < 2:
        return
    hosts = range(len(cluster.workers))
    processes = Processes("greeter", hosts, cluster, False, "", log_file=Path(os.devnull))
    try:
        greeters = processes.spawn(GreeterActor)
        with suppress(RunError):
            await processes.call(greeters, lambda a: a.answer, lambda _: (), _START_TIMEOUT_S)
            await processes.call(
                greeters, lambda a: a.greet, lambda _: [greeters], _START_TIMEOUT_S
            )
    finally:
        await processes.stop()

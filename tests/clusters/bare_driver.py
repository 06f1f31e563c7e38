"""A driver with no model, which starts in seconds. It takes `cluster.options` as JSON.

It has a process on each of two Slurm nodes say where it is, and again after SIGTERM.
"""

import asyncio
import json
import signal
import socket
import sys
from pathlib import Path

from monarch.actor import Actor, endpoint

from rlmesh import Config
from rlmesh.command_line import exit_status
from rlmesh.config.schema import ClusterConfig
from rlmesh.mesh.hosts import check_cluster, open_cluster
from rlmesh.mesh.processes import Processes


class Located(Actor):
    @endpoint
    async def host_name(self):
        return socket.gethostname()


async def drive(options):
    config = Config(model="", cluster=ClusterConfig(launcher="slurm", hosts=2, options=options))
    check_cluster(config.cluster, 2)
    async with open_cluster(config, Path.cwd()) as cluster:
        got_sigterm = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, got_sigterm.set)
        processes = Processes("located", None, cluster, uses_store=False, memory_advice="")
        actors = processes.spawn(Located)

        async def host_names():
            return " ".join(await processes.call(actors, lambda a: a.host_name, lambda _: ()))

        print("up on", await host_names(), flush=True)
        await got_sigterm.wait()
        await asyncio.sleep(3)  # as a save takes a while
        print("still up on", await host_names(), flush=True)
        await processes.stop()


if __name__ == "__main__":
    sys.exit(exit_status(lambda: asyncio.run(drive(json.loads(sys.argv[1])))))

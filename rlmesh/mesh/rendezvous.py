"""Where the ranks of a role meet: a TCPStore of rank 0's, at a port that the system chose."""

import os
from dataclasses import dataclass
from datetime import timedelta

import psutil

from rlmesh.errors import RunError
from rlmesh.mesh import network


@dataclass(frozen=True)
class Rendezvous:
    """A socket that listens in the process of rank 0."""

    ip: str
    port: int
    descriptor: int  # torch would otherwise listen on every interface

    @staticmethod
    def open(driver_ip: str) -> "Rendezvous":
        """Listen at the address from which this host reaches the driver."""
        server = network.listen(network.own_ip(driver_ip))
        ip, port, *_ = server.getsockname()
        return Rendezvous(ip, port, server.detach())

    def join(self, rank: int, world_size: int, timeout: timedelta | None = None) -> None:
        """Make torch's default process group, over gloo."""
        import torch.distributed as dist  # a process opens this before it has imported torch

        if problem := interface_problem():
            raise RunError(f"the host {os.uname().nodename} cannot join its role: {problem}")
        timeout = timeout or dist.default_pg_timeout
        store = dist.TCPStore(
            self.ip,
            self.port,
            is_master=rank == 0,
            timeout=timeout,
            master_listen_fd=self.descriptor if rank == 0 else None,
        )
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world_size, timeout=timeout
        )


def interface_problem() -> str | None:
    """Say what is wrong if this host lacks the interface that gloo has been told to use."""
    interfaces = psutil.net_if_addrs()
    for name in os.environ["GLOO_SOCKET_IFNAME"].split(","):
        if name not in interfaces:
            return (
                f"it has no interface {name!r}; set cluster.interface to one that every host has "
                f"(here: {', '.join(interfaces)})"
            )
    return None

"""Acquire a run's hosts: this machine, workers that are listening, Slurm's nodes, or pods."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import monarch.actor
import monarch.config
from monarch.actor import run_worker_loop_forever, this_host

from rlmesh.config.schema import ClusterConfig, Config
from rlmesh.console import chatter_to
from rlmesh.errors import ConfigError
from rlmesh.mesh.attach import Hosts, attach, attach_through
from rlmesh.mesh.forking.handle import ForkServer, get_fork_server
from rlmesh.mesh.kubernetes.options import parse_options
from rlmesh.mesh.links import renew_links
from rlmesh.mesh.network import (
    is_local,
    reachable_address,
    remove_dead_socket,
    resolve,
    tcp_address,
)
from rlmesh.mesh.processes import Cluster, WorkerList
from rlmesh.mesh.shutdown import shut_down_patiently_at_exit
from rlmesh.mesh.slurm.launcher import check_slurm, slurm_hosts
from rlmesh.weights import store

logger = logging.getLogger(__name__)

_ATTACH_TIMEOUT_S = 600  # a worker's imports can take minutes from a shared disk
_MAX_SOCKET_FOLDER_BYTES = 80  # a socket's path has up to 107, and Monarch adds up to 25
_FORWARDED_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_")  # of the driver's variables


def _is_one_machine(cluster: ClusterConfig) -> bool:
    return cluster.launcher in ("local", "workers") and all(map(is_local, cluster.workers))


def _process_environment(config: Config) -> dict[str, str]:
    """Return the environment variables to set in every process of a run."""
    cluster = config.cluster
    variables = {k: v for k, v in os.environ.items() if k.startswith(_FORWARDED_PREFIXES)}
    if interface := cluster.interface or ("lo" if _is_one_machine(cluster) else None):
        variables["GLOO_SOCKET_IFNAME"] = interface
        variables["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without the sign, it is a prefix
    # torch then asks for huge pages of host memory, which spares most page faults.
    variables["THP_MEM_ALLOC_ENABLE"] = os.environ.get("THP_MEM_ALLOC_ENABLE", "1")
    # Roles that work at the same time compete for cores, and an idle thread must not spin.
    if config.rollout.staleness and not config.rollout.tokens_per_version:
        variables["OMP_WAIT_POLICY"] = "passive"
    return variables | {name: str(value) for name, value in cluster.env.items()}


def start_fork_server(config: Config) -> ForkServer | None:
    """Return the fork server for a run on the driver's own host, and start it if none fits."""
    if config.cluster.launcher != "local":
        return None
    return get_fork_server(_process_environment(config))


def check_cluster(cluster: ClusterConfig, num_hosts: int) -> None:
    """Raise ConfigError for a bad address, a missing TorchStore or a bad option of a job."""
    for address in cluster.workers:
        is_local(address)
        if cluster.gpu is not None and cluster.workers.count(address) > 1:
            raise ConfigError(
                f"cluster.workers repeats {address}, whose GPUs would count as those of several "
                "hosts; list each worker once"
            )
    if num_hosts > 1 and not store.is_installed():
        command = "pip install --no-deps torchstore==0.1.2 pygtrie"
        raise ConfigError(f"several hosts need TorchStore: {command}")
    if cluster.launcher == "slurm":
        check_slurm(cluster)
    if cluster.launcher == "kubernetes":
        parse_options(cluster.options)


def _log_fault(failure: Any) -> None:
    """Only log a supervision fault, as the call that meets it raises.

    This replaces Monarch's own hook, which would raise KeyboardInterrupt in the driver.
    """
    logger.debug("%s", failure)


@contextlib.asynccontextmanager
async def open_cluster(config: Config, logs: Path) -> AsyncIterator[Cluster]:
    """Acquire the hosts for the length of the block. Monarch's startup output goes to a log."""
    monarch.actor.unhandled_fault_hook = _log_fault
    # A sender keeps each message until it is acknowledged. In the default 500 ms, the driver can
    # send much of a batch, and would then hold it twice.
    monarch.config.configure(message_ack_time_interval="10ms")
    # In a notebook Monarch would forward the ranks' output, which goes to logs/, and then wait in
    # vain to flush it from the ranks that have been stopped.
    monarch.config.configure(enable_log_forwarding=False)
    fork_server = start_fork_server(config)
    async with contextlib.AsyncExitStack() as stack:
        cluster = config.cluster
        list_workers: WorkerList | None = (
            partial(_listed, cluster.workers) if cluster.workers else None
        )
        if cluster.launcher == "kubernetes":  # before `chatter_to`, which would hide its warnings
            from rlmesh.mesh.kubernetes.launcher import kubernetes_workers  # it needs the extra

            pods = await stack.enter_async_context(kubernetes_workers(cluster, logs))
            cluster = replace(cluster, launcher="workers", workers=tuple(pods.addresses))
            list_workers = pods.list_ready
        with chatter_to(logs / "driver.log"):
            hosts = await stack.enter_async_context(_open_hosts(cluster, logs))
        shut_down_patiently_at_exit()
        if fork_server is not None:  # Monarch gives a new process only 30 s to answer
            await fork_server.wait_for_imports()
        opened = Cluster(
            hosts=hosts.mesh,
            driver_ip=hosts.driver_ip,
            logs=logs,
            environment=_process_environment(config),
            faults=config.faults,
            is_local=config.cluster.launcher == "local",
            fork_server=fork_server,
            workers=tuple(cluster.workers),
            list_workers=list_workers,
        )
        if config.cluster.launcher == "workers":  # which may have served earlier runs
            await renew_links(opened)
        yield opened


async def _listed(addresses: Sequence[str]) -> list[str]:
    return list(addresses)


@contextlib.asynccontextmanager
async def _open_hosts(cluster: ClusterConfig, logs: Path) -> AsyncIterator[Hosts]:
    """Yield the launcher's hosts. Afterwards workers are left listening, and a job is killed."""
    if cluster.launcher == "local":
        with _short_socket_folder():
            mesh = this_host()
        yield Hosts(mesh)
    elif cluster.launcher == "workers":
        yield await _attach(cluster.workers)
    else:
        async with slurm_hosts(cluster, logs, _attach) as hosts:
            yield hosts


async def _attach(addresses: Sequence[str], gateway: str | None = None) -> Hosts:
    """Attach to the workers of any launcher, and wait for those that do not listen yet."""
    with _short_socket_folder():
        if gateway is not None:
            return await attach_through(gateway, addresses, _ATTACH_TIMEOUT_S)
        return await attach(addresses, _ATTACH_TIMEOUT_S)


def serve(address: str, bind_to: str | None = None) -> None:
    """Run a worker host that is known by `address`, and listens there or at the IP `bind_to`.

    It never returns.
    """
    address = reachable_address(address)
    remove_dead_socket(address)
    # A driver numbers its messages to an address. A worker that returns there would wait for ever
    # for those that its predecessor got. The ranks take the driver's setting, and keep the order.
    monarch.config.configure(enable_dest_actor_reordering_buffer=False)
    if bind_to is not None:
        address += f"@{tcp_address(bind_to, resolve(address)[1])}"
    with _short_socket_folder():
        try:
            run_worker_loop_forever(ca="trust_all_connections", address=address)
        except ValueError as error:  # Monarch's type for an address that is taken, too
            raise ConfigError(f"cannot listen at {address}: {error}") from None


@contextlib.contextmanager
def _short_socket_folder() -> Iterator[None]:
    """Give Monarch another folder for its sockets while it starts, if its own choice is unusable.

    Monarch takes XDG_RUNTIME_DIR, or else TMPDIR. Setting the former leaves the user's TMPDIR as it
    is.
    """
    runtime_dir = os.environ.get("XDG_RUNTIME_DIR")
    tmp_dir = os.environ.get("TMPDIR", "/tmp")
    if _can_hold_sockets(tmp_dir if runtime_dir is None else runtime_dir):
        yield
        return
    folder = next(filter(_can_hold_sockets, (tmp_dir, "/tmp", "/var/tmp", "/dev/shm")), None)
    if folder is None:
        raise ConfigError(
            "Monarch has no folder for its sockets; set TMPDIR to a writable one whose path has "
            f"at most {_MAX_SOCKET_FOLDER_BYTES} bytes"
        )
    os.environ["XDG_RUNTIME_DIR"] = folder
    try:
        yield
    finally:
        if runtime_dir is None:
            del os.environ["XDG_RUNTIME_DIR"]
        else:
            os.environ["XDG_RUNTIME_DIR"] = runtime_dir


def _can_hold_sockets(folder: str) -> bool:
    is_short = len(os.fsencode(Path(folder).absolute())) <= _MAX_SOCKET_FOLDER_BYTES
    return is_short and os.access(folder, os.W_OK | os.X_OK) and Path(folder).is_dir()

"""Acquire a run's hosts: this machine, workers that are listening, or a job of Monarch's."""

import asyncio
import atexit
import contextlib
import ipaddress
import logging
import os
import sys
from collections.abc import AsyncIterator, Iterator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import monarch.actor
import monarch.config
from monarch.actor import (
    HostMesh,
    attach_to_workers,
    enable_transport,
    run_worker_loop_forever,
    this_host,
)

from rlmesh.config.schema import ClusterConfig, Config
from rlmesh.console import chatter_to
from rlmesh.errors import ConfigError, RunError
from rlmesh.mesh.forking.handle import ForkServer, get_fork_server
from rlmesh.mesh.processes import Cluster
from rlmesh.weights import store

logger = logging.getLogger(__name__)

_MESH_NAME = "rlmesh"
_ATTACH_TIMEOUT_S = 60
_MAX_SOCKET_FOLDER_BYTES = 80  # a socket's path has up to 107, and Monarch adds up to 25
_LOOPBACK_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def is_local(address: str) -> bool:
    """Tell whether only this machine can reach a worker's address. Refuse a malformed one."""
    url = urlsplit(address)
    if url.scheme == "ipc" and (url.path or url.netloc):
        return True
    with contextlib.suppress(ValueError):
        if url.scheme == "tcp" and url.hostname and url.port:
            return _is_loopback(url.hostname)
    raise ConfigError(f"a worker's address is tcp://HOST:PORT or ipc:///PATH, not {address!r}")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # it is a name
        return host == "localhost"


def _is_one_machine(cluster: ClusterConfig) -> bool:
    return cluster.launcher in ("local", "workers") and all(map(is_local, cluster.workers))


def _process_environment(config: Config) -> dict[str, str]:
    """Return the environment variables to set in every process of a run."""
    variables = dict(_LOOPBACK_VARIABLES) if _is_one_machine(config.cluster) else {}
    # torch then asks for huge pages of host memory, which spares most page faults.
    variables["THP_MEM_ALLOC_ENABLE"] = os.environ.get("THP_MEM_ALLOC_ENABLE", "1")
    # Roles that work at the same time compete for cores, and an idle thread must not spin.
    if config.rollout.staleness and not config.rollout.tokens_per_version:
        variables["OMP_WAIT_POLICY"] = "passive"
    return variables


def start_fork_server(config: Config) -> ForkServer | None:
    """Return the fork server for a run on the driver's own host, and start it if none fits."""
    if config.cluster.launcher != "local":
        return None
    return get_fork_server(_process_environment(config))


def check_cluster(cluster: ClusterConfig, num_hosts: int) -> None:
    """Raise ConfigError for a malformed address, a missing TorchStore or a bad option of a job."""
    for address in cluster.workers:
        is_local(address)
    if num_hosts > 1 and not store.is_installed():
        command = "pip install --no-deps torchstore==0.1.2 pygtrie"
        raise ConfigError(f"several hosts need TorchStore: {command}")
    if cluster.launcher in ("slurm", "kubernetes"):
        make_job(cluster, Path())


def _log_fault(failure: Any) -> None:
    """Only log a supervision fault, as the call that meets it raises.

    This replaces Monarch's own hook, which would raise KeyboardInterrupt in the driver.
    """
    logger.debug("%s", failure)


@cache
def _shut_down_patiently_at_exit() -> None:
    """Call this once Monarch has started, so that at exit it comes before Monarch's own handler.

    That one waits a second. On a busy machine its threads then outlive Python, and abort it.
    """
    atexit.register(lambda: monarch.actor.shutdown_context(host_timeout=0.3).get(timeout=30))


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
        with chatter_to(logs / "driver.log"):
            hosts = await stack.enter_async_context(_open_hosts(config.cluster, logs))
        _shut_down_patiently_at_exit()
        if fork_server is not None:  # Monarch gives a new process only 30 s to answer
            await fork_server.wait_for_imports()
        yield Cluster(
            hosts=hosts,
            logs=logs,
            environment=_process_environment(config),
            faults=config.faults,
            is_local=config.cluster.launcher == "local",
            fork_server=fork_server,
        )


@contextlib.asynccontextmanager
async def _open_hosts(cluster: ClusterConfig, logs: Path) -> AsyncIterator[HostMesh]:
    """Yield the launcher's hosts. Afterwards workers are left listening, and a job is killed."""
    if cluster.launcher == "local":
        with _short_socket_folder():
            hosts = this_host()
        yield hosts
    elif cluster.launcher == "workers":
        if not _is_one_machine(cluster):
            enable_transport("tcp")  # the workers have to reach the driver too
        with _short_socket_folder():
            try:
                hosts = attach_to_workers(ca="trust_all_connections", workers=cluster.workers)
                await asyncio.wait_for(hosts.initialized.as_asyncio(), _ATTACH_TIMEOUT_S)
            except Exception as error:
                raise RunError(f"cannot reach all of cluster.workers={cluster.workers}") from error
        yield hosts
    else:
        job = make_job(cluster, logs)
        try:
            with _short_socket_folder():
                state = await asyncio.to_thread(job.state, cached_path=None)
            yield getattr(state, _MESH_NAME)  # Monarch makes each mesh an attribute of the state
        finally:
            job.kill()


def make_job(cluster: ClusterConfig, logs: Path) -> Any:
    """Build Monarch's Slurm or Kubernetes job, without submitting it."""
    options = dict(cluster.options)
    try:
        if cluster.launcher == "slurm":
            from monarch.job import SlurmJob

            gpus = cluster.gpus_per_host if cluster.gpu else None
            defaults = {
                "job_name": _MESH_NAME,
                "python_exe": sys.executable,
                "gpus_per_node": gpus,
                "log_dir": str(logs),
            }
            return SlurmJob({_MESH_NAME: cluster.hosts}, **(defaults | options))
        from monarch.job.kubernetes import KubernetesJob

        job = KubernetesJob(options.pop("namespace", "default"), options.pop("timeout", None))
        job.add_mesh(_MESH_NAME, cluster.hosts, **options)
        return job
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(f"cluster.launcher={cluster.launcher!r}: {error}") from None


def serve(address: str) -> None:
    """Run a worker host that listens at `address`. It never returns."""
    with _short_socket_folder():
        run_worker_loop_forever(ca="trust_all_connections", address=address)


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

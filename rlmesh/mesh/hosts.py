"""Get a run its hosts: this machine, workers that are listening, or one of Monarch's jobs."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import monarch.actor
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
from rlmesh.mesh.processes import Cluster
from rlmesh.weights import store

logger = logging.getLogger(__name__)
_MESH = "rlmesh"
_ATTACH_TIMEOUT_S = 60
_MAX_SOCKET_FOLDER_BYTES = 80  # a socket's path has up to 107, and Monarch adds up to 25
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def is_local(address: str) -> bool:
    """Whether only this machine can reach a worker's address."""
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


def on_one_machine(cluster: ClusterConfig) -> bool:
    return cluster.launcher in ("local", "workers") and all(map(is_local, cluster.workers))


def environment(config: Config) -> dict[str, str]:
    """For every process of a run."""
    variables = dict(_LOOPBACK) if on_one_machine(config.cluster) else {}
    if config.device == "cpu":  # torch then asks for huge pages, which spares most page faults
        variables["THP_MEM_ALLOC_ENABLE"] = os.environ.get("THP_MEM_ALLOC_ENABLE", "1")
    if config.rollout.staleness:  # roles then compete for cores, and an idle thread must not spin
        variables["OMP_WAIT_POLICY"] = "passive"
    return variables


def check_cluster(cluster: ClusterConfig, num_hosts: int) -> None:
    for address in cluster.workers:
        is_local(address)
    if num_hosts > 1 and not store.is_installed():
        command = "pip install --no-deps torchstore==0.1.2 pygtrie"
        raise ConfigError(f"several hosts need TorchStore: {command}")
    if cluster.launcher in ("slurm", "kubernetes"):
        make_job(cluster, Path())


def _log_fault(failure: Any) -> None:
    """Monarch's own hook raises KeyboardInterrupt. Instead, the call that meets a fault raises."""
    logger.debug("%s", failure)


@contextlib.asynccontextmanager
async def open_cluster(config: Config, logs: Path) -> AsyncIterator[Cluster]:
    """Get the hosts, with Monarch's own messages going to a log."""
    monarch.actor.unhandled_fault_hook = _log_fault
    async with contextlib.AsyncExitStack() as stack:
        with chatter_to(logs / "driver.log"):
            hosts = await stack.enter_async_context(open_hosts(config.cluster, logs))
        is_own_host = config.cluster.launcher == "local"
        yield Cluster(hosts, logs, environment(config), config.faults, is_own_host)


@contextlib.asynccontextmanager
async def open_hosts(cluster: ClusterConfig, logs: Path) -> AsyncIterator[HostMesh]:
    """Workers are left listening afterwards. A job ends with the run."""
    if cluster.launcher == "local":
        with _short_socket_folder():
            hosts = this_host()
        yield hosts
    elif cluster.launcher == "workers":
        if not on_one_machine(cluster):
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
            yield getattr(state, _MESH)
        finally:
            job.kill()


def make_job(cluster: ClusterConfig, logs: Path) -> Any:
    """Describe the job, without submitting it."""
    options = dict(cluster.options)
    try:
        if cluster.launcher == "slurm":
            from monarch.job import SlurmJob

            gpus = cluster.gpus_per_host if cluster.gpu else None
            defaults = {"python_exe": sys.executable, "gpus_per_node": gpus, "log_dir": str(logs)}
            return SlurmJob({_MESH: cluster.hosts}, **{"job_name": _MESH, **defaults, **options})
        from monarch.job.kubernetes import KubernetesJob

        job = KubernetesJob(options.pop("namespace", "default"), options.pop("timeout", None))
        job.add_mesh(_MESH, cluster.hosts, **options)
        return job
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(f"cluster.launcher={cluster.launcher!r}: {error}") from None


def serve(address: str) -> None:
    with _short_socket_folder():
        run_worker_loop_forever(ca="trust_all_connections", address=address)


@contextlib.contextmanager
def _short_socket_folder() -> Iterator[None]:
    """While Monarch starts, offer it a folder for its sockets if its own choice would not do.

    That is XDG_RUNTIME_DIR or else TMPDIR, so the user's TMPDIR can stay as it is.
    """
    given = os.environ.get("XDG_RUNTIME_DIR")
    temporary = os.environ.get("TMPDIR", "/tmp")
    if _can_hold_sockets(temporary if given is None else given):
        yield
        return
    folder = next(filter(_can_hold_sockets, (temporary, "/tmp", "/var/tmp", "/dev/shm")), None)
    if folder is None:
        raise ConfigError(
            "Monarch has no folder for its sockets; set TMPDIR to a writable one whose path has "
            f"at most {_MAX_SOCKET_FOLDER_BYTES} bytes"
        )
    os.environ["XDG_RUNTIME_DIR"] = folder
    try:
        yield
    finally:
        if given is None:
            del os.environ["XDG_RUNTIME_DIR"]
        else:
            os.environ["XDG_RUNTIME_DIR"] = given


def _can_hold_sockets(folder: str) -> bool:
    is_short = len(os.fsencode(Path(folder).absolute())) <= _MAX_SOCKET_FOLDER_BYTES
    return is_short and os.access(folder, os.W_OK | os.X_OK) and Path(folder).is_dir()

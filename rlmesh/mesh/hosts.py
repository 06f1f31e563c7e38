"""Get a run its hosts: this machine, workers that are listening, or one of Monarch's jobs."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from monarch.actor import (
    HostMesh,
    attach_to_workers,
    enable_transport,
    run_worker_loop_forever,
    this_host,
)

from rlmesh.config.schema import ClusterConfig, Config
from rlmesh.errors import ConfigError, RunError
from rlmesh.weights import store

_MESH = "rlmesh"
_ATTACH_TIMEOUT_S = 60
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def is_local(address: str) -> bool:
    """Whether only this machine can reach a worker's address."""
    url = urlsplit(address)
    if url.scheme == "ipc" and (url.path or url.netloc):
        return True
    with contextlib.suppress(ValueError):
        if url.scheme == "tcp" and url.hostname and url.port:
            return url.hostname in ("localhost", "::1") or url.hostname.startswith("127.")
    raise ConfigError(f"a worker's address is tcp://HOST:PORT or ipc:///PATH, not {address!r}")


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


@contextlib.asynccontextmanager
async def open_hosts(cluster: ClusterConfig, logs: Path) -> AsyncIterator[HostMesh]:
    """Workers are left listening afterwards. A job ends with the run."""
    if cluster.launcher == "local":
        yield this_host()
    elif cluster.launcher == "workers":
        if not on_one_machine(cluster):
            enable_transport("tcp")  # the workers have to reach the driver too
        try:
            hosts = attach_to_workers(ca="trust_all_connections", workers=cluster.workers)
            await asyncio.wait_for(hosts.initialized.as_asyncio(), _ATTACH_TIMEOUT_S)
        except Exception as error:
            raise RunError(f"cannot reach all of cluster.workers={cluster.workers}") from error
        yield hosts
    else:
        job = make_job(cluster, logs)
        try:
            yield getattr(await asyncio.to_thread(job.state, cached_path=None), _MESH)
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
    run_worker_loop_forever(ca="trust_all_connections", address=address)

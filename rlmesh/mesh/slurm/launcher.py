"""Start a worker on each node of a Slurm job, wait for them, and say why if they do not come.

Monarch's own `SlurmJob` needs Slurm 24.05, and its workers outlive a killed driver.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from rlmesh.config.schema import ClusterConfig
from rlmesh.errors import ConfigError, RunError
from rlmesh.mesh import network
from rlmesh.mesh.attach import Hosts
from rlmesh.mesh.lifeline import Lifeline, open_lifeline
from rlmesh.mesh.slurm.jobs import Job, host_names, submitted
from rlmesh.mesh.slurm.options import (
    Options,
    log_file,
    parse_options,
    sbatch_arguments,
    workers_script,
)

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
# Attaches to workers by their addresses, through a gateway's if there is one.
Attach = Callable[[Sequence[str], str | None], Awaitable[Hosts]]

_WORKERS_TIMEOUT_S = 600  # from the job's start; imports can take minutes from a shared disk
_FIRST_POLL_S = 0.5
_LONGEST_POLL_S = 20
_STEP_END_TIMEOUT_S = 10
_NUM_LOG_LINES = 8


def check_slurm(cluster: ClusterConfig) -> None:
    """Raise ConfigError for a bad option, or for a job around this process that is too small."""
    parse_options(cluster)
    if (job_id := _own_job_id()) and (num_nodes := _num_own_nodes(cluster)) < cluster.hosts:
        raise ConfigError(
            f"cluster.hosts={cluster.hosts}, but this command runs in Slurm job {job_id}, which "
            f"has only {num_nodes}; ask for --nodes={cluster.hosts}, or unset SLURM_JOB_ID to "
            "have another job submitted"
        )


def _own_job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or None


def _num_own_nodes(cluster: ClusterConfig) -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", cluster.hosts))


@contextlib.asynccontextmanager
async def slurm_hosts(cluster: ClusterConfig, logs: Path, attach: Attach) -> AsyncIterator[Hosts]:
    """Yield `cluster.hosts` nodes. Afterwards their workers end, and so does a submitted job."""
    options = parse_options(cluster)
    job_id = _own_job_id()
    command = "srun" if job_id else "sbatch"
    if shutil.which(command) is None:
        raise ConfigError(f"cluster.launcher='slurm' needs Slurm's {command}, which is not in PATH")
    log_folder = (options.log_dir or logs).absolute()
    log_folder.mkdir(parents=True, exist_ok=True)

    # The lifeline closes first, or the SIGTERM of a cancelled job would come back through it.
    async with contextlib.AsyncExitStack() as stack, open_lifeline(_own_host(cluster)) as lifeline:
        uses_gateway = options.uses_gateway and not job_id
        script = workers_script(options, cluster.hosts, None if uses_gateway else lifeline.address)
        nodes: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        if job_id:
            logger.info(f"Starting workers on {cluster.hosts} of the nodes of Slurm job {job_id}")
            if _num_own_nodes(cluster) > cluster.hosts:
                logger.info(f"The others stay idle, as cluster.hosts={cluster.hosts}.")
            log = log_file(options, log_folder, job_id)
            ended = _wait_for_step(await stack.enter_async_context(_step(script, log)), job_id)
            nodes.set_result("")
        else:
            arguments = sbatch_arguments(options, cluster.hosts, log_folder)
            job = await stack.enter_async_context(submitted(script, arguments))
            logger.info(f"Submitted Slurm job {job.id}")
            log = log_file(options, log_folder, job.id)
            ended = _wait_for_job(job, options, nodes)
        end = asyncio.create_task(ended)
        try:
            if uses_gateway:
                addresses = await _unless(end, _named_addresses(nodes, options.port), log)
                gateway = options.attach_to or addresses[0]
            else:
                addresses = await _unless(end, _reported(lifeline, cluster.hosts, nodes, log), log)
                gateway = None
            hosts = await _unless(end, attach(addresses, gateway), log)
            end.add_done_callback(_warn_of_end)
            yield hosts
        finally:
            end.cancel()


def _own_host(cluster: ClusterConfig) -> str:
    """Return the address, or else the name, at which the nodes reach this host."""
    for address in psutil.net_if_addrs().get(cluster.interface or "", ()):
        if address.family == socket.AF_INET:
            return str(address.address)
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        if not network.is_loopback(ip := socket.gethostbyname(name)):
            return ip
    return name


@contextlib.asynccontextmanager
async def _step(script: str, log: Path) -> AsyncIterator[subprocess.Popen[bytes]]:
    """Run the workers as a step of this process's job. They end with their lifeline."""
    with log.open("ab") as output:
        step = subprocess.Popen(
            ["sh", "-c", script],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # away from the terminal's Ctrl-C
        )
    try:
        yield step
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(step.wait, _STEP_END_TIMEOUT_S)


async def _wait_for_step(step: subprocess.Popen[bytes], job_id: str) -> str:
    """Wait until the workers have ended, and return a description of that."""
    while step.poll() is None:
        await asyncio.sleep(_FIRST_POLL_S)
    return f"the workers in Slurm job {job_id} have ended, with status {step.returncode}"


async def _wait_for_job(job: Job, options: Options, nodes: asyncio.Future[str]) -> str:
    """Poll a job until it has ended or is overdue, and say which. `nodes` is set when it runs."""
    start = time.monotonic()
    delay_s = _FIRST_POLL_S
    last_status = None
    while True:
        await asyncio.sleep(delay_s)
        delay_s = min(1.5 * delay_s, _LONGEST_POLL_S)
        status = await job.status()
        if status is None:
            continue
        if status.has_ended:
            return f"Slurm job {job.id} has ended as {status}"
        if nodes.done():
            continue
        if status != last_status:
            logger.info(f"Slurm job {job.id} is {status} {status.nodes}".strip())
        last_status = status
        timeout_s = options.job_start_timeout
        if status.state == "RUNNING":
            nodes.set_result(status.nodes)
            delay_s = _FIRST_POLL_S
        elif timeout_s is not None and time.monotonic() - start > timeout_s:
            return f"Slurm job {job.id} is {status} after job_start_timeout={timeout_s:g}"


async def _reported(
    lifeline: Lifeline, count: int, nodes: asyncio.Future[str], log: Path
) -> list[str]:
    """Return the addresses that the workers report. Their time begins when the job does."""

    async def wait_until_overdue() -> str:
        await asyncio.shield(nodes)
        await asyncio.sleep(_WORKERS_TIMEOUT_S)
        return (
            f"after {_WORKERS_TIMEOUT_S} s only {len(lifeline.workers)} of {count} workers have "
            f"started ({', '.join(lifeline.workers) or 'none'})"
        )

    overdue = asyncio.create_task(wait_until_overdue())
    try:
        return await _unless(overdue, lifeline.wait_for_workers(count), log)
    finally:
        overdue.cancel()


async def _named_addresses(nodes: asyncio.Future[str], port: int) -> list[str]:
    return [f"tcp://{name}:{port}" for name in await host_names(await asyncio.shield(nodes))]


async def _unless(failure: asyncio.Task[str], work: Awaitable[_Result], log: Path) -> _Result:
    """Return the result of `work`. If `failure` comes first, raise it with the end of the log."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, failure], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
    finally:
        task.cancel()
    message = failure.result()
    with contextlib.suppress(OSError):  # a job that never ran has none
        lines = log.read_text(errors="replace").splitlines()[-_NUM_LOG_LINES:]
        message += f". {log} ends with:" + "".join(f"\n    {line}" for line in lines)
    raise RunError(message)


def _warn_of_end(end: asyncio.Task[str]) -> None:
    if not end.cancelled():
        logger.warning(end.result())

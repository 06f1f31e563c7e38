"""Submit a job, follow it, and cancel it, with commands whose output every Slurm writes alike."""

import asyncio
import contextlib
import logging
import os
import subprocess
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

from rlmesh.errors import ConfigError

logger = logging.getLogger(__name__)

_COMMAND_TIMEOUT_S = 60
_CANCEL_TIMEOUT_S = 10
_ENDED_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
    "FORGOTTEN",  # not Slurm's word: it lists an ended job only for a few minutes
}
# Submits the script $1 with the other arguments, and cancels the job when its input is closed. It
# is one process that does both, so that the driver cannot die between them.
_GUARD = """
trap '' HUP INT PIPE TERM
script=$1; shift
job=$(printf %s "$script" | sbatch --parsable "$@") || exit
job=$(echo "$job" | tail -n 1)
echo "$job"
exec >/dev/null 2>&1
case $job in *\\;*) export SLURM_CLUSTERS="${job#*;}";; esac
read -r _
for delay in 5 30 300; do scancel "${job%;*}" && exit; sleep $delay; done
"""


class JobStatus(NamedTuple):
    state: str
    reason: str = "None"
    nodes: str = ""  # in Slurm's short form, such as gpu[01-04]

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED_STATES

    def __str__(self) -> str:
        return self.state if self.reason == "None" else f"{self.state} ({self.reason})"


@dataclass(frozen=True)
class Job:
    """A submitted job."""

    id: str
    cluster: str  # empty unless it was sent to another one

    async def status(self) -> JobStatus | None:
        """Return what `squeue` says of the job, or None if it gives no answer this time."""
        command = ["squeue", "--noheader", "--states=all", "--format=%T|%r|%N", f"--jobs={self.id}"]
        if self.cluster:
            command.append(f"--clusters={self.cluster}")
        try:
            result = await _run(command)
        except (OSError, subprocess.TimeoutExpired) as error:
            logger.info(f"squeue failed, and will be asked again: {error}")
            return None
        if "Invalid job id" in result.stderr:
            return JobStatus("FORGOTTEN")
        for line in result.stdout.splitlines():
            if line.count("|") == 2:
                return JobStatus(*line.split("|"))
        logger.info(f"squeue failed, and will be asked again: {result.stderr.strip()}")
        return None


async def host_names(nodes: str) -> list[str]:
    """Expand a list of nodes in Slurm's short form."""
    return (await _run(["scontrol", "show", "hostnames", nodes])).stdout.split()


async def _run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    # A user's defaults for squeue, such as SQUEUE_PARTITION, could hide the job.
    variables = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    return await asyncio.to_thread(
        subprocess.run,
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=variables,
        timeout=_COMMAND_TIMEOUT_S,
    )


@contextlib.asynccontextmanager
async def submitted(script: str, arguments: Sequence[str]) -> AsyncIterator[Job]:
    """Submit a job, which is cancelled when the block ends or this process dies."""
    guard = subprocess.Popen(
        ["sh", "-c", _GUARD, "rlmesh-slurm-guard", script, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    assert guard.stdin is not None
    assert guard.stdout is not None
    try:
        *remarks, last_line = (await asyncio.to_thread(_read, guard.stdout)).splitlines() or [""]
        job_id, _, cluster = last_line.partition(";")
        if not job_id.isdecimal():
            raise ConfigError(f"Slurm refused the job: {' '.join([*remarks, last_line])}")
        for remark in remarks:
            logger.info(remark)
        yield Job(job_id, cluster)
    finally:
        guard.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it goes on trying without us
            await asyncio.to_thread(guard.wait, _CANCEL_TIMEOUT_S)


def _read(pipe: IO[str]) -> str:
    with pipe:
        return pipe.read()

"""What `cluster.options` may hold for the launcher "slurm", and the commands that it gives."""

import logging
import os
import re
import shlex
import sys
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path

from pydantic import IPvAnyAddress

from rlmesh.config.fields import check_ranges, with_declared_types
from rlmesh.config.ranges import NonBlankText, NonNegativeFloat, Port, PositiveInt
from rlmesh.config.schema import ClusterConfig
from rlmesh.errors import ConfigError, suggest
from rlmesh.mesh.network import is_local

logger = logging.getLogger(__name__)

_PYTHON = shlex.quote(sys.executable)
_BARE_FLAG = re.compile(r"--[\w-]+|-\w")  # one that has no value yet
_GATEWAY_PORT = 22222  # Monarch's default
_WARNING_S = 120  # how long before its time limit a submitted job gets SIGTERM


@dataclass(kw_only=True)
class Options:
    """The arguments of Monarch's `SlurmJob`. docs/slurm.md describes them."""

    partition: str | int | None = None
    account: str | int | None = None
    qos: str | int | None = None
    time_limit: str | int | None = None
    exclusive: bool = True
    gpus_per_node: str | int | None = None
    ntasks_per_node: PositiveInt = 1
    cpus_per_task: PositiveInt | None = None
    mem: str | int | None = None
    slurm_args: tuple[str, ...] = ()
    job_name: str = "rlmesh"
    job_start_timeout: NonNegativeFloat | None = None
    log_dir: Path | None = None
    python_exe: NonBlankText | Path = _PYTHON  # words for the shell
    monarch_port: Port | None = None
    bind_to: IPvAnyAddress | None = None
    out_of_cluster: bool = False
    attach_to: str | None = None

    @property
    def uses_gateway(self) -> bool:
        """Whether the workers cannot reach the driver, whose messages go through one of them."""
        return self.out_of_cluster or self.attach_to is not None

    @property
    def port(self) -> int:
        """The workers' port, or 0 if each takes a free one."""
        return self.monarch_port or (_GATEWAY_PORT if self.uses_gateway else 0)


def parse_options(cluster: ClusterConfig) -> Options:
    """Check `cluster.options` without asking Slurm, and raise ConfigError for a bad one."""
    known = [field.name for field in fields(Options)]
    for name in cluster.options:
        if name not in known:
            raise ConfigError(f"cluster.options has no {name!r} for Slurm; {suggest(name, known)}")
    given = dict(cluster.options)
    given.setdefault("gpus_per_node", cluster.gpus_per_host if cluster.gpu else None)
    options = with_declared_types(Options(**given), "cluster.options.")
    check_ranges(options, "cluster.options.")
    for argument in options.slurm_args:
        _check_quotes("slurm_args", argument)
    _check_quotes("python_exe", str(options.python_exe))
    if "/" in options.job_name:
        raise ConfigError(
            f"cluster.options.job_name={options.job_name!r} cannot have a '/', as it is part of "
            "the log's file name"
        )
    if options.attach_to is not None:
        try:
            is_local(options.attach_to)
        except ConfigError as error:
            raise ConfigError(f"cluster.options.attach_to: {error}") from None
    return options


def _check_quotes(option: str, words: str) -> None:
    try:
        shlex.split(words, comments=True)
    except ValueError as error:
        raise ConfigError(f"cluster.options.{option} has {words!r}: {error}") from None


def sbatch_arguments(options: Options, num_nodes: int, log_folder: Path) -> list[str]:
    """Return the flags for `sbatch`. Those of `slurm_args` come last, and so prevail."""
    name = f"{options.job_name}_{os.getpid()}"
    folder = str(log_folder).replace("%", "%%")  # Slurm expands patterns such as %j
    flags = {
        "job-name": name,
        "nodes": num_nodes,
        "ntasks-per-node": options.ntasks_per_node,
        "output": log_file(options, Path(folder), "%j"),
        "signal": f"TERM@{_WARNING_S}",
        "time": options.time_limit,
        "gpus-per-node": options.gpus_per_node,
        "cpus-per-task": options.cpus_per_task,
        "mem": options.mem,
        "partition": options.partition,
        "account": options.account,
        "qos": options.qos,
    }
    arguments = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    arguments.append("--no-requeue")  # a driver does not take new hosts in place of lost ones
    if options.exclusive:
        arguments.append("--exclusive")
    for before, argument in pairwise(("", *options.slurm_args)):
        if argument.startswith("-"):
            arguments += shlex.split(argument, comments=True)
        elif _BARE_FLAG.fullmatch(before):
            # Joined to its flag, as sbatch would take a word that no flag needs for the script.
            arguments[-1] += f"={argument}" if before.startswith("--") else argument
        else:
            logger.info(f"{argument!r} in cluster.options.slurm_args is no flag, and is left out.")
    return arguments


def log_file(options: Options, log_folder: Path, job_id: str) -> Path:
    """Return the file that gets the output of a job's `srun` and workers."""
    return log_folder / f"slurm_{job_id}_{options.job_name}_{os.getpid()}.out"


def workers_script(options: Options, num_nodes: int, driver: str | None) -> str:
    """Return a shell script that runs a worker on each node of a job, until they have ended."""
    worker = ["-m", "rlmesh.worker", f"tcp://:{options.port}"]
    if driver is not None:
        worker += ["--driver", driver]
    if options.bind_to is not None:
        worker += ["--bind-to", str(options.bind_to)]
    # These flags prevail over what srun would take from the job, or from a step around the driver.
    srun = (
        f"srun --nodes={num_nodes} --ntasks={num_nodes} --ntasks-per-node=1 --overlap "
        "--cpu-bind=none --export=ALL --kill-on-bad-exit=1 --label "
        f"{options.python_exe} {shlex.join(worker)} </dev/null >&2; echo $?"
    )
    # On SIGTERM srun would kill the ranks before they have saved. So it runs as an orphan in a
    # session of its own, where no signal to the job finds it, and this script waits for its status.
    return (
        "#!/bin/sh\n"
        "trap '' TERM\n"
        f"(setsid sh -c {shlex.quote(srun)} &) | {{ read -r status; exit ${{status:-1}}; }}\n"
    )

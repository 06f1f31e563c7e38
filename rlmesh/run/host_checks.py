"""The doctor's checks of a config's hosts: versions, paths, devices, a collective, bandwidth."""

import asyncio
import logging
import os
import shutil
import tempfile
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from rlmesh.errors import ConfigError, RunError
from rlmesh.kernels.devices import backend as device_backend
from rlmesh.mesh import probes
from rlmesh.mesh.hosts import open_cluster
from rlmesh.mesh.processes import Cluster, Endpoint, Processes
from rlmesh.placement.hardware import GIB
from rlmesh.placement.placement import Placement
from rlmesh.placement.roles import all_device_slots
from rlmesh.run.plan import Plan

logger = logging.getLogger(__name__)

_CALL_TIMEOUT_S = 600
_MEMORY_ADVICE = "end whatever else is using that host"


async def check_hosts(plan: Plan) -> None:
    """Acquire the plan's hosts as a run does, and show what they have.

    Raises RunError with a line for each fault, which names its host.
    """
    scratch = _folder_beside(plan.config.out)
    try:
        async with open_cluster(plan.config, scratch) as cluster:
            names = await _survey(cluster, _model_files(plan))
            await _try_links(cluster, plan.placement, names)
    except RunError as error:
        raise RunError(f"{error}\nThe logs are in {scratch}") from None
    shutil.rmtree(scratch, ignore_errors=True)
    logger.info("\nEvery host has passed.")


def _folder_beside(out: str | Path | None) -> Path:
    """Make a new folder on the run folder's file system, without touching the run folder."""
    parents = Path(out or "outputs/run").expanduser().resolve().parents
    parent = next((folder for folder in parents if folder.exists()), Path("/"))
    try:
        return Path(tempfile.mkdtemp(prefix="rlmesh-doctor-", dir=parent))
    except OSError as error:
        raise ConfigError(f"cannot create a folder in {parent}: {error.strerror}") from None


def _model_files(plan: Plan) -> list[Path]:
    """Return the files of every model that a rank reads."""
    placement = plan.placement
    specs = [placement.spec, placement.teacher, *(j.spec for j in placement.judges.values())]
    folders = {spec.folder for spec in specs if spec}
    folders |= {spec.adapter_folder.path for spec in specs if spec and spec.adapter_folder}
    return sorted(file for folder in folders for file in folder.iterdir() if file.is_file())


async def _survey(cluster: Cluster, files: list[Path]) -> list[str]:
    """Compare each host's versions and files with the driver's, and return the hosts' names."""
    versions = probes.versions()
    sizes = {file: probes.readable_size(file) for file in files}
    hosts = range(len(cluster.hosts))
    surveys = await asyncio.gather(*(_survey_host(cluster, host, files) for host in hosts))
    names = []
    faults = []
    for host, survey in enumerate(surveys):
        if survey is None:
            faults.append(f"host {host}: rlmesh cannot start there; see that worker's output")
            continue
        name = f"host {host} ({survey.name})"
        names.append(name)
        problems = survey.problems + [
            f"{package} is {survey.versions.get(package) or 'missing'}, and the driver's is {own}"
            for package, own in versions.items()
            if survey.versions.get(package) != own
        ]
        if other := [file for file in files if survey.sizes[file] != sizes[file]]:
            state = "cannot be read" if survey.sizes[other[0]] is None else "has another size"
            more = f", and {len(other) - 1} more files differ" if other[1:] else ""
            problems.append(f"{other[0]} {state}{more}")
        faults += [f"{name}: {problem}" for problem in problems]
        if not problems:
            logger.info(f"{name}: the driver's versions and paths; gloo on {survey.interface}")
    _raise_any(faults)
    return names


async def _survey_host(cluster: Cluster, host: int, files: list[Path]) -> probes.Survey | None:
    """Return None if no process starts there. It has no log, as it may not see that folder."""
    process = Processes(
        f"survey{host}", [host], cluster, False, _MEMORY_ADVICE, log_file=Path(os.devnull)
    )
    try:
        [actor] = process.spawn(probes.SurveyActor)
        survey: probes.Survey = await _call(process, actor, lambda a: a.survey, files, cluster.logs)
        return survey
    except RunError:
        return None
    finally:
        await process.stop()


async def _try_links(cluster: Cluster, placement: Placement, names: list[str]) -> None:
    """Start a rank on every device, add up over them all, and read weights between the hosts."""
    hardware = placement.hardware
    slots = all_device_slots(hardware)
    labels = [names[host] + ("" if gpu is None else f", device {gpu}") for host, gpu in slots]
    async with AsyncExitStack() as stack:
        ranks = Processes("doctor", [slot.host for slot in slots], cluster, False, _MEMORY_ADVICE)
        stack.push_async_callback(ranks.stop)
        actors = ranks.spawn(probes.LinkActor)

        found = await ranks.call(
            actors, lambda actor: actor.claim, lambda rank: [slots[rank].gpu], _CALL_TIMEOUT_S
        )
        _raise_errors(labels, found, "it cannot be used")
        for host, name in enumerate(names):
            pairs = zip(slots, found, strict=True)
            kinds = Counter(device.name for slot, device in pairs if slot.host == host)
            logger.info(f"{name}: {', '.join(f'{n} x {kind}' for kind, n in kinds.items())}")
        planned = placement.planned_bytes()
        _check_memory(labels, found, [planned[slot] for slot in slots])

        if len(slots) > 1:
            backend = device_backend(hardware.device)
            rendezvous = await ranks.open_rendezvous()
            rates = await ranks.call(
                actors,
                lambda actor: actor.all_reduce,
                lambda rank: [rendezvous, rank, len(slots), backend],
                _CALL_TIMEOUT_S,
            )
            _raise_errors(labels, rates, f"an all-reduce over {backend} failed")
            logger.info(f"All-reduce of {len(slots)} ranks over {backend}: {_speed(min(rates))}")

        if len(names) > 1:
            await _read_in_a_ring(ranks, actors[:: len(slots) // len(names)], names)


def _check_memory(labels: list[str], devices: list[probes.Device], planned: list[int]) -> None:
    """Raise RunError for each GPU that is too full. The plan knows only `cluster.gpu`."""
    _raise_any(
        [
            f"{label}: {size / GIB:.1f} GiB are planned, but this {name} has "
            f"{free_bytes / GIB:.1f} free; correct cluster.gpu, or {_MEMORY_ADVICE}"
            for label, (name, free_bytes), size in zip(labels, devices, planned, strict=True)
            if free_bytes is not None and size > free_bytes
        ]
    )


async def _read_in_a_ring(ranks: Processes, actors: list[Any], names: list[str]) -> None:
    """Have each host read buckets from the one before, one host at a time."""
    faults = []
    for host, name in enumerate(names):
        buffers = await _call(ranks, actors[host - 1], lambda actor: actor.offer)
        result = await _call(ranks, actors[host], lambda actor: actor.read, buffers)
        if isinstance(result, Exception):
            faults.append(f"{name}: it cannot read weights from {names[host - 1]}: {result}")
        else:
            backend, rate = result
            logger.info(f"Weights from {names[host - 1]} to {name} over {backend}: {_speed(rate)}")
    _raise_any(faults)


async def _call(processes: Processes, actor: Any, endpoint: Endpoint, *arguments: Any) -> Any:
    [result] = await processes.call([actor], endpoint, lambda _: arguments, _CALL_TIMEOUT_S)
    return result


def _speed(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e6:,.0f} MB/s"


def _raise_errors(labels: list[str], results: list[Any], what: str) -> None:
    """Raise RunError with a line for each result that is an error."""
    pairs = zip(labels, results, strict=True)
    errors = {label: str(r).partition("\n")[0] for label, r in pairs if isinstance(r, Exception)}
    _raise_any([f"{label}: {what}: {text}" for label, text in errors.items()])


def _raise_any(faults: list[str]) -> None:
    if faults:
        raise RunError("\n  ".join(["the hosts are not ready for this run:", *faults]))

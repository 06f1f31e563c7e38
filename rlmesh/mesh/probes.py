"""The actors with which the doctor examines a host. Importing this does not load torch."""

import hashlib
import os
import platform
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from monarch.actor import Actor, endpoint

from rlmesh.mesh.rendezvous import Rendezvous, interface_problem
from rlmesh.store.folder import package_versions

_COLLECTIVE_TIMEOUT = timedelta(seconds=120)
_COLLECTIVE_BYTES = 32 << 20


class Survey(NamedTuple):
    """What one host has."""

    name: str
    interface: str  # gloo's
    versions: dict[str, str | None]
    sizes: dict[Path, int | None]  # of files; None for one that cannot be read
    problems: list[str]


class Device(NamedTuple):
    """One device of a host."""

    name: str
    free_bytes: int | None  # None for a CPU


def versions() -> dict[str, str | None]:
    """Return what must be the same on every host. Two checkouts may have one version number."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    python = ".".join(platform.python_version_tuple()[:2])
    return {"Python": python, **package_versions(), "rlmesh's source": digest.hexdigest()[:8]}


def readable_size(file: Path) -> int | None:
    try:
        with file.open("rb") as opened:
            return opened.seek(0, os.SEEK_END)
    except OSError:
        return None


class SurveyActor(Actor):
    """Looks at a host's software, files and interfaces."""

    @endpoint
    async def survey(self, files: Sequence[Path], scratch: Path) -> Survey:
        """Describe the host. `scratch` is a new folder of the driver's, beside the run folder."""
        problems = [problem] if (problem := interface_problem()) else []
        try:
            (scratch / f"written-by-{os.uname().nodename}").touch()
        except FileNotFoundError:
            problems.append(f"it does not share the folder {scratch.parent} with the driver")
        except OSError as error:
            problems.append(f"it cannot write in {scratch.parent}: {error.strerror}")
        sizes = {file: readable_size(file) for file in files}
        interface = os.environ["GLOO_SOCKET_IFNAME"]
        return Survey(os.uname().nodename, interface, versions(), sizes, problems)


class LinkActor(Actor):
    """One device's end of the collective, and of the path that weights take.

    An error is returned and not raised, so that the doctor hears from every rank.
    """

    @endpoint
    async def claim(self, gpu: int | None) -> Device | Exception:
        """Take the device, and describe it as it was before."""
        import torch

        from rlmesh.kernels import devices, nvidia

        self._device = torch.device("cpu")
        if gpu is None:
            return Device("CPU", None)
        if gpu >= torch.accelerator.device_count():
            return LookupError(f"torch finds {torch.accelerator.device_count()} devices")
        module = torch.get_device_module(devices.accelerator())
        try:
            is_nvidia = nvidia.is_present()
            free_bytes = nvidia.free_bytes(gpu) if is_nvidia else module.mem_get_info(gpu)[0]
            self._device = devices.claim(gpu)
            torch.zeros(1, device=self._device)
        except RuntimeError as error:
            return error
        return Device(module.get_device_name(gpu), free_bytes)

    @endpoint
    async def all_reduce(
        self, rendezvous: Rendezvous, rank: int, size: int, backend: str
    ) -> float | Exception:
        """Check a sum over all ranks, and return the bytes that it reduced in a second."""
        import torch
        import torch.distributed as dist

        try:
            rendezvous.join(rank, size, _COLLECTIVE_TIMEOUT)
            group = dist.new_group(backend=backend, timeout=_COLLECTIVE_TIMEOUT)
            for _ in range(2):  # the first makes the connections
                values = torch.full((_COLLECTIVE_BYTES // 4,), rank + 1.0, device=self._device)
                start = time.perf_counter()
                dist.all_reduce(values, group=group)
                if not (values == size * (size + 1) // 2).all():
                    return ArithmeticError("the sum is wrong")
            return _COLLECTIVE_BYTES / (time.perf_counter() - start)
        except RuntimeError as error:
            return error

    @endpoint
    async def offer(self) -> list[Any]:
        """Return buckets for another host to read, as many as a relay reads at once."""
        import torch
        from monarch.rdma import RDMABuffer

        from rlmesh.weights.buckets import BUCKET_BYTES
        from rlmesh.weights.relay import READS_AT_ONCE

        self._buckets = torch.ones(READS_AT_ONCE, BUCKET_BYTES, dtype=torch.uint8)
        return [RDMABuffer(bucket) for bucket in self._buckets]

    @endpoint
    async def read(self, buffers: list[Any]) -> tuple[str, float] | Exception:
        """Read another host's buckets. Return Monarch's backend, and the bytes in a second."""
        import torch
        from monarch.rdma import RDMAAction, get_rdma_backend

        buckets = torch.zeros(len(buffers), buffers[0].size(), dtype=torch.uint8)
        action = RDMAAction()
        for bucket, buffer in zip(buckets, buffers, strict=True):
            action.read_remote(bucket, buffer)
        start = time.perf_counter()
        try:
            await action.submit().as_asyncio()
        except Exception as error:  # Monarch raises this very type
            return error
        seconds = time.perf_counter() - start
        if buckets.min() != 1:
            return ValueError("the bytes are wrong")
        return get_rdma_backend(), buckets.nbytes / seconds

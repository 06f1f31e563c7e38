"""Follow the hosts and devices that a run has, and keep a placement that fits them."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, product

from rlmesh.errors import ConfigError, RunError
from rlmesh.mesh.attach import answering, attach_again
from rlmesh.mesh.links import LinkError, renew_links
from rlmesh.mesh.probes import LinkActor
from rlmesh.mesh.processes import Cluster, Processes
from rlmesh.placement.roles import DeviceSlot, all_device_slots
from rlmesh.run.plan import Plan

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 5
_PROBE_TIMEOUT_S = 300  # a new process imports torch
_IN_USE_TEXTS = ("out of memory", "is/are busy")  # which the run's own ranks may be the cause of
_MAX_RANKS_PER_DEVICE = 256  # far more than fit; it only bounds the planning's time


class Capacity:
    """Has the cluster and the placement for the next set of meshes.

    A cluster has only the hosts that answered when it was made, and numbers them from 0.
    """

    def __init__(self, plan: Plan, cluster: Cluster) -> None:
        self.cluster = cluster
        self.placement = plan.placement
        self.dp = plan.config.trainer.dp  # that is wanted, where the devices allow
        self.is_short = False  # devices are missing that the wanted layout would use
        self._planner = plan.planner
        self._faults = plan.config.faults
        self._answering = cluster.workers  # when that was last checked
        # By the worker's address, or None if hosts cannot be lost; a CPU's number is None.
        self._lost_devices: set[tuple[str | None, int | None]] = set()

    @property
    def placed_dp(self) -> int:
        """The placement's `trainer.dp`, which is below the wanted one if devices are short."""
        return self.placement.roles[0].sharding.dp

    async def find_lost_hosts(self) -> bool:
        """Ask every host, and tell whether one of the cluster's has newly stopped answering."""
        cluster = self.cluster
        if not cluster.workers:
            return False
        await self._ask_hosts()
        lost = {n for n, worker in enumerate(cluster.workers) if worker not in self._answering}
        lost -= cluster.lost_hosts
        for host in sorted(lost):
            logger.warning(f"host {host}, at {cluster.workers[host]}, does not answer")
        cluster.lost_hosts.update(lost)
        return bool(lost)

    async def find_lost_devices(self) -> bool:
        """Start a process on every device, and tell whether one cannot be used any more."""
        slots = all_device_slots(self.placement.hardware)
        if len(slots) == 1:
            return False
        problems = await asyncio.gather(*map(self._try_device, slots))
        if all(problems):  # so the cause is not in one of them
            return False
        for slot, problem in zip(slots, problems, strict=True):
            if problem:
                logger.warning(f"{self.placement.device_name(slot)} is left out: {problem}")
                worker = self.cluster.workers[slot.host] if self.cluster.workers else None
                self._lost_devices.add((worker, slot.gpu))
        return any(problems)

    async def plan_again(self) -> None:
        """Place the run on the hosts that last answered, and attach to those.

        While nothing fits it waits for hosts, and raises RunError after `faults.host_wait_s`.
        """
        deadline = time.monotonic() + (self._faults.host_wait_s if self.cluster.workers else 0)
        has_warned = False
        while True:
            try:
                return await self._plan_and_attach()
            except (ConfigError, RunError) as error:
                if time.monotonic() >= deadline:
                    raise RunError(f"the run cannot go on with what is left: {error}") from None
                if not has_warned:
                    logger.warning(
                        f"waiting up to faults.host_wait_s={self._faults.host_wait_s:g} for hosts "
                        f"to return, as {error}"
                    )
                has_warned = True
            await asyncio.sleep(_POLL_INTERVAL_S)
            await self._ask_hosts()

    async def check_dp(self, dp: int) -> None:
        """Raise RunError unless the present devices can take that `trainer.dp`."""
        if dp > _MAX_RANKS_PER_DEVICE * self.placement.hardware.num_devices:
            raise RunError(f"no device has memory for its share of {dp} replicas")
        hosts = self._hosts(self.cluster.workers)
        try:
            placement = await asyncio.to_thread(self._planner.place, dp, *hosts)
        except ConfigError as error:
            raise RunError(str(error)) from None
        if (smaller := placement.roles[0].sharding.dp) < dp:
            raise RunError(
                f"hosts or devices are lost, and {dp} replicas would shrink to {smaller}"
            )

    async def wait_for_more_hosts(self) -> None:
        """Return once the run is short of devices, and another host is fit to join it.

        That host has answered twice in a row, and reaches the others.
        """
        earlier: set[str] = set()
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            own = self.cluster.workers
            if not (self.is_short and own):
                continue
            others = await self._which_answer([w for w in await self._listed() if w not in own])
            steady = [worker for worker in others if worker in earlier and self._is_usable(worker)]
            earlier = set(others)
            if steady:
                with suppress(RunError):
                    if len((await self._connect([*own, *steady])).workers) > len(own):
                        return

    def leave_out_hosts_besides(self, workers: Sequence[str]) -> None:
        """Count all devices of the cluster's other hosts as lost."""
        gpus = {slot.gpu for slot in all_device_slots(self._planner.hardware)}
        self._lost_devices |= set(product(set(self.cluster.workers) - set(workers), gpus))

    async def _connect(self, workers: list[str]) -> Cluster:
        """Attach to those of the workers that reach each other. A newcomer is the first to go."""
        own = self.cluster
        while workers:
            hosts = await attach_again(workers, own.driver_ip)
            cluster = replace(own, hosts=hosts, workers=tuple(workers), lost_hosts=set())
            try:
                await renew_links(cluster)
                return cluster
            except LinkError as error:
                blame = Counter(chain(*error.pairs) if error.pairs else workers)
                *_, worst = max((w not in own.workers, count, w) for w, count in blame.items())
                logger.warning(f"{worst} is left out, as {error}")
                workers = [worker for worker in workers if worker != worst]
        raise RunError("no host answers")

    async def _plan_and_attach(self) -> None:
        cluster = self.cluster
        if cluster.workers:  # even to the same ones, as a worker may have been started again
            cluster = await self._connect(list(filter(self._is_usable, self._answering)))
        hosts = self._hosts(cluster.workers)
        placement = await asyncio.to_thread(self._planner.place, self.dp, *hosts)
        num_needed = await asyncio.to_thread(self._planner.devices_needed, self.dp)
        self.cluster = cluster
        if placement.roles != self.placement.roles:
            logger.info(placement.describe())
        self.placement = placement
        self.is_short = placement.hardware.num_devices < num_needed

    def _hosts(self, workers: tuple[str, ...]) -> tuple[int, list[DeviceSlot]]:
        """Return the number of hosts that these workers make, and their lost devices."""
        names: Sequence[str | None] = workers or [None]
        lost = [DeviceSlot(names.index(at), gpu) for at, gpu in self._lost_devices if at in names]
        return len(workers) or self._planner.hardware.hosts, lost

    def _is_usable(self, worker: str) -> bool:
        num_lost = sum(at == worker for at, _ in self._lost_devices)
        return num_lost < len(self._planner.hardware.free_bytes)

    async def _listed(self) -> list[str]:
        assert self.cluster.list_workers is not None
        return await self.cluster.list_workers()

    async def _ask_hosts(self) -> None:
        known = list(dict.fromkeys([*await self._listed(), *self.cluster.workers]))
        self._answering = tuple(await self._which_answer(known))

    async def _which_answer(self, workers: list[str]) -> list[str]:
        """Return those that answer. One that is away may be having its devices mended."""
        found = await answering(workers, self.cluster.driver_ip, self._faults.silence_s)
        away = set(workers) - set(found)
        self._lost_devices = {(at, gpu) for at, gpu in self._lost_devices if at not in away}
        return found

    async def _try_device(self, slot: DeviceSlot) -> str | None:
        """Return why a new process cannot use the device, or None if it can."""
        process = Processes("probe", [slot.host], self.cluster, False, "end what else is using it")
        try:
            [found] = await process.call(
                process.spawn(LinkActor), lambda a: a.claim, lambda _: [slot.gpu], _PROBE_TIMEOUT_S
            )
        except RunError as error:
            found = error
        finally:
            await process.stop()
        if not isinstance(found, Exception) or any(text in str(found) for text in _IN_USE_TEXTS):
            return None
        return str(found).partition("\n")[0]

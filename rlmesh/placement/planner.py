"""Place a run again: with another number of data-parallel ranks, or on the devices that are left.

No layout changes a result, as long as the kernels and `trainer.microbatch_tokens` stay.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError
from rlmesh.models.parallel_sizes import possible_ep, possible_tp
from rlmesh.models.spec import ModelSpec
from rlmesh.placement.hardware import Hardware
from rlmesh.placement.placement import JudgeModel, Placement
from rlmesh.placement.roles import DeviceSlot, RoleKind, all_device_slots
from rlmesh.placement.sizing import check_fits, plan_placement

_Counts = dict[RoleKind, int]  # the trainer's `dp`, and the other roles' `replicas`


@dataclass(frozen=True)
class Planner:
    """Holds the arguments with which `plan_placement` first placed a run."""

    config: Config
    spec: ModelSpec
    hardware: Hardware
    typical_prompt_tokens: int
    judges: dict[str, JudgeModel]
    kinds: Collection[RoleKind]
    teacher: ModelSpec | None

    def devices_needed(self, dp: int) -> int:
        """Return how many of the run's devices its own layout uses, with that `trainer.dp`."""
        config = self._with(self._wanted(dp), self.hardware)
        return len(self._plan(config, self.hardware).planned_bytes())

    def place(self, dp: int, num_hosts: int, lost: Collection[DeviceSlot]) -> Placement:
        """Return the placement that comes closest to the run's own layout with that `trainer.dp`.

        It has `num_hosts` hosts, without their `lost` devices. Raises ConfigError if nothing fits.
        """
        hardware = self._without(replace(self.hardware, hosts=num_hosts), lost)
        if not hardware.num_devices:
            raise ConfigError("no device is left")
        errors = []
        for config in self._configs_to_try(dp, hardware):
            try:
                placement = self._plan(config, hardware)
                check_fits(placement)
                return placement
            except ConfigError as error:
                errors.append(error)
        raise errors[0]

    def _configs_to_try(self, dp: int, hardware: Hardware) -> Iterator[Config]:
        """Yield the layouts for this hardware, the best first.

        With devices missing, the roles shrink alike. If the trainer's shards are then too large,
        it takes the devices of all but one replica of the others, and then offloads its optimizer.
        """
        wanted = self._wanted(dp)
        share = Fraction(hardware.num_devices, self.devices_needed(dp))
        if share >= 1:
            yield self._with(wanted, hardware)
            return
        alike = self._shrunk(wanted, share)
        fewest = dict.fromkeys(wanted, 1)
        most_dp = min(dp, hardware.num_devices // self.config.trainer.tp)
        larger_dps = range(alike["trainer"], most_dp + 1)
        larger: list[_Counts] = [{**fewest, "trainer": size} for size in larger_dps]
        for offload in dict.fromkeys([self.config.trainer.offload_optimizer, True]):
            for counts in (alike, *larger, fewest):
                config = self._with(counts, hardware)
                yield replace(config, trainer=replace(config.trainer, offload_optimizer=offload))

    def _wanted(self, dp: int) -> _Counts:
        counts: _Counts = {
            "trainer": dp,
            "generator": self.config.generator.replicas,
            "reference": self.config.reference.replicas,
        }
        return {kind: count for kind, count in counts.items() if kind in self.kinds}

    def _shrunk(self, wanted: _Counts, share: Fraction) -> _Counts:
        """Take from the role that has lost least, until only `share` of the ranks are left."""

        def num_ranks(counts: _Counts) -> int:
            return sum(count * getattr(self.config, kind).tp for kind, count in counts.items())

        counts = dict(wanted)
        while num_ranks(counts) > share * num_ranks(wanted) and max(counts.values()) > 1:
            several = [kind for kind in reversed(counts) if counts[kind] > 1]
            counts[max(several, key=lambda kind: Fraction(counts[kind], wanted[kind]))] -= 1
        return counts

    def _with(self, counts: _Counts, hardware: Hardware) -> Config:
        """Return the config with these counts, and with the largest TP and EP that they allow."""
        has_lost_gpus = (
            hardware.device != "cpu" and hardware.num_devices < self.hardware.num_devices
        )
        sections = {}
        for kind, count in counts.items():
            own = getattr(self.config, kind)
            spec = self.teacher if self.teacher and kind == "reference" else self.spec
            most_tp = min(own.tp, hardware.num_devices) if has_lost_gpus else own.tp
            tp = max(size for size in possible_tp(spec) if size <= most_tp)
            eps = possible_ep(spec, tp * count if kind == "trainer" else tp)
            ep = own.ep and max(size for size in eps if size <= own.ep)
            sizes: dict[str, Any] = {"dp" if kind == "trainer" else "replicas": count}
            sections[str(kind)] = replace(own, tp=tp, ep=ep, **sizes)
        return replace(self.config, **sections)

    def _without(self, hardware: Hardware, lost: Collection[DeviceSlot]) -> Hardware:
        """Leave out the lost devices, and those of their hosts that no longer make a TP group."""
        hardware = replace(hardware, unused=frozenset(lost))
        tp = max(getattr(self.config, kind).tp for kind in self.kinds)
        left_over: list[DeviceSlot] = []
        for host in {slot.host for slot in lost}:
            slots = [slot for slot in all_device_slots(hardware) if slot.host == host]
            left_over += slots[len(slots) // tp * tp :]
        if len(left_over) == hardware.num_devices:
            return hardware
        return replace(hardware, unused=hardware.unused | set(left_over))

    def _plan(self, config: Config, hardware: Hardware) -> Placement:
        sizes = (self.typical_prompt_tokens, self.judges, self.kinds, self.teacher)
        return plan_placement(config, self.spec, hardware, *sizes)

"""Which device each rank of each role gets."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rlmesh.kernels.devices import backend as device_backend
from rlmesh.parallel.sharding import Sharding
from rlmesh.placement.hardware import Hardware

Kind = Literal["trainer", "generator", "reference", "judge"]


class DeviceSlot(NamedTuple):
    host: int
    gpu: int | None


@dataclass(frozen=True)
class Role:
    """One mesh: the trainer, the reference, or a replica of the generator or of a judge."""

    kind: Kind
    name: str
    sharding: Sharding
    device_slots: tuple[DeviceSlot, ...]  # by rank
    judge: str | None = None  # its name

    @property
    def pool(self) -> str:
        """What it has in common with its fellow replicas."""
        return self.judge or self.kind

    def backend(self, device_type: str, ranks: Iterable[int]) -> str:
        """An accelerator's own needs a device for each of a group's ranks."""
        device_slots = [self.device_slots[rank] for rank in ranks]
        return (
            device_backend(device_type) if len(set(device_slots)) == len(device_slots) else "gloo"
        )


def all_device_slots(hardware: Hardware) -> list[DeviceSlot]:
    gpus = range(len(hardware.free_bytes)) if hardware.device != "cpu" else [None]
    return [DeviceSlot(host, gpu) for host in range(hardware.hosts) for gpu in gpus]


def assign_devices(
    shardings: dict[Kind, Sharding], replicas: int, hardware: Hardware
) -> list[Role]:
    """The trainer takes the first GPUs, then the generators, then the reference.

    A role that finds too few left moves back onto the last ones, and wraps round if it needs more
    than there are. Hosts without GPUs are dealt whole meshes in turn.
    """
    devices, taken = all_device_slots(hardware), 0
    roles: list[Role] = []
    for kind, sharding in shardings.items():
        count = replicas if kind == "generator" else 1
        aligned = -(-taken // sharding.tp) * sharding.tp  # so that a TP group stays on one host
        first = max(min(aligned, len(devices) - count * sharding.size), 0)
        for replica in range(count):
            start = first + replica * sharding.size
            places = [
                start + rank if hardware.device != "cpu" else len(roles)
                for rank in range(sharding.size)
            ]
            name = f"{kind}{replica}" if count > 1 else kind
            roles.append(
                Role(kind, name, sharding, tuple(devices[p % len(devices)] for p in places))
            )
        taken = first + count * sharding.size
    return roles


def vacancies(size: int, roles: list[Role], hardware: Hardware) -> list[tuple[DeviceSlot, ...]]:
    """Where a further mesh could sit, those places first that have the fewest ranks."""
    devices, taken = (
        all_device_slots(hardware),
        Counter(s for role in roles for s in role.device_slots),
    )
    places = [(device,) * size for device in devices]
    if hardware.device != "cpu":
        starts = range(0, max(len(devices) - size, 0) + 1, size)
        places = [tuple(devices[(n + r) % len(devices)] for r in range(size)) for n in starts]
    places.reverse()  # of equally empty ones the last, which are furthest from the trainer
    return sorted(places, key=lambda device_slots: sum(taken[seat] for seat in device_slots))


def replica_name(pool: str, number: int) -> str:
    return f"{pool}{number}" if pool == "generator" else f"{pool}.{number}"

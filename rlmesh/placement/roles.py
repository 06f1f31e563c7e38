"""The roles of a run, and the device that each of their ranks gets."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import ceil
from typing import Literal, NamedTuple

from rlmesh.kernels.devices import backend as device_backend
from rlmesh.parallel.sharding import Sharding
from rlmesh.placement.hardware import Hardware

RoleKind = Literal["trainer", "generator", "reference", "judge"]


class DeviceSlot(NamedTuple):
    """One device of the cluster. Several ranks may share it."""

    host: int
    gpu: int | None  # None for the host's CPU


@dataclass(frozen=True)
class Role:
    """One mesh: the trainer, or one replica of the generator, of the reference or of a judge."""

    kind: RoleKind
    name: str
    sharding: Sharding
    device_slots: tuple[DeviceSlot, ...]  # by rank
    judge: str | None = None  # the name of the judge whose replica this is
    nccl_on_shared_gpus: bool = False

    @property
    def pool(self) -> str:
        """The name that all replicas of this role share."""
        return self.judge or self.kind

    @property
    def tp_spans_hosts(self) -> bool:
        """Whether the ranks of any tensor-parallel group are on several hosts."""
        hosts = [slot.host for slot in self.device_slots]
        return any(host != hosts[rank - rank % self.sharding.tp] for rank, host in enumerate(hosts))

    def backend(self, device_type: str, ranks: Iterable[int]) -> str:
        """Choose the backend of a process group of these ranks.

        An accelerator's own, such as NCCL, needs a device for each rank. Otherwise it is gloo,
        unless `nccl_variables` hide the sharing.
        """
        slots = [self.device_slots[rank] for rank in ranks]
        needs_gloo = len(set(slots)) < len(slots) and not self.nccl_on_shared_gpus
        return "gloo" if needs_gloo else device_backend(device_type)

    def nccl_variables(self, rank: int) -> dict[str, str]:
        """Return the environment variables with which NCCL accepts a rank on a GPU that is shared.

        It refuses two ranks on one GPU of one host, so each rank claims to be another host.
        """
        if not self.nccl_on_shared_gpus:
            return {}
        return {
            "NCCL_HOSTID": f"{self.name}-rank{rank}",
            "NCCL_IB_DISABLE": "1",
            "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
        }


def assign_devices(
    shardings: dict[RoleKind, Sharding], replicas: Mapping[RoleKind, int], hardware: Hardware
) -> list[Role]:
    """Give the first GPUs to the trainer, the next to the generators, and then the reference.

    A role that finds too few GPUs left is colocated on the last ones, and wraps around if it needs
    more than there are. Hosts without GPUs get whole meshes, round-robin.
    """
    slots = all_device_slots(hardware)
    roles: list[Role] = []
    next_free = 0
    for kind, sharding in shardings.items():
        num_replicas = replicas.get(kind, 1)
        num_ranks = num_replicas * sharding.size
        aligned = ceil(next_free / sharding.tp) * sharding.tp  # keeps a TP group on one host
        first = max(min(aligned, len(slots) - num_ranks), 0)
        for replica in range(num_replicas):
            if hardware.device == "cpu":
                own_slots = (slots[len(roles) % len(slots)],) * sharding.size
            else:
                own_slots = _consecutive(slots, first + replica * sharding.size, sharding.size)
            name = f"{kind}{replica}" if num_replicas > 1 else kind
            roles.append(Role(kind, name, sharding, own_slots))
        next_free = first + num_ranks
    return roles


def candidate_slots(
    num_ranks: int, roles: list[Role], hardware: Hardware
) -> list[tuple[DeviceSlot, ...]]:
    """Return where one more mesh could go, sorted by how many ranks of `roles` are there."""
    slots = all_device_slots(hardware)
    if hardware.device == "cpu":
        candidates = [(slot,) * num_ranks for slot in slots]
    else:
        starts = range(0, max(len(slots) - num_ranks, 0) + 1, num_ranks)
        candidates = [_consecutive(slots, start, num_ranks) for start in starts]
    candidates.reverse()  # a tie goes to the last devices, which are furthest from the trainer
    ranks_on = Counter(slot for role in roles for slot in role.device_slots)
    return sorted(candidates, key=lambda candidate: sum(ranks_on[slot] for slot in candidate))


def replica_name(pool: str, number: int) -> str:
    return f"{pool}{number}" if pool == "generator" else f"{pool}.{number}"


def all_device_slots(hardware: Hardware) -> list[DeviceSlot]:
    """Return every device of the cluster, host by host."""
    gpus = [None] if hardware.device == "cpu" else range(len(hardware.free_bytes))
    slots = (DeviceSlot(host, gpu) for host in range(hardware.hosts) for gpu in gpus)
    return [slot for slot in slots if slot not in hardware.unused]


def _consecutive(slots: list[DeviceSlot], start: int, count: int) -> tuple[DeviceSlot, ...]:
    """Return `count` slots from `start` on, wrapping around at the end."""
    return tuple(slots[index % len(slots)] for index in range(start, start + count))

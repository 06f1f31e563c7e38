"""Where each role runs, on what, and in how much memory."""

from collections import Counter
from dataclasses import dataclass, replace

from rlmesh.config.schema import AlgorithmConfig, TrainerConfig
from rlmesh.errors import RunError
from rlmesh.generator.types import Limits
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.sharding import Sharding
from rlmesh.placement.hardware import GIB, Hardware
from rlmesh.placement.roles import DeviceSlot, Kind, Role, vacancies

_CONTEXT_BYTES = GIB * 5 // 8
_USABLE_SHARE = 0.92  # of free memory; the rest is lost to the allocators' rounding


@dataclass(frozen=True)
class JudgeModel:
    """What each replica of one judge runs."""

    spec: ModelSpec
    kernels: str
    limits: Limits
    sharding: Sharding
    rank_bytes: int
    replicas: int  # at the start


@dataclass(frozen=True)
class Placement:
    """All that the roles are built from."""

    spec: ModelSpec
    hardware: Hardware
    roles: list[Role]
    kernels: str
    attention: str
    limits: Limits
    trainer: TrainerConfig  # with no size left at None
    algorithm: AlgorithmConfig
    num_versions: int  # of the weights, that exist at one time
    rank_bytes: dict[str, int]  # the memory planned for one rank, by `Role.pool`
    judges: dict[str, JudgeModel]

    def for_role(self, role: Role) -> "Placement":
        """A judge has its own model where the policy's is."""
        if role.judge is None:
            return self
        own = self.judges[role.judge]
        return replace(
            self, spec=own.spec, kernels=own.kernels, limits=own.limits, attention="varlen"
        )

    def attention_of(self, role: Role) -> str:
        """xformers' has no cache, and serves only the trainer and the reference."""
        is_sampling = role.kind in ("generator", "judge")
        return "varlen" if is_sampling and self.attention == "xformers" else self.attention

    def with_roles(self, *more: Role) -> "Placement":
        return replace(self, roles=[*self.roles, *more])

    def place_replica(self, like: Role, name: str) -> Role:
        """On the emptiest devices whose memory has room for it."""
        for device_slots in vacancies(like.sharding.size, self.roles, self.hardware):
            role = replace(like, name=name, device_slots=device_slots)
            before, after = self.spare_bytes(), self.with_roles(role).spare_bytes()
            if all(spare >= 0 or spare == before.get(place) for place, spare in after.items()):
                return role
        needed = self.rank_bytes[like.pool] / GIB
        raise RunError(f"no device has {needed:.1f} GiB free for each rank of {name}")

    def roles_of(self, kind: Kind) -> list[Role]:
        return [role for role in self.roles if role.kind == kind]

    def planned_bytes(self) -> Counter[DeviceSlot]:
        planned = Counter[DeviceSlot]()
        for role in self.roles:
            for place in role.device_slots:
                planned[place] += self.rank_bytes[role.pool]
        if self.hardware.hosts == 1 and not self.trainer.offload_optimizer:
            # A generator rank needs a context on each other GPU that it copies weights from.
            readers = [s for role in self.roles_of("generator") for s in role.device_slots]
            for place in set(self.roles[0].device_slots):
                planned[place] += _CONTEXT_BYTES * sum(reader != place for reader in readers)
        return planned

    def spare_bytes(self) -> dict[DeviceSlot, int]:
        planned = self.planned_bytes()
        return {p: int(self.free_bytes(p) * _USABLE_SHARE) - planned[p] for p in planned}

    def free_bytes(self, place: DeviceSlot) -> int:
        return self.hardware.free_bytes[place.gpu or 0]

    @property
    def trainer_peak_flops(self) -> float | None:
        peak = self.hardware.peak_flops
        return peak and peak * len(set(self.roles[0].device_slots))

    def describe(self) -> str:
        hardware = self.hardware
        lines = [f"On {hardware.num_devices} x {hardware.name}, with the {self.kernels} kernels:"]
        for role in self.roles:
            places = self.devices_of(role)
            size = f"{self.rank_bytes[role.pool] / GIB:.1f} GiB a rank"
            lines.append(
                f"  {role.name}: {role.sharding} on {places}{self._backends(role)}; {size}"
            )
        for place, planned in sorted(self.planned_bytes().items()):
            free = self.free_bytes(place) / GIB
            lines.append(f"  {self._name(place)}: {planned / GIB:.1f} GiB planned, {free:.1f} free")
        return "\n".join(lines)

    def devices_of(self, role: Role) -> str:
        return ", ".join(dict.fromkeys(map(self._name, role.device_slots)))

    def _name(self, place: DeviceSlot) -> str:
        kind = "GPU" if self.hardware.device == "cuda" else self.hardware.device.upper()
        device = kind if place.gpu is None else f"{kind} {place.gpu}"
        return device if self.hardware.hosts == 1 else f"host {place.host} {device}"

    def _backends(self, role: Role) -> str:
        groups = (
            role.sharding.members(rank, self.for_role(role).spec)
            for rank in range(role.sharding.size)
        )
        used = {
            f"{name} over {role.backend(self.hardware.device, ranks)}": None
            for members in groups
            for name, ranks in members.items()
            if name in vars(role.sharding) and len(ranks) > 1
        }
        return f" ({', '.join(used)})" if used else ""

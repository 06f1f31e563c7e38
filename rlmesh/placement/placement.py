"""The placement of a run: the devices of each role, and the memory that is planned on them."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rlmesh.config.schema import AlgorithmConfig, TrainerConfig
from rlmesh.errors import RunError
from rlmesh.generator.types import Limits
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.sharding import Sharding
from rlmesh.placement.hardware import GIB, Hardware
from rlmesh.placement.roles import DeviceSlot, Role, RoleKind, candidate_slots

_CUDA_CONTEXT_BYTES = GIB * 5 // 8
_USABLE_SHARE = 0.92  # of free memory; the rest is lost to the allocators' rounding


@dataclass(frozen=True)
class JudgeModel:
    """The model and the sizes of each replica of one judge."""

    spec: ModelSpec
    kernels: str
    limits: Limits
    sharding: Sharding
    rank_bytes: int  # the memory planned for one rank
    replicas: int  # at the start of the run


class ReplicaSize(NamedTuple):
    """The sizes of one replica of the generator."""

    limits: Limits
    rank_bytes: int


@dataclass(frozen=True)
class Placement:
    """Everything that is needed to build the ranks of every role."""

    spec: ModelSpec
    hardware: Hardware
    roles: list[Role]  # the trainer, if there is one, is the first
    kernels: str
    attention: str
    limits: Limits
    trainer: TrainerConfig  # with every size that was None filled in
    algorithm: AlgorithmConfig
    num_versions: int  # of the weights that are published at one time; 0 without a generator
    rank_bytes: dict[str, int]  # the memory planned for one rank, by `Role.pool`
    judges: dict[str, JudgeModel]
    teacher: ModelSpec | None = None  # `reference.model`, which the reference runs if it is set
    # By name, the generators whose devices have no room for caches as large as those of `limits`.
    smaller_replicas: dict[str, ReplicaSize] = field(default_factory=dict)

    @property
    def trainer_peak_flops(self) -> float | None:
        """The peak FLOP/s of all the trainer's devices together, or None if it is not known."""
        peak = self.hardware.peak_flops
        return None if peak is None else peak * len(self._trainer_slots)

    def roles_of(self, kind: RoleKind) -> list[Role]:
        return [role for role in self.roles if role.kind == kind]

    def for_role(self, role: Role) -> "Placement":
        """Return the placement to build `role` from. A judge or a teacher has its own model."""
        if role.kind == "reference" and self.teacher is not None:
            return replace(self, spec=self.teacher)
        if role.name in self.smaller_replicas:
            return replace(self, limits=self.smaller_replicas[role.name].limits)
        if role.judge is None:
            return self
        judge = self.judges[role.judge]
        return replace(
            self, spec=judge.spec, kernels=judge.kernels, limits=judge.limits, attention="varlen"
        )

    def rank_bytes_of(self, role: Role) -> int:
        """Return the memory that is planned for one rank of `role`."""
        if role.name in self.smaller_replicas:
            return self.smaller_replicas[role.name].rank_bytes
        return self.rank_bytes[role.pool]

    def attention_of(self, role: Role) -> str:
        """Return the role's attention backend. xformers has no KV cache, so it cannot generate."""
        generates = role.kind in ("generator", "judge")
        return "varlen" if generates and self.attention == "xformers" else self.attention

    def keeps(self, role: Role, former: "Placement") -> bool:
        """Tell whether a mesh that was built from the `former` placement may stay in this one.

        A replica that scaling has added stays only if nothing else has moved.
        """
        has_place = role in self.roles or self.roles == former.roles
        return has_place and self.for_role(role).limits == former.for_role(role).limits

    def with_roles(self, *added: Role) -> "Placement":
        return replace(self, roles=[*self.roles, *added])

    def place_replica(self, template: Role, name: str) -> Role:
        """Place one more replica of `template` on the emptiest devices that have memory for it.

        Raises RunError if there are none.
        """
        spare_before = self.spare_bytes()
        for slots in candidate_slots(template.sharding.size, self.roles, self.hardware):
            role = replace(template, name=name, device_slots=slots)
            spare_after = self.with_roles(role).spare_bytes()
            # A device that was short of memory already does not count, if it gets no more load.
            if all(n >= 0 or n == spare_before.get(slot) for slot, n in spare_after.items()):
                return role
        needed_gib = self.rank_bytes[template.pool] / GIB
        raise RunError(f"no device has {needed_gib:.1f} GiB free for each rank of {name}")

    def planned_bytes(self) -> Counter[DeviceSlot]:
        """Return the memory that all roles together need on each device that is in use."""
        planned = Counter[DeviceSlot]()
        for role in self.roles:
            for slot in role.device_slots:
                planned[slot] += self.rank_bytes_of(role)
        if self.hardware.hosts == 1 and not self.trainer.offload_optimizer:
            # Without peer access, which a plan cannot know of, a generator rank needs a CUDA
            # context on each other GPU that it copies weights from.
            readers = [slot for role in self.roles_of("generator") for slot in role.device_slots]
            for slot in self._trainer_slots:
                planned[slot] += _CUDA_CONTEXT_BYTES * sum(reader != slot for reader in readers)
        return planned

    def spare_bytes(self) -> dict[DeviceSlot, int]:
        """Return the usable memory that the plan leaves on each device. It may be negative."""
        return {
            slot: int(self.free_bytes(slot) * _USABLE_SHARE) - planned
            for slot, planned in self.planned_bytes().items()
        }

    def free_bytes(self, slot: DeviceSlot) -> int:
        """Return the memory that was free on the device before the run started."""
        return self.hardware.free_bytes[slot.gpu or 0]

    def describe(self) -> str:
        """Return a summary for the user, with a line for each role and for each device."""
        hardware = self.hardware
        lines = [f"On {hardware.num_devices} x {hardware.name}, with the {self.kernels} kernels:"]
        for role in self.roles:
            devices = self.devices_of(role) + self._describe_backends(role)
            rank_gib = self.rank_bytes_of(role) / GIB
            lines.append(f"  {role.name}: {role.sharding} on {devices}; {rank_gib:.1f} GiB a rank")
        for slot, planned in sorted(self.planned_bytes().items()):
            memory = f"{planned / GIB:.1f} GiB planned, {self.free_bytes(slot) / GIB:.1f} free"
            lines.append(f"  {self.device_name(slot)}: {memory}")
        return "\n".join(lines)

    def warnings(self) -> list[str]:
        """Return what will work, but wastes hosts or time."""
        warnings = []
        num_idle = self.hardware.hosts - len({slot.host for slot in self.planned_bytes()})
        if num_idle:
            warnings.append(
                f"{num_idle} of the {self.hardware.hosts} hosts have no role at the start, and are "
                "spares; raise trainer.dp or generator.replicas to use them"
            )
        warnings += [
            f"a tensor-parallel group of {role.name} spans hosts, so every layer waits for the "
            "network; choose a tp that divides a host's GPUs"
            for role in self.roles
            if role.tp_spans_hosts
        ]
        return warnings

    def devices_of(self, role: Role) -> str:
        """Name the role's devices, each once."""
        return ", ".join(dict.fromkeys(map(self.device_name, role.device_slots)))

    def device_name(self, slot: DeviceSlot) -> str:
        kind = "GPU" if self.hardware.device == "cuda" else self.hardware.device.upper()
        device = kind if slot.gpu is None else f"{kind} {slot.gpu}"
        return device if self.hardware.hosts == 1 else f"host {slot.host} {device}"

    @property
    def _trainer_slots(self) -> set[DeviceSlot]:
        return {slot for role in self.roles_of("trainer") for slot in role.device_slots}

    def _describe_backends(self, role: Role) -> str:
        """Return a text such as " (dp over nccl, tp over gloo)", or none for a single rank."""
        backends = []
        for rank in range(role.sharding.size):
            for group, ranks in role.sharding.members(rank).items():
                if len(ranks) > 1:
                    backends.append(f"{group} over {role.backend(self.hardware.device, ranks)}")
        return f" ({', '.join(dict.fromkeys(backends))})" if backends else ""

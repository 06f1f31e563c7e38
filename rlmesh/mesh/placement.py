"""Decide the devices, the kernels and every size, before any process starts."""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from rlmesh.config.judge import Judge
from rlmesh.config.schema import AlgorithmConfig, Config, TrainerConfig
from rlmesh.config.validation import tasks_of
from rlmesh.contracts import Sampling
from rlmesh.errors import ConfigError, RunError
from rlmesh.generator.work import Limits
from rlmesh.kernels.sets import KERNELS, choose_cpu_kernels
from rlmesh.mesh.hardware import GIB, Hardware
from rlmesh.mesh.memory import Footprint
from rlmesh.mesh.seating import Kind, Role, Seat, replica_name, seat, vacancies
from rlmesh.models.decoder import Decoder
from rlmesh.models.sharding import Ranks, Sharding, checked_sharding
from rlmesh.models.spec import ModelSpec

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

    def seen_by(self, role: Role) -> "Placement":
        """A judge has its own model where the policy's is."""
        if role.judge is None:
            return self
        own = self.judges[role.judge]
        return replace(
            self, spec=own.spec, kernels=own.kernels, limits=own.limits, attention="varlen"
        )

    def with_roles(self, *more: Role) -> "Placement":
        return replace(self, roles=[*self.roles, *more])

    def further_replica(self, like: Role, name: str) -> Role:
        """On the emptiest devices whose memory has room for it."""
        for seats in vacancies(like.sharding.size, self.roles, self.hardware):
            role = replace(like, name=name, seats=seats)
            spare = _spare_bytes(self.with_roles(role))
            if all(spare[place] >= 0 for place in seats):
                return role
        needed = self.rank_bytes[like.pool] / GIB
        raise RunError(f"no device has {needed:.1f} GiB free for each rank of {name}")

    def roles_of(self, kind: Kind) -> list[Role]:
        return [role for role in self.roles if role.kind == kind]

    def planned_bytes(self) -> Counter[Seat]:
        planned = Counter[Seat]()
        for role in self.roles:
            for place in role.seats:
                planned[place] += self.rank_bytes[role.pool]
        if self.hardware.hosts == 1 and not self.trainer.offload_optimizer:
            # A generator rank needs a CUDA context on each other GPU that it copies weights from.
            readers = [s for role in self.roles_of("generator") for s in role.seats]
            for place in set(self.roles[0].seats):
                planned[place] += _CONTEXT_BYTES * sum(reader != place for reader in readers)
        return planned

    def free_bytes(self, place: Seat) -> int:
        return self.hardware.free_bytes[place.gpu or 0]

    @property
    def trainer_peak_flops(self) -> float | None:
        peak = self.hardware.peak_flops
        return peak and peak * len(set(self.roles[0].seats))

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
        return ", ".join(dict.fromkeys(map(self._name, role.seats)))

    def _name(self, place: Seat) -> str:
        device = "CPU" if place.gpu is None else f"GPU {place.gpu}"
        return device if self.hardware.hosts == 1 else f"host {place.host} {device}"

    def _backends(self, role: Role) -> str:
        groups = (
            role.sharding.members(rank, self.seen_by(role).spec)
            for rank in range(role.sharding.size)
        )
        used = {
            f"{name} over {role.backend(ranks)}": None
            for members in groups
            for name, ranks in members.items()
            if name in vars(role.sharding) and len(ranks) > 1
        }
        return f" ({', '.join(used)})" if used else ""


def place(
    config: Config,
    spec: ModelSpec,
    hardware: Hardware,
    typical_prompt_tokens: int,
    judges: dict[str, JudgeModel],
) -> Placement:
    """Memory decides only what changes no result: the cache's size, and recomputation."""
    rollout, on_cpu = config.rollout, hardware.device == "cpu"
    shardings = _shardings(config, spec)
    ranks = {kind: Ranks.of(sharding, 0, spec) for kind, sharding in shardings.items()}
    roles = seat(shardings, config.generator.replicas, hardware)
    for name, judge in judges.items():
        for number in range(judge.replicas):
            seats = vacancies(judge.sharding.size, roles, hardware)[0]
            roles.append(Role("judge", replica_name(name, number), judge.sharding, seats, name))
    kernels = _kernels(config, spec, hardware, list(ranks.values()))
    truncates = Sampling(top_k=rollout.top_k, top_p=rollout.top_p).truncates
    footprints = {
        kind: Footprint(
            Decoder(spec, KERNELS[kernels], ranks[kind]), torch.device(hardware.device), truncates
        )
        for kind in shardings
    }
    assert rollout.max_context is not None
    smallest = generator_limits(hardware.device, rollout.max_context, cache_tokens=0)
    microbatch_tokens = config.trainer.microbatch_tokens or (1024 if on_cpu else 16384)
    num_tokens = max(microbatch_tokens, rollout.max_context)

    def placed(cache_tokens: int, recompute: bool) -> Placement:
        limits = replace(smallest, cache_tokens=cache_tokens)
        trainer = replace(config.trainer, microbatch_tokens=microbatch_tokens, recompute=recompute)
        rank_bytes = {
            **{name: judge.rank_bytes for name, judge in judges.items()},
            "trainer": footprints["trainer"].trainer(
                num_tokens, recompute, trainer.offload_optimizer, rollout.staleness + 1
            ),
            "generator": footprints["generator"].generator(limits),
        }
        if "reference" in footprints:
            rank_bytes["reference"] = footprints["reference"].reference(num_tokens)
        return Placement(
            spec,
            hardware,
            roles,
            kernels,
            config.attention,
            limits,
            trainer,
            config.algorithm,
            rollout.staleness + 1,
            rank_bytes,
            judges,
        )

    # Room for a replica's share of a step, and for an evaluation to run as many sequences at once.
    slack = 2 * (smallest.page_size + smallest.decode_steps)
    talks = any(task.tools or task.episode for task in tasks_of(config))
    added = 2 * rollout.max_turns * rollout.max_tokens if talks else rollout.max_tokens
    per_sample = min(typical_prompt_tokens + added, rollout.max_context) + slack
    wanted = -(-rollout.prompts // config.generator.replicas) * rollout.group_size * per_sample
    recompute = config.trainer.recompute
    if recompute is None:
        spare = _spare_bytes(placed(wanted, False))
        recompute = any(spare[place] < 0 for place in roles[0].seats)
    spare = _spare_bytes(placed(0, recompute))
    caches = Counter(place for role in roles if role.kind == "generator" for place in role.seats)
    extra = min(
        spare[place] // (count * footprints["generator"].cache_token)
        for place, count in caches.items()
    )
    return placed(
        max(min(wanted, smallest.max_positions + extra - smallest.page_size), 0), recompute
    )


def size_judge(
    judge: Judge, spec: ModelSpec, config: Config, hardware: Hardware, max_context: int,
    typical_tokens: int,
) -> JudgeModel:  # fmt: skip
    """Its cache holds its share of a step's questions, in at most a quarter of a device."""
    sharding = checked_sharding("Judge", spec, 1, judge.tp, judge.ep)
    ranks = Ranks.of(sharding, 0, spec)
    kernels = _kernels(config, spec, hardware, [ranks])
    footprint = Footprint(
        Decoder(spec, KERNELS[kernels], ranks), torch.device(hardware.device), False
    )
    limits = generator_limits(hardware.device, max_context, 0)
    count = -(-config.rollout.prompts * config.rollout.group_size // judge.replicas)
    each = min(typical_tokens, max_context) + 2 * (limits.page_size + limits.decode_steps)
    most = min(hardware.free_bytes) // 4 // footprint.cache_token
    limits = replace(limits, cache_tokens=min(min(count, limits.max_sequences) * each, most))
    return JudgeModel(spec, kernels, limits, sharding, footprint.generator(limits), judge.replicas)


def generator_limits(device: str, max_context: int, cache_tokens: int) -> Limits:
    on_cpu = device == "cpu"
    return Limits(
        max_context=max_context,
        max_sequences=128 if on_cpu else 1024,
        max_step_tokens=1024 if on_cpu else 8192,
        # A CPU cannot sample while the scheduler works, and would compute past a turn's end.
        decode_steps=0 if on_cpu else 16,
        # Only whole pages are shared, so each sample of a group redoes its prompt's last one.
        page_size=4 if on_cpu else 16,
        cache_tokens=cache_tokens,
    )


def check_fits(placement: Placement) -> None:
    if any(size > placement.free_bytes(place) for place, size in placement.planned_bytes().items()):
        raise ConfigError(
            f"the run does not fit in memory. {placement.describe()}\nLower "
            "trainer.microbatch_tokens, rollout.max_context or rollout.staleness, set "
            "algorithm.kl=0 to drop the reference, or on GPUs set trainer.offload_optimizer or "
            "shard over more of them"
        )


def _spare_bytes(placement: Placement) -> dict[Seat, int]:
    planned = placement.planned_bytes()
    return {p: int(placement.free_bytes(p) * _USABLE_SHARE) - planned[p] for p in planned}


def _shardings(config: Config, spec: ModelSpec) -> dict[Kind, Sharding]:
    trainer, generator, reference = config.trainer, config.generator, config.reference
    shardings: dict[Kind, Sharding] = {
        "trainer": checked_sharding("trainer", spec, trainer.dp, trainer.tp, trainer.ep),
        "generator": checked_sharding("generator", spec, 1, generator.tp, generator.ep),
    }
    if config.algorithm.kl:
        shardings["reference"] = checked_sharding("reference", spec, 1, reference.tp, reference.ep)
    return shardings


def _kernels(config: Config, spec: ModelSpec, hardware: Hardware, ranks: list[Ranks]) -> str:
    if hardware.device == "cuda":
        return "triton" if config.kernels == "auto" else config.kernels
    if config.kernels == "triton":
        raise ConfigError("kernels='triton' needs a CUDA device; use 'auto'")
    if config.kernels != "auto":
        return config.kernels
    decoders = [Decoder(spec, KERNELS["torch-fp32"], shard) for shard in ranks]
    return choose_cpu_kernels(set().union(*(decoder.matmul_shapes() for decoder in decoders)))

"""Decide the devices, the kernels and every size, before any process starts."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from math import ceil

import torch.distributed as dist

from rlmesh.config.judge import Judge
from rlmesh.config.schema import Config, TrainerConfig
from rlmesh.config.validation import tasks_of
from rlmesh.errors import ConfigError
from rlmesh.generator.cache_layout import CacheLayout
from rlmesh.generator.types import Limits
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.parallel_sizes import make_sharding
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.sharding import Ranks, Sharding
from rlmesh.placement.cache_sizing import CacheSizer, Workload
from rlmesh.placement.hardware import Hardware
from rlmesh.placement.kernel_choice import kernels_for_models
from rlmesh.placement.memory import MemoryEstimator
from rlmesh.placement.placement import JudgeModel, Placement, ReplicaSize
from rlmesh.placement.roles import Role, RoleKind, assign_devices, candidate_slots, replica_name
from rlmesh.types import Sampling


def plan_placement(
    config: Config,
    spec: ModelSpec,
    hardware: Hardware,
    typical_prompt_tokens: int,
    judges: dict[str, JudgeModel],
    kinds: Collection[RoleKind],
    teacher: ModelSpec | None,
) -> Placement:
    """Assign devices to roles of these kinds, and fit the trainer and the KV cache into memory.

    Free memory decides only what changes no result: the recomputation and the sharding of
    activations, and the size of the KV cache. The placement may still be too large, which
    `check_fits` tells. The reference runs `teacher`, or without one the policy's own model.
    """
    rollout = config.rollout
    assert rollout.max_context is not None
    with_generator = "generator" in kinds
    shardings = _shardings(config, spec, teacher or spec, kinds)
    specs = {kind: teacher if teacher and kind == "reference" else spec for kind in shardings}
    ranks = {kind: Ranks.of(sharding, 0, specs[kind]) for kind, sharding in shardings.items()}
    # A trainer that does not start still counts in the choice of kernels, as it did in its run.
    placed = {kind: shardings[kind] for kind in shardings if kind in kinds}
    roles = _assign_roles(placed, config, judges, hardware)
    if config.cluster.nccl_on_shared_gpus and hardware.is_nvidia:
        roles = [replace(role, nccl_on_shared_gpus=True) for role in roles]
    kernels = kernels_for_models(config, [(specs[kind], ranks[kind]) for kind in ranks], hardware)
    truncates = Sampling(top_k=rollout.top_k, top_p=rollout.top_p).truncates
    decoders = {kind: Decoder(specs[kind], KERNELS[kernels], ranks[kind]) for kind in ranks}
    memory = {
        kind: MemoryEstimator(decoder, hardware.device, truncates)
        for kind, decoder in decoders.items()
    }
    smallest = generator_limits(hardware.device, rollout.max_context, config.generator.draft_tokens)
    default_microbatch_tokens = 1024 if hardware.device == "cpu" else 16384
    microbatch_tokens = config.trainer.microbatch_tokens or default_microbatch_tokens
    max_pass_tokens = max(microbatch_tokens, rollout.max_context)
    num_versions = rollout.staleness + 1 if with_generator else 0

    def placement_with(limits: Limits, trainer: TrainerConfig) -> Placement:
        rank_bytes = {name: judge.rank_bytes for name, judge in judges.items()}
        rank_bytes["trainer"] = memory["trainer"].trainer_bytes(
            max_pass_tokens, trainer, num_versions
        )
        if with_generator:
            rank_bytes["generator"] = memory["generator"].generator_bytes(limits)
        if "reference" in kinds:
            rank_bytes["reference"] = memory["reference"].reference_bytes(max_pass_tokens)
        return Placement(
            spec=spec,
            hardware=hardware,
            roles=roles,
            kernels=kernels,
            attention=config.attention,
            limits=limits,
            trainer=trainer,
            algorithm=config.algorithm,
            num_versions=num_versions,
            rank_bytes=rank_bytes,
            judges=judges,
            teacher=teacher,
        )

    def trainer_beside(limits: Limits) -> TrainerConfig:
        for trainer in _ways_to_train(replace(config.trainer, microbatch_tokens=microbatch_tokens)):
            spare = placement_with(limits, trainer).spare_bytes()
            if all(spare[slot] >= 0 for slot in roles[0].device_slots):
                break
        return trainer

    if not with_generator:
        return placement_with(smallest, trainer_beside(smallest))
    sizer = CacheSizer(decoders["generator"], smallest, _workload(config, typical_prompt_tokens))
    trainer = trainer_beside(sizer.wanted())
    smallest_bytes = CacheLayout(decoders["generator"], smallest).num_bytes
    spare_bytes = _spare_bytes_per_generator_rank(placement_with(smallest, trainer))
    within = {spare: sizer.within(smallest_bytes + spare) for spare in set(spare_bytes.values())}
    largest = within[max(within)]
    smaller_replicas = {
        name: ReplicaSize(within[spare], memory["generator"].generator_bytes(within[spare]))
        for name, spare in spare_bytes.items()
        if within[spare] != largest
    }
    return replace(placement_with(largest, trainer), smaller_replicas=smaller_replicas)


def size_judge(
    judge: Judge,
    spec: ModelSpec,
    config: Config,
    hardware: Hardware,
    max_context: int,
    typical_tokens: int,
) -> JudgeModel:
    """Choose the kernels and sizes of a judge's replicas.

    A replica's caches hold its share of a step's questions, in at most a quarter of a device.
    """
    sharding = make_sharding("Judge", spec, 1, judge.tp, judge.ep)
    ranks = Ranks.of(sharding, 0, spec)
    kernels = kernels_for_models(config, [(spec, ranks)], hardware)
    decoder = Decoder(spec, KERNELS[kernels], ranks)
    memory = MemoryEstimator(decoder, hardware.device, truncates=False)
    smallest = generator_limits(hardware.device, max_context)
    num_questions = ceil(config.rollout.prompts * config.rollout.group_size / judge.replicas)
    workload = Workload(
        num_sequences=min(num_questions, smallest.max_sequences),
        group_size=1,
        prompt_tokens=typical_tokens,
        new_tokens=0,
    )
    limits = CacheSizer(decoder, smallest, workload).within(min(hardware.free_bytes) // 4)
    rank_bytes = memory.generator_bytes(limits)
    return JudgeModel(spec, kernels, limits, sharding, rank_bytes, judge.replicas)


def generator_limits(device_type: str, max_context: int, draft_tokens: int | None = 0) -> Limits:
    """Return the engine's sizes for this type of device, with the smallest caches."""
    on_cpu = device_type == "cpu"
    adapts_drafts = draft_tokens is None
    if (
        draft_tokens is None
    ):  # a GPU's pass has rows for all of them, and a CPU's for those it takes
        draft_tokens = 8 if on_cpu else 4
    return Limits(
        max_context=max_context,
        max_sequences=128 if on_cpu else 1024,
        max_step_tokens=1024 if on_cpu else 8192,
        # A CPU cannot sample while the scheduler runs, and would compute past a request's end.
        decode_steps=0 if on_cpu else 16,
        # Only whole pages are shared, so each sample of a group recomputes its prompt's last page.
        page_size=4 if on_cpu else 16,
        draft_tokens=min(draft_tokens, max_context),
        adapts_drafts=adapts_drafts,
        stretches_decoding=not on_cpu,
    )


def check_fits(placement: Placement) -> None:
    """Raise ConfigError if more memory is planned on any device than is free there."""
    if any(size > placement.free_bytes(slot) for slot, size in placement.planned_bytes().items()):
        for_reference = "set algorithm.kl=0 to drop the reference"
        if placement.teacher is not None:
            for_reference = "set reference.precision='fp8'"
        drafts = ""
        if placement.limits.draft_tokens and not placement.limits.adapts_drafts:
            drafts = "generator.draft_tokens, "
        name_the_gpu = ""
        if placement.hardware.device == "cpu":
            name_the_gpu = "If the run is meant for other hosts' GPUs, name them in cluster.gpu. "
        raise ConfigError(
            f"the run does not fit in memory. {placement.describe()}\n{name_the_gpu}Lower {drafts}"
            "trainer.microbatch_tokens, rollout.max_context or rollout.staleness, "
            f"{for_reference}, or on GPUs set trainer.offload_optimizer or shard over more of them"
        )


def _ways_to_train(given: TrainerConfig) -> list[TrainerConfig]:
    """Return the ways to keep activations that the settings allow, the fastest first."""
    ways = [(False, False), (True, False)]
    if given.tp > 1 or given.shard_activations:
        ways.append((True, True))
    return [
        replace(given, recompute=recompute, shard_activations=shard)
        for recompute, shard in ways
        if given.recompute in (None, recompute) and given.shard_activations in (None, shard)
    ]


def _shardings(
    config: Config, spec: ModelSpec, reference_spec: ModelSpec, kinds: Collection[RoleKind]
) -> dict[RoleKind, Sharding]:
    trainer = config.trainer
    generator = config.generator
    reference = config.reference
    shardings: dict[RoleKind, Sharding] = {
        "trainer": make_sharding("trainer", spec, trainer.dp, trainer.tp, trainer.ep),
    }
    if "generator" in kinds:
        shardings["generator"] = make_sharding("generator", spec, 1, generator.tp, generator.ep)
    if "reference" in kinds:
        shardings["reference"] = make_sharding(
            "reference", reference_spec, 1, reference.tp, reference.ep
        )
    return shardings


def _assign_roles(
    shardings: dict[RoleKind, Sharding],
    config: Config,
    judges: dict[str, JudgeModel],
    hardware: Hardware,
) -> list[Role]:
    """Assign devices to the policy's roles, and then the emptiest ones to each judge's replicas."""
    replicas: dict[RoleKind, int] = {
        "generator": config.generator.replicas,
        "reference": config.reference.replicas,
    }
    roles = assign_devices(shardings, replicas, hardware)
    for name, judge in judges.items():
        for number in range(judge.replicas):
            slots = candidate_slots(judge.sharding.size, roles, hardware)[0]
            roles.append(Role("judge", replica_name(name, number), judge.sharding, slots, name))
    _check_shared_devices(roles, hardware)
    return roles


def _check_shared_devices(roles: list[Role], hardware: Hardware) -> None:
    """Refuse ranks of a role that share a device, which takes gloo, if gloo lacks that device."""
    if hardware.device in dist.Backend.backend_capability["gloo"]:
        return
    for role in roles:
        if len(set(role.device_slots)) < len(role.device_slots):
            raise ConfigError(
                f"the {role.name}'s {len(role.device_slots)} ranks each need a device of their "
                f"own, and there are {hardware.num_devices}"
            )


def _workload(config: Config, typical_prompt_tokens: int) -> Workload:
    """Return one replica's share of a step."""
    rollout = config.rollout
    is_multi_turn = any(t.tools or t.environment or t.episode for t in tasks_of(config))
    new_tokens = 2 * rollout.max_turns * rollout.max_tokens if is_multi_turn else rollout.max_tokens
    return Workload(
        num_sequences=ceil(rollout.prompts / config.generator.replicas) * rollout.group_size,
        group_size=rollout.group_size,
        prompt_tokens=typical_prompt_tokens,
        new_tokens=new_tokens,
        is_multi_turn=is_multi_turn,
    )


def _spare_bytes_per_generator_rank(placement: Placement) -> dict[str, int]:
    """Return by name how much more each generator's ranks could take. It may be negative."""
    spare = placement.spare_bytes()
    generators = placement.roles_of("generator")
    ranks_on = Counter(slot for role in generators for slot in role.device_slots)
    return {
        role.name: min(spare[slot] // ranks_on[slot] for slot in role.device_slots)
        for role in generators
    }

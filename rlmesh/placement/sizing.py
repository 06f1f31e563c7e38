"""Decide the devices, the kernels and every size, before any process starts."""

from collections import Counter
from dataclasses import replace
from math import ceil

import torch.distributed as dist

from rlmesh.config.judge import Judge
from rlmesh.config.schema import Config
from rlmesh.config.validation import tasks_of
from rlmesh.errors import ConfigError
from rlmesh.generator.types import Limits
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.parallel_sizes import make_sharding
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.sharding import Ranks, Sharding
from rlmesh.placement.hardware import Hardware
from rlmesh.placement.kernel_choice import kernels_for_model
from rlmesh.placement.memory import MemoryEstimator
from rlmesh.placement.placement import JudgeModel, Placement
from rlmesh.placement.roles import Role, RoleKind, assign_devices, candidate_slots, replica_name
from rlmesh.types import Sampling


def plan_placement(
    config: Config,
    spec: ModelSpec,
    hardware: Hardware,
    typical_prompt_tokens: int,
    judges: dict[str, JudgeModel],
    with_reference: bool,
) -> Placement:
    """Assign devices to all roles, and fit the trainer and the KV cache into their memory.

    Free memory decides only what changes no result: activation recomputation, and the size of the
    KV cache. The placement may still be too large, which `check_fits` tells.
    """
    rollout = config.rollout
    assert rollout.max_context is not None
    shardings = _shardings(config, spec, with_reference)
    ranks = {kind: Ranks.of(sharding, 0, spec) for kind, sharding in shardings.items()}
    roles = _assign_roles(shardings, config.generator.replicas, judges, hardware)
    kernels = kernels_for_model(config, spec, hardware, list(ranks.values()))
    truncates = Sampling(top_k=rollout.top_k, top_p=rollout.top_p).truncates
    memory = {
        kind: MemoryEstimator(Decoder(spec, KERNELS[kernels], shard), hardware.device, truncates)
        for kind, shard in ranks.items()
    }
    smallest = generator_limits(hardware.device, rollout.max_context, cache_tokens=0)
    default_microbatch_tokens = 1024 if hardware.device == "cpu" else 16384
    microbatch_tokens = config.trainer.microbatch_tokens or default_microbatch_tokens
    max_pass_tokens = max(microbatch_tokens, rollout.max_context)
    num_versions = rollout.staleness + 1

    def placement_with(cache_tokens: int, recompute: bool) -> Placement:
        limits = replace(smallest, cache_tokens=cache_tokens)
        trainer = replace(config.trainer, microbatch_tokens=microbatch_tokens, recompute=recompute)
        rank_bytes = {name: judge.rank_bytes for name, judge in judges.items()}
        rank_bytes["trainer"] = memory["trainer"].trainer_bytes(
            max_pass_tokens, recompute, trainer.offload_optimizer, num_versions
        )
        rank_bytes["generator"] = memory["generator"].generator_bytes(limits)
        if with_reference:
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
        )

    wanted_tokens = _wanted_cache_tokens(config, smallest, typical_prompt_tokens)
    recompute = config.trainer.recompute
    if recompute is None:
        spare = placement_with(wanted_tokens, recompute=False).spare_bytes()
        recompute = any(spare[slot] < 0 for slot in roles[0].device_slots)
    max_tokens = _max_cache_tokens(
        placement_with(0, recompute), memory["generator"].kv_bytes_per_token
    )
    return placement_with(min(wanted_tokens, max_tokens), recompute)


def size_judge(
    judge: Judge,
    spec: ModelSpec,
    config: Config,
    hardware: Hardware,
    max_context: int,
    typical_tokens: int,
) -> JudgeModel:
    """Choose the kernels and sizes of a judge's replicas.

    A replica's KV cache holds its share of a step's questions, in at most a quarter of a device.
    """
    sharding = make_sharding("Judge", spec, 1, judge.tp, judge.ep)
    ranks = Ranks.of(sharding, 0, spec)
    kernels = kernels_for_model(config, spec, hardware, [ranks])
    decoder = Decoder(spec, KERNELS[kernels], ranks)
    memory = MemoryEstimator(decoder, hardware.device, truncates=False)
    limits = generator_limits(hardware.device, max_context, cache_tokens=0)
    num_questions = ceil(config.rollout.prompts * config.rollout.group_size / judge.replicas)
    num_sequences = min(num_questions, limits.max_sequences)
    wanted_tokens = num_sequences * _cache_tokens_per_sequence(typical_tokens, limits)
    max_tokens = min(hardware.free_bytes) // 4 // memory.kv_bytes_per_token
    limits = replace(limits, cache_tokens=min(wanted_tokens, max_tokens))
    rank_bytes = memory.generator_bytes(limits)
    return JudgeModel(spec, kernels, limits, sharding, rank_bytes, judge.replicas)


def generator_limits(device_type: str, max_context: int, cache_tokens: int) -> Limits:
    """Return the engine's sizes for this type of device."""
    on_cpu = device_type == "cpu"
    return Limits(
        max_context=max_context,
        max_sequences=128 if on_cpu else 1024,
        max_step_tokens=1024 if on_cpu else 8192,
        # A CPU cannot sample while the scheduler runs, and would compute past a request's end.
        decode_steps=0 if on_cpu else 16,
        # Only whole pages are shared, so each sample of a group recomputes its prompt's last page.
        page_size=4 if on_cpu else 16,
        cache_tokens=cache_tokens,
    )


def check_fits(placement: Placement) -> None:
    """Raise ConfigError if more memory is planned on any device than is free there."""
    if any(size > placement.free_bytes(slot) for slot, size in placement.planned_bytes().items()):
        raise ConfigError(
            f"the run does not fit in memory. {placement.describe()}\nLower "
            "trainer.microbatch_tokens, rollout.max_context or rollout.staleness, set "
            "algorithm.kl=0 to drop the reference, or on GPUs set trainer.offload_optimizer or "
            "shard over more of them"
        )


def _shardings(config: Config, spec: ModelSpec, with_reference: bool) -> dict[RoleKind, Sharding]:
    trainer = config.trainer
    generator = config.generator
    reference = config.reference
    shardings: dict[RoleKind, Sharding] = {
        "trainer": make_sharding("trainer", spec, trainer.dp, trainer.tp, trainer.ep),
        "generator": make_sharding("generator", spec, 1, generator.tp, generator.ep),
    }
    if with_reference:
        shardings["reference"] = make_sharding("reference", spec, 1, reference.tp, reference.ep)
    return shardings


def _assign_roles(
    shardings: dict[RoleKind, Sharding],
    num_generators: int,
    judges: dict[str, JudgeModel],
    hardware: Hardware,
) -> list[Role]:
    """Assign devices to the policy's roles, and then the emptiest ones to each judge's replicas."""
    roles = assign_devices(shardings, num_generators, hardware)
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


def _wanted_cache_tokens(config: Config, limits: Limits, typical_prompt_tokens: int) -> int:
    """Return the size of a KV cache that holds one replica's share of a step.

    An evaluation can then run as many sequences at once as a step does.
    """
    rollout = config.rollout
    is_multi_turn = any(task.tools or task.episode for task in tasks_of(config))
    new_tokens = 2 * rollout.max_turns * rollout.max_tokens if is_multi_turn else rollout.max_tokens
    num_sequences = ceil(rollout.prompts / config.generator.replicas) * rollout.group_size
    return num_sequences * _cache_tokens_per_sequence(typical_prompt_tokens + new_tokens, limits)


def _cache_tokens_per_sequence(num_tokens: int, limits: Limits) -> int:
    """Add to a sequence's length what partly filled pages and multi-step decoding reserve."""
    return min(num_tokens, limits.max_context) + 2 * (limits.page_size + limits.decode_steps)


def _max_cache_tokens(smallest: Placement, kv_bytes_per_token: int) -> int:
    """Return the largest KV cache that fits, given the placement with the smallest one."""
    spare = smallest.spare_bytes()
    generators = smallest.roles_of("generator")
    ranks_on = Counter(slot for role in generators for slot in role.device_slots)
    extra_tokens = min(
        spare[slot] // (num_ranks * kv_bytes_per_token) for slot, num_ranks in ranks_on.items()
    )
    limits = smallest.limits
    return max(limits.max_positions + extra_tokens - limits.page_size, 0)

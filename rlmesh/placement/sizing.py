"""Decide the devices, the kernels and every size, before any process starts."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch.distributed as dist

from rlmesh.config.judge import Judge
from rlmesh.config.schema import Config
from rlmesh.config.validation import tasks_of
from rlmesh.errors import ConfigError
from rlmesh.generator.types import Limits
from rlmesh.kernels import devices
from rlmesh.kernels.registry import KERNELS, choose_cpu_kernels
from rlmesh.models.decoder import Decoder
from rlmesh.models.parallel_sizes import make_sharding
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.sharding import Ranks, Sharding
from rlmesh.placement.hardware import Hardware
from rlmesh.placement.memory import Footprint
from rlmesh.placement.placement import JudgeModel, Placement
from rlmesh.placement.roles import Kind, Role, assign_devices, replica_name, vacancies
from rlmesh.types import Sampling


def plan_placement(
    config: Config,
    spec: ModelSpec,
    hardware: Hardware,
    typical_prompt_tokens: int,
    judges: dict[str, JudgeModel],
    with_reference: bool,
) -> Placement:
    """Memory decides only what changes no result: the cache's size, and recomputation."""
    rollout, on_cpu = config.rollout, hardware.device == "cpu"
    shardings = _shardings(config, spec, with_reference)
    ranks = {kind: Ranks.of(sharding, 0, spec) for kind, sharding in shardings.items()}
    roles = assign_devices(shardings, config.generator.replicas, hardware)
    for name, judge in judges.items():
        for number in range(judge.replicas):
            device_slots = vacancies(judge.sharding.size, roles, hardware)[0]
            roles.append(
                Role("judge", replica_name(name, number), judge.sharding, device_slots, name)
            )
    _check_device_slots(roles, hardware)
    kernels = _kernels(config, spec, hardware, list(ranks.values()))
    truncates = Sampling(top_k=rollout.top_k, top_p=rollout.top_p).truncates
    footprints = {
        kind: Footprint(Decoder(spec, KERNELS[kernels], ranks[kind]), hardware.device, truncates)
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
        spare = placed(wanted, False).spare_bytes()
        recompute = any(spare[place] < 0 for place in roles[0].device_slots)
    spare = placed(0, recompute).spare_bytes()
    caches = Counter(
        place for role in roles if role.kind == "generator" for place in role.device_slots
    )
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
    sharding = make_sharding("Judge", spec, 1, judge.tp, judge.ep)
    ranks = Ranks.of(sharding, 0, spec)
    kernels = _kernels(config, spec, hardware, [ranks])
    footprint = Footprint(Decoder(spec, KERNELS[kernels], ranks), hardware.device, False)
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


def _check_device_slots(roles: list[Role], hardware: Hardware) -> None:
    """Ranks that share a device talk over gloo, which takes the tensors of few."""
    if hardware.device in dist.Backend.backend_capability["gloo"]:
        return
    for role in roles:
        if len(set(role.device_slots)) < len(role.device_slots):
            raise ConfigError(
                f"the {role.name}'s {len(role.device_slots)} ranks each need a device of their "
                f"own, and there are {hardware.num_devices}"
            )


def _shardings(config: Config, spec: ModelSpec, with_reference: bool) -> dict[Kind, Sharding]:
    trainer, generator, reference = config.trainer, config.generator, config.reference
    shardings: dict[Kind, Sharding] = {
        "trainer": make_sharding("trainer", spec, trainer.dp, trainer.tp, trainer.ep),
        "generator": make_sharding("generator", spec, 1, generator.tp, generator.ep),
    }
    if with_reference:
        shardings["reference"] = make_sharding("reference", spec, 1, reference.tp, reference.ep)
    return shardings


def _kernels(config: Config, spec: ModelSpec, hardware: Hardware, ranks: list[Ranks]) -> str:
    if not devices.has_all_floats(hardware.device) and (spec.fp8 or config.kernels == "torch-fp64"):
        lacks, field = ("FP8", "precision") if spec.fp8 else ("fp64", "kernels")
        raise ConfigError(f"the {hardware.name} has no {lacks}; leave {field} at its default")
    if config.attention != "varlen" and hardware.device != "cpu" and not hardware.is_nvidia:
        raise ConfigError(f"attention={config.attention!r} needs one of NVIDIA's cards")
    name = choose_kernels(config.kernels, hardware, lambda: matmul_shapes(spec, ranks))
    if config.attention == "xformers" and name != "triton":
        raise ConfigError(
            "attention='xformers' needs one of NVIDIA's cards, with the Triton kernels"
        )
    return name


def matmul_shapes(spec: ModelSpec, ranks: Iterable[Ranks]) -> set[tuple[int, int]]:
    decoders = [Decoder(spec, KERNELS["torch-fp32"], shard) for shard in ranks]
    return set().union(*(decoder.matmul_shapes() for decoder in decoders))


def choose_kernels(
    wanted: str, hardware: Hardware, shapes: Callable[[], set[tuple[int, int]]]
) -> str:
    if wanted == "triton" and not hardware.is_nvidia:
        raise ConfigError("kernels='triton' needs one of NVIDIA's cards; use 'auto'")
    if wanted != "auto":
        return wanted
    if hardware.device == "cpu":
        return choose_cpu_kernels(shapes())
    return "triton" if hardware.is_nvidia else "torch-bf16"

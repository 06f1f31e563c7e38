"""Choose the set of kernels for the hardware, and refuse a config that it cannot run."""

from collections.abc import Callable, Iterable, Sequence

from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError
from rlmesh.kernels import devices
from rlmesh.kernels.registry import KERNELS, choose_cpu_kernels
from rlmesh.models.decoder import Decoder
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.sharding import Ranks
from rlmesh.placement.hardware import Hardware


def kernels_for_models(
    config: Config, shards: Sequence[tuple[ModelSpec, Ranks]], hardware: Hardware
) -> str:
    """Return the name of the one set of kernels that runs all these shards of models."""
    for spec, _ in shards:
        check_model(config, spec, hardware)
    if config.kernels == "torch-fp64" and not devices.has_all_floats(hardware.device):
        raise ConfigError(f"the {hardware.name} has no fp64; leave kernels at its default")

    def shapes() -> set[tuple[int, int]]:
        return {shape for spec, ranks in shards for shape in matmul_shapes(spec, [ranks])}

    kernels = choose_kernels(config.kernels, hardware, shapes)
    if config.attention == "xformers" and kernels != "triton":
        raise ConfigError(
            "attention='xformers' needs one of NVIDIA's cards, with the Triton kernels"
        )
    return kernels


def check_model(config: Config, spec: ModelSpec, hardware: Hardware) -> None:
    """Raise ConfigError if the hardware or the attention backend cannot run the model."""
    if spec.fp8 and not devices.has_all_floats(hardware.device):
        raise ConfigError(f"the {hardware.name} has no FP8; leave precision at its default")
    if config.attention != "varlen" and hardware.device != "cpu" and not hardware.is_nvidia:
        raise ConfigError(f"attention={config.attention!r} needs one of NVIDIA's cards")
    check_attention_backend(config.attention, spec)


def check_attention_backend(backend: str, spec: ModelSpec) -> None:
    """Raise ConfigError if the model's attention has a feature that only "varlen" computes."""
    if backend == "varlen":
        return
    per_head = [shape for shape in spec.attention_shapes if not shape.latent_size]
    lacks = {
        "latent attention": any(shape.latent_size for shape in spec.attention_shapes),
        "attention sinks": any(shape.has_sinks for shape in per_head),
        "sliding windows": backend == "flex" and any(shape.has_window for shape in per_head),
        "heads wider than 256": any(shape.head_dim > 256 for shape in per_head),
    }
    if features := [feature for feature, is_needed in lacks.items() if is_needed]:
        raise ConfigError(
            f"attention={backend!r} does not support this model's {' or '.join(features)}; "
            "use attention='varlen'"
        )


def choose_kernels(
    requested: str, hardware: Hardware, get_shapes: Callable[[], set[tuple[int, int]]]
) -> str:
    """Resolve the setting `kernels`. The matmuls' shapes are needed only for "auto" on a CPU."""
    if requested == "triton" and not hardware.is_nvidia:
        raise ConfigError("kernels='triton' needs one of NVIDIA's cards; use 'auto'")
    if requested != "auto":
        return requested
    if hardware.device == "cpu":
        return choose_cpu_kernels(get_shapes())
    return "triton" if hardware.is_nvidia else "torch-bf16"


def matmul_shapes(spec: ModelSpec, ranks: Iterable[Ranks]) -> set[tuple[int, int]]:
    """Return the shape of every weight that any of these shards of the model multiplies by."""
    decoders = [Decoder(spec, KERNELS["torch-fp32"], shard) for shard in ranks]
    return {shape for decoder in decoders for shape in decoder.matmul_shapes()}

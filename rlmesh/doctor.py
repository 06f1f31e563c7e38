"""Show what a run would use on this machine, and whether it would be exact there."""

import argparse
import logging
import os
import platform
import sys
from collections.abc import Sequence
from typing import get_args, get_type_hints

from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError
from rlmesh.store.folder import package_versions

logger = logging.getLogger("rlmesh")

# The matmuls to check without --model: a small model's projections, a large model's longest
# reduction, and an LM head.
_WEIGHT_SHAPES = {(960, 576), (576, 1536), (4096, 1024), (1024, 12288), (9216, 1024)}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. Return 0 if exact mode holds, 1 if not, and 2 for a bad flag or model."""
    parser = argparse.ArgumentParser("python -m rlmesh.doctor", description=__doc__)
    for field in ("device", "kernels"):
        choices = get_args(get_type_hints(Config)[field])
        parser.add_argument(f"--{field}", choices=choices, default="auto", help="as in a config")
    parser.add_argument("--model", help="check its matmuls, in place of some common ones")
    options = parser.parse_args(arguments)
    logger.info(f"{'Python':<17}{platform.python_version()}")
    for name, version in package_versions().items():
        logger.info(f"{name:<17}{version or 'not installed'}")
    try:
        return _examine(Config(task=None, **vars(options)))
    except ConfigError as error:
        logger.error(error)
        return 2


def _examine(config: Config) -> int:
    """Show the devices and kernels, test the kernels' batch invariance, and return 0 or 1."""
    # These import torch, which --help should not wait for.
    import torch

    from rlmesh.kernels import devices
    from rlmesh.kernels.registry import KERNELS
    from rlmesh.models.batch_invariance import COMMON_ATTENTION_SHAPES, check_batch_invariance
    from rlmesh.models.families import all_kernel_checks
    from rlmesh.models.hf.tokenizer import open_model
    from rlmesh.parallel.sharding import Ranks
    from rlmesh.placement.hardware import GIB, find_hardware
    from rlmesh.placement.kernel_choice import choose_kernels, matmul_shapes
    from rlmesh.weights import store

    hardware = find_hardware(config, prefer_named_gpu=False)
    shapes = _WEIGHT_SHAPES
    attention_shapes = COMMON_ATTENTION_SHAPES
    block_checks = all_kernel_checks()
    if config.model:
        _, spec = open_model(config.model)
        shapes = matmul_shapes(spec, [Ranks()])
        attention_shapes = spec.attention_shapes
        block_checks = spec.kernel_checks
    kernels_name = choose_kernels(config.kernels, hardware, lambda: shapes)
    kernels = KERNELS[kernels_name]
    free = ", ".join(f"{size / GIB:.1f}" for size in hardware.free_bytes)
    memory = "the card's memory" if kernels.fused else "the host's shared memory"
    transport = "TorchStore" if store.is_installed() else "actor messages; one host only"
    lines = {
        "Devices": f"{hardware.num_devices} x {hardware.name} ({hardware.device}), {free} GiB free",
        **{key: value for key, value in os.environ.items() if key.endswith("_VISIBLE_DEVICES")},
        "Collectives": devices.backend(hardware.device),
        "Weights": f"{memory}, by handles in {transport}",
        "Kernels": kernels_name,
    }
    logger.info("\n" + "".join(f"{label:<16} {text}\n" for label, text in lines.items()))
    device = torch.device("cpu") if hardware.device == "cpu" else devices.claim(0)
    problems = check_batch_invariance(kernels, shapes, device, attention_shapes, block_checks)
    for operation, problem in problems.items():
        logger.info(f"{operation:<17}{problem or 'batch-invariant'}")
    if any(problems.values()):
        logger.info("\nExact mode does not hold. Try other --kernels, or train with exact=False.")
        return 1
    logger.info("\nExact mode holds. A run itself checks FP8, FlexAttention and a vision tower.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

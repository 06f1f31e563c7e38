"""Show what a run would use on this machine, and whether it would be exact there.

With --config, check that config's hosts instead: their versions, paths and devices, a collective
over them all, and the bandwidth for weights.
"""

import argparse
import asyncio
import logging
import os
import platform
import sys
from collections.abc import Sequence
from typing import get_args, get_type_hints

from rlmesh.command_line import exit_status, handle_signals
from rlmesh.config.flags import apply_flags
from rlmesh.config.registry import load_config
from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError
from rlmesh.store.folder import package_versions

logger = logging.getLogger("rlmesh")

_PROG = "python -m rlmesh.doctor"
# The matmuls to check without --model: a small model's projections, a large model's longest
# reduction, and an LM head.
_WEIGHT_SHAPES = {(960, 576), (576, 1536), (4096, 1024), (1024, 12288), (9216, 1024)}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. Return 0 if all is well, 1 if not, and 2 for a bad flag, model or config."""
    chooser = argparse.ArgumentParser(_PROG, add_help=False, allow_abbrev=False)
    chooser.add_argument("--config", help="as for rlmesh.train, and with any of its flags")
    chosen, flags = chooser.parse_known_args(arguments)
    if chosen.config is not None:
        return exit_status(lambda: _check_hosts(chosen.config, flags))
    parser = argparse.ArgumentParser(_PROG, description=__doc__, parents=[chooser])
    for field in ("device", "kernels"):
        choices = get_args(get_type_hints(Config)[field])
        parser.add_argument(f"--{field}", choices=choices, default="auto", help="as in a config")
    parser.add_argument("--model", help="check its matmuls, in place of some common ones")
    options = parser.parse_args(arguments)
    if options.config is not None:
        parser.error("write --config in full")
    logger.info(f"{'Python':<17}{platform.python_version()}")
    for name, version in package_versions().items():
        logger.info(f"{name:<17}{version or 'not installed'}")
    try:
        return _examine(
            Config(task=None, model=options.model, device=options.device, kernels=options.kernels)
        )
    except ConfigError as error:
        logger.error(error)
        return 2


def _check_hosts(name: str, flags: Sequence[str]) -> None:
    """Plan the config's run, and check the hosts that it would get."""
    description = "Check the hosts of a run."
    config = apply_flags(load_config(name), flags, f"{_PROG} --config NAME", description, ())
    # These import torch, which --help should not wait for.
    from rlmesh.run.host_checks import check_hosts
    from rlmesh.run.plan import make_plan

    asyncio.run(check_hosts(make_plan(config)))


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
    handle_signals()
    sys.exit(main())

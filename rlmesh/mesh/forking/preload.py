"""What a fork server imports, and whether a fork of it can then be a rank."""

import ctypes
import importlib
import os
import sys
import traceback
from collections.abc import Sequence

RANK_MODULES = (
    "rlmesh.generator.runner",
    "rlmesh.models.hf.export",
    "rlmesh.placement.placement",
    "rlmesh.store.checkpoints",
    "rlmesh.trainer.reference",
    "rlmesh.trainer.state",
    "rlmesh.trainer.trainer",
)
ENGINE_MODULES = ("rlmesh.generator.generator",)
OBSTACLE_VARIABLE = "RLMESH_FORK_OBSTACLE"  # tells a rank why it is no fork, for its log

_CUDA_ERROR_NOT_INITIALIZED = 3


def preload(modules: Sequence[str]) -> str | None:
    """Import the modules. Return the reason why a fork must not use them, or None if it may."""
    # Otherwise `torch.cuda.is_available()` would initialize CUDA. vLLM sets this too.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # Importing Monarch starts Tokio's threads, which a fork would lack.
    sys.modules["monarch"] = None  # type: ignore[assignment]
    try:
        for module in modules:
            importlib.import_module(module)
        return _accelerator_obstacle()
    except Exception:
        return traceback.format_exc()
    finally:
        del sys.modules["monarch"]


def reseed() -> None:
    """Give a fork random numbers of its own. Python's `random` does so by itself."""
    import numpy as np
    import torch

    np.random.seed()
    torch.default_generator.seed()


def _accelerator_obstacle() -> str | None:
    import torch

    accelerator = torch.accelerator.current_accelerator()  # that torch is built for
    if accelerator is not None and (accelerator.type != "cuda" or torch.version.hip):
        return "only CUDA is known to work in a fork"
    try:
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:  # nothing has loaded it
        return None
    if cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED:
        return "an import has initialized CUDA, which a fork cannot use"
    return None

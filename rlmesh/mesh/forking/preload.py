"""What a fork server imports, and whether a fork of it can then be a rank."""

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


def preload(modules: Sequence[str]) -> str | None:
    """Import the modules. Return the reason why a fork must not use them, or None if it may."""
    # Otherwise asking torch whether there is a GPU would initialize CUDA. vLLM sets this too.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # Importing Monarch starts Tokio's threads, which a fork would lack.
    sys.modules["monarch"] = None  # type: ignore[assignment]
    try:
        for module in modules:
            importlib.import_module(module)
        from rlmesh.kernels.devices import fork_obstacle

        return fork_obstacle()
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

"""Set vLLM up as a scheduler that touches no device. Import this before any of vLLM."""

import importlib.util
import os
import sys

import torch


def _import_vllm() -> None:
    """Import vLLM with a platform that has no device.

    vLLM's `__init__` detects a platform and loads its kernels, so ours is set before that runs.
    """
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_PLUGINS="",
        VLLM_USE_V2_MODEL_RUNNER="0",  # decides the form of the scheduler's output
    )
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.loader is None or "vllm" in sys.modules:
        raise ImportError("the generator needs vLLM installed, and not yet imported in its process")
    vllm = importlib.util.module_from_spec(spec)
    sys.modules["vllm"] = vllm
    from vllm import platforms

    class SchedulerOnlyPlatform(platforms.Platform):
        _enum = platforms.PlatformEnum.OOT
        device_name = "cpu"
        device_type = "cpu"

    platforms._current_platform = SchedulerOnlyPlatform()
    spec.loader.exec_module(vllm)


_import_vllm()


class PlaceholderModel(torch.nn.Module):
    """The model class that is registered with vLLM, which only inspects its signatures."""

    def __init__(self, vllm_config: object, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: torch.Tensor) -> None: ...
    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> None: ...
    def compute_logits(self, hidden_states: torch.Tensor) -> None: ...

"""Build transformers' vision towers and projectors, without weights, and its image processors."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rlmesh.errors import ConfigError, suggest

# transformers is imported where it is used, so that the ranks of a text model never load it.


class VisionModules(NamedTuple):
    """A model's vision modules. The folder names their parameters with the prefix `model.`."""

    tower: nn.Module  # maps the image processor's output to a list of hidden states
    projector: nn.Module  # maps those to the embeddings, followed by any DeepStack features


class _SmolTower(nn.Module):
    def __init__(self, config: Any) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

        super().__init__()
        self.vision_model = Idefics3VisionTransformer(config.vision_config)

    def forward(self, pixel_values: Tensor, **_: Tensor) -> list[Tensor]:
        """Encode one image's tiles, which are all full squares and so need no mask."""
        return [self.vision_model(pixel_values[0]).last_hidden_state]


class _SmolProjector(nn.Module):
    def __init__(self, config: Any) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        super().__init__()
        self.connector = Idefics3Connector(config)

    def forward(self, states: list[Tensor]) -> list[Tensor]:
        return [self.connector(states[0]).flatten(0, 1)]


class _QwenTower(nn.Module):
    def __init__(self, config: Any) -> None:
        from transformers import AutoModel

        super().__init__()
        self.visual = AutoModel.from_config(config.vision_config, dtype=torch.float32)

    def forward(self, pixel_values: Tensor, image_grid_thw: Tensor) -> list[Tensor]:
        out = self.visual(pixel_values, grid_thw=image_grid_thw)
        return [out.pooler_output, *out.get("deepstack_features", [])]


class _QwenProjector(nn.Module):
    def __init__(self, tower: _QwenTower) -> None:
        """Move the patch mergers out of the tower, which from then on returns their inputs."""
        super().__init__()
        visual = tower.visual
        deepstack = getattr(visual, "deepstack_merger_list", nn.ModuleList())  # Qwen3.5 has none
        self.visual = nn.ModuleDict({"merger": visual.merger, "deepstack_merger_list": deepstack})
        self.mergers = [visual.merger, *deepstack]
        visual.merger = nn.Identity()
        visual.deepstack_merger_list = nn.ModuleList(nn.Identity() for _ in deepstack)

    def forward(self, states: list[Tensor]) -> list[Tensor]:
        return [merge(state) for merge, state in zip(self.mergers, states, strict=True)]


def _to_meta(module: nn.Module, name: str, parameter: Tensor) -> Any:
    return nn.Parameter(parameter.to("meta"))


@cache
def load_modules(folder: Path) -> VisionModules:
    """Build the folder's tower and projector, with their parameters on the meta device."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # Buffers, such as RoPE's, are computed and not stored in the folder, so they need real memory.
    with register_module_parameter_registration_hook(_to_meta), torch.device("cpu"):
        if config.model_type == "idefics3":
            return VisionModules(_SmolTower(config).eval(), _SmolProjector(config).eval())
        tower = _QwenTower(config).eval()
        return VisionModules(tower, _QwenProjector(tower))


def load_processor(folder: Path, image_args: dict[str, Any]) -> Any:
    """Return the folder's processor, with `image_args` applied to its image processor."""
    from transformers import AutoImageProcessor, AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        known = processor.image_processor.valid_kwargs.__annotations__
    except Exception as error:
        raise ConfigError(f"cannot load the processor in {folder}: {error}") from None
    unknown = [name for name in image_args if name not in known]
    if unknown:
        raise ConfigError(
            f"images.processor_args: there is no {unknown[0]!r}; {suggest(unknown[0], known)}"
        )
    try:
        processor.image_processor = AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=False, **image_args
        )
    except Exception as error:
        raise ConfigError(f"the processor refuses images.processor_args: {error}") from None
    return processor

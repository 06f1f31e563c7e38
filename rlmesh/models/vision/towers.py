"""transformers' vision towers, projectors and image processors. The modules hold no weights."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rlmesh.errors import ConfigError, suggest

# transformers is imported where it is used, so that the ranks of a text model never load it.


class Modules(NamedTuple):
    """Each module's parameters have the folder's names, after a common "model."."""

    tower: nn.Module  # from the processor's output to a list of hidden states
    projector: nn.Module  # from those to the embeddings, and to what is added after each layer


class _SmolTower(nn.Module):
    def __init__(self, config: Any) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

        super().__init__()
        self.vision_model = Idefics3VisionTransformer(config.vision_config)

    def forward(self, pixel_values: Tensor, **_: Tensor) -> list[Tensor]:
        """One image's tiles are all full squares, and need no mask."""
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
        from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

        super().__init__()
        self.visual = Qwen3VLVisionModel(config.vision_config)

    def forward(self, pixel_values: Tensor, image_grid_thw: Tensor) -> list[Tensor]:
        out = self.visual(pixel_values, grid_thw=image_grid_thw)
        return [out.pooler_output, *out.deepstack_features]


class _QwenProjector(nn.Module):
    def __init__(self, tower: _QwenTower) -> None:
        """It takes the mergers out of the tower, which then returns their inputs."""
        super().__init__()
        visual, deep = tower.visual, tower.visual.deepstack_merger_list
        self.visual = nn.ModuleDict({"merger": visual.merger, "deepstack_merger_list": deep})
        self.mergers = [visual.merger, *deep]
        visual.merger = nn.Identity()
        visual.deepstack_merger_list = nn.ModuleList(nn.Identity() for _ in deep)

    def forward(self, states: list[Tensor]) -> list[Tensor]:
        return [merge(state) for merge, state in zip(self.mergers, states, strict=True)]


def _without_storage(module: nn.Module, name: str, parameter: Tensor) -> Any:
    return nn.Parameter(parameter.to("meta"))


@cache
def load_modules(folder: Path) -> Modules:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # Not on the meta device throughout: buffers, such as RoPE's, are computed and not stored.
    with register_module_parameter_registration_hook(_without_storage), torch.device("cpu"):
        if config.model_type == "idefics3":
            return Modules(_SmolTower(config).eval(), _SmolProjector(config).eval())
        tower = _QwenTower(config).eval()
        return Modules(tower, _QwenProjector(tower))


def load_processor(folder: Path, image_args: dict[str, Any]) -> Any:
    from transformers import AutoImageProcessor, AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        known = processor.image_processor.valid_kwargs.__annotations__
    except Exception as error:
        raise ConfigError(f"cannot load the processor in {folder}: {error}") from None
    if unknown := [name for name in image_args if name not in known]:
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

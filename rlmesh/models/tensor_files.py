"""Open a folder's safetensors files, and see in which form they have the model's tensors."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rlmesh.errors import ConfigError
from rlmesh.models.spec import ModelSpec

INDEX_FILE = "model.safetensors.index.json"


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / INDEX_FILE).exists():
        raise ConfigError(
            f"{folder} has no model.safetensors or {INDEX_FILE}; no other format is read"
        )
    try:
        names = set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values())
        return [folder / Path(name).name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{folder / INDEX_FILE} is damaged: {error!r}") from None


def open_tensors(folder: Path) -> dict[str, Any]:
    """Return the open safetensors file of each tensor, by the tensor's name."""
    readers = {}
    for file in _weight_files(folder):
        try:
            reader = safe_open(file, "pt")
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"cannot read {file}: {error}") from None
        readers.update(dict.fromkeys(reader.keys(), reader))
    return readers


def matching_folder(spec: ModelSpec) -> ModelSpec:
    """Return the spec with its prefix, and its experts stacked or not, as its folder has them."""
    if not (spec.num_experts or spec.module_prefix):
        return spec
    try:
        stored = open_tensors(spec.folder)
    except ConfigError:  # they may not be downloaded yet, and `check_weights` reports any damage
        return spec
    # Some versions of transformers save a model under the names that it has in memory.
    if spec.module_prefix and spec.module_name(spec.embedding_name) in stored:
        spec = replace(spec, prefix=spec.module_prefix, lm_head_name="lm_head.weight")
    layers = []
    for index, layer in enumerate(spec.layers):
        prefix = f"{spec.prefix}.layers.{index}.{layer.mlp.name}."
        names = {name.removeprefix(prefix) for name in stored if name.startswith(prefix)}
        layers.append(replace(layer, mlp=layer.mlp.matching(names)))
    return replace(spec, layers=tuple(layers))

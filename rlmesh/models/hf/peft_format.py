"""Read and write LoRA adapters in the form in which PEFT saves them.

PEFT flattens the experts' adapters: A [E, rank, inputs] to [E * rank, inputs], and B [E, outputs,
rank] to [outputs, rank * E]. It stores them under the name of the experts' module, and if both of
its parameters have one, that of gate_up_proj under `base_layer` there.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from rlmesh.errors import ConfigError, RunError
from rlmesh.models.lora import Adapter, AdapterSite
from rlmesh.models.spec import AdapterFolder, ModelSpec, StoredAdapter

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_PEFT_PREFIX = "base_model.model."
# What comes before the decoder's names depends on the class that PEFT was given.
_DECODER_PREFIX = re.compile(r"^(model\.language_model|language_model\.model|model)\.")
_LORA_A = ".lora_A.weight"
_LORA_B = ".lora_B.weight"
# Options that are followed, that the tensors show, or that matter only to PEFT's own training. Any
# other that is set, such as use_dora or modules_to_save, changes what an adapter computes.
_ACCEPTED_OPTIONS = {
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "target_modules",
    "target_parameters",
    "task_type",
    "use_rslora",
}
_ACCEPTED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways, such as PiSSA, also change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def is_adapter_folder(folder: Path) -> bool:
    """Tell whether the folder has an adapter, and no model of its own."""
    return (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").exists()


def base_model_of(folder: Path) -> str:
    """Return the hub name or the path of the model that the folder's adapters are for."""
    base_model = _read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not isinstance(base_model, str) or not base_model.strip():
        raise ConfigError(f"{folder / ADAPTER_CONFIG} has no base_model_name_or_path; add it")
    return base_model


def open_adapter_folder(folder: Path, sites: Sequence[AdapterSite]) -> AdapterFolder:
    """Describe the adapters of a folder, or raise ConfigError if the sites cannot take them."""
    file = folder / ADAPTER_CONFIG
    config = _read_json(file)
    for option, value in config.items():
        is_accepted = option in _ACCEPTED_OPTIONS or value in _ACCEPTED_VALUES.get(option, ())
        if value and not is_accepted:
            raise ConfigError(
                f"{file}: {option}={value!r} is not supported; merge the adapter with PEFT's "
                "merge_and_unload, and start from that model"
            )
    placed = list(_placed_adapters(folder, sites))
    if not placed:
        raise ConfigError(f"{folder / ADAPTER_WEIGHTS} has no adapter of the language model")
    try:
        adapters = [
            StoredAdapter(site.name, key, rank, _scale(config, site)) for site, key, rank in placed
        ]
        rank = int(config["r"])
    except (KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise ConfigError(f"{file} has no valid r and lora_alpha: {error!r}") from None
    return AdapterFolder(
        path=folder,
        base_model=base_model_of(folder),
        rank=rank,
        adapters=tuple(adapters),
        fingerprint=_fingerprint(folder, adapters),
        chat_template=_chat_template(folder),
    )


def read_adapters(folder: AdapterFolder, sites: Sequence[AdapterSite]) -> dict[str, Adapter]:
    """Return the folder's adapters, by their sites' names."""
    if _fingerprint(folder.path, folder.adapters) != folder.fingerprint:
        raise RunError(f"the adapters in {folder.path} have changed since the run began")
    reader = _open_weights(folder.path)
    by_name = {site.name: site for site in sites}
    adapters = {}
    for name, key, rank, scale in folder.adapters:
        a = reader.get_tensor(key + _LORA_A)
        b = reader.get_tensor(key + _LORA_B)
        if by_name[name].kind == "experts":
            a = a.unflatten(0, (-1, rank))
            b = b.unflatten(1, (rank, -1)).permute(2, 0, 1)
        adapters[name] = Adapter(a, b, scale)
    return adapters


def in_peft_format(
    spec: ModelSpec, sites: Sequence[AdapterSite], adapters: Mapping[str, Adapter]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config and the tensors of an adapter folder. `adapters` are by sites' names."""
    modules: list[str] = []
    parameters: list[str] = []  # what is no nn.Linear in transformers
    ranks = {}  # those that differ from the others
    tensors = {}
    for site in sites:
        if site.name not in adapters:
            continue
        a, b, _ = adapters[site.name]
        key = site.module_name
        target = f"{key}.weight" if site.kind == "router" else key
        (parameters if site.kind in ("router", "experts") else modules).append(target)
        if a.shape[-2] != spec.lora_rank:
            ranks[re.escape(target)] = a.shape[-2]
        if site.kind == "experts":
            key, _, parameter = key.rpartition(".")
            if parameter == "gate_up_proj" and site.name.replace("gate_up", "down") in adapters:
                key += ".base_layer"
            a = a.flatten(0, 1)
            b = b.permute(1, 2, 0).flatten(1)
        tensors[_PEFT_PREFIX + key + _LORA_A] = a
        tensors[_PEFT_PREFIX + key + _LORA_B] = b
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": spec.hub_name or str(spec.folder),
        "r": spec.lora_rank,
        "lora_alpha": spec.lora_scale * spec.lora_rank,
        # By full name, as PEFT would apply a short one to the experts too.
        "target_modules": sorted(modules),
    }
    if parameters:
        config["target_parameters"] = sorted(parameters)
    if ranks:
        config["rank_pattern"] = ranks
        config["alpha_pattern"] = {key: spec.lora_scale * rank for key, rank in ranks.items()}
    return config, tensors


def _placed_adapters(
    folder: Path, sites: Sequence[AdapterSite]
) -> Iterator[tuple[AdapterSite, str, int]]:
    """Yield the site, the key and the rank of each adapter in the folder's tensors."""
    file = folder / ADAPTER_WEIGHTS
    reader = _open_weights(folder)
    names = reader.keys()
    shapes = {name: reader.get_slice(name).get_shape() for name in names}
    candidates: dict[str, list[AdapterSite]] = {}
    for site in sites:
        name = _within_decoder(site.module_name)
        if site.kind == "experts":  # its two parameters are told apart by their shapes
            name = name.rpartition(".")[0]
        candidates.setdefault(name, []).append(site)

    for name in shapes:
        key = name.removesuffix(_LORA_A).removesuffix(_LORA_B)
        if key + _LORA_A not in shapes or key + _LORA_B not in shapes:
            raise ConfigError(f"{file} has {name}, which is not half of a LoRA adapter")
        if name.endswith(_LORA_B):
            continue
        possible = candidates.get(_within_decoder(key).removesuffix(".base_layer"))
        if possible is None:
            # Training on text leaves those of a vision tower at 0, where they add nothing.
            if reader.get_tensor(key + _LORA_B).any():
                raise ConfigError(
                    f"{file} has an adapter on {key.removeprefix(_PEFT_PREFIX)}, which is not "
                    "supported; merge it with PEFT's merge_and_unload, and start from that model"
                )
            continue
        for site in possible:
            if rank := _rank_if_fitting(site, shapes[name], shapes[key + _LORA_B]):
                yield site, key, rank
                break
        else:
            raise ConfigError(f"{file}: the shapes of {key} do not fit the base model")


def _rank_if_fitting(site: AdapterSite, a_shape: list[int], b_shape: list[int]) -> int:
    """Return the rank of an adapter that is stored in these shapes, or 0 if it does not fit."""
    *experts, num_outputs, num_inputs = site.shape
    num_matrices = math.prod(experts)
    rank = math.prod(a_shape[:1]) // num_matrices
    size = rank * num_matrices
    return rank if (a_shape, b_shape) == ([size, num_inputs], [num_outputs, size]) else 0


def _within_decoder(name: str) -> str:
    return _DECODER_PREFIX.sub("", name.removeprefix(_PEFT_PREFIX))


def _scale(config: dict[str, Any], site: AdapterSite) -> float:
    """Return what PEFT multiplies this site's B @ A by."""
    names = [site.module_name, f"{site.module_name}.weight"]  # as a module, and as a parameter

    def value(option: str, patterns_option: str) -> float:
        for pattern, own_value in dict(config.get(patterns_option) or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
                return float(own_value)
        return float(config[option])

    rank = value("r", "rank_pattern")
    alpha = value("lora_alpha", "alpha_pattern")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _fingerprint(folder: Path, adapters: Sequence[StoredAdapter]) -> str:
    """Return a hash of the tensors and their scales. Run folders store it, so it never changes."""
    with (folder / ADAPTER_WEIGHTS).open("rb") as file:
        hashed = hashlib.file_digest(file, "sha256")
    hashed.update(json.dumps({a.key: a.scale for a in adapters}, sort_keys=True).encode())
    return hashed.hexdigest()[:16]


def _chat_template(folder: Path) -> str | None:
    """Return the chat template that was saved with the adapters, if any."""
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    file = folder / "tokenizer_config.json"
    template = _read_json(file).get("chat_template") if file.is_file() else None
    return template if isinstance(template, str) else None


def _open_weights(folder: Path) -> Any:
    file = folder / ADAPTER_WEIGHTS
    if not file.is_file():
        raise ConfigError(f"{folder} has no {ADAPTER_WEIGHTS}; no other format is read")
    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None

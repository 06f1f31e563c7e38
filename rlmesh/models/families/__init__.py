"""Read a Hugging Face config as a ModelSpec, refusing whatever the decoder would get wrong.

Each module here, except `common`, is one family. Its `FAMILIES` says which model types it reads.
"""

import json
import pkgutil
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from rlmesh.errors import ConfigError
from rlmesh.models.families.common import Family, Source, unsupported
from rlmesh.models.fp8 import QUANTIZATION_CONFIG
from rlmesh.models.layers.block import BlockSpec
from rlmesh.models.layers.moe import MoESpec
from rlmesh.models.layers.trial import KernelCheck
from rlmesh.models.spec import ModelSpec
from rlmesh.models.tensor_files import matching_folder

# Keys of config.json that change the model's function, with the values that most families have.
_IMPLEMENTED: dict[str, tuple[Any, ...] | None] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "auto_map": (),
}
_SIZES = (
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_size",
    "vocab_size",
)


def read_spec(folder: Path, num_token_ids: int) -> ModelSpec:
    """Return the spec of the model in `folder`, whose tokenizer has `num_token_ids` ids."""
    full_config = read_config(folder)
    family = _families()[full_config.model_type]
    config = full_config.text_config if family.text_model_type else full_config
    if config.model_type != (family.text_model_type or full_config.model_type):
        raise unsupported(folder, "text_config.model_type", config.model_type)
    spec = family.read(Source(folder, full_config, config, num_token_ids))
    for block in spec.blocks:
        if isinstance(block, MoESpec):
            _check_routing(block, folder)
    return matching_folder(spec)


def read_config(folder: Path) -> Any:
    """Return the folder's transformers config, or raise ConfigError if no family reads it."""
    file = folder / "config.json"
    try:
        raw = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None
    _check_raw_config(raw, folder)
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"transformers refuses {file}: {error}") from None


def all_kernel_checks() -> dict[str, KernelCheck]:
    """Return the checks of the kernels that any family's blocks have of their own."""
    _families()  # importing them defines every kind of block
    checks: dict[str, KernelCheck] = {}
    kinds = BlockSpec.__subclasses__()
    while kinds:
        kind = kinds.pop(0)
        checks |= kind.kernel_checks
        kinds += kind.__subclasses__()
    return checks


@cache
def _families() -> dict[str, Family]:
    """Return every family, by model type."""
    families: dict[str, Family] = {}
    for module in pkgutil.iter_modules(__path__):
        if module.name != "common":
            own = import_module(f"{__name__}.{module.name}").FAMILIES
            assert families.keys().isdisjoint(own), f"{module.name} repeats another's model type"
            families |= own
    return families


def _check_raw_config(raw: dict[str, Any], folder: Path) -> None:
    """Check the keys that can be judged as config.json states them."""
    model_types = sorted(_families())  # a list, since a JSON value may not be hashable
    if raw.get("model_type") not in model_types:
        hint = f"use {', '.join(model_types)}"
        raise unsupported(folder, "model_type", raw.get("model_type"), hint)
    family = _families()[raw["model_type"]]
    if raw.get("architectures") not in (None, [family.architecture]):
        hint = f"use {family.architecture}"
        raise unsupported(folder, "architectures", raw["architectures"], hint)
    sections = [section for section in (raw, raw.get("text_config")) if isinstance(section, dict)]
    implemented = {**_IMPLEMENTED, **family.implemented}
    for section, (key, values) in product(sections, implemented.items()):
        if values is not None and section.get(key) is not None and section[key] not in values:
            hint = f"only {' or '.join(map(json.dumps, values or [None]))} is"
            raise unsupported(folder, key, section[key], hint)
    for section, key in product(sections, _SIZES):
        if isinstance(section.get(key), int) and section[key] < 1:
            raise unsupported(folder, key, section[key], "it must be at least 1")
    quantization = raw.get("quantization_config")
    is_mxfp4 = isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    is_readable = family.reads_mxfp4 if is_mxfp4 else _is_block_fp8(quantization)
    if quantization is not None and not is_readable:
        hint = "only FP8 in blocks of 128 x 128 is, and gpt-oss's MXFP4"
        raise unsupported(folder, "quantization_config", quantization, hint)


def _check_routing(block: MoESpec, folder: Path) -> None:
    count = block.routing.experts_per_token
    if count not in range(1, block.num_experts + 1):
        hint = f"it must be from 1 to {block.num_experts}, the number of experts"
        raise unsupported(folder, "the number of experts for a token", count, hint)


def _is_block_fp8(quantization: Any) -> bool:
    if not isinstance(quantization, dict):
        return False
    with_defaults = {"fmt": "e4m3", "activation_scheme": "dynamic"} | quantization
    return all(with_defaults.get(key) == value for key, value in QUANTIZATION_CONFIG.items())

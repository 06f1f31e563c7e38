"""Load a model folder's tokenizer, which also decides the ids that can be sampled."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from rlmesh.errors import ConfigError
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.families import read_config, read_spec
from rlmesh.models.hf.peft_format import is_adapter_folder, open_adapter_folder
from rlmesh.models.hf.weights import base_folder, find_folder
from rlmesh.models.spec import ModelSpec
from rlmesh.models.vision.towers import load_processor

logger = logging.getLogger(__name__)

_VOCAB_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def open_model(model: str | Path) -> tuple[Any, ModelSpec]:
    """Return a model's tokenizer and its spec, without downloading its weights.

    Of a vision model that was saved without its processor, the spec is of the text side. Of a
    PEFT adapter folder, both are the base model's, with the adapters and their chat template.
    """
    given = find_folder(model, with_weights=False)
    folder = base_folder(given, with_weights=False)
    config = read_config(folder)  # an unknown family should be named before its tokenizer is tried
    tokenizer = load_tokenizer(folder)
    num_token_ids = max(tokenizer.get_vocab().values()) + 1
    spec = read_spec(folder, num_token_ids)
    if spec.vision is not None and not any(folder.glob("*processor_config.json")):
        logger.warning(f"{folder} has no image processor, so the model takes only text")
        spec = spec.text_side(f"{config.model_type} without its processor_config.json")
    if spec.vision is not None:
        tokenizer.chat_template = (
            load_processor(folder, {}).chat_template or tokenizer.chat_template
        )
    if is_adapter_folder(given):
        adapters = open_adapter_folder(given, Decoder(spec, KERNELS["torch-fp32"]).adapter_sites())
        tokenizer.chat_template = adapters.chat_template or tokenizer.chat_template
        spec = replace(spec, adapter_folder=adapters)
    return tokenizer, spec


def load_tokenizer(folder: Path) -> Any:
    """Return the folder's tokenizer, or raise ConfigError."""
    # Without any of these files, transformers makes up an empty tokenizer.
    if not any((folder / name).exists() for name in _VOCAB_FILES):
        raise ConfigError(f"{folder} has no tokenizer: expected {' or '.join(_VOCAB_FILES)}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from None

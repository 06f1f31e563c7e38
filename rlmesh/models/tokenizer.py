"""A model folder's tokenizer."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from rlmesh.errors import ConfigError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def load_tokenizer(folder: Path) -> Any:
    # Without any of these, transformers makes up an empty tokenizer.
    if not any((folder / name).exists() for name in _VOCABULARIES):
        raise ConfigError(f"{folder} has no tokenizer: expected {' or '.join(_VOCABULARIES)}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from None

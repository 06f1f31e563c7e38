"""Hugging Face folders: find one, check its tensors, and load them."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm
from safetensors import SafetensorError, safe_open

from rlmesh.errors import ConfigError, RunError
from rlmesh.kernels.quantize import BLOCK, DTYPE, Quantized, dequantize
from rlmesh.models.decoder import Decoder
from rlmesh.models.fp8 import SCALES, inference_state_dict, quantize_weight
from rlmesh.models.state_dict import HEAD, embedding_name, sharded_state_dict

INDEX = "model.safetensors.index.json"
# The config, the tokenizer and the processor. No Python file is ever fetched or run.
SMALL_FILES = [
    *("config.json", "generation_config.json", "chat_template.jinja", "tokenizer*.json"),
    *(
        "tokenizer.model",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "merges.txt",
    ),
    *("*processor_config.json", "chat_template.json"),
]
_PLAIN_DTYPES = ("BF16", "F16", "F32")
_WEIGHT_FILES = ["model*.safetensors", INDEX]


class _LateBar(tqdm):
    """Appears only once a download takes a while, so a cached model prints nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, delay=2)


def find_model(model: str | Path, with_weights: bool) -> Path:
    """The folder that `model` names, downloaded if it is a hub name."""
    path = Path(model).expanduser()
    if (path / "metrics.jsonl").exists() and (path / "model").is_dir():
        raise ConfigError(f"model={str(model)!r} is a run's folder; use {str(path / 'model')!r}")
    if path.is_dir():
        return path.resolve()
    if (
        path.exists()
        or path.is_absolute()
        or isinstance(model, Path)
        or model.startswith(".")
        or model.count("/") > 1
    ):
        raise ConfigError(f"model={str(model)!r} is not a folder")
    try:
        patterns = SMALL_FILES + _WEIGHT_FILES * with_weights
        folder = snapshot_download(
            model, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=_LateBar
        )
        return Path(folder)
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise ConfigError(f"model={model!r} is no folder, and the hub says: {cause}") from None


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / INDEX).exists():
        raise ConfigError(f"{folder} has no model.safetensors or {INDEX}; no other format is read")
    try:
        names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
        return [folder / Path(name).name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{folder / INDEX} is damaged: {error!r}") from None


def _open_tensors(folder: Path) -> dict[str, Any]:
    """The reader of each tensor's file."""
    found = {}
    for file in _weight_files(folder):
        try:
            reader = safe_open(file, "pt")
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"cannot read {file}: {error}") from None
        found.update(dict.fromkeys(reader.keys(), reader))
    return found


def check_weights(decoder: Decoder) -> None:
    """Refuse a folder whose tensors are not exactly the decoder's. This needs no storage."""
    folder, expected = decoder.spec.folder, sharded_state_dict(decoder)
    found = _open_tensors(folder)
    quantized = {
        name for name in expected.keys() & found.keys() if _has_scales(found, name, folder)
    }
    for name in quantized:
        del found[name + SCALES]
    if missing := sorted(expected.keys() - found.keys()):
        raise ConfigError(
            f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}"
        )
    for name, reader in found.items():
        stored = reader.get_slice(name)
        if name == HEAD and decoder.spec.tied_head:
            embedding = embedding_name(decoder.spec)
            if not torch.equal(reader.get_tensor(name), found[embedding].get_tensor(embedding)):
                raise ConfigError(f"{folder}: tie_word_embeddings is set, but {name} differs")
        elif name not in expected:
            if not name.endswith(
                "rotary_emb.inv_freq"
            ):  # old folders store what the config implies
                raise ConfigError(f"{folder}: the model in config.json has no tensor {name}")
        elif stored.get_shape() != (shape := list(expected[name].tensor.shape)):
            raise ConfigError(f"{folder}: {name} is {stored.get_shape()}, config.json says {shape}")
        elif stored.get_dtype() not in _PLAIN_DTYPES and name not in quantized:
            raise ConfigError(f"{folder}: {name} is {stored.get_dtype()}, which is not supported")


def _has_scales(found: dict[str, Any], name: str, folder: Path) -> bool:
    """Whether it is in block FP8."""
    if (stored := found[name].get_slice(name)).get_dtype() != "F8_E4M3":
        return False
    shape = [*stored.get_shape()[:-2], *(-(-size // BLOCK) for size in stored.get_shape()[-2:])]
    scales = found[name + SCALES].get_slice(name + SCALES) if name + SCALES in found else None
    if scales is None or scales.get_shape() != shape or scales.get_dtype() not in _PLAIN_DTYPES:
        raise ConfigError(f"{folder}: {name} is FP8, and needs {name + SCALES}: floats {shape}")
    return True


def fingerprint(folder: Path) -> str:
    """Of each tensor's name and its first and last row, wherever the folder is and in any files.

    Run folders hold it, so it must never change.
    """
    digests = {}
    for name, reader in _open_tensors(folder).items():
        stored = reader.get_slice(name)
        ends = torch.cat([stored[:1].float(), stored[stored.get_shape()[0] - 1 :].float()])
        digests[name] = zlib.crc32(ends.numpy().tobytes())
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]


def load_weights(decoder: Decoder) -> Decoder:
    """Fill an allocated decoder from its folder. A rank reads only the rows that it holds."""
    spec = decoder.spec
    if spec.fingerprint and spec.fingerprint != fingerprint(spec.folder):
        raise RunError(f"the weights in {spec.folder} have changed since the run began")
    mine, served, found = (
        sharded_state_dict(decoder),
        inference_state_dict(decoder),
        _open_tensors(decoder.spec.folder),
    )
    for name in mine.keys() & found.keys():
        piece, rows = mine[name], mine[name].rows
        if piece.tensor.dtype != DTYPE:
            piece.tensor.copy_(_read(found, name, rows))
            continue
        height = BLOCK if piece.tensor.dim() == 2 else 1  # a row of stacked experts is a matrix
        blocks = range(
            rows.start // height * height, min(-(-rows.stop // height) * height, piece.total)
        )
        quantized = quantize_weight(_read(found, name, blocks).to(decoder.device))
        for target, part in zip((piece, served[name + SCALES]), quantized, strict=True):
            target.tensor.copy_(part.narrow(0, rows.start - blocks.start, len(rows)))
    # An adapter starts as PEFT's does, with B at zero. A depends on no layout.
    for name, piece in mine.items():
        if name.endswith("lora_A.weight"):
            rng = np.random.default_rng([zlib.crc32(name.encode()), decoder.spec.lora_seed])
            inputs = piece.tensor.shape[1]
            whole = rng.uniform(-1, 1, (piece.total, inputs)) * inputs**-0.5
            piece.tensor.copy_(torch.from_numpy(whole[piece.rows]).float())
    return decoder


def _read(found: dict[str, Any], name: str, rows: range) -> torch.Tensor:
    """Block FP8 is read as bf16."""
    values = found[name].get_slice(name)[rows.start : rows.stop]
    if values.dtype != DTYPE:
        return values
    scales = found[name + SCALES].get_tensor(name + SCALES).float()
    scales = scales.repeat_interleave(BLOCK, -2)[rows.start : rows.stop]
    return dequantize(Quantized(values, scales[..., : values.shape[-2], :]), torch.bfloat16)

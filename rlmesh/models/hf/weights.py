"""Find a Hugging Face folder, check its tensors against the model, and load them."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import tqdm

from rlmesh.errors import ConfigError, RunError
from rlmesh.kernels.quantize import BLOCK, FP8_DTYPE, Quantized, dequantize
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.fp8 import SCALE_SUFFIX, inference_state_dict, quantize_weight
from rlmesh.models.hf import mxfp4
from rlmesh.models.hf.peft_format import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    base_model_of,
    is_adapter_folder,
    read_adapters,
)
from rlmesh.models.layers.linear import PEFT_NAMES
from rlmesh.models.lora import Adapter, Merger
from rlmesh.models.spec import ModelSpec
from rlmesh.models.state_dict import StoredRows, as_stored, sharded_state_dict, stored_rows
from rlmesh.models.tensor_files import INDEX_FILE, matching_folder, open_tensors
from rlmesh.parallel.sharded_tensor import ShardedTensor

# The files of the config, the tokenizer and the processor. No Python file is ever fetched or run.
CONFIG_FILES = [
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "*processor_config.json",
    "chat_template.json",
]
_FLOAT_DTYPES = ("BF16", "F16", "F32")
_WEIGHT_FILES = ["model*.safetensors", INDEX_FILE]


class _DelayedProgressBar(tqdm):
    """A progress bar that appears only after a while, so that a cached model prints nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, delay=2)


def find_model(model: str | Path, with_weights: bool) -> Path:
    """Return the folder with the weights of `model`, or of its base model if it is an adapter."""
    return base_folder(find_folder(model, with_weights), with_weights)


def base_folder(folder: Path, with_weights: bool) -> Path:
    """Return the folder of the model that an adapter folder is for, and any other folder itself."""
    if not is_adapter_folder(folder):
        return folder
    base_model = base_model_of(folder)
    try:
        return find_folder(base_model, with_weights)
    except ConfigError as error:
        file = folder / ADAPTER_CONFIG
        raise ConfigError(f"base_model_name_or_path in {file} cannot be opened: {error}") from None


def find_folder(model: str | Path, with_weights: bool) -> Path:
    """Return the folder that `model` names, after downloading it if it is a hub name."""
    path = Path(model).expanduser()
    if (path / "metrics.jsonl").exists() and (path / "model").is_dir():
        raise ConfigError(f"model={str(model)!r} is a run's folder; use {str(path / 'model')!r}")
    if (path / "state.json").is_file() and path.resolve().parent.name == "checkpoints":
        step = path.resolve().name.removeprefix("step-")
        raise ConfigError(
            f"model={str(model)!r} is a checkpoint; make a model of it with python -m "
            f"rlmesh.export {path.resolve().parents[1]} --step {step} --to DIR"
        )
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
        patterns = [*CONFIG_FILES, ADAPTER_CONFIG, ADAPTER_WEIGHTS]
        patterns += _WEIGHT_FILES if with_weights else []
        folder = snapshot_download(
            model,
            revision=_commit_of(model),
            allow_patterns=patterns,
            ignore_patterns="*/*",
            tqdm_class=_DelayedProgressBar,
        )
        return Path(folder)
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise ConfigError(f"model={model!r} is no folder, and the hub says: {cause}") from None


def _commit_of(hub_name: str) -> str:
    """Return the commit that serves the config. A mirror may name another, whose files it lacks."""
    try:
        file = hf_hub_download(hub_name, "config.json", tqdm_class=_DelayedProgressBar)
    except EntryNotFoundError:
        file = hf_hub_download(hub_name, ADAPTER_CONFIG, tqdm_class=_DelayedProgressBar)
    return Path(file).parent.name


def fetch_weights(spec: ModelSpec, model: str | Path) -> ModelSpec:
    """Fetch and check the model's weights. Return a spec that matches them, with their hash."""
    spec = matching_folder(replace(spec, folder=find_model(model, with_weights=True)))
    check_weights(Decoder(replace(spec, lora_rank=0, fp8=False), KERNELS["torch-fp32"]))
    return replace(spec, fingerprint=fingerprint(spec.folder))


def check_weights(decoder: Decoder) -> None:
    """Raise ConfigError unless the folder's tensors are exactly the decoder's.

    The decoder must be unsharded, and need not be allocated.
    """
    spec = decoder.spec
    folder = spec.folder
    held = {name: shard.tensor for name, shard in sharded_state_dict(decoder).items()}
    expected = as_stored(held, stored_rows(decoder))
    readers = open_tensors(folder)
    present = expected.keys() & readers.keys()
    quantized = {name for name in present if _is_block_fp8(readers, name, folder)}
    for name in quantized:
        del readers[name + SCALE_SUFFIX]
    for name in sorted(expected.keys() - present):
        if name + mxfp4.BLOCKS_SUFFIX in readers:
            mxfp4.check_stored(readers, name, expected.pop(name).shape, folder)
            del readers[name + mxfp4.BLOCKS_SUFFIX]
            del readers[name + mxfp4.SCALES_SUFFIX]
    missing = sorted(expected.keys() - readers.keys())
    if missing:
        raise ConfigError(
            f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}"
        )
    for name, reader in readers.items():
        if name == spec.lm_head_name and spec.tied_head:
            embedding = spec.embedding_name
            if not torch.equal(reader.get_tensor(name), readers[embedding].get_tensor(embedding)):
                raise ConfigError(f"{folder}: tie_word_embeddings is set, but {name} differs")
            continue
        if name not in expected:
            # Old folders store the frequencies that the config implies.
            if spec.is_carried(name) or name.endswith("rotary_emb.inv_freq"):
                continue
            raise ConfigError(f"{folder}: the model in config.json has no tensor {name}")
        stored = reader.get_slice(name)
        shape = list(expected[name].shape)
        if stored.get_shape() != shape:
            raise ConfigError(f"{folder}: {name} is {stored.get_shape()}, config.json says {shape}")
        if stored.get_dtype() not in _FLOAT_DTYPES and name not in quantized:
            raise ConfigError(f"{folder}: {name} is {stored.get_dtype()}, which is not supported")


def _is_block_fp8(readers: dict[str, Any], name: str, folder: Path) -> bool:
    """Tell whether a tensor is stored in FP8. Raise ConfigError if it is, but lacks its scales."""
    stored = readers[name].get_slice(name)
    if stored.get_dtype() != "F8_E4M3":
        return False
    shape = [*stored.get_shape()[:-2], *(-(-size // BLOCK) for size in stored.get_shape()[-2:])]
    scale_name = name + SCALE_SUFFIX
    scales = readers[scale_name].get_slice(scale_name) if scale_name in readers else None
    if scales is None or scales.get_shape() != shape or scales.get_dtype() not in _FLOAT_DTYPES:
        raise ConfigError(f"{folder}: {name} is FP8, and needs {scale_name}: floats {shape}")
    return True


def fingerprint(folder: Path) -> str:
    """Return a hash of each tensor's name and its first and last row.

    It does not depend on where the folder is, or on how the tensors are split into files. Run
    folders store it, so its definition must never change.
    """
    digests = {}
    for name, reader in open_tensors(folder).items():
        stored = reader.get_slice(name)
        if stored.get_shape() and all(stored.get_shape()):
            ends = torch.cat([stored[:1].float(), stored[stored.get_shape()[0] - 1 :].float()])
        else:  # a scalar, as in Gemma 4's towers, or an empty tensor
            ends = reader.get_tensor(name).float()
        digests[name] = zlib.crc32(ends.numpy().tobytes())
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]


def load_weights(decoder: Decoder) -> Decoder:
    """Fill an allocated decoder from its folder, and return it. A rank reads only its own rows.

    The adapters of any adapter folder become the decoder's own or, if it has none, are merged.
    """
    spec = decoder.spec
    if spec.fingerprint and spec.fingerprint != fingerprint(spec.folder):
        raise RunError(f"the weights in {spec.folder} have changed since the run began")
    weights = sharded_state_dict(decoder)
    inference_weights = inference_state_dict(decoder)
    readers = open_tensors(spec.folder)
    sites = decoder.adapter_sites() if spec.adapter_folder else []
    adapters = read_adapters(spec.adapter_folder, sites) if spec.adapter_folder else {}
    merger = Merger(sites, {} if spec.lora_rank else adapters)
    all_stored = stored_rows(decoder)

    def read(name: str, rows: range) -> torch.Tensor:
        return merger.merged(
            name, rows, _read_part(readers, all_stored[name], rows, decoder.device)
        )

    for name, stored in all_stored.items():
        shard = weights.get(name)
        is_stored = stored.name in readers or stored.name + mxfp4.BLOCKS_SUFFIX in readers
        if shard is None or not is_stored:
            continue
        if shard.tensor.dtype == FP8_DTYPE:
            scales = inference_weights[name + SCALE_SUFFIX]
            _load_fp8(partial(read, name), readers, stored, shard, scales)
        else:
            shard.tensor.copy_(read(name, shard.rows))
    if spec.adapter_folder:
        _load_adapters(adapters, weights, all_stored, spec.prefix)
        return decoder
    for name, shard in weights.items():
        if name.endswith("lora_A.weight"):  # B stays at zero, as in PEFT
            _init_lora_a(name, shard, spec.lora_seed)
    return decoder


def carried_tensors(spec: ModelSpec) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the folder's tensors that are never trained, as they are, except that none is FP8."""
    if not spec.carried:
        return
    readers = open_tensors(spec.folder)
    for name, reader in sorted(readers.items()):
        if spec.is_carried(name) and not name.endswith(SCALE_SUFFIX):
            tensor = reader.get_tensor(name)
            if tensor.dtype == FP8_DTYPE:
                tensor = _read_rows(readers, name, range(len(tensor)))
            yield name, tensor


def _load_fp8(
    read: Callable[[range], torch.Tensor],
    readers: dict[str, Any],
    stored: StoredRows,
    values: ShardedTensor,
    scales: ShardedTensor,
) -> None:
    """Fill a shard's FP8 values and scales, by quantising the whole blocks that it touches."""
    rows = values.rows
    start = rows.start
    stop = rows.stop
    if values.tensor.dim() == 2:  # a row of stacked experts is a whole matrix
        # The blocks are those of the stored tensor, so they may reach into its other parts.
        num_stored_rows = readers[stored.name].get_slice(stored.name).get_shape()[0]
        start -= (stored.first_row + start) % BLOCK
        stop = min(stop + -(stored.first_row + stop) % BLOCK, num_stored_rows - stored.first_row)
    quantized = quantize_weight(read(range(start, stop)).to(values.tensor.device))
    values.tensor.copy_(quantized.values.narrow(0, rows.start - start, len(rows)))
    scales.tensor.copy_(quantized.scales.narrow(0, rows.start - start, len(rows)))


def _load_adapters(
    adapters: dict[str, Adapter],
    weights: dict[str, ShardedTensor],
    all_stored: dict[str, StoredRows],
    prefix: str,
) -> None:
    """Copy into `weights` the rows of the adapters' matrices that it has."""
    matrices = {}
    for site, adapter in adapters.items():
        matrices[f"{prefix}.{site}.{PEFT_NAMES['lora_a']}"] = adapter.a
        matrices[f"{prefix}.{site}.{PEFT_NAMES['lora_b']}"] = adapter.b
    for name, shard in weights.items():
        stored = all_stored[name]
        if stored.name in matrices:
            first_row = stored.first_row + shard.start
            shard.tensor.copy_(matrices[stored.name].narrow(0, first_row, len(shard.rows)))


def _init_lora_a(name: str, shard: ShardedTensor, seed: int) -> None:
    """Draw A from PEFT's distribution. All of it is drawn, so that no sharding changes it."""
    rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
    in_features = shard.tensor.shape[-1]
    full = rng.uniform(-1, 1, (shard.total, *shard.tensor.shape[1:])) * in_features**-0.5
    shard.tensor.copy_(torch.from_numpy(full[shard.rows]).float())


def _read_part(
    readers: dict[str, Any], stored: StoredRows, rows: range, device: torch.device
) -> torch.Tensor:
    """Read these rows of a tensor as a state dict has it. MXFP4 is unpacked on `device`."""
    rows = range(stored.first_row + rows.start, stored.first_row + rows.stop)
    if stored.name in readers:
        tensor = _read_rows(readers, stored.name, rows)
    else:
        tensor = mxfp4.read_experts(readers, stored.name, rows, device)
    # A CPU is slow to transpose.
    return tensor.to(device).mT if stored.transposed else tensor


def _read_rows(readers: dict[str, Any], name: str, rows: range) -> torch.Tensor:
    """Read these rows of a stored tensor. One in block FP8 is dequantised to bf16."""
    values = readers[name].get_slice(name)[rows.start : rows.stop]
    if values.dtype != FP8_DTYPE:
        return values
    scale_name = name + SCALE_SUFFIX
    scales = readers[scale_name].get_tensor(scale_name).float()
    scales = scales.repeat_interleave(BLOCK, -2)[rows.start : rows.stop]
    return dequantize(Quantized(values, scales[..., : values.shape[-2], :]), torch.bfloat16)

"""Write a trainer's weights as a Hugging Face folder."""

import json
import logging
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from rlmesh.durable import set_aside, sync
from rlmesh.kernels.quantize import BLOCK
from rlmesh.models.decoder import Decoder
from rlmesh.models.fp8 import (
    QUANTIZATION_CONFIG,
    SCALE_SUFFIX,
    inference_state_dict,
    quantize_weight,
)
from rlmesh.models.hf.peft_format import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    in_peft_format,
    is_adapter_folder,
)
from rlmesh.models.hf.weights import CONFIG_FILES, carried_tensors
from rlmesh.models.layers.linear import PEFT_NAMES
from rlmesh.models.layers.locations import stored_name
from rlmesh.models.lora import Adapter, AdapterSite, Merger
from rlmesh.models.spec import ModelSpec
from rlmesh.models.state_dict import (
    as_stored,
    deduplicated,
    is_adapter,
    sharded_state_dict,
    stored_rows,
)
from rlmesh.models.tensor_files import INDEX_FILE
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharded_tensor import ShardedTensor

logger = logging.getLogger(__name__)

_STEP_FILE = "step.txt"
_MAX_FILE_BYTES = 4 << 30  # one file at a time passes through rank 0's host memory


class ExportOptions(NamedTuple):
    chat_template: str | None = None  # replaces the model's own
    in_fp8: bool = False
    step: int = 0
    end_tokens: Sequence[int] = ()  # the tokens that ended turns in training
    adapters_inside: bool = False  # LoRA's adapter/ goes into the folder, and not beside it


def export(decoder: Decoder, folder: Path, options: ExportOptions = ExportOptions()) -> None:
    """Write the model, with any adapters merged. All ranks call this, and rank 0 writes."""
    spec = decoder.spec
    world = decoder.ranks.world
    is_writer = world.rank == 0
    local_weights = deduplicated(sharded_state_dict(decoder))
    # An unsharded model without storage gives the names and shapes of what is written.
    meta_model = Decoder(replace(spec, fp8=options.in_fp8), decoder.kernels)
    meta_weights = sharded_state_dict(meta_model)
    meta_exported = {
        stored_name(name): shard for name, shard in inference_state_dict(meta_model).items()
    }
    rows = stored_rows(meta_model)
    # A stored tensor is mapped, and not read until it is written.
    carried = dict(carried_tensors(spec))

    adapter_names = list(filter(is_adapter, meta_weights))
    sites = meta_model.adapter_sites()
    adapters = _by_site(as_stored(_gather(local_weights, adapter_names, world), rows), sites, spec)
    merger = Merger(sites, adapters)
    chat_template = options.chat_template
    if chat_template is None and spec.adapter_folder is not None:
        chat_template = spec.adapter_folder.chat_template
    if adapters and not options.adapters_inside:
        with _atomic_folder(folder.with_name("adapter"), is_writer=True) as staging:
            _write_adapters(adapters, meta_model, chat_template, options.step, staging)

    with _atomic_folder(folder, is_writer) as staging:
        if adapters and options.adapters_inside:
            (staging / "adapter").mkdir()
            _write_adapters(adapters, meta_model, chat_template, options.step, staging / "adapter")
        if is_writer:
            _copy_config_files(spec.folder, staging, chat_template)
            _add_end_tokens(staging, options.end_tokens)
            if spec.vision is not None:
                _update_processor_config(staging, spec.vision.processor_args)
            (staging / _STEP_FILE).write_text(f"{options.step}\n")
            _update_precision(staging / "config.json", meta_exported, carried, spec.lm_head_name)

        trained = {
            name: shard
            for name, shard in meta_weights.items()
            if not (is_adapter(name) or spec.is_carried(name))
        }
        sizes = Counter({name: tensor.nbytes for name, tensor in carried.items()})
        for name, shard in trained.items():
            sizes[rows[name].name] += shard.tensor.numel() * torch.bfloat16.itemsize
        files = _assign_files(sizes)
        weight_map: dict[str, str] = {}
        total_bytes = 0
        for file, names in files.items():
            parts = [name for name in trained if rows[name].name in names]
            tensors = _gather(local_weights, parts, world)
            if not is_writer:
                continue
            for name, tensor in tensors.items():
                tensors[name] = merger.merged(name, range(len(tensor)), tensor)
            tensors = as_stored(tensors, rows)
            for name in list(tensors):
                if name + SCALE_SUFFIX in meta_exported:
                    values, scales = quantize_weight(tensors[name])
                    tensors[name] = values
                    tensors[name + SCALE_SUFFIX] = scales[..., ::BLOCK, :]
            tensors |= {name: carried[name] for name in names & carried.keys()}
            _save_tensors(tensors, staging / file)
            weight_map |= dict.fromkeys(sorted(tensors), file)
            total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if is_writer and len(files) > 1:
            index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
            _write_json(index, staging / INDEX_FILE)


def is_export(folder: Path) -> bool:
    """Tell whether `export` wrote this folder as a model's, and not as its adapters'."""
    return (folder / _STEP_FILE).is_file() and not is_adapter_folder(folder)


def exported_step(folder: Path) -> int | None:
    """Return the step whose weights an export has, or None if the folder is no export."""
    try:
        return int((folder / _STEP_FILE).read_text())
    except (OSError, ValueError):
        return None


def set_aside_if_later(folder: Path, step: int) -> None:
    """Rename an export, and its adapter, if it is of a later step than `step`.

    A run that has gone back must not overwrite what may be the only copy of that later step.
    """
    existing_step = exported_step(folder)
    if existing_step is None or existing_step <= step:
        return
    for old in (folder.with_name("adapter"), folder):
        if old.exists():
            renamed = set_aside(old, f"step-{existing_step}")
            logger.warning(f"{old} is of step {existing_step}, and is now {renamed.name}")


@contextmanager
def _atomic_folder(folder: Path, is_writer: bool) -> Iterator[Path]:
    """Yield a staging folder that then replaces `folder`, which is thus never half written."""
    staging = folder.with_name(f".{folder.name}.new")
    previous = folder.with_name(f".{folder.name}.old")
    if is_writer:
        for leftover in (staging, previous):  # from a process that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        staging.mkdir(parents=True)
    yield staging
    if is_writer:
        for path in (*staging.rglob("*"), staging):
            sync(path)
        if folder.exists():
            folder.rename(previous)
        staging.rename(folder)
        sync(folder.parent)
        shutil.rmtree(previous, ignore_errors=True)


def _copy_config_files(source: Path, target: Path, chat_template: str | None) -> None:
    for pattern in CONFIG_FILES:
        for file in source.glob(pattern):
            shutil.copyfile(file, target / file.name)
    if chat_template is not None:
        (target / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
        (target / "chat_template.json").unlink(missing_ok=True)


def _add_end_tokens(folder: Path, end_tokens: Sequence[int]) -> None:
    """Make generation stop where it did in training. A base model lists only the end of a text."""
    file = folder / "generation_config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    listed = config.get("eos_token_id")
    listed = [listed] if isinstance(listed, int) else listed or []
    missing = [token for token in end_tokens if token not in listed]
    if missing:
        config["eos_token_id"] = listed + missing
        config.pop("_from_model_config", None)  # or transformers would go by config.json
        _write_json(config, file)


def _update_processor_config(folder: Path, processor_args: dict[str, Any]) -> None:
    """Store the image processor's arguments, so that images are processed as in training."""
    for file in (folder / "preprocessor_config.json", folder / "processor_config.json"):
        if processor_args and file.exists():
            config = json.loads(file.read_bytes())
            if file.name == "preprocessor_config.json":
                config.update(processor_args)
            else:
                config.get("image_processor", {}).update(processor_args)
            _write_json(config, file)


def _update_precision(
    file: Path, exported: dict[str, ShardedTensor], carried: dict[str, Tensor], lm_head: str
) -> None:
    """Make config.json state the dtype and the quantisation of the exported tensors."""
    config = json.loads(file.read_bytes())
    dtype_keys = [key for key in ("dtype", "torch_dtype") if key in config]
    config.update(dict.fromkeys(dtype_keys or ["dtype"], "bfloat16"))
    config.pop("quantization_config", None)
    config.pop("auto_map", None)  # it names Python files, which are not copied
    if any(name.endswith(SCALE_SUFFIX) for name in exported):
        unquantized = {lm_head}
        tensors = {name: shard.tensor for name, shard in exported.items()} | carried
        for name, tensor in tensors.items():
            is_matrix = tensor.dim() == 2 and name.endswith(".weight")
            if is_matrix and name + SCALE_SUFFIX not in exported and not is_adapter(name):
                unquantized.add(name)
        modules = sorted(name.removesuffix(".weight") for name in unquantized)
        config["quantization_config"] = QUANTIZATION_CONFIG | {"modules_to_not_convert": modules}
    _write_json(config, file)


def _assign_files(sizes: dict[str, int]) -> dict[str, set[str]]:
    """Return the names of the tensors that go into each safetensors file, given their bytes."""
    files: list[set[str]] = [set()]
    file_bytes = 0
    for name, num_bytes in sizes.items():
        if files[-1] and file_bytes + num_bytes > _MAX_FILE_BYTES:
            files.append(set())
            file_bytes = 0
        files[-1].add(name)
        file_bytes += num_bytes
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {
        f"model-{number:05}-of-{len(files):05}.safetensors": names
        for number, names in enumerate(files, 1)
    }


def _gather(
    local_weights: dict[str, ShardedTensor], names: list[str], world: RankGroup
) -> dict[str, Tensor]:
    """Return the full bf16 tensors of these names on rank 0, and none on the other ranks."""
    local = {}
    for name in names:
        if name in local_weights:
            shard = local_weights[name]
            local[name] = (shard.start, shard.tensor.to("cpu", torch.bfloat16, copy=True))
    gathered = world.gather_object(local)
    if not gathered:
        return {}
    tensors = {}
    for name in names:
        by_start = sorted(shards[name] for shards in gathered if name in shards)
        tensors[name] = torch.cat([rows for _, rows in by_start])
    return tensors


def _by_site(
    tensors: dict[str, Tensor], sites: Sequence[AdapterSite], spec: ModelSpec
) -> dict[str, Adapter]:
    """Pair the adapters' whole tensors, under the names of their sites."""
    adapters = {}
    for site in sites:
        a, b = (tensors.get(f"{spec.prefix}.{site.name}.{name}") for name in PEFT_NAMES.values())
        if a is not None and b is not None:
            adapters[site.name] = Adapter(a, b, spec.lora_scale)
    return adapters


def _write_adapters(
    adapters: dict[str, Adapter], model: Decoder, chat_template: str | None, step: int, folder: Path
) -> None:
    """Write the adapters in PEFT's format, with any template that is not the base model's."""
    config, tensors = in_peft_format(model.spec, model.adapter_sites(), adapters)
    _write_json(config, folder / ADAPTER_CONFIG)
    _save_tensors(tensors, folder / ADAPTER_WEIGHTS)
    (folder / _STEP_FILE).write_text(f"{step}\n")
    if chat_template is not None:
        (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")


def _write_json(value: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")


def _save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        file,
        metadata={"format": "pt"},
    )
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask

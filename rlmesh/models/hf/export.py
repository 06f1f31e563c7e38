"""Write a trainer's weights as a Hugging Face folder."""

import json
import logging
import shutil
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
from rlmesh.models.fp8 import BLOCK_FP8, SCALES, inference_state_dict, quantize_weight
from rlmesh.models.hf.weights import INDEX, SMALL_FILES
from rlmesh.models.spec import ModelSpec
from rlmesh.models.state_dict import HEAD, deduplicated, is_adapter, sharded_state_dict
from rlmesh.parallel.sharded_tensor import ShardedTensor

logger = logging.getLogger(__name__)


_STEP_FILE = "step.txt"
_FILE_BYTES = 4 << 30  # one file at a time passes through the first rank's host memory


class ExportOptions(NamedTuple):
    chat_template: str | None = None  # in place of the model's own
    in_fp8: bool = False
    step: int = 0
    end_tokens: Sequence[int] = ()  # at which turns have ended in training
    adapters_inside: bool = False  # LoRA's adapter/ goes into the folder, and not beside it


def export(decoder: Decoder, folder: Path, options: ExportOptions = ExportOptions()) -> None:
    """Write the model, with any adapters merged. All ranks call this, and the first writes."""
    spec, writes = decoder.spec, decoder.ranks.world.rank == 0
    model, mine = (
        Decoder(replace(spec, fp8=options.in_fp8), decoder.kernels),
        deduplicated(sharded_state_dict(decoder)),
    )
    whole, served = sharded_state_dict(model), inference_state_dict(model)
    adapters = _gather(decoder, mine, list(filter(is_adapter, whole)))
    if adapters and not options.adapters_inside:
        with _replacing(folder.with_name("adapter"), True) as new:
            _write_adapters(adapters, spec, new)
    with _replacing(folder, writes) as new:
        if adapters and options.adapters_inside:
            (new / "adapter").mkdir()
            _write_adapters(adapters, spec, new / "adapter")
        if writes:
            _copy_small_files(spec.folder, new, options.chat_template)
            _describe_end_tokens(new, options.end_tokens)
            _describe_processor(new, spec.vision.processor_args if spec.vision else {})
            (new / _STEP_FILE).write_text(f"{options.step}\n")
            _describe_precision(new / "config.json", served)
        files = _files({name: piece for name, piece in whole.items() if not is_adapter(name)})
        weight_map, total_bytes = dict[str, str](), 0
        for file, names in files.items():
            if tensors := _gather(decoder, mine, names):
                for name in names:
                    tensors[name] = _merged(name, tensors[name], adapters, spec)
                    if name + SCALES in served:
                        tensors[name], scales = quantize_weight(tensors[name])
                        tensors[name + SCALES] = scales[..., ::BLOCK, :].contiguous()
                _save(tensors, new / file)
                weight_map |= dict.fromkeys(tensors, file)
                total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if writes and len(files) > 1:
            index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
            (new / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def is_export(folder: Path) -> bool:
    """Tell whether `export` wrote this folder."""
    return (folder / _STEP_FILE).is_file()


def set_aside_if_later(folder: Path, step: int) -> None:
    """A run that has gone back must not overwrite what may be the only copy of a later step."""
    try:
        theirs = int((folder / _STEP_FILE).read_text())
    except (OSError, ValueError):
        return
    for old in (folder.with_name("adapter"), folder) if theirs > step else ():
        if old.exists():
            logger.warning(
                f"{old} is of step {theirs}, and is now {set_aside(old, f'step-{theirs}').name}"
            )


@contextmanager
def _replacing(folder: Path, writes: bool) -> Iterator[Path]:
    """Another folder to write in, so that this one is never half written."""
    new, old = folder.with_name(f".{folder.name}.new"), folder.with_name(f".{folder.name}.old")
    if writes:
        for left in (new, old):  # by a process that was killed
            shutil.rmtree(left, ignore_errors=True)
        new.mkdir(parents=True)
    yield new
    if writes:
        for path in (*new.rglob("*"), new):
            sync(path)
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
        sync(folder.parent)
        shutil.rmtree(old, ignore_errors=True)


def _copy_small_files(source: Path, target: Path, chat_template: str | None) -> None:
    for pattern in SMALL_FILES:
        for file in source.glob(pattern):
            shutil.copyfile(file, target / file.name)
    if chat_template is not None:
        (target / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
        (target / "chat_template.json").unlink(missing_ok=True)


def _describe_end_tokens(folder: Path, end_tokens: Sequence[int]) -> None:
    """Make generation stop where it did in training. A base model lists only the end of a text."""
    file = folder / "generation_config.json"
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    listed = settings.get("eos_token_id")
    listed = [listed] if isinstance(listed, int) else listed or []
    if missing := [token for token in end_tokens if token not in listed]:
        settings["eos_token_id"] = listed + missing
        settings.pop("_from_model_config", None)  # or transformers would go by config.json
        file.write_text(json.dumps(settings, indent=2) + "\n")


def _describe_processor(folder: Path, image_args: dict[str, Any]) -> None:
    """So that the model is shown pictures as it was in training."""
    for file in (folder / "preprocessor_config.json", folder / "processor_config.json"):
        if image_args and file.exists():
            settings = json.loads(file.read_bytes())
            own = settings if file.name.startswith("pre") else settings.get("image_processor", {})
            own.update(image_args)
            file.write_text(json.dumps(settings, indent=2) + "\n")


def _describe_precision(file: Path, served: dict[str, ShardedTensor]) -> None:
    config = json.loads(file.read_bytes())
    config.update({key: "bfloat16" for key in ("dtype", "torch_dtype") if key in config})
    config.pop("quantization_config", None)
    if any(name.endswith(SCALES) for name in served):
        matrices = (
            n for n, piece in served.items() if piece.tensor.dim() == 2 and n.endswith(".weight")
        )
        plain = {HEAD, *(n for n in matrices if n + SCALES not in served and not is_adapter(n))}
        kept = sorted(name.removesuffix(".weight") for name in plain)
        config["quantization_config"] = BLOCK_FP8 | {"modules_to_not_convert": kept}
    file.write_text(json.dumps(config, indent=2) + "\n")


def _files(whole: dict[str, ShardedTensor]) -> dict[str, list[str]]:
    """The names of the tensors in each file."""
    parts, part_bytes = [list[str]()], 0
    for name, piece in whole.items():
        size = piece.tensor.numel() * torch.bfloat16.itemsize
        if parts[-1] and part_bytes + size > _FILE_BYTES:
            parts.append([])
            part_bytes = 0
        parts[-1].append(name)
        part_bytes += size
    if len(parts) == 1:
        return {"model.safetensors": parts[0]}
    return {f"model-{n:05}-of-{len(parts):05}.safetensors": part for n, part in enumerate(parts, 1)}


def _gather(
    decoder: Decoder, mine: dict[str, ShardedTensor], names: list[str]
) -> dict[str, Tensor]:
    """Whole tensors on the first rank, and none on the others."""
    held = {
        n: (mine[n].start, mine[n].tensor.to("cpu", torch.bfloat16, copy=True))
        for n in names
        if n in mine
    }
    if not (everyones := decoder.ranks.world.gather_object(held)):
        return {}
    parts = {name: sorted(rank[name] for rank in everyones if name in rank) for name in names}
    return {name: torch.cat([rows for _, rows in parts[name]]) for name in names}


def _merged(name: str, weight: Tensor, adapters: dict[str, Tensor], spec: ModelSpec) -> Tensor:
    a, b = (adapters.get(f"{name.removesuffix('.weight')}.lora_{side}.weight") for side in "AB")
    if a is None or b is None:
        return weight
    return torch.addmm(weight.float(), b.float(), a.float(), alpha=spec.lora_scale).bfloat16()


def _write_adapters(adapters: dict[str, Tensor], spec: ModelSpec, folder: Path) -> None:
    """As PEFT does."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": spec.hub_name or str(spec.folder),
        "r": spec.lora_rank,
        "lora_alpha": spec.lora_scale * spec.lora_rank,
        # By full name, as a layer with experts has no adapter where a dense one does.
        "target_modules": sorted({name.partition(".lora_")[0] for name in adapters}),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    tensors = {f"base_model.model.{name}": tensor for name, tensor in adapters.items()}
    _save(tensors, folder / "adapter_model.safetensors")


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask

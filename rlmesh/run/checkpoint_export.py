"""Turn a checkpoint into the model/ that its run would have written, in this one process."""

import asyncio
import json
import logging
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors import SafetensorError

from rlmesh.chat.format import ChatFormat
from rlmesh.config.fields import with_declared_types
from rlmesh.config.schema import ChatConfig, Config, ImagesConfig, TrainerConfig
from rlmesh.errors import ConfigError, RunError
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.hf.export import export
from rlmesh.models.hf.weights import load_weights
from rlmesh.models.spec import ModelSpec
from rlmesh.models.state_dict import sharded_state_dict, trainable_only
from rlmesh.run.plan import export_options
from rlmesh.run.policy_spec import open_policy, with_lora_and_precision, with_weights
from rlmesh.run.session_state import export_model
from rlmesh.store.best import best_step
from rlmesh.store.checkpoints import Checkpoints, check_format, read_checkpoint
from rlmesh.store.history import read_metrics
from rlmesh.trainer import state

logger = logging.getLogger(__name__)

# Those outside of a group that an export depends on. An older folder may lack any setting.
_SETTINGS = ("model", "seed", "precision", "export_precision")


class _RecordedRun(NamedTuple):
    """What a run folder says of its model."""

    config: Config  # with only the settings that an export depends on
    fingerprint: str  # of the weights that it started from
    model_folder: str | None  # where those were, unless they are the hub's or the folder is old


def export_checkpoint(
    run: Path, step: int | Literal["best"] | None, to: Path, model: str | None = None
) -> int:
    """Write the model of a kept step, by default the newest, to `to`, and return that step.

    LoRA's adapters are in `adapter/` inside it. Nothing in `run` changes, and it may be running.
    `model` is where the run's starting model is now.
    """
    run = run.expanduser().resolve()
    to = to.expanduser().resolve()
    recorded = _read_run(run)
    checkpoints = Checkpoints(run)
    step = _choose_step(run, step, checkpoints.steps())
    if any(to.is_relative_to(run / name) for name in ("model", "adapter", "checkpoints")):
        raise ConfigError(f"{to} is written by the run itself; choose another folder")
    chat, spec = _open_starting_model(run, recorded, model)
    if spec.is_read_from(to):
        raise ConfigError(f"{to} is the model that the run started from; choose another folder")

    async def write(draft: Path) -> None:
        # An export rounds each master weight to bf16, so the model may as well be held in that.
        decoder = Decoder(replace(spec, fp8=False), KERNELS["torch-bf16"])
        load_weights(decoder.allocate(torch.device("cpu"), max_positions=1))
        if step:
            checkpoint = read_checkpoint(checkpoints.folder / f"step-{step}")
            if (
                checkpoint.progress.step != step
                or _fingerprint(checkpoint.identity) != spec.full_fingerprint
            ):
                raise ConfigError(f"{checkpoint.path} is of another step, or of another model")
            masters = trainable_only(sharded_state_dict(decoder), spec)
            state.load({"master": masters}, checkpoint.path)
        options = export_options(recorded.config, chat, step)._replace(adapters_inside=True)
        try:
            export(decoder, draft, options)
        except SafetensorError as error:
            raise RunError(f"cannot write {to}: {error}") from None

    asyncio.run(export_model(to, write))
    return step


def _read_run(run: Path) -> _RecordedRun:
    def known(group: Any, values: dict[str, Any]) -> Any:
        names = {field.name for field in fields(group)}
        return group(**{name: value for name, value in values.items() if name in names})

    file = run / "config.json"
    try:
        record = json.loads(file.read_bytes())
        check_format(run, record["format_version"])
        values = record["config"]
        config = Config(
            **{name: values[name] for name in _SETTINGS if name in values},
            chat=known(ChatConfig, values["chat"]),
            images=known(ImagesConfig, values.get("images", {})),
            trainer=known(TrainerConfig, values["trainer"]),
        )
        fingerprint = _fingerprint(record["identity"])
    except ConfigError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise ConfigError(f"{run} is no run's folder, or {file} is damaged") from None
    return _RecordedRun(with_declared_types(config), fingerprint, record.get("model_folder"))


def _fingerprint(identity: dict[str, Any]) -> str:
    """Return the weights' own fingerprint, which an identity may follow with further words."""
    return identity["model"].split()[0]


def _choose_step(run: Path, step: int | Literal["best"] | None, kept: list[int]) -> int:
    """Return the number of the step that is asked for, if its weights are still there."""
    listed = f"its checkpoints are of the steps {', '.join(map(str, kept))}"
    if not kept and step != 0:
        raise ConfigError(f"{run} has no checkpoint")
    if step is None:
        return kept[-1]
    if step != "best":
        if step and step not in kept:
            raise ConfigError(f"{run} has not kept step {step}; {listed}")
        return step

    metrics = read_metrics(run)
    best = best_step(metrics, kept)
    if best is None:
        raise ConfigError(f"no kept step of {run} has a held-out score; {listed}")
    # The steps after the newest checkpoint do not count: a resumed run trains them again.
    best_of_all = best_step(metrics, range(kept[-1] + 1))
    if best_of_all != best:
        logger.warning(
            f"step {best_of_all} scored better than step {best}, but its checkpoint is gone; "
            "eval.keep_best would have kept it"
        )
    if best == 0:
        logger.warning("no kept step scored better than the model that the run started from")
    return best


def _open_starting_model(
    run: Path, recorded: _RecordedRun, given: str | None
) -> tuple[ChatFormat, ModelSpec]:
    """Open the model that the run started from, or raise ConfigError.

    An older folder does not say from where a relative path counted, so that is tried from each
    folder above the run too.
    """
    name = str(recorded.config.model)
    candidates = [given]
    if given is None:
        paths = [recorded.model_folder, name, *(parent / name for parent in run.parents)]
        folders = (Path(path).expanduser().resolve() for path in paths if path is not None)
        candidates = list(dict.fromkeys(str(folder) for folder in folders if folder.is_dir()))
        if recorded.model_folder is None:
            candidates.append(name)  # it may be the hub's
    causes = []
    for candidate in candidates:
        config = replace(recorded.config, model=str(candidate))
        try:
            chat, spec = open_policy(config)
            spec = with_weights(with_lora_and_precision(spec, config), config)
        except ConfigError as error:
            causes.append(str(error))
            continue
        if spec.full_fingerprint == recorded.fingerprint:
            return chat, spec
        causes.append(f"{candidate} has other weights")
    cause = causes[0] if causes else f"{recorded.model_folder} is gone"
    raise ConfigError(
        f"an export needs the model that the run started from, {name!r}, but {cause}; say where "
        "it is with --model"
    )

"""Make the configs with which a run's steps are trained again on this machine.

The settings come from the run folder. That holds no code and no rows, so the task and the
algorithm's functions come from a config function.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from rlmesh.config.flags import apply_flags
from rlmesh.config.record import settings_from_json
from rlmesh.config.registry import is_shipped, load_config
from rlmesh.config.schema import ClusterConfig, Config, ReportConfig
from rlmesh.errors import ConfigError
from rlmesh.placement.hardware import find_hardware
from rlmesh.store.resuming import Record


def load_functions(run: Path, record: Record, given: str | None) -> Config:
    """Call the config function that is given, or else the one that the run was started with."""
    if given is not None:
        return load_config(given)
    advice = "say where its task and functions are with --config FILE.py:FUNCTION"
    target = (record.get("source") or {}).get("config")
    if target is None and is_shipped(record["config"].get("name", "")):
        target = record["config"]["name"]
    if target is None:
        raise ConfigError(f"{run} was not started with python -m rlmesh.train; {advice}")
    try:
        return load_config(target)
    except ConfigError as error:
        raise ConfigError(f"the config of {run} cannot be loaded: {error}; {advice}") from None


def with_functions(config: Config, functions: Config, recorded: Record) -> Config:
    """Return `config` with the task, the loss and the advantage of `functions`."""
    own = {name: getattr(functions.algorithm, name) for name in ("advantage", "loss")}
    for name, function in own.items():
        was = recorded["algorithm"].get(name)
        if (was is None) != (function is None):
            raise ConfigError(
                f"the run's algorithm.{name} was {was}, and the config's is "
                f"{getattr(function, '__name__', function)}; give the run's own with --config"
            )
    return replace(config, task=functions.task, algorithm=replace(config.algorithm, **own))


def configs_to_try(
    recorded: Record, model_folder: str | None, flags: Sequence[str]
) -> list[Config]:
    """Return the settings on the run's own layout, and then on one for this machine's devices.

    `flags` apply to both. Neither has a task.
    """
    own = settings_from_json(recorded)
    if model_folder is not None and Path(model_folder).is_dir():
        own.model = model_folder
    own.out = None
    own.epochs = None  # `steps` is as they set it
    own.allow_changed_task = False
    own.profile_step = None
    own.report = ReportConfig(max_logged_episodes=1)
    own.eval.keep_best = False
    own.faults.state_copy = False
    own.generator.replicas = 1
    own.generator.max_replicas = None
    own.reference.replicas = 1
    if own.cluster.launcher != "local":
        own.cluster = ClusterConfig()
    hardware = find_hardware(
        replace(own, device="cpu" if own.device == "cpu" else "auto"), prefer_named_gpu=False
    )
    if hardware.device != own.device:
        own.device = "auto"
        own.kernels = "auto"

    small = deepcopy(own)
    small.trainer = replace(
        own.trainer, dp=hardware.num_devices, tp=1, ep=None, recompute=None, shard_activations=None
    )
    for role in (small.generator, small.reference):
        if role.tp > hardware.num_devices:
            role.tp = 1
            role.ep = None
    first, second = (_with_flags(config, flags) for config in (own, small))
    return [first] if first == second else [first, second]


def _with_flags(config: Config, flags: Sequence[str]) -> Config:
    """Apply the flags, whose paths count from the present working directory."""
    changed = apply_flags(config, flags, "python -m rlmesh.replay", "", ("--step", "--config"))
    if changed.out is not None:
        raise ConfigError("a replay keeps no files, and so takes no --out")
    for before, after in ((config, changed), (config.reference, changed.reference)):
        if after.model and str(after.model) != str(before.model) and Path(after.model).is_dir():
            after.model = str(Path(after.model).resolve())
    return changed

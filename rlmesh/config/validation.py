"""The checks that need nothing but the config: its fields, and the rules between them."""

import logging
import re
from dataclasses import fields, replace
from typing import Any

from rlmesh.config import ranges
from rlmesh.config.fields import check_range, check_ranges, with_declared_types
from rlmesh.config.judge import Judge
from rlmesh.config.schema import (
    AlgorithmConfig,
    Config,
    GeneratorConfig,
    RolloutConfig,
    TrainerConfig,
)
from rlmesh.config.task import Task
from rlmesh.errors import ConfigError

logger = logging.getLogger(__name__)

# The fields of a `Judge` that apply only if the run serves its model. Judges that share a pool of
# replicas must agree on them.
JUDGE_SERVING_FIELDS = ("max_context", "precision", "tp", "ep", "replicas", "max_replicas")
# Those that apply only if it has an endpoint.
_JUDGE_ENDPOINT_FIELDS = ("api_key_env", "concurrency", "timeout_s", "retries")


def validated(config: Config, with_task: bool = True, trains: bool = True) -> Config:
    """Return a copy of `config` with every value of its declared type, or raise ConfigError.

    Without `with_task`, the config's task is not checked, and the copy has none. Unless it
    `trains`, its tasks need not suit its algorithm.
    """
    if not isinstance(config, Config):
        raise ConfigError(f"expected an rlmesh.Config, got {type(config).__name__}")
    config = with_declared_types(config)
    check_ranges(config)
    if config.algorithm.minibatches > config.rollout.prompts:
        raise ConfigError("algorithm.minibatches cannot be more than rollout.prompts")
    if config.eval.samples > 1 and config.eval.temperature == 0:
        raise ConfigError("eval.samples above 1 would all be the same; set eval.temperature too")
    if config.eval.keep_best and not config.checkpoint_every:
        raise ConfigError("eval.keep_best keeps a checkpoint, and checkpoint_every=0 saves none")
    _check_max_replicas(config.generator, "generator.")
    if config.rollout.rescore and not config.rollout.staleness:
        raise ConfigError("rollout.rescore needs rollout.staleness: without it all are checked")
    _check_min_lr(config.trainer)
    if config.trainer.shard_activations and config.trainer.recompute is False:
        raise ConfigError("trainer.shard_activations needs trainer.recompute, which is False")
    if config.trainer.lora_alpha and not config.trainer.lora_rank:
        raise ConfigError("trainer.lora_alpha needs trainer.lora_rank")
    if config.trainer.lora_targets and not config.trainer.lora_rank:
        raise ConfigError("trainer.lora_targets needs trainer.lora_rank")
    if config.trainer.lora_rank and config.trainer.vision not in (None, "frozen"):
        raise ConfigError("with trainer.lora_rank only the adapters learn; drop trainer.vision")
    if config.attention == "xformers":
        config.exact = False
    config.task = _validated_tasks(config.task) if with_task else []
    if not trains:
        return config
    _check_rewards(config)
    if config.algorithm.name == "sft":
        _check_sft(config)
    if config.rollout.tokens_per_version and not config.rollout.staleness:
        raise ConfigError(
            "rollout.tokens_per_version needs a rollout.staleness of at least 1, which is how "
            "often an episode may go on under the next weights"
        )
    _check_reference(config)
    return config


def checked_request(
    defaults: RolloutConfig, given: dict[str, Any], prompt_tokens: int, n: Any, seed: Any
) -> RolloutConfig:
    """Return the settings of one call of `Session.sample`. In `given`, None means the default."""
    overrides = {name: value for name, value in given.items() if value is not None}
    settings = with_declared_types(replace(defaults, **overrides))
    check_range("n", n, ranges.SampleCount)
    check_range("seed", seed, ranges.Seed | None)
    check_range("max_tokens", settings.max_tokens, ranges.PositiveInt)
    check_range("temperature", settings.temperature, ranges.TemperatureOrGreedy)
    check_range("top_k", settings.top_k, ranges.TopK)
    check_range("top_p", settings.top_p, ranges.Share)
    check_range("stop", settings.stop, ranges.NonEmptyTexts)
    assert settings.max_context is not None
    if prompt_tokens + settings.max_tokens > settings.max_context:
        raise ConfigError(
            f"the prompt's {prompt_tokens} tokens and max_tokens={settings.max_tokens} are more "
            f"than rollout.max_context={settings.max_context}"
        )
    return settings


def validated_judge(judge: Judge, default_name: str) -> Judge:
    """Return a copy of `judge` with a name and with its declared types, or raise ConfigError."""
    judge = with_declared_types(judge, "Judge.")
    if judge.name is None:
        judge.name = default_name
    check_ranges(judge, "Judge.")
    if judge.endpoint is None and not _is_pool_name(judge.name):
        raise ConfigError(
            f"Judge.name={judge.name!r} must be a word of letters, digits, _ and -, and no "
            "role's name"
        )
    _check_max_replicas(judge, "Judge.")

    # These two errors leave out the value, which may hold a key.
    if judge.endpoint is not None and not re.fullmatch(r"https?://[^\s@?#]+", judge.endpoint):
        raise ConfigError("Judge.endpoint must be an http(s) URL without a user, key or query")
    if judge.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", judge.api_key_env):
        raise ConfigError("Judge.api_key_env must be a variable's name in capitals, not the key")

    defaults = Judge(judge.model, judge.template, judge.parse)
    unused_fields = _JUDGE_ENDPOINT_FIELDS if judge.endpoint is None else JUDGE_SERVING_FIELDS
    for field in unused_fields:
        if getattr(judge, field) != getattr(defaults, field):
            problem = "needs" if judge.endpoint is None else "has no effect with"
            raise ConfigError(f"Judge.{field} {problem} an endpoint")
    return judge


def tasks_of(config: Config) -> list[Task]:
    """Return the tasks of a validated config as a list, even if it has only one."""
    return config.task if isinstance(config.task, list) else [config.task]


def uses_reference(algorithm: AlgorithmConfig) -> bool:
    """Tell whether the reference model scores every episode that is trained on."""
    return bool(algorithm.kl) or algorithm.name == "distill"


def check_group_size(config: Config) -> None:
    """Raise ConfigError if a run that trains on rewards has nothing to compare them with."""
    if config.rollout.group_size < 2 and config.algorithm.name != "sft":
        raise ConfigError(
            f"rollout.group_size={config.rollout.group_size} must be at least 2, as rewards are "
            "compared in a group"
        )


def _check_rewards(config: Config) -> None:
    name = config.algorithm.name
    if name not in ("sft", "distill") and any(task.reward is None for task in tasks_of(config)):
        raise ConfigError(
            f"algorithm.name={name!r} needs a reward in each task; only 'sft' and 'distill' "
            "train without one"
        )
    for task in tasks_of(config):
        if task.retire_after is not None and (name == "sft" or task.reward is None):
            raise ConfigError("a task's retire_after needs a reward, and episodes that are sampled")
    if any(task.reward is not None for task in tasks_of(config)):
        check_group_size(config)


def _check_reference(config: Config) -> None:
    algorithm = config.algorithm
    tasks = tasks_of(config)  # a session has none, and may ask the reference whatever it likes
    if config.reference.model is None and config.reference.precision is not None:
        raise ConfigError("reference.precision needs reference.model")
    if config.reference.model is not None and tasks and not uses_reference(algorithm):
        raise ConfigError("reference.model needs algorithm.name='distill', or algorithm.kl above 0")
    if algorithm.name != "distill":
        return
    if algorithm.kl:
        raise ConfigError(
            f"algorithm.kl={algorithm.kl} must be 0 with algorithm.name='distill': the reference "
            "is the teacher, and the KL from it is in each token's advantage"
        )
    if algorithm.resamples:
        raise ConfigError(
            f"algorithm.resamples={algorithm.resamples} must be 0 with algorithm.name='distill': "
            "a group whose rewards are equal still learns from the teacher"
        )
    if tasks and all(task.reward is None for task in tasks):
        if algorithm.advantage is not None:
            raise ConfigError("algorithm.advantage needs a task with a reward")
        if config.reference.model is None:
            logger.warning(
                "reference.model is not set, so the student is its own teacher and learns nothing"
            )


def _check_sft(config: Config) -> None:
    """Refuse the settings that only RL would follow."""
    defaults = AlgorithmConfig()
    for field in fields(defaults):
        is_set = getattr(config.algorithm, field.name) != getattr(defaults, field.name)
        if is_set and field.name not in ("name", "loss", "entropy"):
            hint = "; `epochs` counts the passes over the rows" if field.name == "epochs" else ""
            raise ConfigError(f"algorithm.{field.name} has no meaning for SFT{hint}")
    for name in ("tokens_per_version", "staleness"):
        if getattr(config.rollout, name):
            raise ConfigError(f"rollout.{name} has no meaning for SFT, which samples no batch")


def _is_pool_name(name: str) -> bool:
    """Tell whether `name` can name a pool's processes and log files."""
    is_reserved = re.fullmatch(r"generator\d*|trainer|reference|store|driver", name)
    return bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,40}", name)) and not is_reserved


def _check_min_lr(trainer: TrainerConfig) -> None:
    if trainer.min_lr > trainer.lr:
        raise ConfigError(f"trainer.min_lr={trainer.min_lr} must be at most lr={trainer.lr}")
    if trainer.min_lr and trainer.schedule == "constant":
        raise ConfigError("trainer.min_lr needs a trainer.schedule that falls: linear or cosine")


def _check_max_replicas(pool: Judge | GeneratorConfig, prefix: str) -> None:
    if pool.max_replicas is not None and pool.max_replicas < pool.replicas:
        raise ConfigError(
            f"{prefix}max_replicas={pool.max_replicas} must be at least replicas={pool.replicas}"
        )


def _validated_tasks(given: Any) -> Task | list[Task]:
    """Return a copy of each task. Its data and functions are checked when they are opened."""
    tasks = list(given) if isinstance(given, list | tuple) else [given]
    if not tasks or not all(isinstance(task, Task) for task in tasks):
        raise ConfigError(f"task cannot be {given!r:.60}; pass an rlmesh.Task, or a list of them")
    for task in tasks:
        check_ranges(task, "a task's ")
    if len(tasks) == 1:
        return replace(tasks[0])
    names = [task.name for task in tasks]
    if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise ConfigError(f"each task of a mix needs a name of its own; they have {names}")
    return [replace(task) for task in tasks]

"""Checks that need nothing but the config itself."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from datetime import date
from functools import reduce
from typing import Any, TypeVar, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from rlmesh.config.judge import Judge
from rlmesh.config.schema import Config, GeneratorConfig, RolloutConfig
from rlmesh.config.task import Task
from rlmesh.errors import ConfigError

_Group = TypeVar("_Group")

# What judges that share a pool have in common, besides the model.
SERVING = ("max_context", "precision", "tp", "ep", "replicas", "max_replicas")
_OF_ENDPOINTS = ("api_key_env", "concurrency", "timeout_s", "retries")
NOT_NEGATIVE = ("at least 0", lambda value: 0 <= value < math.inf)
GREEDY_OR_TEMPERATURE = ("0, or from 0.001 to 1000", lambda t: t == 0 or 1e-3 <= t <= 1e3)
# What each value must be, in words and as a test. None, where its type allows it, always passes.
_RANGES: list[tuple[str, Callable[[Any], bool], list[str]]] = [
    (
        *NOT_NEGATIVE,
        [
            "steps",
            "seed",
            "checkpoint_every",
            "faults.retries",
            "autoscale.sustain_s",
            "autoscale.cooldown_s",
            "rollout.staleness",
            "rollout.rescore",
            "rollout.top_k",
            "eval.every",
            "algorithm.kl",
            "trainer.lr",
            "algorithm.clip_low",
            "algorithm.clip_high",
            "algorithm.resamples",
            "trainer.warmup_steps",
            "trainer.lora_rank",
        ],
    ),
    (
        "above 0",
        lambda value: value > 0,
        [
            "profile_step",
            "images.max_pixels",
            "checkpoints_kept",
            "report.max_logged_episodes",
            "autoscale.queue",
            "autoscale.wait_s",
            "autoscale.idle_s",
            "rollout.prompts",
            "rollout.max_tokens",
            "rollout.max_context",
            "rollout.max_turns",
            "rollout.max_tool_chars",
            "rollout.reward_workers",
            "algorithm.minibatches",
            "algorithm.epochs",
            "trainer.lora_alpha",
            "eval.samples",
            "trainer.max_grad_norm",
            "trainer.microbatch_tokens",
            "trainer.dp",
            "generator.replicas",
            *(
                f"{role}.{size}"
                for role in ("trainer", "generator", "reference")
                for size in ("tp", "ep")
            ),
            "cluster.hosts",
            "cluster.gpus_per_host",
        ],
    ),
    ("at least 2, as samples are compared in a group", lambda n: n >= 2, ["rollout.group_size"]),
    (
        "above 0 and at most a day",
        lambda value: 0 < value <= 86400,
        ["rollout.reward_timeout_s", "faults.call_timeout_s"],
    ),
    ("at least 1 and at most a day", lambda value: 1 <= value <= 86400, ["faults.silence_s"]),
    ("from 0.001 to 1000", lambda value: 1e-3 <= value <= 1e3, ["rollout.temperature"]),
    (*GREEDY_OR_TEMPERATURE, ["eval.temperature"]),
    (
        "above 0 and at most 1",
        lambda value: 0 < value <= 1,
        ["rollout.top_p", "autoscale.cache_use"],
    ),
    ("a date such as 2025-01-31", lambda text: bool(date.fromisoformat(text)), ["chat.date"]),
    ("a finite number", math.isfinite, ["eval.pass_reward"]),
    ("texts that are not empty", all, ["rollout.stop"]),
    ("a text that is not empty", lambda value: bool(str(value).strip()), ["model", "out", "name"]),
]


def validated(config: Config, with_task: bool = True) -> Config:
    """A copy of `config` whose values all have their declared types, and lie in their ranges."""
    if not isinstance(config, Config):
        raise ConfigError(f"expected an rlmesh.Config, got {type(config).__name__}")
    config = typed(config)
    for wanted, holds, paths in _RANGES:
        for path in paths:
            check_range(path, reduce(getattr, path.split("."), config), (wanted, holds))
    if config.algorithm.minibatches > config.rollout.prompts:
        raise ConfigError("algorithm.minibatches cannot be more than rollout.prompts")
    if config.eval.samples > 1 and config.eval.temperature == 0:
        raise ConfigError("eval.samples above 1 would all be the same; set eval.temperature too")
    _check_most("generator.", config.generator)
    if config.rollout.rescore and not config.rollout.staleness:
        raise ConfigError("rollout.rescore needs rollout.staleness: without it all are checked")
    if config.trainer.lora_alpha and not config.trainer.lora_rank:
        raise ConfigError("trainer.lora_alpha needs trainer.lora_rank")
    if config.trainer.lora_rank and config.trainer.vision not in (None, "frozen"):
        raise ConfigError("with trainer.lora_rank only the adapters learn; drop trainer.vision")
    config.exact &= config.attention != "xformers"
    config.task = _checked_tasks(config.task) if with_task else []
    return config


def checked_request(
    defaults: RolloutConfig, given: dict[str, Any], prompt_tokens: int, n: Any, seed: Any
) -> RolloutConfig:
    """Return the settings of one call of `Session.sample`. In `given`, None means the default."""
    settings = typed(replace(defaults, **{k: v for k, v in given.items() if v is not None}))
    check_range("n", n, ("a whole number above 0", lambda value: operator.index(value) > 0))
    check_range("seed", seed, ("a whole number, at least 0", lambda s: operator.index(s) >= 0))
    check_range("max_tokens", settings.max_tokens, ("above 0", lambda value: value > 0))
    check_range("temperature", settings.temperature, GREEDY_OR_TEMPERATURE)
    check_range("top_k", settings.top_k, NOT_NEGATIVE)
    check_range("top_p", settings.top_p, ("above 0 and at most 1", lambda value: 0 < value <= 1))
    check_range("stop", settings.stop, ("texts that are not empty", all))
    assert settings.max_context is not None
    if prompt_tokens + settings.max_tokens > settings.max_context:
        raise ConfigError(
            f"the prompt's {prompt_tokens} tokens and max_tokens={settings.max_tokens} are more "
            f"than rollout.max_context={settings.max_context}"
        )
    return settings


def validated_judge(judge: Judge, name: str) -> Judge:
    """A copy. `name` is for one that has none of its own."""
    judge, prefix = typed(judge, "Judge."), "Judge."
    judge.name = name if judge.name is None else judge.name
    above_0 = ("max_tokens", "max_context", "tp", "ep", "replicas", "concurrency", "timeout_s")
    rules = dict.fromkeys(above_0, ("above 0", lambda value: 0 < value < math.inf))
    rules |= {"retries": NOT_NEGATIVE, "temperature": GREEDY_OR_TEMPERATURE}
    if judge.endpoint is None:
        rules["name"] = "a word of letters, digits, _ and -, and no role's name", _is_pool_name
    for field, rule in rules.items():
        check_range(prefix + field, getattr(judge, field), rule)
    _check_most(prefix, judge)
    # Without the value, which may hold a key.
    if judge.endpoint is not None and not re.fullmatch(r"https?://[^\s@?#]+", judge.endpoint):
        raise ConfigError("Judge.endpoint must be an http(s) URL without a user, key or query")
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", judge.api_key_env or "A"):
        raise ConfigError("Judge.api_key_env must be a variable's name in capitals, not the key")
    plain = Judge(judge.model, judge.template, judge.parse)
    for field in _OF_ENDPOINTS if judge.endpoint is None else SERVING:
        if getattr(judge, field) != getattr(plain, field):
            has = "needs" if judge.endpoint is None else "has no effect with"
            raise ConfigError(f"Judge.{field} {has} an endpoint")
    return judge


def _is_pool_name(name: str) -> bool:
    is_taken = re.fullmatch(r"generator\d*|trainer|reference|store|driver", name)
    return bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,40}", name)) and not is_taken


def _check_most(prefix: str, pool: Judge | GeneratorConfig) -> None:
    rule = f"at least replicas={pool.replicas}", lambda most: most >= pool.replicas
    check_range(f"{prefix}max_replicas", pool.max_replicas, rule)


def tasks_of(config: Config) -> list[Task]:
    return config.task if isinstance(config.task, list) else [config.task]


def _checked_tasks(given: Any) -> Task | list[Task]:
    """Copies. Their data and functions are checked where they are opened."""
    tasks = list(given) if isinstance(given, list | tuple) else [given]
    if not tasks or not all(isinstance(task, Task) for task in tasks):
        raise ConfigError(f"task cannot be {given!r:.60}; pass an rlmesh.Task, or a list of them")
    for task in tasks:
        if not (isinstance(task.weight, int | float) and 0 < task.weight < math.inf):
            raise ConfigError(f"a task's weight={task.weight!r} must be a number above 0")
    names = [task.name for task in tasks]
    if len(tasks) > 1 and not (
        all(isinstance(n, str) and n for n in names) and len(set(names)) == len(names)
    ):
        raise ConfigError(f"each task of a mix needs a name of its own; they have {names}")
    return list(map(replace, tasks)) if len(tasks) > 1 else replace(tasks[0])


def check_range(name: str, value: Any, rule: tuple[str, Callable[[Any], bool]]) -> None:
    wanted, holds = rule
    try:
        is_wrong = value is not None and not holds(value)
    except (TypeError, ValueError):
        is_wrong = True
    if is_wrong:
        raise ConfigError(f"{name}={value!r} must be {wanted}")


def typed(group: _Group, prefix: str = "") -> _Group:
    """A copy of a config, or of one of its groups, with each value of its declared type."""
    assert is_dataclass(group)
    assert not isinstance(group, type)
    hints, values = get_type_hints(type(group)), {}
    for name in (field.name for field in fields(group)):
        hint, value, path = hints[name], getattr(group, name), prefix + name
        if isinstance(hint, type) and is_dataclass(hint):
            if not isinstance(value, hint):
                raise ConfigError(
                    f"{path} cannot be a {type(value).__name__}; set config.{path}.FIELD instead"
                )
            values[name] = typed(value, f"{path}.")
            continue
        if get_origin(hint) is tuple and isinstance(value, str):
            value = (value,)
        try:
            values[name] = TypeAdapter(hint).validate_python(value)
        except ValidationError as error:
            raise ConfigError(f"{path}={value!r}: {error.errors()[0]['msg'].lower()}") from None
    return replace(group, **values)

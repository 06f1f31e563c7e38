"""Find a config function by its name, among the shipped ones or in a user's file."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import ParamSpec

import cloudpickle

from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError, describe_user_error, suggest

_Arguments = ParamSpec("_Arguments")
_registered: dict[str, Callable[..., Config]] = {}
_source: ContextVar[dict[str, str] | None] = ContextVar("source", default=None)


def register(function: Callable[_Arguments, Config]) -> Callable[_Arguments, Config]:
    """Make a config function known by its name, and name its runs after it."""

    @wraps(function)
    def named(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Config:
        config = function(*args, **kwargs)
        # Keep a name that the function chose, but not one that it inherited from a base config.
        if isinstance(config, Config) and config.name in ("run", *_registered):
            config.name = function.__name__
        return config

    _registered[function.__name__] = named
    return named


def registered(target: str = "") -> dict[str, Callable[..., Config]]:
    """Return the registered config functions by name.

    Those are the shipped ones, and the file's too if `target` is FILE.py or FILE.py:FUNCTION.
    """
    importlib.import_module("rlmesh.configs")
    file = target if target.endswith(".py") else target.rpartition(":")[0]
    if file:
        _run_file(Path(file))
    return dict(_registered)


def is_shipped(name: str) -> bool:
    """Tell whether one of rlmesh's own config functions has that name."""
    return name in importlib.import_module("rlmesh.configs").__all__


def load_config(target: str) -> Config:
    """Call the config function that `target` names, as NAME or as FILE.py:FUNCTION."""
    file, _, name = target.rpartition(":")
    if target.endswith(".py"):
        raise ConfigError(f"name the function too: --config {target}:FUNCTION")
    functions = _functions_in(Path(file)) if file else registered()
    if name not in functions:
        candidates = [other for other in functions if other in _registered] or functions
        where = f"{file} has no function" if file else "there is no config"
        raise ConfigError(f"{where} {name!r}; {suggest(name, candidates)}")
    try:
        config = register(functions[name])()
    except Exception as error:
        raise ConfigError(f"{name}() raised {describe_user_error(error)}") from error
    if not isinstance(config, Config):
        raise ConfigError(f"{name}() returned {type(config).__name__}, not an rlmesh.Config")
    return config


@contextmanager
def started_from(target: str) -> Iterator[None]:
    """Note that any run which the block starts has the config that `target` names."""
    file, _, name = target.rpartition(":")
    target = f"{Path(file).resolve()}:{name}" if file else name
    token = _source.set({"config": target, "directory": str(Path.cwd())})
    try:
        yield
    finally:
        _source.reset(token)


def config_source() -> dict[str, str] | None:
    """Return the command line's `config` and working `directory`, or None outside a command."""
    return _source.get()


def _functions_in(file: Path) -> dict[str, Callable[..., Config]]:
    module = _run_file(file)
    return {name: value for name, value in vars(module).items() if callable(value)}


def _run_file(file: Path) -> ModuleType:
    """Run a file as Python runs a script, so that it can import its neighbours."""
    spec = importlib.util.spec_from_file_location(f"rlmesh_config_{file.stem}", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"there is no Python file {str(file)!r}")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.insert(0, str(file.resolve().parent))
    cloudpickle.register_pickle_by_value(module)  # a reward worker cannot import it by that name
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ConfigError(f"{file} raised {describe_user_error(error)}") from error
    return module

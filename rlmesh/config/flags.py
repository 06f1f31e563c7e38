"""Override a config's fields with command-line flags."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, get_args

import tyro
from tyro.conf import Suppress
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from rlmesh.config.fields import with_declared_types
from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError, suggest

_constructors = ConstructorRegistry()


@_constructors.primitive_rule
def _dict_as_json(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    """Have tyro read a field of the type `dict[str, Any]` as one JSON object."""
    if info.type != dict[str, Any]:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda args: json.loads(args[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value, default=repr)],
    )


def apply_flags(
    config: Config, flags: Sequence[str], prog: str, description: str, other_flags: Sequence[str]
) -> Config:
    """Return a copy of `config` with `flags` applied. It exits on --help or an ill-formed value.

    `other_flags` are the program's own, which are suggested too in place of an unknown flag.
    """
    _check_flag_names(flags, known={"--help", *other_flags, *_flag_names(config)})
    # tyro warns about a default that does not have its field's type.
    defaults = replace(with_declared_types(config), task=None)
    parsed = tyro.cli(
        Config,
        default=defaults,
        args=flags,
        prog=prog,
        description=description,
        registry=_constructors,
    )
    names = {flag.partition("=")[0] for flag in flags}
    if "--steps" in names:
        if "--epochs" in names and parsed.epochs is not None:
            raise ConfigError("give the run's length with --steps or --epochs, not both")
        parsed.epochs = None  # or the config's would win over the flag
    return replace(parsed, task=config.task)


def _check_flag_names(flags: Sequence[str], known: set[str]) -> None:
    for flag in flags:
        name = flag.partition("=")[0].replace("_", "-")
        if name.startswith("--") and name not in known:
            # A field that lacks only its group is a better guess than the nearest spelling.
            in_groups = sorted(repr(other) for other in known if other.endswith(f".{name[2:]}"))
            hint = f"did you mean {' or '.join(in_groups)}?" if in_groups else suggest(name, known)
            raise ConfigError(f"there is no flag {name}; {hint}")


def _flag_names(group: Any, prefix: str = "") -> Iterator[str]:
    """Yield the flags that tyro makes of a config, or of one of its groups."""
    for field in fields(group):
        if Suppress in get_args(field.type):
            continue
        name = field.name.replace("_", "-")
        value = getattr(group, field.name)
        if is_dataclass(value):
            yield from _flag_names(value, f"{prefix}{name}.")
        else:
            yield f"--{prefix}{name}"
            if field.type is bool:
                yield f"--{prefix}no-{name}"

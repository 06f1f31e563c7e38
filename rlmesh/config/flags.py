"""A config's fields as command-line flags."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import tyro
from tyro.conf import Suppress
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from rlmesh.config.schema import Config
from rlmesh.config.validation import typed
from rlmesh.errors import ConfigError, suggest

_rules = ConstructorRegistry()


@_rules.primitive_rule
def _dict_as_json(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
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
    """A copy of `config` with `flags` applied. For --help or an ill-formed value, it exits."""
    known = {"--help", *other_flags, *_flag_names(config)}
    for flag in flags:
        name = flag.partition("=")[0].replace("_", "-")
        if name.startswith("--") and name not in known:
            # A field named without its group, before the spelling that happens to be nearest.
            grouped = sorted(repr(other) for other in known if other.endswith(f".{name[2:]}"))
            hint = f"did you mean {' or '.join(grouped)}?" if grouped else suggest(name, known)
            raise ConfigError(f"there is no flag {name}; {hint}")
    plain = replace(typed(config), task=None)  # tyro warns about values of other types
    options: dict[str, Any] = {"prog": prog, "description": description, "registry": _rules}
    return replace(tyro.cli(Config, default=plain, args=flags, **options), task=config.task)


def _flag_names(group: Any, prefix: str = "") -> Iterator[str]:
    for field in fields(group):
        name, value = field.name.replace("_", "-"), getattr(group, field.name)
        if Suppress in getattr(field.type, "__metadata__", ()):
            continue
        if not is_dataclass(value):
            yield f"--{prefix}{name}"
            if field.type is bool:
                yield f"--{prefix}no-{name}"
        else:
            yield from _flag_names(value, f"{prefix}{name}.")

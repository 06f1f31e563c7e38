"""Check the fields of a config's dataclass against their annotations, with pydantic."""

from dataclasses import fields, is_dataclass, replace
from functools import cache
from types import NoneType
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from rlmesh.config.ranges import MustBe
from rlmesh.errors import ConfigError

_Group = TypeVar("_Group")


def with_declared_types(group: _Group, prefix: str = "") -> _Group:
    """Return a copy of a config, or of one of its groups, with each value converted to its type.

    Raises ConfigError for a value that cannot be converted. Ranges are not checked.
    """
    assert is_dataclass(group)
    assert not isinstance(group, type)
    types = get_type_hints(type(group))
    values = {
        field.name: _convert(prefix + field.name, getattr(group, field.name), types[field.name])
        for field in fields(group)
    }
    return replace(group, **values)


def check_ranges(group: Any, prefix: str = "") -> None:
    """Raise ConfigError for the first field, at any depth, that is outside its declared range."""
    annotations = get_type_hints(type(group), include_extras=True)
    for field in fields(group):
        name = prefix + field.name
        annotation = annotations[field.name]
        if _is_group(annotation):
            check_ranges(getattr(group, field.name), f"{name}.")
        else:
            check_range(name, getattr(group, field.name), annotation)


def check_range(name: str, value: Any, annotation: Any) -> None:
    """Raise ConfigError if `value`, taken as it is, breaks the constraints of the annotation.

    That is a type of `rlmesh.config.ranges`, which may be optional. Any other has no constraints.
    """
    if NoneType in get_args(annotation):
        if value is None:
            return
        annotation = get_args(annotation)[0]
    metadata = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    requirement = next((item for item in metadata if isinstance(item, MustBe)), None)
    if requirement is None:
        return
    try:
        _adapter(Annotated[Any, *metadata]).validate_python(value)
    except (ValidationError, TypeError):  # the latter if the value cannot be compared with a bound
        raise ConfigError(f"{name}={value!r} must be {requirement.words}") from None


def _convert(name: str, value: Any, declared_type: Any) -> Any:
    if _is_group(declared_type):
        if not isinstance(value, declared_type):
            raise ConfigError(
                f"{name} cannot be a {type(value).__name__}; set config.{name}.FIELD instead"
            )
        return with_declared_types(value, f"{name}.")
    if get_origin(declared_type) is tuple and isinstance(value, str):
        value = (value,)
    try:
        return _adapter(declared_type).validate_python(value)
    except ValidationError as error:
        raise ConfigError(f"{name}={value!r}: {error.errors()[0]['msg'].lower()}") from None


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and is_dataclass(annotation)


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)

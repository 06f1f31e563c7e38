"""Describe a function or a method to the model, and check the arguments that the model gives it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import docstring_parser
import pydantic

from rlmesh.errors import ConfigError, name_of


class Tool(NamedTuple):
    """One tool. If it belongs to an object, `function` takes `target` and `arguments`."""

    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    function: Callable[..., Any]
    arguments_model: type[pydantic.BaseModel] | None = None  # None if the function checks them

    def keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the model's arguments as their declared types, or raise ValidationError."""
        if self.arguments_model is None:
            return arguments
        validated = self.arguments_model.model_validate(arguments)
        return {
            str(self.arguments_model.model_fields[key].alias): getattr(validated, key)
            for key in validated.model_fields_set
        }


class Toolset(ABC):
    """An item of `task.tools` that brings tools, and for each episode an object that they use.

    Its members are for `Tools`. Their underscores keep them out of the public interface.
    """

    _is_shared = False  # if so, there is no such object, and the tools are plain functions

    def __repr__(self) -> str:
        """A run folder records this, so it has no address, and no token of a command or URL."""
        return type(self).__name__

    @abstractmethod
    def _tools(self) -> list[Tool]:
        """Describe the tools, or raise ConfigError."""

    @abstractmethod
    def _open(self) -> Any:
        """Make one episode's object, in a worker. This may be async."""


def tool_of(function: Callable[..., Any], name: str | None = None) -> Tool:
    """Derive a function's schema from its signature and docstring, or raise ConfigError."""
    name = name or name_of(function)
    docs = docstring_parser.parse(inspect.getdoc(function) or "")
    try:
        arguments_model = _arguments_model(function, docs)
        parameters = _shortened(arguments_model.model_json_schema())
    except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"tool {name}'s arguments have no JSON schema: {cause}") from None
    return Tool(name, (docs.description or "").strip(), parameters, function, arguments_model)


def tools_of_class(cls: type) -> list[Tool]:
    """Return a tool for each public method but `close`, in their order, a base class's first.

    The methods of pydantic's `BaseModel` are not the user's, and neither is a class method a tool.
    """
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if base is not pydantic.BaseModel:
            members |= vars(base)
    tools = []
    for name, member in members.items():
        if name.startswith("_") or name == "close":
            continue
        if isinstance(member, staticmethod):
            method = member.__func__
        elif callable(member) and isinstance(inspect.unwrap(member), FunctionType):
            method = MethodType(member, cls)  # only for its signature, which then lacks `self`
        else:
            continue
        try:
            tools.append(tool_of(method, name)._replace(function=partial(_call_method, name)))
        except ConfigError as error:
            raise ConfigError(f"{error}. If it is not meant as a tool, name it _{name}") from None
    return tools


def _call_method(name: str, target: Any, arguments: dict[str, Any]) -> Any:
    return getattr(target, name)(**arguments)


def _arguments_model(function: Any, docs: docstring_parser.Docstring) -> type[pydantic.BaseModel]:
    """Return a pydantic model that has a field for each named parameter of the function."""
    descriptions = {argument.arg_name: argument.description for argument in docs.params}
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{name} cannot be given by name")
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        field = pydantic.Field(default, alias=name, description=descriptions.get(name))
        # The field gets another name, as pydantic has attributes such as `schema` of its own.
        fields[f"argument_{name}"] = (annotation, field)
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.create_model("Arguments", __config__=config, **fields)


def _shortened(schema: dict[str, Any]) -> dict[str, Any]:
    """Remove the entries of a schema that would only lengthen the prompt, and return it."""
    for described in (schema, *schema["properties"].values()):
        described.pop("title", None)
    del schema["additionalProperties"]
    return schema

"""The functions that the model may call: describe them in JSON schemas, and run its calls."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import docstring_parser
import pydantic

from rlmesh.chat.messages import ToolCall
from rlmesh.errors import ConfigError, name_of, suggest
from rlmesh.workers.pool import Pool
from rlmesh.workers.remote import Remote


class _Tool(NamedTuple):
    remote: Remote  # the function, as a worker process gets it
    arguments_model: type[pydantic.BaseModel]


class Tools:
    """A task's tools. `schemas` describes them in OpenAI's format, for the chat template."""

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        """Derive each function's schema from its signature and docstring, or raise ConfigError."""
        if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
            raise ConfigError("task.tools must be a list of functions")
        self.schemas: list[dict[str, Any]] = []
        self._tools: dict[str, _Tool] = {}
        for function in functions:
            name = name_of(function)
            docs = docstring_parser.parse(inspect.getdoc(function) or "")
            if name in self._tools:
                raise ConfigError(f"task.tools has two functions named {name!r}")
            try:
                arguments_model = _arguments_model(function, docs)
                parameters = _shortened(arguments_model.model_json_schema())
            except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
                cause = str(error).splitlines()[0]
                raise ConfigError(f"tool {name}'s arguments have no JSON schema: {cause}") from None
            self._tools[name] = _Tool(Remote(function, "tool", name), arguments_model)
            description = (docs.description or "").strip()
            schema = {"name": name, "description": description, "parameters": parameters}
            self.schemas.append({"type": "function", "function": schema})

    async def run(self, call: ToolCall, pool: Pool) -> str:
        """Run a call in a worker, and return its result or its error as a text for the model."""
        arguments = call.arguments
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                arguments = None
        if not isinstance(call.name, str) or not isinstance(arguments, dict):
            return 'Error: a call must be valid JSON, as in {"name": "...", "arguments": {...}}'
        if call.name not in self._tools:
            return f"Error: there is no tool {call.name!r:.80}; {suggest(call.name, self._tools)}"
        remote, arguments_model = self._tools[call.name]
        try:
            validated = arguments_model.model_validate(arguments)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"Error: {'; '.join(problems)}"
        keywords = {
            str(arguments_model.model_fields[key].alias): getattr(validated, key)
            for key in validated.model_fields_set
        }
        status, text = await pool.call(remote, keywords)
        return text if status == "returned" else f"Error: {text}"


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

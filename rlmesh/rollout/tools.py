"""Functions that the model may call: their schemas, and what a call's result says."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import docstring_parser
import pydantic

from rlmesh.chat.messages import ToolCall
from rlmesh.errors import ConfigError, suggest
from rlmesh.rewards.function import name_of
from rlmesh.workers.pool import Pool
from rlmesh.workers.remote import Remote


class Tools:
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
            raise ConfigError("task.tools must be a list of functions")
        self.schemas: list[dict[str, Any]] = []
        self._tools: dict[str, tuple[Remote, type[pydantic.BaseModel]]] = {}
        for function in functions:
            name, docs = name_of(function), docstring_parser.parse(inspect.getdoc(function) or "")
            if name in self._tools:
                raise ConfigError(f"task.tools has two functions named {name!r}")
            try:
                model = _arguments_model(function, docs)
                parameters = _untitled(model.model_json_schema())
            except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
                cause = str(error).splitlines()[0]
                raise ConfigError(f"tool {name}'s arguments have no JSON schema: {cause}") from None
            self._tools[name] = Remote(function, "tool", name), model
            described = {"name": name, "description": (docs.description or "").strip()}
            self.schemas.append(
                {"type": "function", "function": described | {"parameters": parameters}}
            )

    async def answer(self, call: ToolCall, pool: Pool) -> str:
        """The tool's result, or else what went wrong, for the model to read."""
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
        remote, model = self._tools[call.name]
        try:
            checked = model.model_validate(arguments)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"Error: {'; '.join(problems)}"
        aliases = {key: model.model_fields[key].alias for key in checked.model_fields_set}
        kind, text = await pool.call(
            remote, {str(a): getattr(checked, k) for k, a in aliases.items()}
        )
        return text if kind == "returned" else f"Error: {text}"


def _arguments_model(function: Any, docs: docstring_parser.Docstring) -> type[pydantic.BaseModel]:
    descriptions = {argument.arg_name: argument.description for argument in docs.params}
    fields: dict[str, Any] = {}
    for name, p in inspect.signature(function, eval_str=True).parameters.items():
        if p.kind is p.POSITIONAL_ONLY:
            raise TypeError(f"{name} cannot be given by name")
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            default = ... if p.default is p.empty else p.default
            field = pydantic.Field(default, alias=name, description=descriptions.get(name))
            # Under another name, as pydantic has attributes such as `schema` of its own.
            fields[f"argument_{name}"] = Any if p.annotation is p.empty else p.annotation, field
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.create_model("Arguments", __config__=config, **fields)


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    """Without what would only lengthen the prompt."""
    for described in (schema, *schema["properties"].values()):
        described.pop("title", None)
    del schema["additionalProperties"]
    return schema

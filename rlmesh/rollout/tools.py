"""What the model may call: a task's functions, its toolsets and its environment's methods."""

import asyncio
import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import pydantic

from rlmesh.chat.messages import ToolCall
from rlmesh.data.table import copy_row
from rlmesh.errors import ConfigError, name_of, suggest
from rlmesh.rewards.failures import Failures
from rlmesh.rewards.function import Signature
from rlmesh.rollout.digests import digest
from rlmesh.rollout.tool_schemas import Tool, Toolset, tool_of, tools_of_class
from rlmesh.types import Row
from rlmesh.workers.instances import Instance, InstanceFactory
from rlmesh.workers.outcomes import Outcome
from rlmesh.workers.pool import Pool
from rlmesh.workers.remote import Remote

logger = logging.getLogger(__name__)


class InstanceSpec:
    """The environment or a toolset: something of which each episode has an instance."""

    def __init__(self, make: Callable[..., Any], name: str, label: str) -> None:
        self.signature = Signature(make, label, ["row"])
        self.factory = InstanceFactory(make, name)
        self._has_warned = False

    def report_close(self, closing: Future[Outcome]) -> None:
        """Warn the first time that a `close` fails."""
        if closing.cancelled() or closing.exception() or self._has_warned:
            return
        status, detail = closing.result()
        if status != "returned":
            self._has_warned = True
            logger.warning(f"the close of {self.signature.label} failed: {detail}")


class _Entry(NamedTuple):
    tool: Tool
    remote: Remote  # the function, as a worker process gets it
    spec: InstanceSpec | None


class Tools:
    """A task's tools. `schemas` describes them in OpenAI's format, for the chat template."""

    def __init__(self, functions: Sequence[Any], environment: Any = None) -> None:
        """Describe each tool, or raise ConfigError."""
        is_list = isinstance(functions, list | tuple)
        if not is_list or not all(callable(f) or isinstance(f, Toolset) for f in functions):
            raise ConfigError("task.tools must be a list of functions, PythonTool and MCPTools")
        self.schemas: list[dict[str, Any]] = []
        self.entries: dict[str, _Entry] = {}
        self.instance_specs: list[InstanceSpec] = []
        self.environment: InstanceSpec | None = None
        self.environment_class: Any = getattr(environment, "func", environment)  # of a partial
        for item in functions:
            if isinstance(item, type) and issubclass(item, Toolset):
                raise ConfigError(f"task.tools has a class; give {item.__name__}(...) instead")
            if not isinstance(item, Toolset):
                self._add([tool_of(item)], None)
            elif item._is_shared:
                self._add(item._tools(), None)
            else:
                self._add(item._tools(), InstanceSpec(item._open, name_of(item), name_of(item)))
        if environment is not None:
            if not isinstance(self.environment_class, type):
                raise ConfigError(
                    "task.environment must be a class, of which each episode gets an instance, or "
                    f"a functools.partial of one, not {environment!r:.80}"
                )
            name = name_of(environment)
            self.environment = InstanceSpec(environment, name, f"environment {name}")
            self._add(tools_of_class(self.environment_class), self.environment)

    def _add(self, tools: list[Tool], spec: InstanceSpec | None) -> None:
        if spec is not None:
            self.instance_specs.append(spec)
        for tool in tools:
            name = tool.name
            if name in self.entries:
                raise ConfigError(f"task.tools has two functions named {name!r}")
            self.entries[name] = _Entry(tool, Remote(tool.function, "tool", name), spec)
            schema = {"name": name, "description": tool.description, "parameters": tool.parameters}
            self.schemas.append({"type": "function", "function": schema})


class EpisodeTools:
    """A task's tools as one episode has them, with instances that no other episode sees."""

    def __init__(self, tools: Tools, pool: Pool, row: Row | None, key: tuple[int, ...]) -> None:
        """`key` tells the episode from the run's others, and seeds its instances' randomness."""
        self.schemas = tools.schemas
        self._tools = tools
        self._pool = pool
        self._row = row
        self._key = key
        self._instances: dict[InstanceSpec, Instance] = {}
        self._closing: list[Future[Outcome]] | None = None

    @property
    def environment(self) -> Instance | None:
        spec = self._tools.environment
        return None if spec is None else self._instance_of(spec)

    @property
    def has_failed(self) -> bool:
        """Whether an instance could not be made, has died, or was stopped at the time limit."""
        return any(instance.failure for instance in self._instances.values())

    async def open(self) -> None:
        """Make the row's environment. A toolset's instance is made at its first call."""
        if self._row is not None and (environment := self.environment) is not None:
            await asyncio.wrap_future(self._pool.call_on(environment, None, {}))

    async def run(self, call: ToolCall) -> str:
        """Run a call in a worker, and return its result or its error as a text for the model."""
        arguments = call.arguments
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                arguments = None
        if not isinstance(call.name, str) or not isinstance(arguments, dict):
            return 'Error: a call must be valid JSON, as in {"name": "...", "arguments": {...}}'
        entries = self._tools.entries
        if call.name not in entries:
            return f"Error: there is no tool {call.name!r:.80}; {suggest(call.name, entries)}"
        tool, remote, spec = entries[call.name]
        try:
            keywords = tool.keywords(arguments)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"Error: {'; '.join(problems)}"
        if spec is None:
            status, text = await self._pool.call(remote, keywords)
        elif self._row is None and spec.signature.required:
            return f"Error: {spec.signature.label} needs a row, and this prompt comes from none"
        else:
            instance = self._instance_of(spec)
            keywords = {"target": instance.reference, "arguments": keywords}
            status, text = await asyncio.wrap_future(self._pool.call_on(instance, remote, keywords))
        return text if status == "returned" else f"Error: {text}"

    async def evaluate(self, function: Callable[..., Any], *args: Any) -> Outcome:
        """Return a copy of what `function(environment, *args)` gives in its worker."""
        assert self.environment is not None
        return await self._pool.evaluate(self.environment, function, *args)

    def note(self, failures: Failures, place: str) -> None:
        """Tell `failures` how each instance has fared."""
        for spec, instance in self._instances.items():
            status, detail = instance.failure or ("returned", None)
            failures.note(spec.signature, status, place, detail)

    def close(self) -> list[Future[Outcome]]:
        """Begin to close the instances, unless that has begun, and return the outcomes to come."""
        if self._closing is None:
            self._closing = []
            for spec, instance in self._instances.items():
                self._closing.append(self._pool.close_instance(instance))
                self._closing[-1].add_done_callback(spec.report_close)
        return self._closing

    def _instance_of(self, spec: InstanceSpec) -> Instance:
        if spec not in self._instances:
            values = copy_row(self._row or {})
            arguments = spec.signature.arguments(values, row=values)
            seed = int(digest([*self._key, self._tools.instance_specs.index(spec)]), 16)
            self._instances[spec] = Instance(spec.factory, arguments, seed)
        return self._instances[spec]


async def close_all(tools: Sequence[EpisodeTools]) -> None:
    """Close the instances of these episodes, and wait until that is done."""
    closing = [future for own_tools in tools for future in own_tools.close()]
    await asyncio.gather(*map(asyncio.wrap_future, closing))

"""What the model may call: a task's functions, its toolsets and its environment's methods."""

import asyncio
import dataclasses
import inspect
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


class Owner:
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
    owner: Owner | None


class Tools:
    """A task's tools. `schemas` describes them in OpenAI's format, for the chat template."""

    def __init__(self, functions: Sequence[Any], environment: Any = None) -> None:
        """Describe each tool, or raise ConfigError."""
        is_list = isinstance(functions, list | tuple)
        if not is_list or not all(callable(f) or isinstance(f, Toolset) for f in functions):
            raise ConfigError("task.tools must be a list of functions, PythonTool and MCPTools")
        self.schemas: list[dict[str, Any]] = []
        self.entries: dict[str, _Entry] = {}
        self.owners: list[Owner] = []
        self.environment: Owner | None = None
        self.environment_class: Any = getattr(environment, "func", environment)  # of a partial
        for item in functions:
            if not isinstance(item, Toolset):
                self._add([tool_of(item)], None)
            elif item._is_shared:
                self._add(item._tools(), None)
            else:
                self._add(item._tools(), Owner(item._open, name_of(item), name_of(item)))
        if environment is not None:
            if not isinstance(self.environment_class, type):
                raise ConfigError(
                    "task.environment must be a class, of which each episode gets an instance, or "
                    f"a functools.partial of one, not {environment!r:.80}"
                )
            name = name_of(environment)
            self.environment = Owner(environment, name, f"environment {name}")
            self._add(tools_of_class(self.environment_class), self.environment)

    def _add(self, tools: list[Tool], owner: Owner | None) -> None:
        if owner is not None:
            self.owners.append(owner)
        for tool in tools:
            name = tool.name
            if name in self.entries:
                raise ConfigError(f"task.tools has two functions named {name!r}")
            self.entries[name] = _Entry(tool, Remote(tool.function, "tool", name), owner)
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
        self._instances: dict[Owner, Instance] = {}
        self._closing: list[Future[Outcome]] | None = None

    @property
    def environment(self) -> Instance | None:
        owner = self._tools.environment
        return None if owner is None else self._instance_of(owner)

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
        tool, remote, owner = entries[call.name]
        try:
            keywords = tool.keywords(arguments)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"Error: {'; '.join(problems)}"
        if owner is None:
            status, text = await self._pool.call(remote, keywords)
        elif self._row is None and owner.signature.required:
            return f"Error: {owner.signature.label} needs a row, and this prompt comes from none"
        else:
            instance = self._instance_of(owner)
            keywords = {"target": instance.reference, "arguments": keywords}
            status, text = await asyncio.wrap_future(self._pool.call_on(instance, remote, keywords))
        return text if status == "returned" else f"Error: {text}"

    def note(self, failures: Failures, place: str) -> None:
        """Tell `failures` how each instance has fared."""
        for owner, instance in self._instances.items():
            status, detail = instance.failure or ("returned", None)
            failures.note(owner.signature, status, place, detail)

    def close(self) -> list[Future[Outcome]]:
        """Begin to close the instances, unless that has begun, and return the outcomes to come."""
        if self._closing is None:
            self._closing = []
            for owner, instance in self._instances.items():
                self._closing.append(self._pool.close_instance(instance))
                self._closing[-1].add_done_callback(owner.report_close)
        return self._closing

    def _instance_of(self, owner: Owner) -> Instance:
        if owner not in self._instances:
            values = copy_row(self._row or {})
            arguments = owner.signature.arguments(values, row=values)
            seed = int(digest([*self._key, self._tools.owners.index(owner)]), 16)
            self._instances[owner] = Instance(owner.factory, arguments, seed)
        return self._instances[owner]


async def close_all(tools: Sequence[EpisodeTools]) -> None:
    """Close the instances of these episodes, and wait until that is done."""
    closing = [future for own_tools in tools for future in own_tools.close()]
    await asyncio.gather(*map(asyncio.wrap_future, closing))


def warn_of_shared_state(functions: Sequence[Any], field: str) -> None:
    """Warn of the bound methods among a task's tools whose objects have state that may change."""
    by_class: dict[str, list[str]] = {}
    for function in functions:
        method = getattr(function, "func", function)  # of a partial
        if inspect.ismethod(method) and _has_state(method.__self__):
            by_class.setdefault(type(method.__self__).__name__, []).append(name_of(method))
    for name, methods in by_class.items():
        logger.warning(
            f"{field}.tools has {', '.join(methods)} of one {name}. Whatever a call changes in it "
            "is seen by some other episodes, and not by the reward. For an instance in each "
            f"episode, give Task(environment={name}); see docs/agents.md"
        )


def _has_state(target: Any) -> bool:
    cls = type(target)
    if isinstance(target, type):
        return False
    containers = list | dict | set
    if dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return any(isinstance(getattr(target, f.name), containers) for f in dataclasses.fields(cls))
    of_class = (v for k, v in inspect.getmembers_static(cls) if not k.startswith("__"))
    return bool(object.__getstate__(target)) or any(isinstance(v, containers) for v in of_class)

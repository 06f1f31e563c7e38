"""The tools of an MCP server, through the client of the official `mcp` package."""

import asyncio
import json
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import mcp

from rlmesh.errors import ConfigError, suggest
from rlmesh.interrupts import interruptible_result
from rlmesh.rollout.tool_schemas import Tool, Toolset
from rlmesh.workers.pool import Pool
from rlmesh.workers.remote import Remote

_LISTING_TIMEOUT_S = 120  # a command such as `npx` may first download the server
_Server = str | mcp.StdioServerParameters


class MCPTools(Toolset):
    """In `task.tools`, the tools of an MCP server. Each episode has a connection of its own.

    Args:
        server: The URL of a server, or the command that starts one as a list, or an
            `mcp.StdioServerParameters`. A command is started anew for each episode that calls it.
        names: The tools to offer. By default, all of them.
        shared: Let the episodes in a worker share one connection. That is faster, and right for a
            server that keeps no state.
    """

    def __init__(
        self,
        server: "str | Sequence[str] | mcp.StdioServerParameters",
        *,
        names: Sequence[str] | None = None,
        shared: bool = False,
    ) -> None:
        if isinstance(server, list | tuple) and server:
            command, *args = map(str, server)
            server = mcp.StdioServerParameters(command=command, args=args)
        is_url = isinstance(server, str) and server.startswith(("http://", "https://"))
        if not (is_url or isinstance(server, mcp.StdioServerParameters)):
            raise ConfigError(
                'MCPTools takes a URL, a command such as ["python", "server.py"], or an '
                "mcp.StdioServerParameters"
            )
        self._is_shared = shared
        self._server: Any = server
        self._names = [names] if isinstance(names, str) else names
        self._id = uuid.uuid4().hex
        self._listing: list[dict[str, Any]] | None = None

    def _tools(self) -> list[Tool]:
        if self._listing is None:
            self._listing = _list_in_a_worker(self._server)
        listed = {tool["name"]: tool for tool in self._listing}
        tools = []
        for name in listed if self._names is None else self._names:
            if name not in listed:
                raise ConfigError(f"the MCP server has no tool {name!r}; {suggest(name, listed)}")
            function = partial(_call_own, name)
            if self._is_shared:
                function = partial(_call_shared, self._id, self._server, name)
            tools.append(Tool(**listed[name], function=function))
        return tools

    async def _open(self) -> "_Connection":
        connection = _Connection(self._server)
        await connection.client()
        return connection


class _Connection:
    """A client in a task of its own, as the task that enters a client must also leave it."""

    def __init__(self, server: _Server) -> None:
        self._client = asyncio.Future[mcp.Client]()
        self._closing = asyncio.Event()
        self.task = asyncio.create_task(self._hold(server))

    async def client(self) -> mcp.Client:
        return await asyncio.shield(self._client)

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Return a call's result as a text. Of an image or the like, that names only the type."""
        result = await (await self.client()).call_tool(name, arguments)
        text = "\n".join(map(_text_of, result.content))
        if not result.content and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        return f"Error: {text}" if result.is_error else text

    async def close(self) -> None:
        self._closing.set()
        await self.task

    async def _hold(self, server: _Server) -> None:
        try:
            transport = server if isinstance(server, str) else mcp.stdio_client(server)
            async with mcp.Client(transport) as client:
                self._client.set_result(client)
                await self._closing.wait()
        except Exception as error:
            if not self._client.done():
                self._client.set_exception(_first_cause(error))


def _first_cause(error: Exception) -> Exception:
    return _first_cause(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


def _text_of(block: Any) -> str:
    part = block.resource if block.type == "resource" else block
    return getattr(part, "text", f"[{block.type}]")


async def _call_own(name: str, target: _Connection, arguments: dict[str, Any]) -> str:
    return await target.call(name, arguments)


_shared: dict[str, _Connection] = {}  # of this worker


async def _call_shared(key: str, server: _Server, name: str, /, **arguments: Any) -> str:
    if key not in _shared or _shared[key].task.done():
        _shared[key] = _Connection(server)
    return await _shared[key].call(name, arguments)


def _list_in_a_worker(server: _Server) -> list[dict[str, Any]]:
    """Return the server's tools. A worker gives that a time limit, and leaves no process behind."""
    listing = Remote(_list_tools, "tool", "of an MCP server")
    # On a thread, as a notebook's own has an event loop already.
    with ThreadPoolExecutor(1) as thread, closing(Pool(_LISTING_TIMEOUT_S, 1)) as pool:
        outcome = thread.submit(asyncio.run, pool.call(listing, {"server": server}))
        status, text = interruptible_result(outcome)
    if status != "returned":
        cause = text if status == "raised" else f"it died, or took over {_LISTING_TIMEOUT_S} s"
        where = "at that URL" if isinstance(server, str) else repr(server.command)
        raise ConfigError(f"the MCP server {where} did not list its tools: {cause}")
    return json.loads(text)


async def _list_tools(server: _Server) -> list[dict[str, Any]]:
    connection = _Connection(server)
    client = await connection.client()
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    await connection.close()
    return [
        {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        for tool in tools
    ]

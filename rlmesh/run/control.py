"""A live run's control channel: a line of JSON each way, on a Unix socket.

The socket is abstract, so a killed run leaves no file of it, and its random name is in a file that
only the owner can read. Each end also asks the kernel which user is at the other.
"""

import asyncio
import json
import os
import socket
import struct
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any

from rlmesh.errors import ConfigError, RunError

_FILE = "logs/.control"
_REQUEST_TIMEOUT_S = 10


@asynccontextmanager
async def listening(run: Path, answer: Callable[[Any], Awaitable[Any]]) -> AsyncIterator[None]:
    async def reply(reader: asyncio.StreamReader) -> dict[str, Any]:
        request = json.loads(await asyncio.wait_for(reader.readline(), _REQUEST_TIMEOUT_S))
        try:
            return {"answer": await answer(request)}
        except (ConfigError, RunError) as error:
            return {"error": str(error), "is_bad_input": isinstance(error, ConfigError)}

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError, TypeError, asyncio.CancelledError):
            if _is_mine(writer.get_extra_info("socket")):
                writer.write(json.dumps(await reply(reader)).encode() + b"\n")
                await writer.drain()

    file, name = run / _FILE, f"rlmesh-{uuid.uuid4().hex}"
    with closing(await asyncio.start_unix_server(serve, f"\0{name}")):
        file.unlink(missing_ok=True)
        file.touch(0o600)
        file.write_text(name)
        try:
            yield
        finally:
            file.unlink(missing_ok=True)


def send_request(run: Path, request: Any) -> Any:
    if not (run / "config.json").is_file():
        raise ConfigError(f"{run} is no run folder, or its run has not begun yet")
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(b"\0" + (run / _FILE).read_bytes())
            if not _is_mine(connection):
                raise PermissionError
            connection.sendall(json.dumps(request).encode() + b"\n")
            reply = json.loads(connection.makefile("rb").readline())
    except PermissionError:
        raise RunError(f"only the user who started {run} can control it") from None
    except (OSError, ValueError):
        raise RunError(f"{run} is not running, or its driver is on another machine") from None
    if "error" in reply:
        raise (ConfigError if reply["is_bad_input"] else RunError)(reply["error"])
    return reply["answer"]


def _is_mine(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("iII", credentials)[1] == os.geteuid()

"""The control channel of a live run: a request and its reply, as JSON lines on a Unix socket.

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

_SOCKET_NAME_FILE = "logs/.control"
_REQUEST_TIMEOUT_S = 10


@asynccontextmanager
async def listening(
    run_folder: Path, handle: Callable[[Any], Awaitable[Any]]
) -> AsyncIterator[None]:
    """Answer each request with the result of `handle(request)` until the block ends.

    A ConfigError or RunError from `handle` goes to the client, which raises it again. Another
    user's connection, and one that sends no JSON line in time, is closed without a reply.
    """

    async def reply(reader: asyncio.StreamReader) -> dict[str, Any]:
        request = json.loads(await asyncio.wait_for(reader.readline(), _REQUEST_TIMEOUT_S))
        try:
            return {"answer": await handle(request)}
        except (ConfigError, RunError) as error:
            return {"error": str(error), "is_bad_input": isinstance(error, ConfigError)}

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError, TypeError, asyncio.CancelledError):
            if _is_same_user(writer.get_extra_info("socket")):
                writer.write(json.dumps(await reply(reader)).encode() + b"\n")
                await writer.drain()

    name_file = run_folder / _SOCKET_NAME_FILE
    name = f"rlmesh-{uuid.uuid4().hex}"
    with closing(await asyncio.start_unix_server(serve, f"\0{name}")):
        name_file.unlink(missing_ok=True)
        name_file.touch(0o600)
        name_file.write_text(name)
        try:
            yield
        finally:
            name_file.unlink(missing_ok=True)


def send_request(run_folder: Path, request: Any) -> Any:
    """Send a request to the live run in a folder, and wait for its answer."""
    if not (run_folder / "config.json").is_file():
        raise ConfigError(f"{run_folder} is no run folder, or its run has not begun yet")
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(b"\0" + (run_folder / _SOCKET_NAME_FILE).read_bytes())
            if not _is_same_user(connection):
                raise PermissionError
            connection.sendall(json.dumps(request).encode() + b"\n")
            reply = json.loads(connection.makefile("rb").readline())
    except PermissionError:
        raise RunError(f"only the user who started {run_folder} can control it") from None
    except (OSError, ValueError):
        raise RunError(
            f"{run_folder} is not running, or its driver is on another machine"
        ) from None
    if "error" in reply:
        error_type = ConfigError if reply["is_bad_input"] else RunError
        raise error_type(reply["error"])
    return reply["answer"]


def _is_same_user(connection: socket.socket) -> bool:
    """Return whether the process at the other end belongs to this process's user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _pid, uid, _gid = struct.unpack("iII", credentials)
    return uid == os.geteuid()

"""What passes between the driver and a worker.

Requests are pickles, each after its length. Answers are lines of JSON that name their call, as
users' code can write to the socket too: a line that is no answer to an open call is skipped.
"""

import json
import mmap
import os
import pickle
import struct
import time
from typing import Any, NamedTuple

from rlmesh.workers.outcomes import Kind

GRACE_S = 1  # past the time limit, for an async call to clean up after its cancellation
LOAD_TIMEOUT_S = 300  # for a worker's start, and for the imports of one function

_LENGTH = struct.Struct("Q")
_STATUS = struct.Struct("Qd?")


class Request(NamedTuple):
    number: int
    function_id: str
    kind: Kind
    pickled: bytes | None  # the function, the first time that this worker is to call it
    arguments: bytes
    instance: int  # the key of the instance that the call is for, or 0


def encode_request(message: Any) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


def read_request(channel: int) -> Any:
    [length] = _LENGTH.unpack(_read(channel, _LENGTH.size))
    return pickle.loads(_read(channel, length))


def write_answer(channel: int, number: int, kind: str, value: Any) -> None:
    """Send the driver a call's answer.

    `kind` is an outcome's, or "unloadable", or "cancelled" if something other than the time limit
    has cancelled the call.
    """
    with open(channel, "wb", closefd=False) as file:
        file.write(f"\n{json.dumps([number, kind, value])}\n".encode())


def decode_answer(line: bytes | bytearray) -> tuple[int, Any, Any] | None:
    """Return a line's call number, kind and value, or None if the line is no answer."""
    try:
        match json.loads(line):
            case [int(number), str(kind), value]:
                return number, kind, value
    except (ValueError, RecursionError):
        pass
    return None


def _read(channel: int, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        if not (part := os.read(channel, min(length - len(data), 1 << 20))):
            raise EOFError
        data += part
    return data


class Status(NamedTuple):
    number: int  # of the call whose code is running, or 0
    deadline: float  # by `time.monotonic`; past it the worker is stuck
    is_loading: bool


class SharedStatus:
    """What a worker is doing, in shared memory, where the driver can read it after a crash too."""

    def __init__(self, file: int) -> None:
        os.ftruncate(file, _STATUS.size)
        self._memory = mmap.mmap(file, _STATUS.size)

    def write(self, number: int, within_s: float, is_loading: bool = False) -> None:
        # Not `pack_into`, which writes zeros first.
        self._memory[:] = _STATUS.pack(number, time.monotonic() + within_s, is_loading)

    def read(self) -> Status:
        return Status(*_STATUS.unpack(self._memory[:]))

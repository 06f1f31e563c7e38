"""The process that Monarch starts for a rank. It has the fork server start the rank itself.

It passes signals on to the rank, and ends as the rank does. If it is killed, so is the rank. It
runs as a script, on the standard library alone, so that it starts in a few milliseconds.

It sends one byte with four descriptors: its standard streams, and a file that holds its `Settings`.
Each further byte is a signal's number. The server's only answer is the rank's exit code.
"""

import ctypes
import json
import os
import resource
import signal
import socket
import struct
import sys
from typing import TypedDict

FORWARDED_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)

_PR_SET_PDEATHSIG = 1
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid


class Settings(TypedDict):
    """What a child of the proxy would have inherited."""

    environment: dict[str, str]
    folder: str
    umask: int
    limits: list[tuple[int, tuple[int, int]]]
    ignored_signals: list[int]


def die_with_parent(pid: int | None = None) -> None:
    """Have Linux kill this process with its parent. Exit now if that is no longer `pid`."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if pid is not None and os.getppid() != pid:
        os._exit(1)


def is_same_user(connection: socket.socket) -> bool:
    """Tell whether the other end of a Unix socket belongs to this process's user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, uid, _ = _CREDENTIALS.unpack(credentials)
    return uid == os.geteuid()


def _read_settings() -> Settings:
    kinds = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
    return Settings(
        environment=dict(os.environ),
        folder=os.getcwd(),  # noqa: PTH109 (pathlib is slow to import)
        umask=os.umask(0),
        limits=[(kind, resource.getrlimit(kind)) for kind in kinds],
        ignored_signals=[n for n in FORWARDED_SIGNALS if signal.getsignal(n) is signal.SIG_IGN],
    )


def _main(address: str) -> None:
    die_with_parent()
    while os.open(os.devnull, os.O_RDWR) < 2:  # in place of streams that the driver lacks
        pass
    server = socket.socket(socket.AF_UNIX)
    server.connect(f"\0{address}")
    if not is_same_user(server):
        sys.exit("the fork server has ended, and another user has taken its address")
    with os.fdopen(os.memfd_create("settings"), "w") as file:
        json.dump(_read_settings(), file)
        file.seek(0)
        socket.send_fds(server, [b"\0"], [0, 1, 2, file.fileno()])
    for number in FORWARDED_SIGNALS:
        signal.signal(number, lambda number, _: server.send(bytes([number])))

    # A server that ends takes its ranks with it.
    exit_code = int(server.recv(16) or -signal.SIGKILL)
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # to keep the rank's core dump
        ctypes.CDLL(None).signal(-exit_code, None)  # the default action, even for SIGKILL
        os.kill(os.getpid(), -exit_code)
    sys.exit(exit_code)


if __name__ == "__main__":
    _main(sys.argv[1])

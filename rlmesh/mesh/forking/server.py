"""The fork server's process. It forks a rank for each proxy that connects, and watches both.

It first imports what every rank needs. Then it forks a second server, which adds vLLM for the
generators. So no trainer waits for that import, or gets the patches that vLLM makes to torch.
"""

import contextlib
import fcntl
import gc
import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import sys
from typing import NoReturn

from rlmesh.mesh.forking.preload import (
    ENGINE_MODULES,
    OBSTACLE_VARIABLE,
    RANK_MODULES,
    preload,
    reseed,
)
from rlmesh.mesh.forking.proxy import FORWARDED_SIGNALS, Settings, die_with_parent, is_same_user

_MONARCH_MAIN = "monarch._src.actor.bootstrap_main"


def _main(rank_descriptor: int, engine_descriptor: int) -> None:
    _die_when_stdin_closes()
    for number in FORWARDED_SIGNALS:  # a scheduler signals every process, and the trainer must last
        signal.signal(number, signal.SIG_IGN)
    gc.disable()  # collections would take a fifth of the imports' time, and unshare a fork's pages
    first_environment = dict(os.environ)
    obstacle = preload(RANK_MODULES)
    if _fork():
        os.close(engine_descriptor)
        listener = socket.socket(fileno=rank_descriptor)
    else:
        os.close(rank_descriptor)
        listener = socket.socket(fileno=engine_descriptor)
        obstacle = obstacle or preload(ENGINE_MODULES)
    gc.freeze()
    sys.stdout.flush()  # or every rank would print it
    settings = _adopt_files(_serve(listener))
    _adopt_settings(settings, first_environment)
    _run_rank(settings, obstacle)


def _die_when_stdin_closes() -> None:
    """Have Linux send SIGIO, which is fatal, once the driver's end of the pipe is closed.

    `die_with_parent` would end the server with the driver's thread that has started it.
    """
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:  # it is closed already
        sys.exit()


def _fork() -> int:
    """Fork a child that leads a process group, and dies with this process."""
    parent = os.getpid()
    pid = os.fork()
    if pid == 0:
        die_with_parent(parent)
    with contextlib.suppress(OSError):  # in both processes, as either may run first
        os.setpgid(pid, 0)
    return pid


def _serve(listener: socket.socket) -> list[int]:
    """Serve proxies for ever. This returns only in a new rank, with its proxy's descriptors."""
    proxies: dict[int, socket.socket] = {}  # by the rank's pid
    child_ended, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup.fileno())
    while True:
        _report_exits(proxies)
        connected = {pid: proxy for pid, proxy in proxies.items() if proxy.fileno() >= 0}
        readable, _, _ = select.select([listener, child_ended, *connected.values()], [], [])
        if child_ended in readable:
            child_ended.recv(4096)
        for pid, proxy in connected.items():
            if proxy in readable:
                _forward_signal(proxy, pid)
        if listener not in readable:
            continue
        proxy, _ = listener.accept()
        files = socket.recv_fds(proxy, 1, 4)[1] if is_same_user(proxy) else []
        if not files:
            proxy.close()
        elif pid := _fork():
            proxies[pid] = proxy
            for file in files:
                os.close(file)
        else:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (listener, child_ended, wakeup, proxy, *proxies.values()):
                inherited.close()
            return files


def _forward_signal(proxy: socket.socket, pid: int) -> None:
    """Send a rank's group the signal that its proxy got, which was SIGKILL if that is gone."""
    number = proxy.recv(1)
    if not number:
        proxy.close()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, number[0] if number else signal.SIGKILL)


def _report_exits(proxies: dict[int, socket.socket]) -> None:
    """Tell the proxies of the ranks that have ended. If the second server has, end this one."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if pid not in proxies:
                os._exit(1)  # the driver then starts both again
            with proxies.pop(pid) as proxy, contextlib.suppress(OSError):
                proxy.send(b"%d" % os.waitstatus_to_exitcode(status))


def _adopt_files(files: list[int]) -> Settings:
    """Take the proxy's standard streams, and return its settings."""
    *streams, settings_file = files
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with os.fdopen(settings_file) as file:
        return json.load(file)


def _adopt_settings(settings: Settings, first_environment: dict[str, str]) -> None:
    """Become as a child of the proxy would be. Variables that the imports have set are kept."""
    environment = settings["environment"]
    for name in first_environment.keys() - environment.keys():
        os.environ.pop(name, None)
    os.environ.update(environment.items() - first_environment.items())
    os.chdir(settings["folder"])
    if not sys.flags.safe_path:
        sys.path[0] = settings["folder"]  # as `python -m` would have it
    importlib.invalidate_caches()
    os.umask(settings["umask"])
    for kind, limits in settings["limits"]:
        resource.setrlimit(kind, limits)
    for number in FORWARDED_SIGNALS:
        is_ignored = number in settings["ignored_signals"]
        signal.signal(number, signal.SIG_IGN if is_ignored else signal.SIG_DFL)


def _run_rank(settings: Settings, obstacle: str | None) -> NoReturn:
    """Run Monarch's process: in this interpreter or, if there is an obstacle, in a new one."""
    if obstacle is not None:
        environment = settings["environment"] | {OBSTACLE_VARIABLE: obstacle}
        os.execve(sys.executable, [sys.executable, "-m", _MONARCH_MAIN], environment)
    reseed()
    runpy.run_module(_MONARCH_MAIN, run_name="__main__", alter_sys=True)
    sys.exit()


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))

"""A worker's parent. It runs no user's code, so it is always able to end what that code started.

Linux makes it the parent of every orphan below it, whatever session that has moved to. It also
passes on what they print, so that none of them meets a pipe whose reader has left.
"""

import contextlib
import ctypes
import os
import select
import signal
import threading

import psutil

from rlmesh.workers import scratch
from rlmesh.workers.worker import serve

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_MS = 50
_LAST_OUTPUT_S = 2


def main(driver_pid: int, channel: int, status_file: int) -> None:
    """Run a worker until it dies, the driver hangs up, or the driver dies."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    while os.open(os.devnull, os.O_RDWR) < 2:  # in place of streams that the driver lacks
        pass
    scratch_folder = scratch.reserve()
    pipes = {stream: os.pipe() for stream in (1, 2)}
    if (worker_pid := os.fork()) == 0:
        os.setsid()  # a signal to its group must not reach the guard
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for stream, (reading, writing) in pipes.items():
            os.dup2(writing, stream)
            os.close(reading)
            os.close(writing)
        serve(channel, status_file)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # as sent to a whole job
        signal.signal(number, signal.SIG_IGN)
    relays = []
    for stream, (reading, writing) in pipes.items():
        os.close(writing)
        relays.append(threading.Thread(target=_relay, args=(reading, stream), daemon=True))
        relays[-1].start()
    hang_up = select.poll()
    hang_up.register(channel, select.POLLRDHUP)
    while not hang_up.poll(_POLL_MS) and os.getppid() == driver_pid:
        if worker_pid in _reap():
            break
    _kill_descendants(worker_pid)
    scratch.remove(scratch_folder)
    for relay in relays:
        relay.join(_LAST_OUTPUT_S)
    os._exit(0)


def _relay(source: int, target: int) -> None:
    while data := os.read(source, 1 << 16):
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(target, data) :]


def _reap() -> list[int]:
    """Collect the children that have ended, and return their pids."""
    pids = []
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            pids.append(pid)
    return pids


def _kill_descendants(worker_pid: int) -> None:
    """Kill until no child is left, as one may fork between being listed and being killed."""
    with contextlib.suppress(OSError):
        os.killpg(worker_pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            os.wait()
            _reap()

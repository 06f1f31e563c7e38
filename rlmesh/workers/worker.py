"""A process that calls rewards and tools, on its main thread, for as long as its driver lives."""

import asyncio
import contextlib
import ctypes
import inspect
import json
import math
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Literal

# The second item is the result for "returned", and otherwise says what went wrong.
Outcome = tuple[Literal["returned", "raised", "invalid", "lost"], Any]

_PR_SET_PDEATHSIG = 1


def timed_out(limit_s: float) -> Outcome:
    return "lost", f"it ran past rollout.reward_timeout_s={limit_s:g}"


def _as_reward(value: Any) -> Outcome:
    if value is None:
        return "returned", None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return "returned", float(value)
    return "invalid", f"{value!r:.80}"


def _as_text(value: Any) -> Outcome:
    is_data = isinstance(value, dict | list)
    return "returned", json.dumps(value, ensure_ascii=False, default=str) if is_data else str(value)


def _raised(error: Exception, kind: str) -> Outcome:
    if kind == "tool":  # the model reads this
        return "raised", f"{type(error).__name__}: {error}"
    theirs = error.__traceback__ and error.__traceback__.tb_next  # without this file's frame
    return "raised", "".join(traceback.format_exception(type(error), error, theirs)).rstrip()


def _run(
    driver: Connection, function: Callable[..., Any], kind: str, calls: list[bytes], limit_s: float,
    loop: asyncio.AbstractEventLoop,
) -> None:  # fmt: skip
    """Answer each call as it ends. A plain function runs outside the loop, so it can start one."""
    convert = _as_text if kind == "tool" else _as_reward

    def answer(number: int, outcome: Outcome) -> None:
        sys.stdout.flush()
        driver.send((number, outcome))

    async def finish(number: int, awaitable: Any) -> None:
        try:
            async with asyncio.timeout(limit_s) as clock:
                outcome = convert(await awaitable)
        except Exception as error:
            outcome = timed_out(limit_s) if clock.expired() else _raised(error, kind)
        answer(number, outcome)

    tasks = []
    for number, arguments in enumerate(calls):
        try:
            value = function(**pickle.loads(arguments))
            if inspect.isawaitable(value):
                tasks.append(loop.create_task(finish(number, value)))
                continue
            outcome = convert(value)
        except Exception as error:
            outcome = _raised(error, kind)
        answer(number, outcome)
    if tasks:
        loop.run_until_complete(asyncio.wait(tasks))


def _serve(driver: Connection) -> None:
    # A reward that spins in C would never notice that the connection has closed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    functions, loop = {}, asyncio.new_event_loop()
    while True:
        match driver.recv():
            case "load", id_, kind, pickled, path:
                sys.path[:], problem = path, None
                try:
                    functions[id_] = pickle.loads(pickled), kind
                except Exception:
                    problem = traceback.format_exc()
                driver.send(problem)
            case "call", id_, calls, limit_s:
                _run(driver, *functions[id_], calls, limit_s, loop)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))

"""Each side of a comparison lives in a process of its own, and is timed while the others wait."""

import contextlib
import importlib
import multiprocessing
import os
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil


class ContenderError(Exception):
    pass


class Contender:
    """`factory`, a "module.Class" of this package, is built at once, in the background."""

    def __init__(
        self, name: str, logs: Path, factory: str, *arguments: Any, **environment: str
    ) -> None:
        self.name, self.log_file = name, logs / f"{name.replace(' ', '-')}.log"
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, self.log_file, factory, arguments, environment)
        )
        self._began, self._ready = time.time(), 0.0
        self._process.start()
        theirs.close()

    def wait(self) -> float:
        """The seconds that it took to start."""
        self._ready = self._ready or self._answer()
        return self._ready - self._began

    def call(self, method: str, *arguments: Any) -> Any:
        self.wait()
        with contextlib.suppress(ConnectionError):  # it has died, as the answer will say
            self._pipe.send((method, arguments))
        return self._answer()

    def close(self) -> None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            for member in (family := [*process.children(recursive=True), process]):
                with contextlib.suppress(psutil.Error):
                    member.kill()
            psutil.wait_procs(family, timeout=5)  # until their memory is free

    def _answer(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            answer = ContenderError("its process died")
        if isinstance(answer, ContenderError):
            raise ContenderError(f"{self.name} failed: {answer}; see {self.log_file}")
        return answer


def _serve(
    pipe: Connection, log_file: Path, factory: str, arguments: Any, environment: dict[str, str]
) -> None:
    with log_file.open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    print(f"== {time.strftime('%F %T')} {factory}", flush=True)
    os.environ.update(environment)
    try:
        module, name = factory.split(".")
        subject = getattr(importlib.import_module(f"{__package__}.{module}"), name)(*arguments)
        pipe.send(time.time())
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(subject, method)(*arguments))
    except Exception as error:
        traceback.print_exc()
        pipe.send(ContenderError(repr(error)[:300]))

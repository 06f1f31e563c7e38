"""Other tools that get the metrics. Each has a process of its own, so none can stop a run."""

import contextlib
import importlib.util
import json
import logging
import queue
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from rlmesh.errors import ConfigError
from rlmesh.report import sink_process
from rlmesh.types import Metrics

logger = logging.getLogger(__name__)


_CLOSE_TIMEOUT_S = 60


def check_sinks(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise ConfigError(f"report.sinks: {name} is not installed; pip install {name}")


class Sink:
    def __init__(self, name: str, project: str, run: Path) -> None:
        self.name, self.log_file = name, run / "logs" / f"{name}.log"
        with self.log_file.open("ab") as log:
            # It ends with its input. In a session of its own, Ctrl-C lets it finish its upload.
            self._process = subprocess.Popen(
                [sys.executable, "-P", sink_process.__file__, name, project, str(run)],
                stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip
        self._lines, self._has_warned = queue.SimpleQueue[bytes](), False
        threading.Thread(target=self._feed, daemon=True).start()

    def send(self, metrics: Metrics) -> None:
        if self._process.poll() is None:
            self._lines.put(json.dumps(metrics).encode() + b"\n")
        else:
            self._warn("failed")

    def close(self) -> None:
        self._lines.put(b"")
        try:
            if self._process.wait(_CLOSE_TIMEOUT_S):
                self._warn("failed")
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._warn("did not finish")

    def _feed(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while line := self._lines.get():
                pipe.write(line)
                pipe.flush()

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            logger.warning(
                f"the {self.name} sink {what}, which the run does not need; see {self.log_file}"
            )
        self._has_warned = True

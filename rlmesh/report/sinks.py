"""Send metrics to TensorBoard, Weights & Biases or ClearML, in a way that cannot stop a run."""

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
    """Raise ConfigError if the package of one of these sinks is not installed."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise ConfigError(f"report.sinks: {name} is not installed; pip install {name}")


class Sink:
    """One tool's client, which has a process of its own, so its failure costs only a warning."""

    def __init__(self, name: str, project: str, run_folder: Path) -> None:
        self.name = name
        self.log_file = run_folder / "logs" / f"{name}.log"
        with self.log_file.open("ab") as log:
            # It ends with its input. In a session of its own, Ctrl-C lets it finish its upload.
            self._process = subprocess.Popen(
                [sys.executable, "-P", sink_process.__file__, name, project, str(run_folder)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._lines = queue.SimpleQueue[bytes]()
        self._has_warned = False
        threading.Thread(target=self._feed, daemon=True).start()

    def send(self, metrics: Metrics) -> None:
        """Queue a line of metrics without waiting, or warn if the process has ended."""
        if self._process.poll() is None:
            self._lines.put(json.dumps(metrics).encode() + b"\n")
        else:
            self._warn("failed")

    def close(self) -> None:
        """Wait for the process to finish its upload, and kill it if that takes too long."""
        self._lines.put(b"")
        try:
            if self._process.wait(_CLOSE_TIMEOUT_S):
                self._warn("failed")
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._warn("did not finish")

    def _feed(self) -> None:
        """Copy queued lines to the process, until `close` queues b"" or the pipe breaks."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while line := self._lines.get():
                pipe.write(line)
                pipe.flush()

    def _warn(self, what: str) -> None:
        """Warn of the sink's first failure only."""
        if not self._has_warned:
            logger.warning(
                f"the {self.name} sink {what}, which the run does not need; see {self.log_file}"
            )
        self._has_warned = True

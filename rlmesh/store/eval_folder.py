"""The folder that `python -m rlmesh.eval` writes. docs/evaluation.md has the format."""

import fcntl
import json
from collections.abc import Sequence
from pathlib import Path

from rlmesh.config.record import as_json
from rlmesh.config.schema import Config
from rlmesh.durable import replace_text
from rlmesh.errors import ConfigError
from rlmesh.steps import EvaluatedSet
from rlmesh.store.checkpoints import FORMAT_VERSION
from rlmesh.store.episode_log import EpisodeLog
from rlmesh.store.folder import is_run_folder, package_versions, try_lock, with_finite_values
from rlmesh.types import Metrics

_EPISODES_FILE = "eval_episodes.jsonl"


def check_eval_out(out: str | Path | None) -> Path:
    """Return `out`, or raise ConfigError unless it is new, empty or an earlier evaluation's."""
    if out is None:
        raise ConfigError("name the folder for the results with --out DIR")
    path = Path(out).expanduser()
    if is_run_folder(path) or (
        (path / _EPISODES_FILE).exists() and (path / "config.json").exists()
    ):
        raise ConfigError(
            f"out={str(out)!r} is a run's folder, whose own results would be replaced; choose "
            f"another, such as --out {path / 'eval'}"
        )
    is_unused = not path.exists() or (path.is_dir() and not any(path.iterdir()))
    if not is_unused and not (path / _EPISODES_FILE).is_file():
        raise ConfigError(f"out={str(out)!r} exists and is not an empty folder or an evaluation's")
    return path


class EvalFolder:
    """A folder that this process holds until `close`. Earlier results stay in it until `write`."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.logs = self.path / "logs"
        self.episodes = EpisodeLog(self.path / _EPISODES_FILE)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._locked_log = self.episodes.file.open("ab")
            self.logs.mkdir(exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot create {error.filename}: {error.strerror}") from None
        if not try_lock(self._locked_log, fcntl.LOCK_EX):
            self._locked_log.close()
            raise ConfigError(f"out={str(path)!r} is in use by another evaluation")

    def write(self, config: Config, step: int, line: Metrics, sets: Sequence[EvaluatedSet]) -> None:
        """Replace any earlier results. metrics.jsonl is there only when the rest is whole."""
        metrics_file = self.path / "metrics.jsonl"
        metrics_file.unlink(missing_ok=True)
        self._locked_log.truncate(0)
        self.episodes.write_evaluation(step, sets)
        record = {
            "format_version": FORMAT_VERSION,
            "config": as_json(config),
            "packages": package_versions(),
        }
        replace_text(self.path / "eval_config.json", json.dumps(record, indent=2) + "\n")
        replace_text(metrics_file, json.dumps(with_finite_values(line)) + "\n")

    def close(self) -> None:
        self.episodes.close()
        self._locked_log.close()

"""Create or resume a run folder, and write its files. docs/run-folder.md has the format."""

import fcntl
import json
import logging
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import datetime
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import IO, Any

from rlmesh.config.record import as_json, differences
from rlmesh.config.registry import config_source
from rlmesh.config.schema import Config
from rlmesh.durable import replace_text, sync
from rlmesh.errors import ConfigError
from rlmesh.store.checkpoints import FORMAT_VERSION, Checkpoint, Checkpoints, check_format
from rlmesh.store.episode_log import LINE_START, EpisodeLog
from rlmesh.store.resuming import (
    Comparison,
    Identity,
    Record,
    compare,
    describe_positions,
    inherit,
    is_same_identity,
    start_of_rows,
    with_data_change,
)
from rlmesh.types import Metrics, Progress

logger = logging.getLogger(__name__)

# All that a folder can hold before its run has trained a step.
_UNTRAINED_FILES = {
    "config.json",
    ".config.json.new",
    "metrics.jsonl",
    "episodes.jsonl",
    "eval_episodes.jsonl",
    "scaling.jsonl",
    "report.html",
    ".report.html.new",
    "logs",
    "tensorboard",
    "wandb",
}
_PACKAGES = (
    "rlmesh",
    "torch",
    "triton",
    "vllm",
    "torchmonarch",
    "torchstore",
    "transformers",
    "renderers",
)


def check_out(out: str | Path | None) -> None:
    """Raise ConfigError unless `out` is new, empty, or the folder of a run that has ended.

    This changes nothing on the disk.
    """
    if out is None:
        return
    path = Path(out).expanduser()
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not is_run_folder(path):
        raise ConfigError(f"out={str(out)!r} exists and is not an empty folder or a run's")
    with suppress(FileNotFoundError), (path / "episodes.jsonl").open("rb") as file:
        _lock(file, out, fcntl.LOCK_SH)


def is_run_folder(path: Path) -> bool:
    return (path / "episodes.jsonl").is_file() or bool(Checkpoints(path).paths())


def recorded_config(out: str | Path | None) -> dict[str, Any]:
    """Return the config of the run in `out`, or {} if it has none that can be read."""
    if out is not None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return dict(json.loads(Path(out, "config.json").expanduser().read_bytes())["config"])
    return {}


def resumed_microbatch_tokens(out: str | Path | None) -> int | None:
    """Return the `trainer.microbatch_tokens` of the run in `out`, if it has steps to go on from."""
    if out is None or not Checkpoints(Path(out).expanduser()).paths():
        return None
    trainer = recorded_config(out).get("trainer")
    tokens = trainer.get("microbatch_tokens") if isinstance(trainer, dict) else None
    return tokens if isinstance(tokens, int) and tokens > 0 else None


def _lock(file: IO[bytes], out: str | Path | None, kind: int) -> None:
    """Lock a run's episodes.jsonl until it is closed. A live run holds that lock exclusively."""
    if not try_lock(file, kind):
        raise ConfigError(f"out={str(out)!r} is in use by another run")


def try_lock(file: IO[bytes], kind: int) -> bool:
    """Lock a file until it is closed, and return False if another process holds it.

    Some shared file systems have no locks, as Lustre by default. There the file counts as free.
    """
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if kind == fcntl.LOCK_EX:
            logger.warning(
                f"cannot lock {file.name} ({error.strerror}), so nothing keeps a second run out of "
                "this folder"
            )
    return True


class RunFolder:
    """A run folder that this process holds, so that no other run can use it until `close`."""

    def __init__(self, config: Config, identity: Identity) -> None:
        """Claim `config.out`, or a new folder under outputs/, and write config.json.

        If the folder holds an earlier run, `first_checkpoint` is the one to resume from. A folder
        that is refused, with a ConfigError, is left unchanged.
        """
        self.identity = identity.record
        self.changed_lr: float | None = None  # what `Experiment.change` set before a resume
        self.missing_rows: dict[int, str] = {}  # by task, why it waits for such a call again
        self._last_metrics_step: float | None = -1  # of the last line of metrics.jsonl
        self._last_metrics_offset = 0  # at which that line starts
        model = Path(config.model).expanduser()
        with ExitStack() as stack:
            try:
                self.path = _create_folder(config).resolve()
                self._locked_log = stack.enter_context((self.path / "episodes.jsonl").open("ab"))
                _lock(self._locked_log, config.out, fcntl.LOCK_EX)
                self.checkpoints = Checkpoints(self.path)
                self.episodes = EpisodeLog(self.path / "episodes.jsonl")
                self.eval_episodes = EpisodeLog(self.path / "eval_episodes.jsonl")
                self.first_checkpoint: Checkpoint | None = None
                self._record: Record = {
                    "format_version": FORMAT_VERSION,
                    "config": as_json(config) | {"out": str(self.path)},
                    "model_folder": str(model.resolve()) if model.is_dir() else None,
                    "source": config_source(),
                    "packages": package_versions(),
                    "identity": self.identity,
                    "former_identities": [],
                    "resumes": [],
                    "changes": [],
                }
                self._earlier = self._read_earlier_run()
                self._config = config
                self._identity = identity
                if self._earlier:
                    self._resume(self._earlier, config, identity)
                self._write_config(self._record)
                (self.path / "logs").mkdir(exist_ok=True)
                (self.path / "metrics.jsonl").open("a" if self.first_checkpoint else "w").close()
            except OSError as error:
                raise ConfigError(
                    f"cannot create the run folder {error.filename}: {error.strerror}"
                ) from None
            stack.pop_all()
        self._remove_drafts()

    def close(self) -> None:
        """Finish writing the episodes, remove what is half written, and release the folder."""
        self.episodes.close()
        self.eval_episodes.close()
        self._remove_drafts()
        self._locked_log.close()

    def resume_again(self) -> None:
        """Choose another `first_checkpoint`, as that one has been reported as damaged.

        If there is none, config.json is put back as it was, and this raises ConfigError.
        """
        assert self._earlier is not None
        try:
            self._resume(self._earlier, self._config, self._identity)
        except ConfigError:
            self._write_config(self._earlier)
            raise
        self._write_config(self._record)

    def rewind(self, step: int) -> list[Metrics]:
        """Cut the logs after `step`, and return the metrics that stay."""
        self.episodes.cut_after(step)
        self._last_metrics_step = -1
        self._last_metrics_offset = 0
        metrics = []
        with (self.path / "metrics.jsonl").open("r+b") as file:
            for line_step, text in _keep_lines_up_to(step, file):
                with suppress(ValueError):
                    metrics.append(json.loads(text))
                    self._last_metrics_step = line_step
                    self._last_metrics_offset = file.tell() - len(text)
        # An evaluation counts once its figures are written, which is after its episodes.
        evaluated_steps = [line["step"] for line in metrics if is_evaluated(line)]
        self.eval_episodes.cut_after(max(evaluated_steps, default=-1))
        return metrics

    def write_metrics(self, metrics: Metrics) -> None:
        """Add a step's line, or rewrite it if it is the last one."""
        with (self.path / "metrics.jsonl").open("r+b") as file:
            if self._last_metrics_step != metrics["step"]:
                self._last_metrics_step = metrics["step"]
                self._last_metrics_offset = file.seek(0, os.SEEK_END)
            file.seek(self._last_metrics_offset)
            file.write(json.dumps(with_finite_values(metrics)).encode() + b"\n")
            file.truncate()

    def write_scaling(self, event: dict[str, Any]) -> None:
        """Add a line to scaling.jsonl."""
        with (self.path / "scaling.jsonl").open("a") as file:
            file.write(json.dumps(event) + "\n")

    def write_change(
        self,
        step: int,
        lr: float | None,
        task: int,
        reward: list[str] | None,
        rows: Record | None = None,
        position: int = 0,
    ) -> None:
        """Record a call of `Experiment.change` on the disk, for a run that resumes after `step`.

        `rows` is the identity of the task's new rows, which follow the `position` it has drawn.
        """
        changes = list(self._record["changes"])
        if lr is not None:
            config_lr = self._record["config"]["trainer"]["lr"]
            changes.append({"step": step, "lr": lr, "config_lr": config_lr})
        if reward is not None:
            changes.append({"step": step, "task": task, "reward": reward})
        if rows is not None:
            changes = with_data_change(changes, step, task, rows, position)
        self._write_config(self._record | {"changes": changes})
        if rows is not None:
            self.missing_rows.pop(task, None)

    def start_of_rows(self, task: int) -> int:
        """Return the task's position at which `Experiment.change` gave it its rows, or 0."""
        return start_of_rows(self._record["changes"], task)

    def sync(self) -> None:
        """Wait until both logs are on the disk."""
        self.episodes.flush()
        for name in ("episodes.jsonl", "metrics.jsonl", "."):
            sync(self.path / name)

    def _read_earlier_run(self) -> Record | None:
        """Return the config.json of the run that this folder holds, or None to start anew.

        A run that has trained nothing is replaced, unless it has the same identity and has
        recorded a call of `Experiment.change`.
        """
        file = self.path / "config.json"
        names = {path.name for path in self.path.iterdir()}
        is_untrained = self._locked_log.tell() == 0 and names <= _UNTRAINED_FILES
        if is_untrained and not file.exists():
            return None
        try:
            record = json.loads(file.read_bytes())
            version = record["format_version"]
            record["identity"] = dict(record["identity"])
            record["resumes"] = list(record["resumes"])
            for key in ("former_identities", "changes"):
                record[key] = list(record.get(key, ()))
        except (OSError, ValueError, KeyError, TypeError):
            raise ConfigError(f"{self.path} is no run's folder, or {file} is damaged") from None
        check_format(self.path, version)
        if is_untrained and not (record["changes"] and record["identity"] == self.identity):
            return None
        return record

    def _resume(self, earlier: Record, config: Config, identity: Identity) -> None:
        """Take over the earlier run's newest checkpoint and its history, and log what differs.

        Raises ConfigError if this run may not continue that one.
        """

        def check(recorded: Record, where: Path) -> Comparison:
            return _check_identity(recorded, identity, earlier["changes"], config, where)

        comparison = check(earlier["identity"], self.path)
        former_identities = list(earlier["former_identities"])
        checkpoint = self._newest_checkpoint()
        self.first_checkpoint = checkpoint
        if checkpoint and not any(
            is_same_identity(checkpoint.identity, one)
            for one in (*former_identities, earlier["identity"])
        ):
            comparison.task_changes += check(checkpoint.identity, checkpoint.path).task_changes
            former_identities.append(checkpoint.identity)
        if earlier["identity"] not in (*former_identities, self.identity):
            former_identities.append(earlier["identity"])

        start = Progress(0, (0,) * len(self.identity["inputs"]))
        progress = checkpoint.progress if checkpoint else start
        step = progress.step
        allowed = config.allow_changed_task
        inherited = inherit(earlier["changes"], progress, config.trainer.lr, self.identity, allowed)
        changed = differences(earlier.get("config"), self._record["config"])
        changed.pop("allow_changed_task", None)
        changed |= differences(earlier.get("packages"), self._record["packages"], "packages")
        resume = {
            "step": step,
            "changed": changed,
            "task_changes": comparison.task_changes,
            "dropped_changes": [c for c in earlier["changes"] if c not in inherited.kept],
        }
        self.changed_lr = inherited.lr
        self.missing_rows = inherited.missing_rows
        self._record |= {
            "source": self._record["source"] or earlier.get("source"),
            "former_identities": former_identities,
            "resumes": [*earlier["resumes"], resume],
            "changes": inherited.kept,
        }

        listed = ", ".join(f"{name}={new} (was {old})" for name, (old, new) in changed.items())
        logger.info(f"Resuming after step {step}" + (f", with {listed}" if listed else ""))
        for name in ("kernels", "trainer.microbatch_tokens"):
            if checkpoint and name in changed:
                old, new = changed[name]
                logger.warning(
                    f"{name}={new} is not the run's {old}, so from step {step + 1} on its bits may "
                    "differ from those of an unbroken run"
                )
        if comparison.task_changes:
            logger.warning(f"going on with a changed task: {'; '.join(comparison.task_changes)}")
        position = checkpoint.progress.position if checkpoint else ()
        positions = describe_positions(earlier["identity"], self.identity, position, inherited.kept)
        for note in (*positions, *comparison.notes, *inherited.notes):
            logger.info(note)
        for warning in inherited.warnings:
            logger.warning(warning)

    def _newest_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None if the run may start again from step 0."""
        for name in ("model", "adapter"):
            old = self.path / f".{name}.old"  # left by an export that was killed between renames
            if old.exists() and not (self.path / name).exists():
                old.rename(self.path / name)
        checkpoint = self.checkpoints.newest()
        if checkpoint is None and self._locked_log.tell() > 0:
            if (self.path / "model").exists():
                raise ConfigError(
                    f"{self.path} has a trained model and no checkpoint to go on from; choose "
                    f"another out, with model={str(self.path / 'model')!r} to start from those "
                    "weights"
                )
            logger.warning(f"{self.path} has no checkpoint yet, so its run starts again")
        return checkpoint

    def _write_config(self, record: Record) -> None:
        replace_text(self.path / "config.json", json.dumps(record, indent=2) + "\n")
        sync(self.path)
        self._record = record

    def _remove_drafts(self) -> None:
        """Remove any checkpoint or export that was left half written."""
        self.checkpoints.drop_drafts()
        for name in (".model.new", ".adapter.new"):
            shutil.rmtree(self.path / name, ignore_errors=True)


def _create_folder(config: Config) -> Path:
    """Create `config.out` if it is missing, or else a folder of an unused name under outputs/."""
    if config.out is not None:
        path = Path(config.out).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        return path
    Path("outputs").mkdir(exist_ok=True)
    name = f"{config.name}-{datetime.now():%Y%m%d-%H%M%S}"
    path = Path("outputs", name)
    suffixes = count(2)
    while True:
        try:
            path.mkdir()
            return path
        except FileExistsError:
            path = Path("outputs", f"{name}-{next(suffixes)}")


def _check_identity(
    recorded: Record, identity: Identity, changes: list[Record], config: Config, where: Path
) -> Comparison:
    """Return what differs, or raise ConfigError if the run may not go on in spite of it."""
    try:
        comparison = compare(recorded, identity, changes)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"the identity in {where} is damaged: {error!r}") from None
    if comparison.conflicts:
        raise ConfigError(
            f"{where} belongs to another run: {comparison.conflicts[0]}; put that back to resume, "
            "or choose another out"
        )
    if comparison.task_changes and not config.allow_changed_task:
        raise ConfigError(
            f"{where} belongs to another run: {'; '.join(comparison.task_changes)}. Put that back "
            "to resume, or choose another out. To go on from its weights with the changed task, "
            "pass --allow-changed-task once (in Python, config.allow_changed_task = True)"
        )
    return comparison


def is_evaluated(line: Metrics) -> bool:
    """Tell whether a line of metrics.jsonl has the figures of an evaluation."""
    return any(key.startswith("eval_") for key in line)


def with_finite_values(metrics: Metrics) -> Metrics:
    """Return the metrics with None for each NaN and infinity, which JSON cannot hold."""
    return {
        name: value if value is not None and math.isfinite(value) else None
        for name, value in metrics.items()
    }


def _keep_lines_up_to(step: int, file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield a log's whole lines up to `step`, with their steps, and then cut off the rest."""
    end = 0
    for text in file:
        found = LINE_START.match(text)
        if not text.endswith(b"\n") or (found and int(found[1]) > step):
            break
        end += len(text)
        if found:
            yield int(found[1]), text
    file.truncate(end)


def package_versions() -> dict[str, str | None]:
    """Return the version of each package that a run depends on, or None if it is missing."""
    return {name: _version(name) for name in _PACKAGES}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None

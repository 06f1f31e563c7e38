"""Train steps of a run again, in a temporary run folder that links to its checkpoint."""

import json
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlmesh.config.record import as_json, differences
from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError, RunError
from rlmesh.experiment import Experiment
from rlmesh.report import recorder
from rlmesh.run.replay_config import configs_to_try, load_functions, with_functions
from rlmesh.store.checkpoints import (
    Checkpoint,
    Checkpoints,
    DamagedCheckpointError,
    read_checkpoint,
)
from rlmesh.store.folder import package_versions
from rlmesh.store.history import History, Stretch, read_metrics
from rlmesh.store.resuming import Record
from rlmesh.types import WEIGHTS_DIGEST, Metrics

logger = logging.getLogger(__name__)

# Those that may change a bit of the weights, and that a resumption may change.
_COMPARED_SETTINGS = (
    *("steps", "device", "kernels", "attention"),
    *("chat", "images", "rollout", "algorithm", "trainer"),
)


class _Replay(Experiment):
    """An experiment that only trains. It evaluates nothing, and saves nothing unasked."""

    def train_until(self, step: int, saves: bool) -> None:
        supervisor = self._supervisor
        supervisor.saves_at_exit = False
        supervisor.last_step = step
        self._check_rows()
        while self.step < step:
            self._run(partial(supervisor.train_up_to, self.step + 1))
        if saves:
            self._run(lambda: supervisor.saver.checkpoint())
            if step not in self._folder.checkpoints.steps():
                raise RunError(
                    f"the settings changed after step {step}, which takes a checkpoint to replay; "
                    "set TMPDIR to a folder with room for one"
                )


def replay(run: Path, step: int, target: str | None, flags: Sequence[str]) -> bool:
    """Train `step` again, log what came of it, and return whether its digest is the run's.

    `target` names the config function, if that is not the one on record, and `flags` change the
    recorded settings. Nothing in `run` changes, and it may be running.
    """
    run = run.expanduser().resolve()
    history = History(run)
    record = history.record
    logged = _logged_steps(run, step)
    checkpoint = _checkpoint_before(run, step)
    steps = range(checkpoint.progress.step + 1 if checkpoint else 1, step + 1)
    is_task_outdated = _check_task_changes(history, steps)
    stretches = history.stretches(steps)
    choices = [configs_to_try(one.config, record.get("model_folder"), flags) for one in stretches]

    # The task's paths count from where the run was started.
    directory = Path((record.get("source") or {}).get("directory", "."))
    replayed: dict[int, Metrics] = {}
    unlike: dict[str, list[object]] = {}
    with chdir(directory if target is None and directory.is_dir() else "."):
        functions = load_functions(run, record, target)
        origin = f"the checkpoint of step {steps[0] - 1}" if checkpoint else "the starting model"
        logger.info(f"Replaying step {step} of {run}, from {origin}.")
        with _scratch_folder(run, checkpoint) as folder, _without_advice():
            for stretch, configs in zip(stretches, choices, strict=True):
                configs = [with_functions(one, functions, stretch.config) for one in configs]
                for config in configs:
                    config.allow_changed_task |= is_task_outdated
                with _start(folder, record, stretch, configs) as experiment:
                    experiment.train_until(stretch.steps[-1], saves=step not in stretch.steps)
                    replayed |= _by_step(experiment.metrics)
                    unlike |= _unlike_the_run(stretch, experiment._config)
    return _compare(steps, logged, replayed, unlike)


def _by_step(metrics: Sequence[Metrics]) -> dict[int, Metrics]:
    return {int(line["step"] or 0): line for line in metrics}


def _logged_steps(run: Path, step: int) -> dict[int, Metrics]:
    """Return the run's metrics by step, or raise ConfigError if `step` has no digest."""
    try:
        logged = _by_step(read_metrics(run))
    except (OSError, LookupError, TypeError, ValueError):
        raise ConfigError(f"{run / 'metrics.jsonl'} is missing or damaged") from None
    if step < 1 or step not in logged:
        last = max(logged, default=0)
        trained = f"its steps are 1 to {last}" if last else "it has trained none"
        raise ConfigError(f"{run} has no step {step}; {trained}")
    if logged[step].get(WEIGHTS_DIGEST) is None:
        raise ConfigError(
            f"step {step} of {run} has no {WEIGHTS_DIGEST} to compare with, as an older rlmesh "
            "trained it"
        )
    return logged


def _checkpoint_before(run: Path, step: int) -> Checkpoint | None:
    """Return the newest undamaged checkpoint of an earlier step, if there is one."""
    checkpoints = Checkpoints(run)
    for earlier in reversed([kept for kept in checkpoints.steps() if kept < step]):
        try:
            return read_checkpoint(checkpoints.folder / f"step-{earlier}", is_partial=True)
        except DamagedCheckpointError as damage:
            logger.warning(f"{damage}; going further back")
    return None


def _check_task_changes(history: History, steps: range) -> bool:
    """Refuse steps that need two tasks. Return whether the task has been changed since them."""
    later = [step for step in history.steps_before_task_changes() if step >= steps[0]]
    if later and later[0] < steps[-1]:
        raise ConfigError(
            f"step {steps[-1]} cannot be replayed: the task was changed after step {later[0]}, "
            "and the run has kept no checkpoint from between the two"
        )
    if later:
        logger.warning(
            f"the task was changed after step {later[0]}, so it cannot be checked; the config "
            "must have it as it was before"
        )
    return bool(later)


@contextmanager
def _scratch_folder(run: Path, checkpoint: Checkpoint | None) -> Iterator[Path]:
    """Yield a run folder with a link to the checkpoint. After a RunError it stays, for its logs."""
    folder = Path(tempfile.mkdtemp(prefix="rlmesh-replay-")).resolve()
    leftovers = folder
    try:
        (folder / "episodes.jsonl").touch()
        (folder / "checkpoints").mkdir()
        if checkpoint is not None:
            (folder / "checkpoints" / checkpoint.path.name).symlink_to(checkpoint.path)
        yield folder
    except (ConfigError, RunError) as error:
        if checkpoint is not None and not checkpoint.path.exists():
            raise RunError(
                f"{checkpoint.path} has been deleted meanwhile, as a run keeps only its last "
                "checkpoints_kept; replay a later step, or a copy of the run folder"
            ) from None
        if isinstance(error, RunError):
            leftovers = folder / "checkpoints"
            raise
        cause = str(error).replace(str(folder), str(run))
        raise ConfigError(cause.replace("to resume, or choose another out", "to replay")) from None
    finally:
        shutil.rmtree(leftovers, ignore_errors=True)


@contextmanager
def _without_advice() -> Iterator[None]:
    """Drop the warnings about how the run learns, and about the logs that this folder lacks."""
    level = recorder.logger.level
    recorder.logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        recorder.logger.setLevel(level)


def _start(folder: Path, record: Record, stretch: Stretch, configs: list[Config]) -> _Replay:
    """Resume in `folder` with the first of the configs that this machine can run."""
    as_it_was = record | {
        "config": {name: stretch.config.get(name) for name in _COMPARED_SETTINGS},
        "packages": stretch.packages,
        "resumes": [],
        "changes": stretch.task_changes,
    }

    def start(config: Config) -> _Replay:
        (folder / "config.json").write_text(json.dumps(as_it_was))
        return _Replay(replace(config, out=folder, checkpoint_every=sys.maxsize))

    try:
        return start(configs[0])
    except ConfigError as error:
        if len(configs) == 1:
            raise
        cause = str(error).splitlines()[0].partition(". ")[0]
    experiment = start(configs[1])
    logger.warning(f"the layout is not the run's own, with which {cause}")
    return experiment


def _unlike_the_run(stretch: Stretch, config: Config) -> dict[str, list[object]]:
    """Return the settings and packages that differ, and that may change a bit."""
    settings = {name: as_json(getattr(config, name)) for name in _COMPARED_SETTINGS}
    packages = differences(stretch.packages, package_versions(), "packages")
    return differences(stretch.config, settings) | packages


def _compare(
    steps: range,
    logged: dict[int, Metrics],
    replayed: dict[int, Metrics],
    unlike: dict[str, list[object]],
) -> bool:
    """Log whether the last step has the run's digest, and if not, where the two parted."""
    step = steps[-1]
    found = replayed[step][WEIGHTS_DIGEST]
    expected = logged[step][WEIGHTS_DIGEST]
    if found == expected:
        logger.info(f"Step {step} has the same weights: {WEIGHTS_DIGEST} is {found}.")
        return True
    logger.info(
        f"Step {step} has other weights: {WEIGHTS_DIGEST} is {found}, and the run's is {expected}."
    )
    with_digests = [one for one in steps if WEIGHTS_DIGEST in logged.get(one, {})]
    first = next(
        n for n in with_digests if logged[n][WEIGHTS_DIGEST] != replayed[n][WEIGHTS_DIGEST]
    )
    names = ("sampled_tokens", "reward", "loss", "grad_norm", "lr")
    others = [name for name in names if logged[first].get(name) != replayed[first].get(name)]
    also = f", and so do these metrics: {', '.join(others)}" if others else ""
    logger.info(f"The weights first differ at step {first}{also}.")
    if unlike:
        listed = ", ".join(f"{name}={new} (was {old})" for name, (old, new) in unlike.items())
        logger.info(f"Unlike the run, the replay had {listed}.")
    return False

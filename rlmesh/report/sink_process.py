"""The process of one sink, which passes metrics from standard input to that tool's client.

Its arguments are the sink's name, the project's name and the run folder.
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Steps = Iterator[tuple[int, dict[str, float]]]  # each step's number and metrics


def _log_to_tensorboard(steps: Steps, run_folder: Path) -> None:
    from tensorboard.summary import Writer

    writer = Writer(str(run_folder / "tensorboard"))
    for step, values in steps:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()
    writer.close()


def _log_to_wandb(steps: Steps, project: str, run_folder: Path, config: dict[str, Any]) -> None:
    import wandb

    with wandb.init(project=project, name=run_folder.name, dir=run_folder, config=config) as run:
        run.define_metric("*", step_metric="step")  # wandb's own counter cannot go backwards
        for step, values in steps:
            run.log({"step": step, **values})


def _log_to_clearml(steps: Steps, project: str, run_folder: Path, config: dict[str, Any]) -> None:
    from clearml import Task

    Task.set_random_seed(None)
    task: Any = Task.init(
        project,
        run_folder.name,
        reuse_last_task_id=False,
        auto_connect_arg_parser=False,
        auto_connect_frameworks={"detect_repository": False},
        auto_resource_monitoring=False,
    )
    task.connect(config)
    for step, values in steps:
        for name, value in values.items():
            task.get_logger().report_scalar(name.partition("/")[0], name, value, step)
    task.close()


def _read_steps() -> Steps:
    """Yield the finite metrics of each JSON line of standard input, until that is closed."""
    for text in sys.stdin:
        line = json.loads(text)
        step = line.pop("step")
        present = {name: value for name, value in line.items() if value is not None}
        yield step, {name: value for name, value in present.items() if math.isfinite(value)}


def main(name: str, project: str, run_folder: Path) -> None:
    config = json.loads((run_folder / "config.json").read_bytes())["config"]
    if name == "tensorboard":
        _log_to_tensorboard(_read_steps(), run_folder)
    elif name == "wandb":
        _log_to_wandb(_read_steps(), project, run_folder, config)
    elif name == "clearml":
        _log_to_clearml(_read_steps(), project, run_folder, config)
    else:
        raise ValueError(f"there is no sink {name!r}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))

"""Evaluate a model without training: python -m rlmesh.eval --config NAME --out DIR [flags]."""

import logging
import sys
from collections.abc import Sequence

from rlmesh.command_line import ConfigCommand, exit_status, handle_signals, importing
from rlmesh.config.schema import Config

logger = logging.getLogger("rlmesh")

_HELP = """Answer and score a task's eval_data, on a generator alone.

--config NAME or FILE.py:FUNCTION chooses the task, and the flags below change the config's fields.
Those that concern only training have no effect.

--model FOLDER is the model, such as a run's model/, and --out DIR is the folder for the results.

--list shows the registered configs, with those of --config FILE.py.

--dry-run shows each set's first prompt, tries each reward once, and starts no model."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    command = ConfigCommand("python -m rlmesh.eval", _HELP, _evaluate, _dry_run)
    return exit_status(lambda: command(arguments))


def _dry_run(config: Config) -> None:
    # These import torch, which --help and --list should not wait for.
    from rlmesh.dry_run import show_plan
    from rlmesh.run.plan import make_evaluation_plan

    show_plan(make_evaluation_plan(config, dry_run=True))


def _evaluate(config: Config) -> None:
    with importing():
        from rlmesh.mesh.hosts import start_fork_server

        start_fork_server(config)  # its imports then run beside the driver's
        from rlmesh.evaluator import evaluate_model

    out = evaluate_model(config)
    logger.info(
        f"The episodes are in {out / 'eval_episodes.jsonl'}, and the report in "
        f"{out / 'report.html'}"
    )


if __name__ == "__main__":
    handle_signals()
    sys.exit(main())

"""The command line: python -m rlmesh.train --config NAME [flags]."""

import logging
import sys
from collections.abc import Sequence

from rlmesh.command_line import ConfigCommand, exit_status, handle_signals, importing
from rlmesh.config.schema import Config

logger = logging.getLogger("rlmesh")

_HELP = """Train a language model with reinforcement learning, SFT or distillation.

--config NAME or FILE.py:FUNCTION chooses the run, and the flags below change its fields.

--list shows the registered configs, with those of --config FILE.py.

--dry-run shows the first prompt, tries each reward once, and shows the placement and the settings
that differ from the defaults. It starts no model."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    command = ConfigCommand("python -m rlmesh.train", _HELP, _train, _dry_run)
    return exit_status(lambda: command(arguments))


def _dry_run(config: Config) -> None:
    # These import torch, which --help and --list should not wait for.
    from rlmesh.dry_run import show_plan
    from rlmesh.run.plan import make_plan

    show_plan(make_plan(config, dry_run=True))


def _train(config: Config) -> None:
    """Train to the config's last step, and show how the held-out figures have changed."""
    with importing():
        from rlmesh.mesh.hosts import start_fork_server

        start_fork_server(config)  # its imports then run beside the driver's
        from rlmesh.experiment import Experiment
        from rlmesh.report.progress import show_changes

    with Experiment(config) as run:
        evaluations = run.train().evaluations
    show_changes(evaluations, run.step)
    logger.info(
        f"The trained model is in {run.out / 'model'}, and the report in {run.out / 'report.html'}"
    )


if __name__ == "__main__":
    handle_signals()
    sys.exit(main())

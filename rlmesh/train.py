"""The command line: python -m rlmesh.train --config NAME [flags]."""

import json
import logging
import sys
from collections.abc import Sequence

from rlmesh.command_line import ConfigCommand, exit_status, handle_signals, importing
from rlmesh.config.record import as_json
from rlmesh.config.schema import Config

logger = logging.getLogger("rlmesh")

_HELP = """Train a language model with reinforcement learning.

--config NAME or FILE.py:FUNCTION chooses the run, and the flags below change its fields.

--list shows the registered configs, with those of --config FILE.py.

--dry-run shows the resolved config, the placement and the first prompt, and starts nothing."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    command = ConfigCommand("python -m rlmesh.train", _HELP, _train, _dry_run)
    return exit_status(lambda: command(arguments))


def _dry_run(config: Config) -> None:
    """Show the resolved config, the placement and the first prompt, and start nothing."""
    # These import torch, which --help and --list should not wait for.
    from rlmesh.placement.sizing import check_fits
    from rlmesh.rollout.mix import draw_prompts
    from rlmesh.run.plan import make_plan

    plan = make_plan(config, dry_run=True)
    [prompt] = draw_prompts(plan.train, plan.config.seed, [0] * len(plan.train), 1).prompts
    logger.info(json.dumps(as_json(plan.config), indent=2, ensure_ascii=False))
    logger.info(f"\n{plan.placement.describe()}")
    for dataset in plan.train + plan.held_out:
        if dataset.image_loader is not None:
            logger.info(f"Images in {dataset.split.table.name}: {dataset.num_images}")
    logger.info(f"\nThe first prompt, row {prompt.row}, in {len(prompt.tokens)} tokens:")
    logger.info(plan.chat.tokenizer.decode(prompt.tokens))
    check_fits(plan.placement)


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

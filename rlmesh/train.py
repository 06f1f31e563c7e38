"""The command line: python -m rlmesh.train --config NAME [flags]."""

import argparse
import gc
import inspect
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence

from rlmesh.config.flags import apply_flags
from rlmesh.config.record import as_json
from rlmesh.config.registry import load_config, registered
from rlmesh.config.schema import Config
from rlmesh.console import outlive_readers
from rlmesh.errors import ConfigError, RunError

logger = logging.getLogger("rlmesh")

_PROG = "python -m rlmesh.train --config NAME"
_HELP = """Train a language model with reinforcement learning.

--config NAME or FILE.py:FUNCTION chooses the run, and the flags below change its fields.

--list shows the registered configs, with those of --config FILE.py.

--dry-run shows the resolved config, the placement and the first prompt, and starts nothing."""
_OWN_FLAGS = ("--config", "--list", "--dry-run")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status.

    That is 0 when it is done, 1 for a failed run, 2 for a bad config or input, and 130 after an
    interrupt.
    """
    outlive_readers()
    try:
        _run(arguments)
    except (ConfigError, RunError, OSError) as error:
        logger.error(error)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        logger.error("interrupted")
        return 130
    return 0


def _run(arguments: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser("python -m rlmesh.train", add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--dry-run", "--dry_run", action="store_true")
    options, flags = parser.parse_known_args(arguments)
    if options.list:
        for name, function in sorted(registered(options.config or "").items()):
            summary, _, _ = (inspect.getdoc(function) or "").partition("\n")
            logger.info(f"{name:<43} {summary}")
        return
    # Without a config, --help shows the defaults, and a mistyped --config is named as such.
    config = load_config(options.config) if options.config else Config(model="", task=None)
    config = apply_flags(config, flags, _PROG, _HELP, _OWN_FLAGS)
    if not options.config:
        raise ConfigError(
            "choose a run with --config NAME or --config FILE.py:FUNCTION; see --list"
        )
    if options.dry_run:
        _dry_run(config)
    else:
        _train(config)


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
    gc.disable()  # collecting would take a quarter of the import's time
    from rlmesh.mesh.hosts import start_fork_server

    start_fork_server(config)  # its imports then run beside the driver's
    from rlmesh.experiment import Experiment
    from rlmesh.report.progress import show_changes

    gc.freeze()
    gc.enable()

    with Experiment(config) as run:
        evaluations = run.train().evaluations
    show_changes(evaluations, run.step)
    logger.info(
        f"The trained model is in {run.out / 'model'}, and the report in {run.out / 'report.html'}"
    )


def _interrupt(*_: object) -> None:
    """Turn the first signal into a KeyboardInterrupt, after which the run saves and exits.

    A further Ctrl-C exits at once, which harms no checkpoint and leaves no process. A further
    SIGTERM or SIGHUP is ignored: some schedulers send two, as a closing terminal does.
    """
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGHUP, lambda *_: None)
    raise KeyboardInterrupt


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as for a shell's background job
        signal.signal(signal.SIGINT, _interrupt)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, _interrupt)
    sys.exit(main())

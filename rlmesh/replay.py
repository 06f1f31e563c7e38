"""Train a run's step again on this machine, and say whether it ends with the same weights."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from rlmesh.command_line import exit_status, handle_signals, importing

logger = logging.getLogger("rlmesh")

_EPILOG = """Any setting may follow as a flag, such as --trainer.dp 2 for another layout, or
--model FOLDER if the starting model has moved. The exit status is 0 for the same weights, 1 for
others, and 2 if the step could not be replayed."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(
        "python -m rlmesh.replay", description=__doc__, epilog=_EPILOG, allow_abbrev=False
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, which is only read")
    parser.add_argument("--step", type=int, required=True, metavar="N", help="the step to train")
    parser.add_argument(
        "--config",
        metavar="NAME",
        help="NAME or FILE.py:FUNCTION, for the task and the functions; default: the run's own",
    )
    options, flags = parser.parse_known_args(arguments)
    is_same = False

    def command() -> None:
        nonlocal is_same
        with importing():
            from rlmesh.replayer import replay

        is_same = replay(options.run, options.step, options.config, flags)

    # The status 1 is kept for weights that differ.
    try:
        if status := exit_status(command):
            return max(status, 2)
    except Exception:
        logger.exception("the replay has failed")
        return 2
    return 0 if is_same else 1


if __name__ == "__main__":
    handle_signals()
    sys.exit(main())

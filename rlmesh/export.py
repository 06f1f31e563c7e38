"""Write a run's checkpoint as a Hugging Face folder, on the CPU and without starting the run."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rlmesh.command_line import exit_status, handle_signals, importing

logger = logging.getLogger("rlmesh")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser("python -m rlmesh.export", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "--step",
        type=_step,
        metavar="N",
        help="a kept checkpoint's step, 0, or 'best' by the held-out score; default: the newest",
    )
    parser.add_argument("--to", type=Path, required=True, metavar="DIR", help="the new folder")
    parser.add_argument("--model", help="the model that the run started from, if it has moved")
    options = parser.parse_args(arguments)
    return exit_status(lambda: _export(options))


def _step(text: str) -> int | Literal["best"]:
    if text == "best":
        return "best"
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a step's number nor 'best'")
    return int(text)


def _export(options: argparse.Namespace) -> None:
    with importing():
        from rlmesh.run.checkpoint_export import export_checkpoint

    step = export_checkpoint(options.run, options.step, options.to, options.model)
    logger.info(f"The model of step {step} is in {options.to}")


if __name__ == "__main__":
    handle_signals()
    sys.exit(main())

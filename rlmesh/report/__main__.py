"""Draw run folders in one page, with their curves overlaid: python -m rlmesh.report RUN..."""

import argparse
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from rlmesh.errors import ConfigError
from rlmesh.report.changes import setting_changes
from rlmesh.report.held_out import held_out_section
from rlmesh.report.page import GroupSections, write_page
from rlmesh.report.scaling import scaling_section
from rlmesh.store.episode_log import EpisodeLog

logger = logging.getLogger("rlmesh")


def main(arguments: Sequence[str] | None = None) -> int:
    """Write the page, and return the exit status: 0, or 2 if a folder cannot be read."""
    parser = argparse.ArgumentParser("python -m rlmesh.report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "--out", type=Path, default=Path("report.html"), help="default: report.html"
    )
    options = parser.parse_args(arguments)
    if not options.out.parent.is_dir():
        parser.error(f"--out: there is no folder {options.out.parent}")
    try:
        runs = {str(run): list(_read_lines(run / "metrics.jsonl")) for run in options.runs}
        changes = {str(run): setting_changes(run) for run in options.runs}
        if len(runs) > 1:
            write_page(options.out, runs, None, changes=changes)
        else:
            run_folder = options.runs[0]
            eval_log = EpisodeLog(run_folder / "eval_episodes.jsonl")
            write_page(
                options.out,
                runs,
                _read_groups(run_folder),
                scaling_html=scaling_section(run_folder),
                held_out_html=held_out_section(eval_log, runs[str(run_folder)]),
                changes=changes,
            )
    except (ConfigError, OSError) as error:
        logger.error(error)
        return 2
    logger.info(f"Wrote {options.out}")
    return 0


def _read_groups(run_folder: Path) -> GroupSections:
    """Read all of a run's episodes.jsonl, and keep the groups that the page shows."""
    groups = GroupSections()
    file = run_folder / "episodes.jsonl"
    if not file.exists() and (run_folder / "eval_episodes.jsonl").exists():
        return groups  # the folder of `python -m rlmesh.eval`
    try:
        for step, lines in groupby(_read_lines(file), key=lambda line: line["step"]):
            groups.add(step, lines)
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise ConfigError(f"{file} does not hold episodes: {error!r}") from None
    return groups


def _read_lines(file: Path) -> Iterator[dict[str, Any]]:
    """Yield each whole line of a run's log, or raise ConfigError at a damaged one."""
    if not file.is_file():
        raise ConfigError(f"{file.parent} is no run folder: it has no {file.name}")
    with file.open("rb") as lines:
        for number, text in enumerate(lines, start=1):
            if not text.endswith(b"\n"):
                continue  # a live run may be in the middle of its last line
            try:
                line = json.loads(text)
            except ValueError:
                line = None
            if not (isinstance(line, dict) and isinstance(line.get("step"), int)):
                raise ConfigError(f"{file}, line {number} is damaged")
            yield line


if __name__ == "__main__":
    sys.exit(main())

"""Show or resize a live run's pools: python -m rlmesh.scale RUN_FOLDER [POOL N]."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from rlmesh.errors import ConfigError, RunError
from rlmesh.run.control import send_request

logger = logging.getLogger("rlmesh")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status, which means the same as rlmesh.train's."""
    parser = argparse.ArgumentParser("python -m rlmesh.scale", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN_FOLDER")
    parser.add_argument("pool", nargs="?", metavar="POOL", help="generator, trainer or a judge")
    parser.add_argument("replicas", nargs="?", type=int, metavar="N", help="how many it is to have")
    parser.add_argument("--no-wait", action="store_true", help="return before they are there")
    options = parser.parse_intermixed_args(arguments)
    if options.pool is not None and options.replicas is None:
        parser.error("POOL needs N")
    request = {}  # an empty one only asks for the pools' states
    if options.pool is not None:
        request = {"name": options.pool, "target": options.replicas, "wait": not options.no_wait}
    try:
        pools = send_request(options.run.expanduser(), request)
    except (ConfigError, RunError) as error:
        logger.error(error)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        logger.warning("interrupted; the change goes on")
        return 130
    for pool in pools:
        logger.info("{name}: target {target}, {waiting} episodes waiting".format_map(pool))
        for replica in pool["replicas"]:
            logger.info(
                "  {name:<16} {state:<11} {episodes:>5} episodes  on {devices}".format_map(replica)
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())

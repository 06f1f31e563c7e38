"""Offer this host to runs whose `cluster.workers` lists it: python -m rlmesh.worker ADDRESS."""

import argparse
import logging
import os
import signal
import socket
import subprocess
import sys
import time

from rlmesh.errors import ConfigError, RunError
from rlmesh.mesh.forking.proxy import die_with_parent
from rlmesh.mesh.hosts import serve
from rlmesh.mesh.lifeline import follow_driver
from rlmesh.mesh.network import is_local

logger = logging.getLogger("rlmesh")

_FINAL_STATUSES = (2, 130)  # a bad argument, and an interrupt
_RESTART_PAUSE_S = 1


def main() -> None:
    """Serve runs at the address on the command line, until the process is interrupted."""
    parser = argparse.ArgumentParser("python -m rlmesh.worker", description=__doc__)
    parser.add_argument(
        "address",
        help="tcp://HOST:PORT or ipc:///PATH. tcp://:0 is this host's name and a free port.",
    )
    parser.add_argument(
        "--driver", help="as given by a launcher: exit when this driver does, and pass SIGTERM on"
    )
    parser.add_argument("--bind-to", metavar="IP", help="where to listen, if not at HOST")
    parser.add_argument("--parent", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    address = _filled_in(options.address)
    try:
        if options.parent is not None:
            die_with_parent(options.parent)
        elif options.driver is None:
            parser.exit(_keep_serving(address, options.bind_to))
        if not is_local(address):
            logger.warning("whoever can reach this address can run any code as this user")
        if options.driver is not None:
            follow_driver(options.driver, address)
        logger.info(f"Listening at {address}")
        serve(address, options.bind_to)
    except ConfigError as error:
        parser.error(str(error))
    except RunError as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)


def _keep_serving(address: str, bind_to: str | None) -> int:
    """Serve in a child, start that again whenever it crashes, and return the status to exit with.

    Monarch ends a process that cannot deliver a message to a driver which has just left.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a container's first has no default
    command = [sys.executable, "-m", "rlmesh.worker", address, "--parent", str(os.getpid())]
    if bind_to is not None:
        command += ["--bind-to", bind_to]
    while (status := subprocess.call(command)) not in _FINAL_STATUSES:
        logger.warning(f"the worker ended with status {status}; starting it again")
        time.sleep(_RESTART_PAUSE_S)
    return status


def _filled_in(address: str) -> str:
    """Replace an empty host with this host's name, and a port of 0 with one that is free."""
    if address.startswith("tcp://:"):
        address = f"tcp://{socket.gethostname()}{address.removeprefix('tcp://')}"
    if not (address.startswith("tcp://") and address.endswith(":0")):
        return address
    with socket.create_server(("", 0)) as probe:
        return f"{address.removesuffix(':0')}:{probe.getsockname()[1]}"


if __name__ == "__main__":
    main()

"""Offer this host to runs whose `cluster.workers` lists it: python -m rlmesh.worker ADDRESS."""

import argparse
import logging

from rlmesh.errors import ConfigError
from rlmesh.mesh.hosts import serve
from rlmesh.mesh.network import is_local

logger = logging.getLogger("rlmesh")


def main() -> None:
    """Serve runs at the address on the command line, until the process is interrupted."""
    parser = argparse.ArgumentParser("python -m rlmesh.worker", description=__doc__)
    parser.add_argument("address", help="tcp://HOST:PORT or ipc:///PATH")
    address = parser.parse_args().address
    try:
        if not is_local(address):
            logger.warning("whoever can reach this address can run any code as this user")
        logger.info(f"Listening at {address}")
        serve(address)
    except ConfigError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        parser.exit(130)


if __name__ == "__main__":
    main()

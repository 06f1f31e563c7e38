"""Offer this host to runs whose `cluster.workers` lists it: python -m rlmesh.worker ADDRESS."""

import argparse

from rlmesh.errors import ConfigError
from rlmesh.mesh.hosts import is_local, serve
from rlmesh.report.progress import say, warn

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m rlmesh.worker", description=__doc__)
    parser.add_argument("address", help="tcp://HOST:PORT or ipc:///PATH")
    address = parser.parse_args().address
    try:
        if not is_local(address):
            warn("whoever can reach this address can run any code as this user")
        say(f"Listening at {address}")
        serve(address)
    except ConfigError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        parser.exit(130)

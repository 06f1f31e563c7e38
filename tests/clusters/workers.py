"""Workers on the hosts of a test's network, and the flags that give them to a run."""

import subprocess
import sys


def address_of(host):
    return f"tcp://{host.name}:26600"


def start_worker(host, *wrapper):
    """Start a worker, which ends with the network. `wrapper` is a command that runs it."""
    worker = [sys.executable, "-m", "rlmesh.worker", address_of(host)]
    return subprocess.Popen(host.command(*wrapper, *worker))


def cluster_flags(hosts):
    addresses = map(address_of, hosts)
    return ["--device", "cpu", "--cluster.launcher", "workers", "--cluster.workers", *addresses]

"""Several hosts on one machine: network namespaces, joined by a switch of their own.

This needs root and iproute2. Nothing in the namespaces can reach the machine's own network.
"""

import contextlib
import os
import signal
import subprocess
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "eth0"
_ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'
# Runs a command whose processes, as on a real host, no other host can see or kill.
ISOLATED = ("unshare", "--pid", "--fork", "--mount-proc")


def _run(line: str) -> str:
    return subprocess.run(line.split(), check=True, text=True, stdout=subprocess.PIPE).stdout


@dataclass(frozen=True)
class Host:
    name: str
    ip: str
    namespace: str
    switch: str  # the switch's namespace, where this host's port has the host's name
    hosts_file: Path

    def command(self, *args: object) -> list[str]:
        """Return the command line that runs `args` on this host."""
        enter = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "--mount"]
        return [*enter, "sh", "-c", _ENTER, "sh", self.name, *map(str, (self.hosts_file, *args))]

    def pids(self) -> list[int]:
        return [int(pid) for pid in _run(f"ip netns pids {self.namespace}").split()]

    def kill(self) -> None:
        """End every process on this host at once, as a power cut does."""
        while pids := self.pids():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def set_link(self, is_up: bool) -> None:
        """Pull this host's cable from the switch, or put it back."""
        _run(f"ip -n {self.switch} link set dev {self.name} {'up' if is_up else 'down'}")

    def block(self, other: "Host") -> None:
        """Drop whatever this host sends to that one."""
        _run(f"ip -n {self.namespace} route add blackhole {other.ip}")

    def shape(self, rate: str) -> None:
        """Limit both directions of this host's link to a rate such as "1gbit"."""
        for namespace, device in (self.namespace, INTERFACE), (self.switch, self.name):
            bucket = f"tbf rate {rate} burst 1mb latency 50ms"
            _run(f"tc -n {namespace} qdisc replace dev {device} root {bucket}")

    def bytes_received(self) -> int:
        counter = f"/sys/class/net/{INTERFACE}/statistics/rx_bytes"
        return int(_run(f"ip netns exec {self.namespace} cat {counter}"))


@contextlib.contextmanager
def network(folder: Path, *names: str) -> Iterator[list[Host]]:
    """Yield a host for each name, and afterwards end whatever still runs on them.

    The hosts know each other by name. As on Debian, each finds its own name at 127.0.1.1.
    """
    prefix = f"rlmesh-{uuid.uuid4().hex[:8]}"
    switch = f"{prefix}-switch"
    ips = {name: f"10.77.0.{index}" for index, name in enumerate(names, start=1)}
    with contextlib.ExitStack() as stack:
        _run(f"ip netns add {switch}")
        stack.callback(_run, f"ip netns delete {switch}")
        _run(f"ip -n {switch} link add name bridge0 up type bridge")
        hosts = []
        for name, ip in ips.items():
            host = Host(name, ip, f"{prefix}-{name}", switch, Path(folder, f"hosts-{name}"))
            known = {"localhost": "127.0.0.1", **ips, name: "127.0.1.1"}
            host.hosts_file.write_text("".join(f"{at} {n}\n" for n, at in known.items()))
            _run(f"ip netns add {host.namespace}")
            stack.callback(_run, f"ip netns delete {host.namespace}")
            stack.callback(host.kill)
            peer = f"peer name {INTERFACE} netns {host.namespace}"
            _run(f"ip -n {switch} link add name {name} type veth {peer}")
            _run(f"ip -n {switch} link set dev {name} master bridge0 up")
            _run(f"ip -n {host.namespace} address add {ip}/24 dev {INTERFACE}")
            _run(f"ip -n {host.namespace} link set dev {INTERFACE} up")
            _run(f"ip -n {host.namespace} link set dev lo up")
            hosts.append(host)
        yield hosts

"""Addresses and interfaces, found without trusting a host's own name.

Debian resolves that name to 127.0.1.1. Monarch and gloo would listen there, where no other host
can reach them. So each process uses the address from which its host reaches the others.
"""

import contextlib
import errno
import ipaddress
import socket
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from rlmesh.errors import ConfigError

LOOPBACK = "127.0.0.1"


def is_local(address: str) -> bool:
    """Tell whether only this machine can reach a worker's address. Refuse a malformed one."""
    with contextlib.suppress(ValueError):
        url = urlsplit(address)
        if url.scheme == "ipc" and (url.path or url.netloc):
            return True
        if url.scheme == "tcp" and url.hostname and url.port:
            return is_loopback(url.hostname)
    raise ConfigError(f"a worker's address is tcp://HOST:PORT or ipc:///PATH, not {address!r}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # it is a name
        return host == "localhost"


def tcp_address(ip: str, port: int) -> str:
    return f"tcp://[{ip}]:{port}" if ":" in ip else f"tcp://{ip}:{port}"


def resolve(address: str) -> tuple[str, int]:
    """Return the IP address and the port of tcp://HOST:PORT. Like Monarch, it takes the first."""
    url = urlsplit(address)
    *_, (ip, port, *_) = socket.getaddrinfo(url.hostname, url.port, type=socket.SOCK_STREAM)[0]
    return str(ip), int(port)


def own_ip(peer_ip: str) -> str:
    """Return the IP address from which this host reaches `peer_ip`. No packet is sent."""
    with socket.socket(_family(peer_ip), socket.SOCK_DGRAM) as probe:
        probe.connect((peer_ip, 1))
        return str(probe.getsockname()[0])


def interface_of(ip: str) -> str:
    """Return the name of the interface that has one of this host's IP addresses."""
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, addresses in interfaces if any(a.address == ip for a in addresses))


def listen(ip: str, port: int = 0) -> socket.socket:
    """Return a listening socket. By default it has any free port."""
    return socket.create_server((ip, port), family=_family(ip))


def reachable_address(address: str) -> str:
    """Return the address that a worker must give Monarch, which is the one that its driver dials.

    If the host is 0.0.0.0, or a name that is loopback only here, the driver knows better. This
    then blocks until the first connection, and returns the address at which that arrived.
    """
    if is_local(address):
        return address
    try:
        ip, port = resolve(address)
        if not (is_loopback(ip) or ipaddress.ip_address(ip).is_unspecified):
            return address
        with listen("::" if ip == "::" else "0.0.0.0", port) as server:
            connection, _ = server.accept()
    except OSError as error:
        raise ConfigError(f"cannot listen at {address}: {error.strerror}") from None
    with connection:
        return tcp_address(connection.getsockname()[0], port)


def remove_dead_socket(address: str) -> None:
    """Remove the file that an earlier worker has left at ipc:///PATH, if nothing listens there."""
    path = Path(address.removeprefix("ipc://"))
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        is_socket = address.startswith("ipc:///") and path.is_socket()
        if is_socket and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET

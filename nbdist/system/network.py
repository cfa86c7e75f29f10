"""The TCP ports, addresses and interfaces of this host."""

import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

lazy import psutil

_DISCARD_PORT = 9


@contextmanager
def reserve_port() -> Iterator[int]:
    """Yields a port that the system gives to no other socket, but that a server can still bind.

    The server must set `SO_REUSEADDR`, as ZeroMQ does.
    """
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        reservation.bind(("", 0))
        yield reservation.getsockname()[1]


def find_free_port() -> int:
    """Returns a port that is unused now. It is not reserved, so bind it soon."""
    with reserve_port() as port:
        return port


def get_interface_by_address() -> dict[str, str]:
    """Returns the interface of each IPv4 address of this host, except for loopback addresses."""
    return {
        entry.address: interface
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not entry.address.startswith("127.")
    }


def look_up_route(host: str) -> tuple[str, str]:
    """Returns the source and destination IPv4 addresses of a connection to `host`.

    Raises:
        OSError: The name does not resolve, or there is no route.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((host, _DISCARD_PORT))  # sends nothing
        return udp_socket.getsockname()[0], udp_socket.getpeername()[0]


def find_external_address(name: str, peer_addresses: Iterable[str]) -> str:
    """Returns an address at which another host reaches this one, or `name` if none is found.

    That is the address of `name`, unless it is a loopback address, as in Debian's /etc/hosts.

    Args:
        name: A name or address of this host.
        peer_addresses: The other host's names and addresses, in order of preference.
    """
    local_addresses = get_interface_by_address()
    # Hosts may have an address in common, such as that of Docker's bridge.
    for target in name, *(address for address in peer_addresses if address not in local_addresses):
        with suppress(OSError):
            if (source := look_up_route(target)[0]) in local_addresses:
                return source
    return name

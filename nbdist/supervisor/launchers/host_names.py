"""Finds the host names that denote one machine."""

import getpass
import socket
from collections.abc import Iterable, Mapping
from ipaddress import ip_address

import psutil

from nbdist.errors import ClusterError
from nbdist.protocol import RankInfo


def merge_host_aliases(names: Iterable[str]) -> dict[str, str]:
    """Maps each name to the first that shares an address with it, or to this machine's name.

    Raises:
        ValueError: One machine is named with two users, as in `ann@a` and `bob@a`.
    """
    local_host = socket.gethostname()  # as other hosts reach it
    local_names = {local_host.lower(), "localhost"}
    local_addresses = {entry.address for nic in psutil.net_if_addrs().values() for entry in nic}
    host_by_identifier: dict[str, str] = {}
    host_by_name: dict[str, str] = {}
    for name in dict.fromkeys(names):
        user, machine = _split_user(name)
        addresses = [] if machine in local_names else resolve_addresses(machine)
        is_local = machine in local_names or any(
            address in local_addresses or ip_address(address).is_loopback for address in addresses
        )
        identifiers = ["localhost"] if is_local else [machine, *addresses]
        new_host = local_host if is_local and user in ("", getpass.getuser()) else name
        host = next(filter(None, map(host_by_identifier.get, identifiers)), new_host)
        if _split_user(host)[0] != _split_user(new_host)[0]:
            raise ValueError(f"{host} and {name} are one host; give both the same user")
        host_by_identifier |= dict.fromkeys(identifiers, host)
        host_by_name[name] = host
    return host_by_name


def require_distinct_machines(
    rank_counts: Mapping[str, int | None], rank_infos: Mapping[int, RankInfo]
) -> None:
    """Checks started ranks for aliases that share no address, such as those of two networks.

    MPI takes them for two hosts, so two ranks would have the same local rank, and the same GPU.
    """
    name_by_machine: dict[tuple[str, float], str] = {}
    for rank, name in enumerate(list_hosts_by_rank(rank_counts)):
        info = rank_infos[rank]
        if (first_name := name_by_machine.setdefault((info.host, info.boot_time), name)) != name:
            raise ClusterError(
                f"the hosts {first_name} and {name} are one machine, {info.host}. "
                "List it under one name, with the sum of their slots."
            )


def list_hosts_by_rank(rank_counts: Mapping[str, int | None]) -> list[str]:
    return [name for name, count in rank_counts.items() for _ in range(count or 1)]


def resolve_addresses(name: str) -> list[str]:
    """Returns the IP addresses of `name`, or [] if it has none, as an alias of ssh may not."""
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(_split_user(name)[1], None)]
    except OSError, UnicodeError:
        return []


def _split_user(name: str) -> tuple[str, str]:
    user, _, machine = name.rpartition("@")
    return user, machine.lower()
